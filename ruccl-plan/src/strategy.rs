//! The families of built-in algorithms.

use std::fmt;
use std::str::FromStr;

use ruccl_core::{Error, ErrorKind, Result};

/// The family of algorithms that calls use. Its text form is its name in lower case.
///
/// The direct algorithm runs instead of the chosen strategy in these cases, and the call's
/// statistics say so:
///
/// - scans;
/// - integer means, complex products, and reductions of 8-bit floats;
/// - the hierarchical strategy on a group whose nodes differ in size;
/// - plans that would exceed the [limits](crate::limits).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The best matching plan in the registry, if there is one, and otherwise the direct algorithm.
    #[default]
    Auto,
    /// One step that reduces in rank order, rounding `f16` and `bf16` only once. The same inputs
    /// always give bitwise identical results.
    Direct,
    /// Each rank sends only to the next; see [`ring`](crate::algorithms::ring).
    Ring,
    /// Separate phases within nodes and across nodes; see
    /// [`hierarchical`](crate::algorithms::hierarchical).
    Hierarchical,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] = &[Self::Auto, Self::Direct, Self::Ring, Self::Hierarchical];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|strategy| strategy.to_string() == text).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            let problem = format!("unknown strategy {text:?}; choose from {}", names.join(", "));
            Error::new(ErrorKind::InvalidArgument, problem)
        })
    }
}
