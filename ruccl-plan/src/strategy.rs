//! The families of built-in algorithms.

use std::fmt;
use std::str::FromStr;

use ruccl_core::{Error, ErrorKind, Result};

/// The family of algorithms that calls use. It prints and parses as its name in lower case.
///
/// Where a strategy cannot serve a call, the direct algorithm does, and the call's statistics say
/// so: for scans, integer means, complex products, reductions of 8-bit floats, groups whose nodes
/// differ in size, and plans beyond the [limits](crate::limits).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The best match in the registry, if one was given, and otherwise direct.
    #[default]
    Auto,
    /// One step, folding in rank order, with `f16` and `bf16` rounded once. The bits of its result
    /// depend on nothing but the inputs.
    Direct,
    /// Each rank sends only to the next; see [`ring`](crate::algorithms::ring).
    Ring,
    /// Inside nodes and across them; see [`hierarchical`](crate::algorithms::hierarchical).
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
