//! Why a plan is refused.

use std::fmt;

use ruccl_core::{Error, ErrorKind};

use crate::{Chunk, Origin};

/// A transfer's place in its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferPosition {
    /// The step, from 0.
    pub step: usize,
    /// The transfer's index within that step.
    pub transfer: usize,
    /// Where its author wrote it.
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

/// Why a plan is wrong, or cannot be made.
///
/// Values are written as sums of inputs: `r2[0]` is chunk 0 of rank 2's input.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The plan's description, or one transfer, makes no sense.
    #[error("{0}")]
    Invalid(String),

    /// The algorithm does not exist for this collective or this number of ranks.
    #[error("{0}")]
    Unsupported(String),

    /// The plan passes one of the [`limits`](crate::limits).
    #[error("the plan has {found} {what}; the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// The count, when it was seen to be too high.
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

    /// A transfer reads a chunk that holds nothing yet.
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
        /// The other.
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
        /// What it should hold.
        expected: Box<str>,
        /// What it holds.
        found: Box<str>,
        /// What is missing, counted twice or foreign.
        difference: Box<str>,
        /// The number of wrong chunks in all outputs.
        wrong_chunks: usize,
    },

    /// The plan is within the limits, but there is no memory to build, verify or lower it.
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
