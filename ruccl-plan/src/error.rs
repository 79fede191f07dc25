//! Errors from building and verifying plans.

use std::fmt;

use ruccl_core::{Error, ErrorKind};

use crate::{Chunk, Origin};

/// The position of a transfer in its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferPosition {
    /// The step, from 0.
    pub step: usize,
    /// The transfer's index within that step.
    pub transfer: usize,
    /// Where the transfer was defined, if known.
    pub origin: Option<Origin>,
}

impl fmt::Display for TransferPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            // A file has steps of its own, and these would only confuse.
            Some(Origin::File(place)) => f.write_str(place),
            Some(origin) => write!(f, "step {} ({origin})", self.step),
            None => write!(f, "step {} (transfer {})", self.step, self.transfer),
        }
    }
}

/// An error from building or verifying a plan.
///
/// Messages show a chunk's value as a sum of inputs: `r2[0]` is chunk 0 of rank 2's input.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The plan's spec, or one of its transfers, is invalid.
    #[error("{0}")]
    Invalid(String),

    /// The algorithm does not exist for this collective or this number of ranks.
    #[error("{0}")]
    Unsupported(String),

    /// The plan exceeds one of the [`limits`](crate::limits).
    #[error("the plan has {found} {what}; the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// The count at the point where the limit was checked. The full count may be higher.
        found: usize,
        /// The most allowed.
        limit: usize,
    },

    /// A transfer names a rank or a chunk that does not exist.
    #[error("{site} uses {chunk}, but there are {ranks} ranks with {len} {} chunks each", chunk.area)]
    #[non_exhaustive]
    OutOfBounds {
        /// The transfer.
        site: TransferPosition,
        /// The last chunk of the range that does not fit.
        chunk: Chunk,
        /// The number of ranks.
        ranks: usize,
        /// The number of chunks in that buffer.
        len: usize,
    },

    /// A transfer reads a chunk that has not been written yet.
    #[error("{site} reads {chunk} before anything is written there")]
    #[non_exhaustive]
    ReadBeforeWrite {
        /// The transfer.
        site: TransferPosition,
        /// The chunk.
        chunk: Chunk,
    },

    /// One step writes a chunk twice.
    #[error("{chunk} is written twice in one step, by {first} and by {second}")]
    #[non_exhaustive]
    WriteConflict {
        /// The chunk.
        chunk: Chunk,
        /// One of the transfers.
        first: Box<TransferPosition>,
        /// The other transfer.
        second: Box<TransferPosition>,
    },

    /// An output ends with the wrong value.
    #[error(
        "{chunk} ends as {found}, expected {expected}: {difference}{}; {wrong_chunks} wrong in all",
        written.as_ref().map(|site| format!("; last written by {site}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    WrongResult {
        /// The first wrong chunk.
        chunk: Chunk,
        /// The transfer that last wrote it, if any did.
        written: Option<Box<TransferPosition>>,
        /// The value that the chunk should hold.
        expected: Box<str>,
        /// The value that the chunk holds.
        found: Box<str>,
        /// The inputs that are missing, counted twice or unexpected.
        difference: Box<str>,
        /// The number of wrong chunks in all outputs.
        wrong_chunks: usize,
    },

    /// The plan is within the limits, but memory ran out while building it, verifying it or
    /// preparing it to run.
    #[error("there is not enough memory for the plan")]
    OutOfMemory,
}

impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        let kind = match error {
            PlanError::TooLarge { .. } => ErrorKind::TooLarge,
            PlanError::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Plan,
        };
        Self::new(kind, error.to_string())
    }
}
