//! Exit statuses and error reporting.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use ruccl_plan::PlanError;
use ruccl_plan::formats::FormatError;

use crate::output::complain;

pub(crate) const HELP: &str = "Exit status: 0 good, 1 a wrong plan, result or program, 2 unreadable, unsupported, unchecked or bad usage.";

/// The exit status of a command that has printed all it has to say, or why it stopped.
pub(crate) type Outcome = Result<Status, Failure>;

/// An exit status. With several files, the highest status counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Status {
    Good = 0,
    /// A plan, a result or a program is wrong.
    Wrong = 1,
    /// Something is unreadable, unsupported or unchecked, or the usage is bad.
    Trouble = 2,
}

impl From<&FormatError> for Status {
    fn from(error: &FormatError) -> Self {
        if error.kind().is_wrong_plan() { Self::Wrong } else { Self::Trouble }
    }
}

/// A message for standard error, and the status to exit with.
#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    pub(crate) fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// A failure with status 2.
    pub(crate) fn trouble(message: impl Display) -> Self {
        Self::new(Status::Trouble, message)
    }

    /// Prints the message, and returns the status.
    pub(crate) fn report(self) -> Status {
        complain("error", self.message);
        self.status
    }
}

impl From<FormatError> for Failure {
    fn from(error: FormatError) -> Self {
        Self::new(Status::from(&error), error)
    }
}

/// Plans that the program makes itself fail only when the arguments ask for the impossible.
impl From<PlanError> for Failure {
    fn from(error: PlanError) -> Self {
        Self::trouble(error)
    }
}

impl From<ruccl_core::Error> for Failure {
    fn from(error: ruccl_core::Error) -> Self {
        Self::trouble(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::trouble(error)
    }
}

pub(crate) fn code(outcome: Outcome) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(Failure::report) as u8)
}
