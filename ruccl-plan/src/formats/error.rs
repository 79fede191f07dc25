//! Errors from reading and writing files.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use ruccl_core::{Error, ErrorKind};

use crate::{PlanError, TopologyError};

/// Why a plan file cannot be read or written, or why the plan in it is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FormatError {
    kind: FormatErrorKind,
    message: String,
    path: Option<PathBuf>,
    position: Option<(usize, usize)>,
}

/// The kinds of [`FormatError`]. Each prints as a short name, such as `wrong-result`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FormatErrorKind {
    /// The operating system could not read or write the file.
    Io,
    /// The file breaks the rules of its encoding or format.
    Malformed,
    /// The format is unknown, cannot store this plan, or does not support one of the options.
    Unsupported,
    /// The file or its plan exceeds one of the [`limits`](crate::limits), or memory ran out.
    TooLarge,
    /// The plan contradicts itself, or names something that does not exist.
    Invalid,
    /// Two accesses to a chunk are unordered, and at least one is a write.
    Race,
    /// Some thread blocks can never finish.
    Deadlock,
    /// A message or signal is never received or never sent, or its two ends disagree on the length.
    Unmatched,
    /// An output ends with the wrong value, or a chunk is read before it has one.
    WrongResult,
    /// The plan is correct, but the requested runtime cannot load or finish it.
    RuntimeLimit,
    /// The output path holds a file of another kind, which was not replaced.
    Occupied,
}

impl FormatErrorKind {
    /// Whether the error is in the plan itself, rather than in reading or writing the file.
    pub fn is_wrong_plan(self) -> bool {
        !matches!(
            self,
            Self::Io | Self::Malformed | Self::Unsupported | Self::TooLarge | Self::Occupied
        )
    }
}

impl fmt::Display for FormatErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Io => "io",
            Self::Malformed => "malformed",
            Self::Unsupported => "unsupported",
            Self::TooLarge => "too-large",
            Self::Invalid => "invalid",
            Self::Race => "race",
            Self::Deadlock => "deadlock",
            Self::Unmatched => "unmatched",
            Self::WrongResult => "wrong-result",
            Self::RuntimeLimit => "runtime-limit",
            Self::Occupied => "occupied",
        })
    }
}

impl FormatError {
    /// The kind of error.
    pub fn kind(&self) -> FormatErrorKind {
        self.kind
    }

    /// The error message, without the file name or position.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The file, if the error came from one.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The line and column of the error, each counted from 1.
    pub fn position(&self) -> Option<(usize, usize)> {
        self.position
    }

    pub(crate) fn new(kind: FormatErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), path: None, position: None }
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(FormatErrorKind::Malformed, message)
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(FormatErrorKind::Unsupported, message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(FormatErrorKind::Invalid, message)
    }

    /// Adds a remark that helps to understand the fault.
    pub(crate) fn noting(self, remark: impl fmt::Display) -> Self {
        Self { message: format!("{} ({remark})", self.message), ..self }
    }

    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }

    /// Places the fault at byte `offset` of `text`.
    pub(crate) fn at(self, text: &str, offset: usize) -> Self {
        let before = String::from_utf8_lossy(&text.as_bytes()[..offset.min(text.len())]);
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Self { position: Some((before.matches('\n').count() + 1, column)), ..self }
    }
}

impl fmt::Display for FormatError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        if let Some((line, column)) = self.position {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for FormatError {}

impl From<PlanError> for FormatError {
    fn from(error: PlanError) -> Self {
        let kind = match error {
            PlanError::Unsupported(_) => FormatErrorKind::Unsupported,
            PlanError::TooLarge { .. } | PlanError::OutOfMemory => FormatErrorKind::TooLarge,
            PlanError::Invalid(_) | PlanError::OutOfBounds { .. } => FormatErrorKind::Invalid,
            PlanError::WriteConflict { .. } => FormatErrorKind::Race,
            PlanError::ReadBeforeWrite { .. } | PlanError::WrongResult { .. } => {
                FormatErrorKind::WrongResult
            }
        };
        Self::new(kind, error.to_string())
    }
}

/// An invalid topology counts as a malformed file, not as a wrong plan.
impl From<TopologyError> for FormatError {
    fn from(error: TopologyError) -> Self {
        Self::malformed(error.to_string())
    }
}

impl From<io::Error> for FormatError {
    fn from(error: io::Error) -> Self {
        Self::new(FormatErrorKind::Io, error.to_string())
    }
}

impl From<serde_json::Error> for FormatError {
    fn from(error: serde_json::Error) -> Self {
        let (line, column) = (error.line(), error.column());
        let message = error.to_string();
        let suffix = format!(" at line {line} column {column}");
        Self {
            position: (line > 0).then_some((line, column.max(1))),
            ..Self::malformed(message.strip_suffix(&suffix).unwrap_or(&message))
        }
    }
}

impl From<FormatError> for Error {
    fn from(error: FormatError) -> Self {
        let kind = match error.kind {
            FormatErrorKind::TooLarge => ErrorKind::TooLarge,
            _ => ErrorKind::Plan,
        };
        Self::new(kind, error.to_string())
    }
}
