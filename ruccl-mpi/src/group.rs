//! What the handles on one group share.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use ruccl_core::backend::{Form, RankList};
use ruccl_core::{Error, ErrorKind};

use crate::packet::GroupId;
use crate::plans::Plans;
use crate::process::Process;
use crate::progress::{Progress, lock};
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

/// Numbers a group's collectives. Large ones move data one at a time, in that order, which bounds the
/// scratch in use and is what MPI demands of its own reductions.
#[derive(Default)]
pub(crate) struct Order(Mutex<(Turn, VecDeque<u64>)>);

/// A collective's place in its group's order, from 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    pub(crate) number: u64,
    /// As the program counts, to which a method that is made of several collectives is one call.
    pub(crate) call: u64,
}

impl Order {
    pub(crate) fn join(&self, form: &Form<'_>) -> Turn {
        let (last, unfinished) = &mut *lock(&self.0);
        last.number += 1;
        last.call += u64::from(form.phase.is_none_or(|phase| phase == 0));
        unfinished.push_back(last.number);
        *last
    }

    pub(crate) fn is_next(&self, turn: Turn) -> bool {
        lock(&self.0).1.front() == Some(&turn.number)
    }

    pub(crate) fn leave(&self, turn: Turn) {
        let unfinished = &mut lock(&self.0).1;
        if let Ok(index) = unfinished.binary_search(&turn.number) {
            unfinished.remove(index);
        }
    }
}
