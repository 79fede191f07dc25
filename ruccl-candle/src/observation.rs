//! Observing tensors, for a comparison with one rank.

use std::fmt::Display;

use candle_core::{Result, Tensor};
use ruccl_core::observation::Layout;

use crate::framework::Candle;
use crate::to_candle_error;

/// [`Communicator::observe`](ruccl_core::Communicator::observe), for a tensor.
///
/// `group` is a communicator and `layout` a [`Placement`](ruccl_core::Placement). Or `group` is a
/// [`Grid`](ruccl_core::Grid), and `layout` has a placement for each of its axes.
///
/// ```
/// # use candle_core::{Result, Tensor};
/// # use ruccl_core::Grid;
/// use ruccl_core::Placement::{Replicated, Shard};
///
/// fn check(data_by_tensor: &Grid, columns: &Tensor) -> Result<()> {
///     ruccl_candle::observe(data_by_tensor, "up.weight", columns, [Replicated, Shard(1)])
/// }
/// ```
#[track_caller]
pub fn observe<G>(
    group: &G,
    name: impl Display,
    tensor: &Tensor,
    layout: impl Layout<G>,
) -> Result<()> {
    observe_together(group, [(name, tensor, layout)])
}

/// [`Communicator::observe_together`](ruccl_core::Communicator::observe_together), for tensors.
#[track_caller]
pub fn observe_together<'a, G>(
    group: &G,
    values: impl IntoIterator<Item = (impl Display, &'a Tensor, impl Layout<G>)>,
) -> Result<()> {
    ruccl_tensor::observe::<Candle, G>(group, values).map_err(to_candle_error)
}
