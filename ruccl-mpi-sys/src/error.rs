//! Why a call failed.

use crate::sys::MPI_ERR_ARG;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Error {
    /// What the call returns under `MPI_ERRORS_RETURN`. An error without a class always ends the job.
    pub(crate) class: Option<u32>,
    pub(crate) text: String,
}

impl Error {
    pub(crate) fn of_class(class: u32, problem: impl Into<String>) -> Self {
        Self { class: Some(class), text: problem.into() }
    }
}

/// The error for an argument that the standard forbids.
pub(crate) fn invalid(problem: impl Into<String>) -> Error {
    Error::of_class(MPI_ERR_ARG, problem)
}

/// An error that a real MPI would not return, so that no program can be expecting it.
pub(crate) fn mistake(problem: impl Into<String>) -> Error {
    Error { class: None, text: problem.into() }
}
