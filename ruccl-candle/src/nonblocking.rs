//! Calls that go on while the rank computes.
//!
//! Each copies its input, so the tensor may change at once. It returns ruccl's own [`Request`], which can be
//! tested, waited for, or awaited. If the call fails, the request gives the input back. A result has the same
//! gradient as that of the blocking call.
//!
//! ```
//! # use candle_core::{Result, Tensor};
//! # use ruccl_core::{Communicator, ReduceOp};
//! use ruccl_candle::{Loss, nonblocking, to_candle_error};
//!
//! fn overlap(comm: &impl Communicator, partial: &Tensor, other: &Tensor) -> Result<Tensor> {
//!     let request = nonblocking::all_reduce(comm, partial, ReduceOp::Sum, Loss::Replicated);
//!     let meanwhile = other.tanh()?;
//!     request.finish().map_err(to_candle_error)? + meanwhile
//! }
//! ```

use candle_core::Tensor;
use candle_core::shape::Dim;
use ruccl_core::{Communicator, ReduceOp, Request};
use ruccl_tensor::{Loss, Operation};

use crate::collectives::index;
use crate::framework::call;

#[track_caller]
fn start(
    comm: &impl Communicator,
    tensor: &Tensor,
    operation: Operation,
) -> Request<'static, Tensor> {
    call(comm, operation.name()).start(operation, tensor)
}

/// Starts [`all_reduce`](crate::all_reduce).
#[track_caller]
pub fn all_reduce(
    comm: &impl Communicator,
    tensor: &Tensor,
    op: ReduceOp,
    loss: Loss,
) -> Request<'static, Tensor> {
    start(comm, tensor, Operation::AllReduce { op, loss })
}

/// Starts [`broadcast`](crate::broadcast).
#[track_caller]
pub fn broadcast(
    comm: &impl Communicator,
    tensor: &Tensor,
    root: usize,
) -> Request<'static, Tensor> {
    start(comm, tensor, Operation::Broadcast { root })
}

/// Starts [`all_gather`](crate::all_gather).
#[track_caller]
pub fn all_gather(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    loss: Loss,
) -> Request<'static, Tensor> {
    start(comm, tensor, Operation::AllGather { dim: index(tensor, dim), counts: None, loss })
}

/// Starts [`all_gather_v`](crate::all_gather_v).
#[track_caller]
pub fn all_gather_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    loss: Loss,
) -> Request<'static, Tensor> {
    let (dim, counts) = (index(tensor, dim), Some(counts.to_vec()));
    start(comm, tensor, Operation::AllGather { dim, counts, loss })
}

/// Starts [`reduce_scatter`](crate::reduce_scatter).
#[track_caller]
pub fn reduce_scatter(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    op: ReduceOp,
) -> Request<'static, Tensor> {
    start(comm, tensor, Operation::ReduceScatter { dim: index(tensor, dim), counts: None, op })
}

/// Starts [`reduce_scatter_v`](crate::reduce_scatter_v).
#[track_caller]
pub fn reduce_scatter_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    op: ReduceOp,
) -> Request<'static, Tensor> {
    let (dim, counts) = (index(tensor, dim), Some(counts.to_vec()));
    start(comm, tensor, Operation::ReduceScatter { dim, counts, op })
}

/// Starts [`all_to_all`](crate::all_to_all).
#[track_caller]
pub fn all_to_all(
    comm: &impl Communicator,
    tensor: &Tensor,
    split_dim: impl Dim,
    join_dim: impl Dim,
) -> Request<'static, Tensor> {
    let (split_dim, join_dim) = (index(tensor, split_dim), index(tensor, join_dim));
    start(comm, tensor, Operation::AllToAll { split_dim, join_dim })
}

/// Starts [`all_to_all_v`](crate::all_to_all_v).
#[track_caller]
pub fn all_to_all_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    send_counts: &[usize],
    recv_counts: &[usize],
) -> Request<'static, Tensor> {
    let (send_counts, recv_counts) = (send_counts.to_vec(), recv_counts.to_vec());
    start(comm, tensor, Operation::AllToAllV { dim: index(tensor, dim), send_counts, recv_counts })
}

/// Starts [`send`](crate::send). The request gives `tensor` back.
#[track_caller]
pub fn send(
    comm: &impl Communicator,
    tensor: &Tensor,
    peer: usize,
    tag: u32,
) -> Request<'static, Tensor> {
    call(comm, "send").start_send(tensor, peer, tag)
}

/// Starts to receive a tensor with the type, shape and device of `like`, whose elements are not read.
#[track_caller]
pub fn recv(
    comm: &impl Communicator,
    like: &Tensor,
    peer: usize,
    tag: u32,
) -> Request<'static, Tensor> {
    call(comm, "recv").start_recv(like, peer, tag)
}
