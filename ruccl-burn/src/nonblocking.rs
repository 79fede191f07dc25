//! Calls that go on while the rank computes.
//!
//! Each copies its input, and returns ruccl's own [`Request`], which can be tested, waited for, or awaited. If the
//! call fails, the request gives the input back. A result has the same gradient as that of the blocking call.

use burn_core::tensor::kind::Basic;
use burn_core::tensor::{AsIndex, Tensor};
use ruccl_core::{Communicator, ReduceOp, Request};
use ruccl_tensor::{Loss, Operation};

use crate::collectives::index;
use crate::framework::call;
use crate::host::HostTensor;

#[track_caller]
fn start<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    operation: Operation,
) -> Request<'static, Tensor<D, K>> {
    placed(call(comm, operation.name()).start(operation, &HostTensor::of(tensor)), tensor)
}

/// The `request`, with its result on the device of `input`.
fn placed<const D: usize, K: Basic + 'static>(
    request: Request<'static, HostTensor>,
    input: &Tensor<D, K>,
) -> Request<'static, Tensor<D, K>> {
    let device = input.device();
    request.try_map(input.clone(), move |output| Ok(output.place(&device)))
}

/// Starts [`all_reduce`](crate::all_reduce).
#[track_caller]
pub fn all_reduce<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    op: ReduceOp,
    loss: Loss,
) -> Request<'static, Tensor<D, K>> {
    start(comm, tensor, Operation::AllReduce { op, loss })
}

/// Starts [`broadcast`](crate::broadcast).
#[track_caller]
pub fn broadcast<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    root: usize,
) -> Request<'static, Tensor<D, K>> {
    start(comm, tensor, Operation::Broadcast { root })
}

/// Starts [`all_gather`](crate::all_gather).
#[track_caller]
pub fn all_gather<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    loss: Loss,
) -> Request<'static, Tensor<D, K>> {
    start(comm, tensor, Operation::AllGather { dim: index::<D>(dim), counts: None, loss })
}

/// Starts [`all_gather_v`](crate::all_gather_v).
#[track_caller]
pub fn all_gather_v<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    counts: &[usize],
    loss: Loss,
) -> Request<'static, Tensor<D, K>> {
    let (dim, counts) = (index::<D>(dim), Some(counts.to_vec()));
    start(comm, tensor, Operation::AllGather { dim, counts, loss })
}

/// Starts [`reduce_scatter`](crate::reduce_scatter).
#[track_caller]
pub fn reduce_scatter<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    op: ReduceOp,
) -> Request<'static, Tensor<D, K>> {
    start(comm, tensor, Operation::ReduceScatter { dim: index::<D>(dim), counts: None, op })
}

/// Starts [`reduce_scatter_v`](crate::reduce_scatter_v).
#[track_caller]
pub fn reduce_scatter_v<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    counts: &[usize],
    op: ReduceOp,
) -> Request<'static, Tensor<D, K>> {
    let (dim, counts) = (index::<D>(dim), Some(counts.to_vec()));
    start(comm, tensor, Operation::ReduceScatter { dim, counts, op })
}

/// Starts [`all_to_all`](crate::all_to_all).
#[track_caller]
pub fn all_to_all<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    split_dim: impl AsIndex,
    join_dim: impl AsIndex,
) -> Request<'static, Tensor<D, K>> {
    let (split_dim, join_dim) = (index::<D>(split_dim), index::<D>(join_dim));
    start(comm, tensor, Operation::AllToAll { split_dim, join_dim })
}

/// Starts [`all_to_all_v`](crate::all_to_all_v).
#[track_caller]
pub fn all_to_all_v<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    dim: impl AsIndex,
    send_counts: &[usize],
    recv_counts: &[usize],
) -> Request<'static, Tensor<D, K>> {
    let (send_counts, recv_counts) = (send_counts.to_vec(), recv_counts.to_vec());
    start(comm, tensor, Operation::AllToAllV { dim: index::<D>(dim), send_counts, recv_counts })
}

/// Starts [`send`](crate::send). The request gives `tensor` back.
#[track_caller]
pub fn send<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    peer: usize,
    tag: u32,
) -> Request<'static, Tensor<D, K>> {
    placed(call(comm, "send").start_send(&HostTensor::of(tensor), peer, tag), tensor)
}

/// Starts to receive a tensor with the type, shape and device of `like`, whose elements are not read.
#[track_caller]
pub fn recv<const D: usize, K: Basic + 'static>(
    comm: &impl Communicator,
    like: &Tensor<D, K>,
    peer: usize,
    tag: u32,
) -> Request<'static, Tensor<D, K>> {
    placed(call(comm, "recv").start_recv(&HostTensor::of(like), peer, tag), like)
}
