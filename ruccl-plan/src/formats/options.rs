//! What a caller can ask of a reader or a writer.

use std::fmt;
use std::str::FromStr;

use ruccl_core::Collective;

use super::FormatError;

/// How to read a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// What the plan must compute, whatever the file says.
    pub collective: Option<Collective>,
    /// A runtime that must be able to load and finish the plan. Only MSCCL XML has one.
    pub runtime: Option<Runtime>,
    /// Whether to mend a header that contradicts a right schedule, with a warning.
    pub repair: bool,
}

impl ReadOptions {
    /// Checks the result against `collective`, whatever the file says.
    #[must_use]
    pub fn with_collective(self, collective: Collective) -> Self {
        Self { collective: Some(collective), ..self }
    }

    /// Also checks the limits and the finite buffers of `runtime`.
    #[must_use]
    pub fn with_runtime(self, runtime: Runtime) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Mends a header that contradicts a right schedule.
    #[must_use]
    pub fn with_repair(self) -> Self {
        Self { repair: true, ..self }
    }
}

/// How to write a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// A runtime that must be able to load and finish the plan. Only MSCCL XML has one.
    pub runtime: Option<Runtime>,
}

impl WriteOptions {
    /// Writes for `runtime`, and fails if the plan passes its limits.
    #[must_use]
    pub fn with_runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }
}

/// A GPU runtime that loads MSCCL XML. It prints and parses as `msccl` or `rccl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// Microsoft's MSCCL, as of September 2023.
    Msccl,
    /// AMD's RCCL, as of October 2024.
    Rccl,
}

impl Runtime {
    pub(crate) const ALL: [Self; 2] = [Self::Msccl, Self::Rccl];
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Msccl => "msccl",
            Self::Rccl => "rccl",
        })
    }
}

impl FromStr for Runtime {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let found = Self::ALL.into_iter().find(|name| text.eq_ignore_ascii_case(&name.to_string()));
        found.ok_or_else(|| {
            FormatError::unsupported(format!("unknown runtime {text:?}; choose from msccl, rccl"))
        })
    }
}
