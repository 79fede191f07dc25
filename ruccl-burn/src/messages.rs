//! Sending a tensor to a rank that does not know its shape: a header goes first, then the elements.

use burn_core::backend::flex::FlexTensor;
use burn_core::tensor::kind::{Basic, Kind};
use burn_core::tensor::{Device, Tensor};
use ruccl_core::{Communicator, Error, ErrorKind, Result};
use ruccl_tensor::{Caller, Step, Storage, recv_header, send_header};

use crate::host::{from_host, to_host, type_of};
use crate::storage::{DTYPES, contiguous, zeros};

/// Sends `tensor`, with its shape and type, and waits until `peer` has called [`recv`].
///
/// Gradients do not follow it: a pipeline sends them back as tensors of their own.
#[track_caller]
pub fn send<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    peer: usize,
    tag: u32,
) -> Result<()> {
    let comm = &Caller::new("send").on(comm);
    let (values, _) = send_header(comm, (peer, tag), &type_of(tensor), || to_host(tensor))?;
    let (values, elements) = contiguous(values);
    let mut nothing = values.new_zeros(0)?;
    FlexTensor::lend(comm, Step::Send { peer, tag }, (&values, elements), (&mut nothing, 0..0))
}

/// Returns, on `device`, the next tensor that `peer` [`send`]s with this tag.
///
/// One that is not of kind `K` with `D` dimensions is taken and dropped, and gives a `Mismatch`.
#[track_caller]
pub fn recv<const D: usize, K: Basic>(
    comm: &impl Communicator,
    device: &Device,
    peer: usize,
    tag: u32,
) -> Result<Tensor<D, K>> {
    let caller = Caller::new("recv");
    let comm = &caller.on(comm);
    let (dtype, dims) = recv_header(comm, (peer, tag), &DTYPES)?;
    let mut values = zeros(dims[..].into(), dtype);
    let (nothing, elements) = (values.new_zeros(0)?, 0..values.layout().num_elements());
    FlexTensor::lend(comm, Step::Recv { peer, tag }, (&nothing, 0..0), (&mut values, elements))?;

    let is_of_kind = match K::KIND {
        Kind::Float => dtype.is_float(),
        Kind::Int => dtype.is_int() || dtype.is_uint(),
        Kind::Bool => dtype.is_bool(),
    };
    if is_of_kind && dims.len() == D {
        return Ok(from_host(values, device));
    }
    let (sender, site) = (comm.members()[peer], caller.site());
    let problem = format!(
        "rank {sender} sent {dims:?} x {}, but recv at {}:{} expects a Tensor<{D}, {}>",
        dtype.name(),
        site.file(),
        site.line(),
        K::name()
    );
    Err(Error::new(ErrorKind::Mismatch, problem).with_ranks([sender, comm.members()[comm.rank()]]))
}
