//! Values as bytes, and frames on a socket.

use std::io::{self, Read};

use super::Bytes;

/// A value that a rank and the checker can send each other. Both come from one version of ruccl.
pub trait Wire: Sized {
    /// Appends the value to `bytes`.
    fn put(&self, bytes: &mut Vec<u8>);

    /// Reads a value from the start of `bytes`, and advances `bytes` past it.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

/// Appends a frame that holds `value`. Its `number` pairs a question with its answer, and is otherwise 0.
pub fn put_frame(bytes: &mut Vec<u8>, number: usize, value: &impl Wire) {
    let start = bytes.len();
    (0usize, number).put(bytes);
    value.put(bytes);
    let len = (bytes.len() - start - 2 * WORD) as u64;
    bytes[start..][..WORD].copy_from_slice(&len.to_le_bytes());
}

/// Returns the number and the contents of the next frame.
pub fn read_frame(socket: &mut impl Read) -> io::Result<(usize, Vec<u8>)> {
    let mut header = [0; 2 * WORD];
    socket.read_exact(&mut header)?;
    let (len, number) =
        <(usize, usize)>::take(&mut &header[..]).ok_or(io::ErrorKind::InvalidData)?;
    let mut contents = vec![0; len];
    socket.read_exact(&mut contents).map(|()| (number, contents))
}

const WORD: usize = size_of::<u64>();

impl Wire for () {
    fn put(&self, _: &mut Vec<u8>) {}

    fn take(_: &mut &[u8]) -> Option<Self> {
        Some(())
    }
}

impl Wire for usize {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(&(*self as u64).to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (word, rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        u64::from_le_bytes(*word).try_into().ok()
    }
}

impl Wire for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off_first().map(|&byte| byte != 0)
    }
}

fn put_slice(slice: &[u8], bytes: &mut Vec<u8>) {
    slice.len().put(bytes);
    bytes.extend_from_slice(slice);
}

fn take_slice<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::take(bytes)?;
    bytes.split_off(..len)
}

impl Wire for String {
    fn put(&self, bytes: &mut Vec<u8>) {
        put_slice(self.as_bytes(), bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        str::from_utf8(take_slice(bytes)?).ok().map(str::to_owned)
    }
}

impl Wire for Bytes {
    fn put(&self, bytes: &mut Vec<u8>) {
        put_slice(self, bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_slice(bytes).map(Self::from)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.len().put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_some().put(bytes);
        self.iter().for_each(|value| value.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.put(bytes);
        self.1.put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

/// Defines structs that are [`Wire`].
macro_rules! structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Debug)]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }

        impl Wire for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?),* })
            }
        }
    )*};
}

/// Defines enums that are [`Wire`].
macro_rules! enums {
    ($($(#[$meta:meta])* enum $name:ident {
        $($(#[$doc:meta])* $variant:ident $({ $($field:ident: $type:ty),* $(,)? })?,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Debug)]
        pub enum $name { $($(#[$doc])* $variant $({ $($field: $type),* })?),* }

        const _: () = {
            enum Tag { $($variant),* }

            impl Wire for $name {
                fn put(&self, bytes: &mut Vec<u8>) {
                    match self {$(
                        Self::$variant $({ $($field),* })? => {
                            bytes.push(Tag::$variant as u8);
                            $($($field.put(bytes);)*)?
                        }
                    )*}
                }

                fn take(bytes: &mut &[u8]) -> Option<Self> {
                    Some(match *bytes.split_off_first()? {
                        $(tag if tag == Tag::$variant as u8 => {
                            Self::$variant $({ $($field: Wire::take(bytes)?),* })?
                        })*
                        _ => return None,
                    })
                }
            }
        };
    )*};
}

pub(super) use {enums, structs};
