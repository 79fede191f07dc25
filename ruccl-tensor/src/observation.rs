//! Observing tensors, for a comparison with one rank.

use std::borrow::Borrow;

use ruccl_core::Result;
use ruccl_core::observation::{self, Layout, Origin, Snapshot};

use crate::Framework;

/// [`Communicator::observe_together`](ruccl_core::Communicator::observe_together), for tensors.
#[track_caller]
pub fn observe<F: Framework, G>(
    group: &G,
    values: impl IntoIterator<Item = (impl ToString, impl Borrow<F::Tensor>, impl Layout<G>)>,
) -> Result<()> {
    observation::observe(group, Origin::Program, values, |tensor| snapshot::<F>(tensor.borrow()))
}

pub(crate) fn snapshot<F: Framework>(tensor: &F::Tensor) -> Result<Snapshot> {
    let tensor_type = F::tensor_type(tensor);
    Snapshot::of_bytes(tensor_type.element()?, &tensor_type.dims, &F::to_bytes(tensor)?)
}
