//! The types that buffers hold.

use std::fmt;
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use half::{bf16, f16};

use crate::{Error, ErrorKind, Result, names};

/// A type that collectives can move and reduce: the floats (with [`f16`](struct@f16) and
/// [`bf16`]), the integers of 8 to 64 bits, and `bool`.
///
/// The trait is sealed.
pub trait Element:
    NoUninit + CheckedBitPattern + Zeroable + Default + PartialEq + fmt::Debug + Send + Sync + Sealed
{
    /// This type as a value.
    const TYPE: ElementType;
}

mod private {
    pub trait Sealed {}
}
use private::Sealed;

macro_rules! elements {
    ($($variant:ident $rust:ident),*) => {
        /// An [`Element`] type as a value. It prints and parses as its Rust name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        impl ElementType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($rust),)*
                })
            }
        }

        $(
            impl Sealed for $rust {}
            impl Element for $rust {
                const TYPE: ElementType = ElementType::$variant;
            }
        )*
    };
}

elements!(
    F32 f32, F64 f64, F16 f16, Bf16 bf16,
    I8 i8, I16 i16, I32 i32, I64 i64,
    U8 u8, U16 u16, U32 u32, U64 u64,
    Bool bool
);

impl ElementType {
    /// Whether this is one of the four floating-point types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16)
    }

    /// The size of `len` elements in bytes, or an error if no buffer could be that large.
    pub fn bytes(self, len: usize) -> Result<usize> {
        len.checked_mul(self.size()).filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(
            || {
                Error::new(
                    ErrorKind::TooLarge,
                    format!("{len} elements of {self} are more than a buffer can hold"),
                )
            },
        )
    }
}

impl FromStr for ElementType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        names::parse("element type", text, Self::ALL)
    }
}

/// `len` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let bytes = T::TYPE.bytes(len)?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(bytes))
}
