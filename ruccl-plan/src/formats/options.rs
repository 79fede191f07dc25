//! What a caller can ask of a reader or a writer.

use std::fmt;
use std::str::FromStr;

use ruccl_core::Collective;

use super::{Format, FormatError, FormatErrorKind};

/// How to read a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// What the plan must compute, whatever the file says.
    pub collective: Option<Collective>,
    /// A runtime that must be able to load and finish the plan. It must be one for this format.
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
    /// A runtime that must be able to load and finish the plan. It must be one for this format.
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

/// A GPU runtime that loads plans. It prints and parses as `msccl`, `rccl`, `msccl-executor` or
/// `mscclpp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// Microsoft's MSCCL, as of September 2023.
    Msccl,
    /// AMD's RCCL, as of October 2024. From ROCm 7.13 it loads no XML.
    Rccl,
    /// Azure's msccl-executor-nccl, as of December 2024.
    MscclExecutor,
    /// MSCCL++, as of August 2026. It loads its own JSON, and the others load XML.
    Mscclpp,
}

impl Runtime {
    const ALL: [Self; 4] = [Self::Msccl, Self::Rccl, Self::MscclExecutor, Self::Mscclpp];

    pub(super) fn format(self) -> Format {
        if self == Self::Mscclpp { Format::MscclppJson } else { Format::MscclXml }
    }

    /// The warning for a runtime whose current versions load no plans.
    pub(super) fn versions_warning(self) -> Option<String> {
        let warning = "RCCL loads XML in ROCm 5.5 to 7.2; from ROCm 7.13 it has no MSCCL, and ignores the file";
        (self == Self::Rccl).then(|| warning.to_owned())
    }

    pub(super) fn cannot_run(self, reason: impl fmt::Display) -> FormatError {
        FormatError::new(FormatErrorKind::RuntimeLimit, format!("{self} cannot run this: {reason}"))
    }

    /// Fails if it has objections to a plan.
    pub(super) fn require(self, objections: &[String]) -> Result<(), FormatError> {
        if objections.is_empty() { Ok(()) } else { Err(self.cannot_run(objections.join("; "))) }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Msccl => "msccl",
            Self::Rccl => "rccl",
            Self::MscclExecutor => "msccl-executor",
            Self::Mscclpp => "mscclpp",
        })
    }
}

impl FromStr for Runtime {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let name = match &*text.to_ascii_lowercase() {
            "msccl-executor-nccl" => Self::MscclExecutor.to_string(),
            name => name.replace("++", "pp"),
        };
        Self::ALL.into_iter().find(|runtime| runtime.to_string() == name).ok_or_else(|| {
            let names = Self::ALL.map(|runtime| runtime.to_string()).join(", ");
            FormatError::unsupported(format!("unknown runtime {text:?}; choose from {names}"))
        })
    }
}
