//! A world at one moment, as plain data. Ranks are ranks of the world.

use std::sync::Arc;

use ruccl_core::backend::Brief;
use ruccl_core::{Error, ErrorKind};

#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) ranks: Vec<Status>,
    pub(crate) calls: Vec<OpenCall>,
    /// The ranks that have been gone for so long that no report should wait for more, ascending.
    pub(crate) long_gone: Vec<usize>,
    /// The ranks that have used one handle on two threads.
    pub(crate) sharing_handles: Vec<usize>,
    /// The ranks with a thread that ended with an error and has not been joined.
    pub(crate) thread_errors: Vec<(usize, Error)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Status {
    Running,
    /// Each of its threads waits in a call that lacks a peer.
    Blocked,
    Gone(Fate),
}

/// How a rank came to be gone.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fate {
    /// It has just dropped its handles, and how it ends is not yet known.
    Leaving,
    DroppedItsHandle,
    Returned,
    Crashed(Error),
    /// It ended because it was given this error, so that is what its own peers are told.
    Echoed(Error),
}

/// A call or message that somebody waits for, and that has not met all of its peers.
#[derive(Clone, Debug)]
pub(crate) struct OpenCall {
    pub(crate) group: GroupRef,
    pub(crate) kind: Kind,
    /// The ranks that have made it, ascending. There is at least one.
    pub(crate) present: Vec<(usize, Brief)>,
    /// The ranks that it lacks, ascending.
    pub(crate) absent: Vec<usize>,
    /// Those of the present ranks that wait for it.
    pub(crate) waiters: Vec<usize>,
    /// Those of the waiters that wait because they dropped its request.
    pub(crate) droppers: Vec<usize>,
    /// If every waiter would be content with another call, those calls, or a ring that leads to them.
    pub(crate) alternatives: Vec<usize>,
    /// Whether a member has yet to fall asleep in it, so that a report would leave that one out.
    pub(crate) has_stragglers: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Collective {
        number: u64,
    },
    Message(Envelope),
    /// Making a group of these ranks.
    Listing {
        ranks: Vec<usize>,
    },
    Shrink {
        cause: Error,
    },
    /// Waiting for another thread, so that the rank lacks only itself.
    Join,
}

/// What decides which half a message meets. A receive from any lacks every member of its group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(crate) is_send: bool,
    pub(crate) from_any: bool,
    /// None for any.
    pub(crate) tag: Option<u32>,
}

/// A group as reports name it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GroupRef {
    /// Groups are numbered as they are made, and the world is 0.
    pub(crate) id: usize,
    pub(crate) members: Arc<[usize]>,
}

impl Snapshot {
    pub(super) fn fate(&self, rank: usize) -> Option<&Fate> {
        if let Status::Gone(fate) = &self.ranks[rank] { Some(fate) } else { None }
    }
}

impl Fate {
    pub(crate) fn crashed(rank: usize, how: &str) -> Self {
        let error = Error::new(ErrorKind::RankLost, format!("rank {rank} {how}"));
        Self::Crashed(error.with_ranks([rank]))
    }

    /// The error with which it ended, if it did.
    pub(crate) fn error(&self) -> Option<&Error> {
        if let Self::Crashed(error) | Self::Echoed(error) = self { Some(error) } else { None }
    }
}

impl OpenCall {
    pub(super) fn is_join(&self) -> bool {
        matches!(self.kind, Kind::Join)
    }

    /// Whether any one of the absent ranks would do.
    pub(super) fn needs_any(&self) -> bool {
        matches!(self.kind, Kind::Message(Envelope { from_any: true, .. }))
    }

    /// The absent ranks. A receive from any counts its own rank only if that is alone.
    pub(super) fn awaited(&self) -> Vec<usize> {
        let is_own = |rank| self.needs_any() && self.absent.len() > 1 && rank == self.present[0].0;
        self.absent.iter().copied().filter(|&rank| !is_own(rank)).collect()
    }
}
