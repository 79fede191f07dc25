//! The collectives. A negative dimension counts from the end.

use burn_core::tensor::kind::Basic;
use burn_core::tensor::{AsIndex, Tensor};
use ruccl_core::{Communicator, ReduceOp, Result};
use ruccl_tensor::{Loss, Operation};

use crate::framework::call;
use crate::host::HostTensor;

/// Runs `operation` on `tensor`, if every rank does the same.
#[track_caller]
fn apply<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    operation: Operation,
) -> Result<Tensor<D, K>> {
    Ok(call(comm, operation.name())
        .run(operation, &HostTensor::of(tensor))?
        .place(&tensor.device()))
}

/// Counts `dim` from the front. One that is out of range stays so, for the ranks to refuse together.
pub(crate) fn index<const D: usize>(dim: impl AsIndex) -> usize {
    dim.try_dim_index(D).unwrap_or(dim.as_index() as usize)
}

/// The reduction of every rank's `tensor`, element by element.
///
/// Sums and means have a gradient: another all-reduce for [`Loss::PerRank`], and the identity for
/// [`Loss::Replicated`]. With any other operator, `backward` fails.
#[track_caller]
pub fn all_reduce<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    op: ReduceOp,
    loss: Loss,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::AllReduce { op, loss })
}

/// Hands a tensor that is the same on every rank to work that differs from rank to rank.
///
/// It returns the same values, and its backward pass sums the ranks' gradients.
#[track_caller]
pub fn fan_out<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::FanOut)
}

/// Checks that `tensor` holds the same bits on every rank, as [`Communicator::check_replicated`] does.
#[track_caller]
pub fn check_replicated<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
) -> Result<()> {
    call(comm, "check_replicated").check_replicated(&HostTensor::of(tensor))
}

/// This rank's equal share, along `dim`, of a tensor that is the same on every rank.
///
/// Its backward pass gathers the ranks' gradients.
#[track_caller]
pub fn shard<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::Shard { dim: index::<D>(dim) })
}

/// The root's `tensor`. The others' give only the shape and type, which must be the root's.
///
/// It has no gradient, and `backward` through it fails.
#[track_caller]
pub fn broadcast<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    root: usize,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::Broadcast { root })
}

/// Every rank's `tensor`, joined along `dim` in rank order.
///
/// Its gradient is a reduce-scatter for [`Loss::PerRank`], and this rank's own share for
/// [`Loss::Replicated`].
#[track_caller]
pub fn all_gather<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    loss: Loss,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::AllGather { dim: index::<D>(dim), counts: None, loss })
}

/// [`all_gather`] where rank `r` has `counts[r]` entries along `dim`.
#[track_caller]
pub fn all_gather_v<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    counts: &[usize],
    loss: Loss,
) -> Result<Tensor<D, K>> {
    let (dim, counts) = (index::<D>(dim), Some(counts.to_vec()));
    apply(comm, tensor, Operation::AllGather { dim, counts, loss })
}

/// This rank's equal share, along `dim`, of the reduction of every rank's `tensor`.
///
/// The gradient of a sum or a mean is an all-gather. With any other operator, `backward` fails.
#[track_caller]
pub fn reduce_scatter<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    apply(comm, tensor, Operation::ReduceScatter { dim: index::<D>(dim), counts: None, op })
}

/// [`reduce_scatter`] where rank `r` gets `counts[r]` entries along `dim`.
#[track_caller]
pub fn reduce_scatter_v<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    counts: &[usize],
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    let (dim, counts) = (index::<D>(dim), Some(counts.to_vec()));
    apply(comm, tensor, Operation::ReduceScatter { dim, counts, op })
}

/// Cuts `tensor` along `split_dim` into an equal share for each rank, and joins the shares that
/// arrive along `join_dim`, in rank order. The two dimensions may be the same.
///
/// Its gradient is the all-to-all that undoes it.
#[track_caller]
pub fn all_to_all<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    split_dim: impl AsIndex,
    join_dim: impl AsIndex,
) -> Result<Tensor<D, K>> {
    let (split_dim, join_dim) = (index::<D>(split_dim), index::<D>(join_dim));
    apply(comm, tensor, Operation::AllToAll { split_dim, join_dim })
}

/// [`all_to_all`] along one dimension, where this rank sends `send_counts[r]` entries to rank `r`
/// and receives `recv_counts[r]` from it. [`Communicator::exchange_counts`] finds the latter.
#[track_caller]
pub fn all_to_all_v<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    send_counts: &[usize],
    recv_counts: &[usize],
) -> Result<Tensor<D, K>> {
    let (send_counts, recv_counts) = (send_counts.to_vec(), recv_counts.to_vec());
    apply(comm, tensor, Operation::AllToAllV { dim: index::<D>(dim), send_counts, recv_counts })
}
