//! The operators that reductions apply.

use std::fmt;
use std::str::FromStr;

use crate::kernel::Fp8;
use crate::{ElementType, Error, ErrorKind, Result, bf16, f16, names};

/// How a reduction combines the ranks' elements.
///
/// Integers take every operator, and floats all but the bitwise ones. Complex numbers take `Sum`,
/// `Product` and `Mean`. `bool` takes only the bitwise operators.
///
/// # Order and rounding
///
/// The direct algorithm, which is the default, reduces in rank order. It accumulates `f16` and
/// `bf16` in `f32`, and rounds once. Its result does not depend on length, offset, threads, timing
/// or device. An all-reduce gives the same bits as a reduce-scatter followed by an all-gather.
///
/// Other algorithms are repeatable, but reduce in their own order, and round to the element type at
/// each hop.
///
/// 8-bit floats are accumulated in `f32` and rounded once under every strategy. A finite result
/// that is too large becomes the type's greatest value. `F8E5M2` keeps an infinity. `F8E4M3` has
/// none, and saturates.
///
/// # Example
///
/// ```
/// use ruccl_core::{ElementType, ReduceOp};
///
/// assert!(ReduceOp::BitOr.check(ElementType::Bool).is_ok());
/// assert!(ReduceOp::Sum.check(ElementType::Bool).is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap: 120 + 100 is -36 in `i8`.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least element, or NaN if any is NaN. -0 is less than +0.
    Min,
    /// The greatest element, or NaN if any is NaN. +0 is greater than -0.
    Max,
    /// The sum divided by the number of ranks that contribute to it.
    ///
    /// For integers, the sum is exact and the quotient is rounded toward zero. For floats, the sum
    /// is divided once, at the end. The mean of finite floats is finite: an element whose sum
    /// overflows is summed again from scaled inputs.
    ///
    /// Algorithms other than the direct one keep each partial sum finite by dividing it by a power
    /// of two. That also rounds subnormal numbers, which for `f16` are those below 6.1e-5. On more
    /// than 256 ranks, their rounding can overflow a `bf16` mean that is near `bf16::MAX`.
    Mean,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
}

impl ReduceOp {
    /// Every operator.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Mean,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    /// Checks that the operator applies to elements of this type.
    #[inline]
    pub fn check(self, element: ElementType) -> Result<()> {
        let bitwise = matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor);
        let alternatives = match element {
            ElementType::Bool if !bitwise => "bit-or (any), bit-and (all) or bit-xor",
            ElementType::Complex32 | ElementType::Complex64
                if !matches!(self, Self::Sum | Self::Product | Self::Mean) =>
            {
                "sum, product or mean"
            }
            ElementType::Plain(_) => "an operator of your own, as in `all_reduce_with`",
            _ if bitwise && element.is_float() => "sum, product, min, max or mean",
            _ => return Ok(()),
        };
        Err(self.unsupported(element, alternatives))
    }

    /// The type that can be reduced in place of `element`, with the same result. That is the
    /// [basic](ElementType::basic) type of `element`, except for 8-bit floats and complex products.
    #[inline]
    pub const fn folded_type(self, element: ElementType) -> ElementType {
        match (element, self) {
            (ElementType::F8E4M3 | ElementType::F8E5M2, _) => element,
            (ElementType::Complex32 | ElementType::Complex64, Self::Product) => element,
            _ => element.basic(),
        }
    }

    /// Returns the bytes of the operator's identity element. `element` must support the operator,
    /// which must not be the mean.
    pub(crate) fn identity(self, element: ElementType) -> Vec<u8> {
        use ElementType as E;
        let number = match self {
            Self::Product => 1.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
            Self::BitAnd if element == E::Bool => return vec![1],
            Self::BitAnd => return vec![0xff; element.size()],
            Self::Sum | Self::Mean | Self::BitOr | Self::BitXor => return vec![0; element.size()],
        };
        // A cast to an integer saturates, which gives its extremes.
        macro_rules! cast {
            ($type:ty) => {
                (number as $type).to_ne_bytes().to_vec()
            };
        }
        let mut bytes = match (element, element.basic()) {
            (E::F8E4M3, _) => vec![Fp8::<3>::from_f32(number as f32)],
            (E::F8E5M2, _) => vec![Fp8::<2>::from_f32(number as f32)],
            (_, E::F16) => f16::from_f64(number).to_ne_bytes().to_vec(),
            (_, E::Bf16) => bf16::from_f64(number).to_ne_bytes().to_vec(),
            (_, E::F32) => cast!(f32),
            (_, E::F64) => cast!(f64),
            (_, E::I8) => cast!(i8),
            (_, E::I16) => cast!(i16),
            (_, E::I32) => cast!(i32),
            (_, E::I64) => cast!(i64),
            (_, E::U16) => cast!(u16),
            (_, E::U32) => cast!(u32),
            (_, E::U64) => cast!(u64),
            _ => cast!(u8),
        };
        // An imaginary part is zero.
        bytes.resize(element.size(), 0);
        bytes
    }

    #[cold]
    fn unsupported(self, element: ElementType, alternatives: &str) -> Error {
        Error::new(
            ErrorKind::UnsupportedOperator,
            format!("{element} has no {self}; use {alternatives}"),
        )
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Mean => "mean",
            Self::BitAnd => "bit-and",
            Self::BitOr => "bit-or",
            Self::BitXor => "bit-xor",
        })
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        names::parse("operator", text, Self::ALL)
    }
}
