//! Sending and receiving tensors.

use std::fmt;
use std::panic::Location;

use burn_core::tensor::kind::{Basic, Kind};
use burn_core::tensor::{Device, Tensor};
use ruccl_core::{Communicator, Error, ErrorKind, InProcessDevice, Result};
use ruccl_tensor::Framework;

use crate::framework::{Burn, call};
use crate::host::HostTensor;

/// Sends `tensor`, with its shape and type, and waits until `peer` has received it.
///
/// Gradients do not follow it: a pipeline sends them back as tensors of their own.
#[track_caller]
pub fn send<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    peer: usize,
    tag: u32,
) -> Result<()> {
    call(comm, "send").send(&HostTensor::of(tensor), peer, tag)
}

/// Returns, on `device`, the next tensor that `peer` sends with this tag.
///
/// One that is not of kind `K` with `D` dimensions is taken and dropped, and gives a `Mismatch`.
#[track_caller]
pub fn recv<const D: usize, K: Basic>(
    comm: &impl Communicator,
    device: &Device,
    peer: usize,
    tag: u32,
) -> Result<Tensor<D, K>> {
    accept(comm, call(comm, "recv").recv(&(), peer, tag)?, peer, device)
}

/// Sends `tensor` to `to`, and returns the tensor that `from` sends, as [`recv`] does. A ring of these
/// cannot deadlock.
#[track_caller]
pub fn send_recv<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    to: usize,
    from: usize,
    tag: u32,
) -> Result<Tensor<D, K>> {
    let received = call(comm, "send_recv").send_recv(&HostTensor::of(tensor), to, from, tag)?;
    accept(comm, received, from, &tensor.device())
}

/// What `peer` has sent, if it is of the type that the program expects.
#[track_caller]
fn accept<const D: usize, K: Basic>(
    comm: &impl Communicator,
    received: HostTensor,
    peer: usize,
    device: &Device,
) -> Result<Tensor<D, K>> {
    let (dtype, tensor) = (received.values().dtype(), Burn::tensor_type(&received));
    let is_of_kind = match K::KIND {
        Kind::Float => dtype.is_float(),
        Kind::Int => dtype.is_int() || dtype.is_uint(),
        Kind::Bool => dtype.is_bool(),
    };
    if is_of_kind && tensor.dims.len() == D {
        return Ok(received.place(device));
    }
    let (sender, site, kind) = (comm.members()[peer], Location::caller(), K::name());
    let (file, line) = (site.file(), site.line());
    let problem = format!(
        "rank {sender} sent {tensor}, but recv at {file}:{line} expects a Tensor<{D}, {kind}>"
    );
    Err(Error::new(ErrorKind::Mismatch, problem).with_ranks([sender, comm.members()[comm.rank()]]))
}

/// Begins a list of sends and receives that complete whatever order they are listed in.
pub fn batch<'a, C: Communicator>(comm: &C) -> Batch<'a, C::Device> {
    Batch(ruccl_tensor::Batch::new(comm))
}

/// Sends and receives of tensors; see [`batch`].
#[derive(Debug)]
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a, E>(ruccl_tensor::Batch<'a, Burn, E>);

impl<'a, E: InProcessDevice> Batch<'a, E> {
    /// Adds a send to `peer`.
    #[track_caller]
    pub fn send<const D: usize, K: Basic>(
        self,
        tensor: &Tensor<D, K>,
        peer: usize,
        tag: u32,
    ) -> Self {
        Self(self.0.send(HostTensor::of(tensor), peer, tag))
    }

    /// Adds a receive from `peer`, which replaces `tensor` with a new one of its type and shape.
    #[track_caller]
    pub fn recv<const D: usize, K: Basic>(
        self,
        tensor: &'a mut Tensor<D, K>,
        peer: usize,
        tag: u32,
    ) -> Self {
        Self(self.0.recv(HostTensor::of(tensor), peer, tag, |received| {
            *tensor = received.place(&tensor.device())
        }))
    }

    /// Gives the message that was added last a label of its own.
    pub fn labelled(self, label: impl fmt::Display) -> Self {
        Self(self.0.labelled(label))
    }

    /// Starts them all, and waits for them all. The error is that of the first listed that failed.
    pub fn run(self) -> Result<()> {
        self.0.run()
    }
}
