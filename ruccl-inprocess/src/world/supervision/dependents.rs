//! Which sleepers may be waiting for each rank, so that a departure need not look at them all.
//!
//! Falling asleep only marks a rank. Its waits are entered at the next departure. That is enough, because
//! the ranks that a wait lacks only become fewer.

use std::collections::BTreeSet;

use super::wait::{CallKey, Target, Wait};

pub(super) struct Dependents {
    /// The ranks that have fallen asleep since the last departure.
    recent: Vec<usize>,
    is_recent: Vec<bool>,
    /// For each rank, ranks whose waits have lacked it. One stands for all that wait in a collective.
    of_rank: Vec<Vec<usize>>,
    /// The collectives that are in the index, each with whether its wait is on the group's seats.
    collectives: BTreeSet<(CallKey, bool)>,
    /// The ranks with a [broad](Wait::is_broad) wait, which are not entered for each rank that it lacks.
    pub(super) of_any: BTreeSet<usize>,
}

impl Dependents {
    pub(super) fn new(ranks: usize) -> Self {
        // Falling asleep must not allocate.
        let recent = Vec::with_capacity(ranks);
        let (collectives, of_any) = Default::default();
        let (is_recent, of_rank) = (vec![false; ranks], vec![Vec::new(); ranks]);
        Self { recent, is_recent, of_rank, collectives, of_any }
    }

    #[inline]
    pub(super) fn note_sleeper(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.is_recent[rank], true) {
            self.recent.push(rank);
        }
    }

    /// A rank whose waits have yet to be entered.
    pub(super) fn pop_recent(&mut self) -> Option<usize> {
        self.recent.pop().inspect(|&rank| self.is_recent[rank] = false)
    }

    /// Enters `wait`. If it `is_alone`, its thread stays in it until it is over.
    pub(super) fn enter(&mut self, wait: &Wait, is_alone: bool) {
        let key = (wait.key(), matches!(wait.target, Target::Seats(_)));
        if wait.is_broad() {
            self.of_any.insert(wait.rank);
        } else if !(wait.is_collective() && is_alone) || self.collectives.insert(key) {
            wait.with_absent(|peers, is_absent| {
                let absent = (0..peers.len()).filter(|&at| is_absent(at));
                absent.for_each(|at| self.of_rank[peers[at]].push(wait.rank));
            });
        }
    }

    /// Ranks that may be waiting for `rank`. Every call that needs `rank` has a waiter among them.
    pub(super) fn of(&self, rank: usize) -> BTreeSet<usize> {
        self.of_rank[rank].iter().chain(&self.of_any).copied().collect()
    }
}
