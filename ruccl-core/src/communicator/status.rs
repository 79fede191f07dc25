//! What a receiver learns about a message.

use crate::backend::Outcome;

/// Where a message comes from, and how long it is; see [`probe`](crate::Communicator::probe).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank of the group that sends it.
    pub sender: usize,
    /// Its tag.
    pub tag: u32,
    /// The number of its elements.
    pub len: usize,
}

impl Status {
    /// The status of a receive or probe that asked for `tag`.
    pub(super) fn new(outcome: &Outcome, tag: Option<u32>) -> Self {
        Self { sender: outcome.sender, tag: tag.unwrap_or(outcome.tag), len: outcome.len }
    }
}
