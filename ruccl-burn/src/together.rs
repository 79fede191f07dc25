//! Several tensors in one call. They have one element type and number of dimensions, and any extents.
//!
//! Each result is that of the call on its own tensor, and has that call's gradient.

use burn_core::tensor::kind::Basic;
use burn_core::tensor::{AsIndex, Tensor};
use ruccl_core::{Communicator, ReduceOp, Result};
use ruccl_tensor::{Loss, Operation};

use crate::collectives::index;
use crate::framework::call;
use crate::host::HostTensor;

#[track_caller]
fn apply<'a, const D: usize, K: Basic + 'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor<D, K>>,
    operation: Operation,
) -> Result<Vec<Tensor<D, K>>> {
    let inputs = Vec::from_iter(tensors.into_iter().map(|it| (HostTensor::of(it), it.device())));
    let operands = Vec::from_iter(inputs.iter().map(|input| (operation.clone(), &input.0)));
    let outputs = call(comm, operation.name()).run_together(&operands)?;
    Ok(outputs.into_iter().zip(&inputs).map(|(output, input)| output.place(&input.1)).collect())
}

/// [`all_reduce`](crate::all_reduce) of each of `tensors`.
#[track_caller]
pub fn all_reduce<'a, const D: usize, K: Basic + 'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor<D, K>>,
    op: ReduceOp,
    loss: Loss,
) -> Result<Vec<Tensor<D, K>>> {
    apply(comm, tensors, Operation::AllReduce { op, loss })
}

/// [`broadcast`](crate::broadcast) of each of `tensors`.
#[track_caller]
pub fn broadcast<'a, const D: usize, K: Basic + 'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor<D, K>>,
    root: usize,
) -> Result<Vec<Tensor<D, K>>> {
    apply(comm, tensors, Operation::Broadcast { root })
}

/// [`all_gather`](crate::all_gather) of each of `tensors`.
#[track_caller]
pub fn all_gather<'a, const D: usize, K: Basic + 'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor<D, K>>,
    dim: impl AsIndex,
    loss: Loss,
) -> Result<Vec<Tensor<D, K>>> {
    apply(comm, tensors, Operation::AllGather { dim: index::<D>(dim), counts: None, loss })
}

/// [`reduce_scatter`](crate::reduce_scatter) of each of `tensors`.
#[track_caller]
pub fn reduce_scatter<'a, const D: usize, K: Basic + 'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor<D, K>>,
    dim: impl AsIndex,
    op: ReduceOp,
) -> Result<Vec<Tensor<D, K>>> {
    apply(comm, tensors, Operation::ReduceScatter { dim: index::<D>(dim), counts: None, op })
}
