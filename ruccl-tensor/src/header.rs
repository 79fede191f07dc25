//! The message that goes ahead of a tensor's elements, for a rank that does not know its shape.

use ruccl_core::{Communicator, ElementType, Error, ErrorKind, Result};

use crate::TensorType;
use crate::tensor_type::check_size;

/// Starts a header, and is followed by the type and the dimensions. Alone, it is a refusal.
const MAGIC: u64 = u64::from_le_bytes(*b"a tensor");

/// Tells `peer` what `tensor` is, and returns what `prepare` made of it. If it cannot be sent, the
/// peer hears that.
pub fn send_header<T>(
    comm: &impl Communicator,
    (peer, tag): (usize, u32),
    tensor: &TensorType,
    prepare: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut header = vec![MAGIC];
    let prepared = tensor.element().and_then(|element| {
        let prepared = prepare()?;
        header.push(element.code().map_or(u64::MAX, u64::from));
        header.extend(tensor.dims.iter().map(|&dim| dim as u64));
        Ok(prepared)
    });
    comm.send(&header, peer, tag)?;
    prepared
}

/// The type and dimensions of the tensor that `peer` sends next. `dtypes` are the framework's types.
pub fn recv_header<T: Copy>(
    comm: &impl Communicator,
    (peer, tag): (usize, u32),
    dtypes: &[(T, ElementType)],
) -> Result<(T, Vec<usize>)> {
    let header: Vec<u64> = comm.recv_vec(peer, tag)?;
    let (kind, problem) = match header[..] {
        [MAGIC] => (ErrorKind::Unsupported, "could not send its tensor"),
        [MAGIC, code, ref dims @ ..] => {
            match dtypes.iter().find(|it| it.1.code().map(u64::from) == Some(code)) {
                Some(&(dtype, element)) => {
                    let dims = Vec::from_iter(dims.iter().map(|&dim| dim as usize));
                    return check_size(element, &dims).map(|()| (dtype, dims));
                }
                None => (ErrorKind::Unsupported, "sent a type of tensor that this framework lacks"),
            }
        }
        _ => (ErrorKind::Mismatch, "sent something other than a tensor"),
    };
    let sender = comm.members()[peer];
    Err(Error::new(kind, format!("rank {sender} {problem}")).with_ranks([sender]))
}
