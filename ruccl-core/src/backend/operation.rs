//! What a collective does, and how its buffers are divided.

use std::borrow::Cow;

use crate::Collective;

/// The operation that a call performs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// With a tag of its own, a variant is quicker to test for.
#[repr(u8)]
pub enum Operation<'a> {
    /// Waits for every rank, and moves nothing.
    Barrier,
    /// Meets the other ranks to split the group, and moves nothing.
    Split,
    /// A standard collective.
    Standard(Collective),
    /// Runs the plan of this name.
    Custom(Cow<'a, str>),
}

impl From<Collective> for Operation<'_> {
    fn from(collective: Collective) -> Self {
        Self::Standard(collective)
    }
}

/// How a buffer with a share for each rank is divided. Shares lie end to end, in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Shares<'a> {
    /// Every share has [`Call::len`](super::Call::len) elements.
    Even,
    /// The length of each rank's share, the same list on every rank.
    Counts(Cow<'a, [usize]>),
    /// This rank's send and receive counts in an all-to-all.
    Pairwise {
        /// The number of elements that this rank sends to each rank.
        send: Cow<'a, [usize]>,
        /// The number of elements that this rank receives from each rank.
        recv: Cow<'a, [usize]>,
    },
}
