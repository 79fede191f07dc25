//! Summaries and errors as bytes, for a back end whose ranks are in other processes.

use super::Summary;
use crate::{Error, ErrorKind, ReduceOp, Result};

/// A value that can be sent to another process as bytes.
///
/// Values can follow each other in one buffer. The bytes are the same on every platform, but only
/// the same version of ruccl can read them. An error keeps its kind, ranks and report, and loses
/// its `source`.
///
/// ```
/// use ruccl_core::backend::Encode;
/// use ruccl_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Aborted, "the loss is NaN").with_ranks([4]);
/// let bytes = (7u64, error.clone()).to_bytes();
/// assert_eq!(<(u64, Error)>::decode(&mut &bytes[..])?, (7, error));
/// assert!(<(u64, Error)>::decode(&mut &bytes[..9]).is_err());
/// # Ok::<(), Error>(())
/// ```
pub trait Encode: Sized {
    /// Appends the value to `bytes`.
    fn encode(&self, bytes: &mut Vec<u8>);

    /// Reads a value from the start of `bytes`, and advances `bytes` past it. Bytes that `encode` did not
    /// write give an error of kind [`Device`](ErrorKind::Device), as a transport's failures do.
    fn decode(bytes: &mut &[u8]) -> Result<Self>;

    /// Encodes the value into a new buffer.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }
}

fn corrupt(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("cannot decode what a peer sent: {problem}"))
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    let left = bytes.len();
    bytes.split_off(..len).ok_or_else(|| corrupt(format!("{len} bytes are due, and {left} left")))
}

impl Encode for u64 {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        take(bytes, size_of::<Self>()).map(|word| Self::from_le(bytemuck::pod_read_unaligned(word)))
    }
}

impl Encode for usize {
    fn encode(&self, bytes: &mut Vec<u8>) {
        (*self as u64).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let word = u64::decode(bytes)?;
        word.try_into().map_err(|_| corrupt(format!("{word} is too large for this machine")))
    }
}

impl Encode for String {
    fn encode(&self, bytes: &mut Vec<u8>) {
        self.len().encode(bytes);
        bytes.extend(self.as_bytes());
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let len = usize::decode(bytes)?;
        str::from_utf8(take(bytes, len)?).map(str::to_owned).map_err(corrupt)
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, bytes: &mut Vec<u8>) {
        self.len().encode(bytes);
        self.iter().for_each(|item| item.encode(bytes));
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        (0..u64::decode(bytes)?).map(|_| T::decode(bytes)).collect()
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.is_some().into());
        self.iter().for_each(|value| value.encode(bytes));
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        one_of(bytes, &[false, true])?.then(|| T::decode(bytes)).transpose()
    }
}

impl<A: Encode, B: Encode> Encode for (A, B) {
    fn encode(&self, bytes: &mut Vec<u8>) {
        self.0.encode(bytes);
        self.1.encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        Ok((A::decode(bytes)?, B::decode(bytes)?))
    }
}

/// Reads one byte as a position in `all`.
fn one_of<T: Copy>(bytes: &mut &[u8], all: &[T]) -> Result<T> {
    let code = take(bytes, 1)?[0];
    let unknown = || corrupt(format!("{code} is no {}", std::any::type_name::<T>()));
    all.get(usize::from(code)).copied().ok_or_else(unknown)
}

impl Encode for ReduceOp {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(*self as u8);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        one_of(bytes, Self::ALL)
    }
}

impl Encode for Error {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.kind() as u8);
        (self.to_string(), self.ranks().to_vec()).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let kind = one_of(bytes, ErrorKind::ALL)?;
        let (report, ranks) = <(String, Vec<usize>)>::decode(bytes)?;
        Ok(Self::new(kind, report).with_ranks(ranks))
    }
}

macro_rules! summary_fields {
    ($($field:ident),*) => {
        impl Encode for Summary {
            fn encode(&self, bytes: &mut Vec<u8>) {
                $(self.$field.encode(bytes);)*
            }

            fn decode(bytes: &mut &[u8]) -> Result<Self> {
                Ok(Self { $($field: Encode::decode(bytes)?),* })
            }
        }
    };
}

summary_fields!(text, terms, len, send, recv, refusal);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Collective;
    use crate::backend::{Call, Form};

    fn summary(refusal: Option<Error>) -> Summary {
        let form = Form::new("reduce × 2\n", Collective::Reduce { root: 3 }).op(ReduceOp::BitXor);
        let mut call = Call::new(form.pairwise(&[0, usize::MAX], &[7]));
        call.refusal = refusal;
        Summary::from(&call)
    }

    #[test]
    fn summaries_come_back_as_they_were_with_every_kind_of_refusal() {
        let refusals = ErrorKind::ALL.iter().map(|&kind| Error::new(kind, "no").with_ranks([2, 5]));
        let summaries: Vec<_> = refusals.map(Some).chain([None]).map(summary).collect();
        assert_eq!(Vec::decode(&mut &summaries.to_bytes()[..]), Ok(summaries));
    }

    #[test]
    fn cut_or_damaged_bytes_are_an_error_or_another_value_and_never_a_panic() {
        let whole = summary(Some(Error::other("no")));
        let bytes = whole.to_bytes();
        for at in 0..bytes.len() {
            assert_eq!(Summary::decode(&mut &bytes[..at]).unwrap_err().kind(), ErrorKind::Device);
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x80;
            assert_ne!(Summary::decode(&mut &damaged[..]).as_ref(), Ok(&whole));
        }
    }
}
