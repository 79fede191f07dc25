//! The predefined datatypes.

use std::ffi::{c_char, c_int, c_long, c_longlong, c_short};

/// A type that is not made of others.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Basic {
    /// Its handle in the standard ABI.
    pub(super) number: usize,
    pub(crate) name: &'static str,
    pub(crate) size: usize,
    pub(super) alignment: usize,
    pub(crate) class: Class,
}

/// What decides which operators a type has. A number has the name of its element type in ruccl.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Integer(&'static str),
    Float(&'static str),
    Complex(&'static str),
    Logical,
    Byte,
    /// `long double`, for which Rust has no arithmetic.
    Extended,
    /// `MPI_PACKED`, which matches any type.
    Packed,
    WideCharacter,
}

impl Basic {
    const fn of<T>(number: usize, name: &'static str, class: Class) -> Self {
        Self { number, name, size: size_of::<T>(), alignment: align_of::<T>(), class }
    }

    const fn integer<T>(number: usize, name: &'static str, is_signed: bool) -> Self {
        let elements =
            if is_signed { ["i8", "i16", "i32", "i64"] } else { ["u8", "u16", "u32", "u64"] };
        Self::of::<T>(number, name, Class::Integer(elements[size_of::<T>().ilog2() as usize]))
    }
}

#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
type LongDouble = f64;
#[cfg(not(all(target_os = "macos", target_arch = "aarch64")))]
type LongDouble = u128;

pub(super) static BASICS: [Basic; 36] = [
    Basic::integer::<isize>(0x201, "MPI_AINT", true),
    Basic::integer::<i64>(0x202, "MPI_COUNT", true),
    Basic::integer::<i64>(0x203, "MPI_OFFSET", true),
    Basic::of::<u8>(0x207, "MPI_PACKED", Class::Packed),
    Basic::integer::<c_short>(0x208, "MPI_SHORT", true),
    Basic::integer::<c_int>(0x209, "MPI_INT", true),
    Basic::integer::<c_long>(0x20a, "MPI_LONG", true),
    Basic::integer::<c_longlong>(0x20b, "MPI_LONG_LONG", true),
    Basic::integer::<c_short>(0x20c, "MPI_UNSIGNED_SHORT", false),
    Basic::integer::<c_int>(0x20d, "MPI_UNSIGNED", false),
    Basic::integer::<c_long>(0x20e, "MPI_UNSIGNED_LONG", false),
    Basic::integer::<c_longlong>(0x20f, "MPI_UNSIGNED_LONG_LONG", false),
    Basic::of::<f32>(0x210, "MPI_FLOAT", Class::Float("f32")),
    Basic::of::<[f32; 2]>(0x212, "MPI_C_FLOAT_COMPLEX", Class::Complex("Complex32")),
    Basic::of::<[f32; 2]>(0x213, "MPI_CXX_FLOAT_COMPLEX", Class::Complex("Complex32")),
    Basic::of::<f64>(0x214, "MPI_DOUBLE", Class::Float("f64")),
    Basic::of::<[f64; 2]>(0x216, "MPI_C_DOUBLE_COMPLEX", Class::Complex("Complex64")),
    Basic::of::<[f64; 2]>(0x217, "MPI_CXX_DOUBLE_COMPLEX", Class::Complex("Complex64")),
    Basic::of::<LongDouble>(0x220, "MPI_LONG_DOUBLE", Class::Extended),
    Basic::of::<[LongDouble; 2]>(0x224, "MPI_C_LONG_DOUBLE_COMPLEX", Class::Extended),
    Basic::of::<[LongDouble; 2]>(0x225, "MPI_CXX_LONG_DOUBLE_COMPLEX", Class::Extended),
    Basic::of::<bool>(0x238, "MPI_C_BOOL", Class::Logical),
    Basic::of::<bool>(0x239, "MPI_CXX_BOOL", Class::Logical),
    Basic::of::<u32>(0x23c, "MPI_WCHAR", Class::WideCharacter),
    Basic::integer::<i8>(0x240, "MPI_INT8_T", true),
    Basic::integer::<u8>(0x241, "MPI_UINT8_T", false),
    // The standard gives it no operators, but the implementations do.
    Basic::integer::<c_char>(0x243, "MPI_CHAR", c_char::MIN != 0),
    Basic::integer::<i8>(0x244, "MPI_SIGNED_CHAR", true),
    Basic::integer::<u8>(0x245, "MPI_UNSIGNED_CHAR", false),
    Basic::of::<u8>(0x247, "MPI_BYTE", Class::Byte),
    Basic::integer::<i16>(0x248, "MPI_INT16_T", true),
    Basic::integer::<u16>(0x249, "MPI_UINT16_T", false),
    Basic::integer::<i32>(0x250, "MPI_INT32_T", true),
    Basic::integer::<u32>(0x251, "MPI_UINT32_T", false),
    Basic::integer::<i64>(0x258, "MPI_INT64_T", true),
    Basic::integer::<u64>(0x259, "MPI_UINT64_T", false),
];

/// The types of `MPI_MINLOC` and `MPI_MAXLOC`: a value of the type named last, and then an `int`.
pub(super) const PAIRS: [(usize, &str, &str); 6] = [
    (0x228, "MPI_FLOAT_INT", "MPI_FLOAT"),
    (0x229, "MPI_DOUBLE_INT", "MPI_DOUBLE"),
    (0x22a, "MPI_LONG_INT", "MPI_LONG"),
    (0x22b, "MPI_2INT", "MPI_INT"),
    (0x22c, "MPI_SHORT_INT", "MPI_SHORT"),
    (0x22d, "MPI_LONG_DOUBLE_INT", "MPI_LONG_DOUBLE"),
];

pub(super) fn named(name: &str) -> &'static Basic {
    BASICS.iter().find(|basic| basic.name == name).expect("it is in the table")
}
