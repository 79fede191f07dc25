//! Observing tensors, for a comparison with one rank.

use std::fmt::Display;

use burn_core::tensor::Tensor;
use burn_core::tensor::kind::Basic;
use ruccl_core::Result;
use ruccl_core::observation::Layout;

use crate::framework::Burn;
use crate::host::HostTensor;

/// [`Communicator::observe`](ruccl_core::Communicator::observe), for a tensor.
///
/// `group` is a communicator and `layout` a [`Placement`](ruccl_core::Placement). Or `group` is a
/// [`Grid`](ruccl_core::Grid), and `layout` has a placement for each of its axes.
#[track_caller]
pub fn observe<G, const D: usize, K: Basic>(
    group: &G,
    name: impl Display,
    tensor: &Tensor<D, K>,
    layout: impl Layout<G>,
) -> Result<()> {
    observe_together(group, [(name, tensor, layout)])
}

/// [`Communicator::observe_together`](ruccl_core::Communicator::observe_together), for tensors. Reshape them
/// if they differ in their number of dimensions.
#[track_caller]
pub fn observe_together<'a, G, const D: usize, K: Basic + 'a>(
    group: &G,
    values: impl IntoIterator<Item = (impl Display, &'a Tensor<D, K>, impl Layout<G>)>,
) -> Result<()> {
    let on_host =
        values.into_iter().map(|(name, tensor, layout)| (name, HostTensor::of(tensor), layout));
    ruccl_tensor::observe::<Burn, G>(group, on_host)
}
