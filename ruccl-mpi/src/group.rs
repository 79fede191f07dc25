//! What the handles on one group share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ruccl_core::{Error, ErrorKind};

use crate::packet::GroupId;
use crate::progress::Progress;
use crate::raw::RawComm;
use crate::traffic::Nodes;

pub(crate) struct Group {
    pub(crate) progress: Arc<Progress>,
    pub(crate) id: GroupId,
    pub(crate) rank: usize,
    pub(crate) members: Vec<usize>,
    pub(crate) nodes: Nodes,
    /// Whether every collective starts by comparing the ranks' calls.
    pub(crate) checked: bool,
    /// The same group in MPI's terms, if MPI is to do the reducing.
    pub(crate) native: Option<RawComm>,
    pub(crate) order: Order,
}

impl Group {
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn world_rank(&self) -> usize {
        self.members[self.rank]
    }

    /// The other ranks, starting with the next, so that not all write to the same one first.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// The group of these ranks, which include this one. Each of them calls it.
    pub(crate) fn subgroup(&self, id: GroupId, ranks: &[usize]) -> Self {
        let native = self.native.as_ref();
        Self {
            progress: Arc::clone(&self.progress),
            id,
            rank: ranks.iter().take_while(|&&rank| rank != self.rank).count(),
            members: ranks.iter().map(|&rank| self.members[rank]).collect(),
            nodes: self.nodes.of(ranks),
            checked: self.checked,
            native: native.and_then(|comm| self.progress.while_open(|| comm.subgroup(ranks))),
            order: Order::default(),
        }
    }

    /// Ends the group on every member.
    pub(crate) fn end(&self, error: &Error) {
        self.progress.endpoint().end(self.id, &self.members, error);
    }

    /// An error that says that this rank has ended the group.
    pub(crate) fn abort(&self, report: String) -> Error {
        Error::new(ErrorKind::Aborted, report).with_ranks([self.world_rank()])
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(comm) = self.native.take() {
            self.progress.while_open(|| comm.free());
        }
    }
}

/// Numbers a group's collectives. They move data one at a time, in that order, which bounds the
/// scratch in use and is what MPI demands of its own reductions.
#[derive(Default)]
pub(crate) struct Order(Mutex<(u64, BTreeSet<u64>)>);

impl Order {
    fn lock(&self) -> MutexGuard<'_, (u64, BTreeSet<u64>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn join(&self) -> u64 {
        let (started, unfinished) = &mut *self.lock();
        *started += 1;
        unfinished.insert(*started);
        *started
    }

    pub(crate) fn is_next(&self, number: u64) -> bool {
        self.lock().1.first() == Some(&number)
    }

    pub(crate) fn leave(&self, number: u64) {
        self.lock().1.remove(&number);
    }
}
