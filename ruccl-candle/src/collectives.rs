//! The collectives, each with its gradient.

use candle_core::shape::Dim;
use candle_core::{Error, Result, Tensor};
use ruccl_core::{Communicator, ReduceOp};
use ruccl_tensor::{Loss, Operation};

use crate::framework::call;
use crate::to_candle_error;

/// Runs `operation` on `tensor`, if every rank does the same.
#[track_caller]
fn apply(comm: &impl Communicator, tensor: &Tensor, operation: Operation) -> Result<Tensor> {
    call(comm, operation.name()).run(operation, tensor).map_err(to_candle_error)
}

/// Counts `dim` from the front. One that is out of range stays so, for the ranks to refuse together.
pub(crate) fn index(tensor: &Tensor, dim: impl Dim) -> usize {
    fn asked(error: &Error) -> usize {
        match error {
            Error::WithBacktrace { inner, .. } => asked(inner),
            Error::DimOutOfRange { dim, shape, .. } if *dim as usize >= shape.rank() => {
                *dim as usize
            }
            _ => usize::MAX,
        }
    }
    dim.to_index(tensor.shape(), "a collective").unwrap_or_else(|error| asked(&error))
}

/// The reduction of every rank's `tensor`, element by element.
///
/// Sums and means have a gradient: another all-reduce for [`Loss::PerRank`], and the identity for
/// [`Loss::Replicated`]. With any other operator, `backward` fails.
///
/// ```
/// # use candle_core::{Result, Tensor};
/// use ruccl_candle::{Loss, all_reduce, fan_out};
/// # use ruccl_core::{Communicator, ReduceOp};
///
/// /// Each rank has some columns of `up`, and the matching rows of `down`.
/// fn mlp(comm: &impl Communicator, x: &Tensor, up: &Tensor, down: &Tensor) -> Result<Tensor> {
///     let partial = fan_out(comm, x)?.matmul(up)?.relu()?.matmul(down)?;
///     all_reduce(comm, &partial, ReduceOp::Sum, Loss::Replicated)
/// }
/// ```
#[track_caller]
pub fn all_reduce<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    op: ReduceOp,
    loss: Loss,
) -> Result<Tensor> {
    apply(comm, tensor, Operation::AllReduce { op, loss })
}

/// Hands a tensor that is the same on every rank to work that differs from rank to rank.
///
/// It returns the same values, and its backward pass sums the ranks' gradients. That makes it the
/// mirror image of an [`all_reduce`] with [`Loss::Replicated`].
#[track_caller]
pub fn fan_out<C: Communicator>(comm: &C, tensor: &Tensor) -> Result<Tensor> {
    apply(comm, tensor, Operation::FanOut)
}

/// Checks that `tensor` holds the same bits on every rank, as [`Communicator::check_replicated`] does.
#[track_caller]
pub fn check_replicated<C: Communicator>(comm: &C, tensor: &Tensor) -> Result<()> {
    call(comm, "check_replicated").check_replicated(tensor).map_err(to_candle_error)
}

/// This rank's equal share, along `dim`, of a tensor that is the same on every rank.
///
/// Its backward pass gathers the ranks' gradients. That makes it the mirror image of an
/// [`all_gather`] with [`Loss::Replicated`].
#[track_caller]
pub fn shard<C: Communicator>(comm: &C, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    apply(comm, tensor, Operation::Shard { dim: index(tensor, dim) })
}

/// The root's `tensor`. The others' give only the shape and type, which must be the root's.
///
/// It has no gradient, and `backward` through it fails.
#[track_caller]
pub fn broadcast<C: Communicator>(comm: &C, tensor: &Tensor, root: usize) -> Result<Tensor> {
    apply(comm, tensor, Operation::Broadcast { root })
}

/// Every rank's `tensor`, joined along `dim` in rank order.
///
/// Its gradient is a reduce-scatter for [`Loss::PerRank`], and this rank's own share for
/// [`Loss::Replicated`].
#[track_caller]
pub fn all_gather(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    loss: Loss,
) -> Result<Tensor> {
    apply(comm, tensor, Operation::AllGather { dim: index(tensor, dim), counts: None, loss })
}

/// [`all_gather`] where rank `r` has `counts[r]` entries along `dim`.
#[track_caller]
pub fn all_gather_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    loss: Loss,
) -> Result<Tensor> {
    let (dim, counts) = (index(tensor, dim), Some(counts.to_vec()));
    apply(comm, tensor, Operation::AllGather { dim, counts, loss })
}

/// This rank's equal share, along `dim`, of the reduction of every rank's `tensor`.
///
/// The gradient of a sum or a mean is an all-gather. With any other operator, `backward` fails.
#[track_caller]
pub fn reduce_scatter(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    op: ReduceOp,
) -> Result<Tensor> {
    apply(comm, tensor, Operation::ReduceScatter { dim: index(tensor, dim), counts: None, op })
}

/// [`reduce_scatter`] where rank `r` gets `counts[r]` entries along `dim`.
#[track_caller]
pub fn reduce_scatter_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    op: ReduceOp,
) -> Result<Tensor> {
    let (dim, counts) = (index(tensor, dim), Some(counts.to_vec()));
    apply(comm, tensor, Operation::ReduceScatter { dim, counts, op })
}

/// Cuts `tensor` along `split_dim` into an equal share for each rank, and joins the shares that
/// arrive along `join_dim`, in rank order. The two dimensions may be the same.
///
/// Its gradient is the all-to-all that undoes it.
#[track_caller]
pub fn all_to_all<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    split_dim: impl Dim,
    join_dim: impl Dim,
) -> Result<Tensor> {
    let (split_dim, join_dim) = (index(tensor, split_dim), index(tensor, join_dim));
    apply(comm, tensor, Operation::AllToAll { split_dim, join_dim })
}

/// [`all_to_all`] along one dimension, where this rank sends `send_counts[r]` entries to rank `r`
/// and receives `recv_counts[r]` from it. [`Communicator::exchange_counts`] finds the latter.
#[track_caller]
pub fn all_to_all_v<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    dim: impl Dim,
    send_counts: &[usize],
    recv_counts: &[usize],
) -> Result<Tensor> {
    let (send_counts, recv_counts) = (send_counts.to_vec(), recv_counts.to_vec());
    apply(comm, tensor, Operation::AllToAllV { dim: index(tensor, dim), send_counts, recv_counts })
}
