//! Observing tensors, for a comparison with one rank.

use std::fmt::Display;

use candle_core::{Result, Tensor};
use ruccl_core::observation::{self, Layout, Origin, Snapshot};

use crate::storage::type_of;
use crate::{to_candle_error, to_ruccl_error};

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
    observation::observe(group, Origin::Program, values, snapshot).map_err(to_candle_error)
}

pub(crate) fn snapshot(tensor: &Tensor) -> ruccl_core::Result<Snapshot> {
    let (element, mut bytes) = (type_of(tensor).element()?, Vec::new());
    if tensor.elem_count() > 0 {
        tensor.write_bytes(&mut bytes).map_err(to_ruccl_error)?;
    }
    Snapshot::of_bytes(element, tensor.dims(), &bytes)
}
