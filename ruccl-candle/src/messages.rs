//! Sending and receiving tensors.

use std::fmt;

use candle_core::{Device, Result, Tensor};
use ruccl_core::{Communicator, InProcessDevice};

use crate::framework::{Candle, call};
use crate::to_candle_error;

/// Sends `tensor`, with its shape and type, and waits until `peer` has received it.
///
/// Gradients do not follow it. [`Parameters::pipeline`](crate::Parameters::pipeline) sends them back.
#[track_caller]
pub fn send(comm: &impl Communicator, tensor: &Tensor, peer: usize, tag: u32) -> Result<()> {
    call(comm, "send").send(tensor, peer, tag).map_err(to_candle_error)
}

/// Returns, on `device`, the next tensor that `peer` sends with this tag.
#[track_caller]
pub fn recv(comm: &impl Communicator, device: &Device, peer: usize, tag: u32) -> Result<Tensor> {
    call(comm, "recv").recv(device, peer, tag).map_err(to_candle_error)
}

/// Sends `tensor` to `to`, and returns the tensor that `from` sends. A ring of these cannot deadlock.
#[track_caller]
pub fn send_recv(
    comm: &impl Communicator,
    tensor: &Tensor,
    to: usize,
    from: usize,
    tag: u32,
) -> Result<Tensor> {
    call(comm, "send_recv").send_recv(tensor, to, from, tag).map_err(to_candle_error)
}

/// Begins a list of sends and receives that complete whatever order they are listed in.
///
/// ```
/// # use candle_core::{Result, Tensor};
/// # use ruccl_core::Communicator;
/// fn swap(comm: &impl Communicator, activation: &Tensor, next: usize) -> Result<Tensor> {
///     let mut gradient = activation.clone();
///     ruccl_candle::batch(comm).send(activation, next, 0).recv(&mut gradient, next, 1).run()?;
///     Ok(gradient)
/// }
/// ```
pub fn batch<'a, C: Communicator>(comm: &C) -> Batch<'a, C::Device> {
    Batch(ruccl_tensor::Batch::new(comm))
}

/// Sends and receives of tensors; see [`batch`].
#[derive(Debug)]
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a, D>(ruccl_tensor::Batch<'a, Candle, D>);

impl<'a, D: InProcessDevice> Batch<'a, D> {
    /// Adds a send to `peer`.
    #[track_caller]
    pub fn send(self, tensor: &Tensor, peer: usize, tag: u32) -> Self {
        Self(self.0.send(tensor.clone(), peer, tag))
    }

    /// Adds a receive from `peer`, which replaces `tensor` with a new one of its type and shape.
    #[track_caller]
    pub fn recv(self, tensor: &'a mut Tensor, peer: usize, tag: u32) -> Self {
        Self(self.0.recv(tensor.clone(), peer, tag, |received| *tensor = received))
    }

    /// Gives the message that was added last a label of its own.
    pub fn labelled(self, label: impl fmt::Display) -> Self {
        Self(self.0.labelled(label))
    }

    /// Starts them all, and waits for them all. The error is that of the first listed that failed.
    pub fn run(self) -> Result<()> {
        self.0.run().map_err(to_candle_error)
    }
}
