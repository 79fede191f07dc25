//! The operators that reductions apply.

use std::fmt;
use std::str::FromStr;

use crate::{ElementType, Error, ErrorKind, Result, names};

/// How a reduction combines the ranks' elements.
///
/// Numbers take the first five operators; integers and `bool` take the bitwise ones.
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
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least element. NaN wins, and -0 is below +0.
    Min,
    /// The greatest element. NaN wins, and +0 is above -0.
    Max,
    /// The sum divided by the number of ranks in it. For integers the sum is exact and the
    /// quotient is rounded toward zero.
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

    /// Checks that elements of this type have the operator.
    #[inline]
    pub fn check(self, element: ElementType) -> Result<()> {
        let bitwise = matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor);
        let alternatives = match element {
            ElementType::Bool if !bitwise => "bit-or (any), bit-and (all) or bit-xor",
            _ if bitwise && element.is_float() => "sum, product, min, max or mean",
            _ => return Ok(()),
        };
        Err(self.unsupported(element, alternatives))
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
