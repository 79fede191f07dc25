//! The types that buffers hold.

use std::any::{TypeId, type_name};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use half::{bf16, f16};

use crate::{Error, ErrorKind, Result, names};

/// A type that can be an element of a buffer.
///
/// The elements are the floats (including [`f16`](struct@f16) and [`bf16`]), the integers of up to
/// 64 bits, `bool`, and your own [`Plain`] types. The feature `num-complex` adds `Complex32` and
/// `Complex64`, and `float8` adds `F8E4M3` and `F8E5M2`.
///
/// Ranks compare types, not just sizes: `usize` does not match `u64`, nor one struct another.
///
/// The trait is sealed; implement [`Plain`] instead.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an element of a ruccl buffer",
    label = "not a number, a `bool` or a `Plain` struct",
    note = "for a struct of numbers, write `#[derive(Clone, Copy, Debug, Default, PartialEq, \
            bytemuck::Pod, bytemuck::Zeroable)] #[repr(C)]` on it, and `impl Plain for MyStruct {{}}`",
    note = "flatten nested vectors and arrays into one, and send text as `text.as_bytes()`",
    note = "complex and 8-bit floats need ruccl's features `num-complex` and `float8`"
)]
pub trait Element:
    NoUninit + CheckedBitPattern + Zeroable + Default + PartialEq + fmt::Debug + Send + Sync + Sealed
{
    /// The run-time description of this type.
    const TYPE: ElementType;
}

/// Makes a type of your own an [`Element`].
///
/// Values are sent as their bytes, and ranks compare the type's name and size. No built-in operator
/// applies, so reduce such a type with a closure, as in
/// [`all_reduce_with`](crate::Communicator::all_reduce_with).
///
/// ```
/// use ruccl_core::{Communicator, Plain, Result};
///
/// #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
/// impl Plain for Particle {}
///
/// fn everyones(comm: &impl Communicator, own: &[Particle]) -> Result<Vec<Particle>> {
///     Ok(comm.all_gather_vec(own)?.concat())
/// }
/// ```
pub trait Plain: Pod + Default + PartialEq + fmt::Debug + Send + Sync {}

mod private {
    pub trait Sealed {}
}
use private::Sealed;

#[diagnostic::do_not_recommend]
impl<T: Plain> Sealed for T {}

#[diagnostic::do_not_recommend]
impl<T: Plain> Element for T {
    const TYPE: ElementType = {
        assert!(size_of::<T>() > 0, "a `Plain` type needs at least one byte");
        ElementType::Plain(PlainType(&Facts {
            size: size_of::<T>(),
            name: type_name::<T>,
            id: TypeId::of::<T>,
        }))
    };
}

/// The run-time description of a [`Plain`] type.
#[derive(Clone, Copy)]
pub struct PlainType(&'static Facts);

struct Facts {
    size: usize,
    name: fn() -> &'static str,
    id: fn() -> TypeId,
}

impl PlainType {
    /// A hash of its `TypeId`, which tells it from the other types of this process.
    #[doc(hidden)]
    #[inline]
    pub fn fingerprint(self) -> u64 {
        /// A `TypeId` is a hash already, so its words only need folding.
        struct Fold(u64);
        impl Hasher for Fold {
            fn finish(&self) -> u64 {
                self.0
            }

            fn write(&mut self, bytes: &[u8]) {
                bytes.iter().for_each(|&byte| self.0 = self.0.rotate_left(8) ^ u64::from(byte));
            }
        }
        let mut fold = Fold(0);
        (self.0.id)().hash(&mut fold);
        fold.finish()
    }
}

impl PartialEq for PlainType {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0) || (self.0.id)() == (other.0.id)()
    }
}

impl Eq for PlainType {}

/// Hashes the name and size, since the `TypeId` could differ in another process.
impl Hash for PlainType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ((self.0.name)(), self.0.size).hash(state);
    }
}

impl fmt::Debug for PlainType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", (self.0.name)(), self.0.size)
    }
}

macro_rules! elements {
    (
        basic: $($basic:ident $rust:ident),*;
        others: $($(#[$doc:meta])* $other:ident $name:literal $size:expr,)*
    ) => {
        /// The run-time description of an [`Element`] type. It prints as the Rust name, and
        /// built-in types parse from that name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $basic,)*
            $($(#[$doc])* $other,)*
            /// One of the program's own types.
            Plain(PlainType),
        }

        enum Code { $($basic,)* $($other,)* }

        impl ElementType {
            /// The basic types, which every engine supports. Other types reach an engine as their
            /// [basic](Self::basic) type.
            pub const ALL: &[Self] = &[$(Self::$basic),*];

            const BUILT_IN: &[Self] = &[$(Self::$basic,)* $(Self::$other),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                // A table is faster than the jump that a `match` with a load in one arm becomes.
                const SIZES: &[usize] = &[$(size_of::<$rust>(),)* $($size),*];
                match (self, self.code()) {
                    (Self::Plain(plain), _) => plain.0.size,
                    (_, Some(code)) => SIZES[code as usize],
                    (_, None) => unreachable!(),
                }
            }

            /// A number that identifies a built-in type. A [`Plain`] type has none.
            #[inline]
            pub const fn code(self) -> Option<u8> {
                match self {
                    $(Self::$basic => Some(Code::$basic as u8),)*
                    $(Self::$other => Some(Code::$other as u8),)*
                    Self::Plain(_) => None,
                }
            }

            /// The built-in type that has this [`code`](Self::code).
            pub fn from_code(code: u8) -> Option<Self> {
                Self::BUILT_IN.get(usize::from(code)).copied()
            }

            /// Whether this is one of [`ALL`](Self::ALL).
            #[inline]
            pub const fn is_basic(self) -> bool {
                matches!(self, $(Self::$basic)|*)
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$basic => stringify!($rust),)*
                    $(Self::$other => $name,)*
                    Self::Plain(plain) => (plain.0.name)(),
                })
            }
        }

        implement!($($basic $rust),*);
    };
}

macro_rules! implement {
    ($($variant:ident $rust:ty),*) => {$(
        impl Sealed for $rust {}
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$variant;
        }
        crate::buffer::scalar_buffer!($rust);
    )*};
}

elements! {
    basic:
    F32 f32, F64 f64, F16 f16, Bf16 bf16,
    I8 i8, I16 i16, I32 i32, I64 i64,
    U8 u8, U16 u16, U32 u32, U64 u64,
    Bool bool;
    others:
    /// `isize`
    Isize "isize" size_of::<isize>(),
    /// `usize`
    Usize "usize" size_of::<usize>(),
    /// num-complex's `Complex<f32>`
    Complex32 "Complex32" 8,
    /// num-complex's `Complex<f64>`
    Complex64 "Complex64" 16,
    /// float8's `F8E4M3`
    F8E4M3 "F8E4M3" 1,
    /// float8's `F8E5M2`
    F8E5M2 "F8E5M2" 1,
}

implement!(Isize isize, Usize usize);
#[cfg(feature = "num-complex")]
implement!(Complex32 num_complex::Complex32, Complex64 num_complex::Complex64);
#[cfg(feature = "float8")]
implement!(F8E4M3 float8::F8E4M3, F8E5M2 float8::F8E5M2);

impl ElementType {
    /// Whether this is a real floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// The basic type in which this type is copied: an integer of the same size, the float of a
    /// complex number's parts, or bytes.
    #[inline]
    pub const fn basic(self) -> Self {
        match self {
            Self::Isize if isize::BITS == 64 => Self::I64,
            Self::Usize if usize::BITS == 64 => Self::U64,
            Self::Isize => Self::I32,
            Self::Usize => Self::U32,
            Self::Complex32 => Self::F32,
            Self::Complex64 => Self::F64,
            Self::F8E4M3 | Self::F8E5M2 | Self::Plain(_) => Self::U8,
            basic => basic,
        }
    }

    /// The size of `len` elements in bytes, or an error if no buffer could be that large.
    pub fn bytes(self, len: usize) -> Result<usize> {
        len.checked_mul(self.size()).filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(
            || {
                let problem = format!("{len} elements of {self} are more than a buffer can hold");
                Error::new(ErrorKind::TooLarge, problem)
            },
        )
    }
}

const _: () = assert!(ElementType::Usize.basic().size() == size_of::<usize>());

impl FromStr for ElementType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        names::parse("element type", text, Self::BUILT_IN)
    }
}
