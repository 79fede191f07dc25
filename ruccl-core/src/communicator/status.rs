//! The status of a received or probed message.

use crate::backend::Outcome;

/// The sender, tag and length of a message; see [`probe`](crate::Communicator::probe).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the group.
    pub sender: usize,
    /// The message's tag.
    pub tag: u32,
    /// The number of elements in the message.
    pub len: usize,
}

impl Status {
    /// The status of a receive or probe that asked for `tag`.
    pub(super) fn new(outcome: &Outcome, tag: Option<u32>) -> Self {
        Self { sender: outcome.sender, tag: tag.unwrap_or(outcome.tag), len: outcome.len }
    }
}
