//! State that all handles on one group share.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use ruccl_core::backend::RankList;
use ruccl_core::{Error, ErrorKind, Result};

use crate::order::{Order, Turn};
use crate::packet::{Envelope, GroupId, Topic};
use crate::plans::Plans;
use crate::process::Process;
use crate::progress::Progress;
use crate::raw::RawComm;

/// A group as its members have agreed on it.
#[derive(Clone)]
pub(crate) struct Membership {
    pub(crate) id: GroupId,
    /// Ranks of the world.
    pub(crate) members: Arc<[usize]>,
    /// Whether every member has room for another of MPI's communicators.
    pub(crate) may_be_native: bool,
}

pub(crate) struct Group {
    pub(crate) process: Arc<Process>,
    pub(crate) id: GroupId,
    pub(crate) rank: usize,
    pub(crate) members: Arc<[usize]>,
    pub(crate) plans: Plans,
    /// The same group in MPI's terms, if MPI is to do the reducing.
    pub(crate) native: Option<RawComm>,
    pub(crate) order: Order,
    pub(crate) lineage: Arc<Lineage>,
    /// Set once calls of `group` have listed different ranks.
    pub(crate) lists_differ: OnceLock<Error>,
}

/// A group, and those that were shrunk from it. A shrink of any of them follows on from the last.
pub(crate) struct Lineage {
    pub(crate) first: Membership,
    /// The number of shrinks so far, and the group that the last one made.
    pub(crate) latest: Mutex<(u64, Membership)>,
}

impl Group {
    /// Each member calls this. A group that is not made by a shrink has no `lineage` yet.
    pub(crate) fn new(
        process: &Arc<Process>,
        membership: Membership,
        lineage: Option<Arc<Lineage>>,
    ) -> Self {
        let Membership { id, members, .. } = membership.clone();
        let rank = members.iter().take_while(|&&member| member != process.rank).count();
        let native = process.native_comm(&membership);
        let first_of_lineage =
            || Arc::new(Lineage { latest: Mutex::new((0, membership.clone())), first: membership });
        Self {
            process: Arc::clone(process),
            id,
            rank,
            plans: Plans::new(process, rank, &members),
            native,
            members,
            order: Order::default(),
            lineage: lineage.unwrap_or_else(first_of_lineage),
            lists_differ: OnceLock::new(),
        }
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.process.progress
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn world_rank(&self) -> usize {
        self.process.rank
    }

    pub(crate) fn is_world(&self) -> bool {
        self.id == GroupId::default()
    }

    /// The other ranks, starting with the next, so that not all write to the same one first.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// Ends the group on every member.
    pub(crate) fn end(&self, error: &Error) {
        self.progress().endpoint().end(self.id, &self.members, error);
    }

    /// Notes that a call has ended with `result`. A fatal error ends the group.
    #[inline]
    pub(crate) fn conclude<T>(&self, result: &Result<T>) {
        match result {
            Err(error) if error.kind().is_fatal() => self.end(error),
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            _ => self.process.count_ended_call(),
        }
    }

    /// Notes that a call on this group has given the program `error`.
    pub(crate) fn deliver(&self, error: &Error) {
        self.process.deliver(Some(self.id), error);
    }

    /// Ends a collective's turn, and wakes the call that may be waiting for the next.
    #[inline]
    pub(crate) fn end_turn(&self, turn: Turn) {
        if let Some(number) = self.order.leave(turn) {
            let next = Envelope { group: self.id, topic: Topic::Collective, number };
            self.progress().endpoint().schedule.wake_for(next);
        }
    }

    /// The error for a rank whose threads share this group in no fixed order. It ends the group, since
    /// nobody can tell any more which calls belong together.
    #[cold]
    pub(crate) fn shared_by_threads(&self, call: &dyn fmt::Display, problem: &str) -> Error {
        self.aborted(format!(
            "rank {}, {call}: {problem}; give each thread a group of its own with `split`",
            self.world_rank()
        ))
    }

    /// An error that says that this rank has ended the group.
    pub(crate) fn aborted(&self, report: String) -> Error {
        Error::new(ErrorKind::Aborted, report).with_ranks([self.world_rank()])
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_world() {
            return f.write_str("the world");
        }
        let mut ranks = self.members.to_vec();
        ranks.sort_unstable();
        write!(f, "the group of {}", RankList(&ranks))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(comm) = self.native.take() {
            self.process.free_native_comm(comm);
        }
    }
}
