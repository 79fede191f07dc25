//! What a report may need of the past: each rank's last few calls, and the first calls that ranks
//! made from different lines.

use std::fmt::Write;

use ruccl_core::Error;
use ruccl_core::backend::{Brief, table};

use crate::sync::{Mutex, Padded};
use crate::world::diagnosis::{GroupRef, Occasion};

/// How many of a rank's calls are kept.
const CALLS_KEPT: usize = 4;

/// The next call is built in a place of its own, and a power of two is cheap to count round.
const PLACES: usize = (CALLS_KEPT + 1).next_power_of_two();

/// How many different ways in which lines differed are kept: half of them the first, and half the latest.
const DIVERGENCES_KEPT: usize = 8;

pub(crate) struct History {
    ranks: Box<[Padded<Mutex<Recent>>]>,
    divergences: Mutex<Vec<Divergence>>,
}

#[derive(Default)]
struct Recent {
    /// How many calls it has made, counting each that a method is made of.
    count: usize,
    /// The number of its last call, counting a method once.
    number: usize,
    /// A ring of calls, by their numbers.
    calls: [Option<Brief>; PLACES],
}

/// A collective whose calls agreed, but came from different lines.
pub(crate) struct Divergence {
    pub(crate) group: GroupRef,
    pub(crate) number: u64,
    /// Stands for the members' lines.
    pub(crate) digest: u64,
    /// One for each member.
    pub(crate) calls: Vec<Brief>,
}

impl Divergence {
    /// Its place, and a table of its calls.
    pub(crate) fn describe(&self) -> String {
        let calls = self.group.members.iter().zip(&self.calls);
        let table = table(calls.map(|(&rank, call)| (rank, call.to_string())));
        format!("{}{table}", Occasion(&self.group, self.number))
    }
}

impl History {
    pub(crate) fn new(ranks: usize) -> Self {
        Self {
            ranks: (0..ranks).map(|_| Padded::default()).collect(),
            divergences: Mutex::default(),
        }
    }

    /// Records `call` after `announce` has shown it to its peers, so that they need not wait for the
    /// record. No report misses it, since the lock is held throughout.
    #[inline]
    pub(crate) fn record<R>(
        &self,
        rank: usize,
        call: impl Into<Brief>,
        announce: impl FnOnce() -> R,
    ) -> R {
        self.record_all(rank, [call], announce)
    }

    /// Like [`record`](Self::record), for calls that are announced together.
    #[inline]
    pub(crate) fn record_all<R>(
        &self,
        rank: usize,
        new: impl IntoIterator<Item: Into<Brief>>,
        announce: impl FnOnce() -> R,
    ) -> R {
        let Recent { count, number, calls } = &mut *self.ranks[rank].lock();
        let announced = announce();
        for call in new {
            *count += 1;
            // Emptying the place first lets the call be built in it, with no copy.
            let place = &mut calls[(*number + 1) % PLACES];
            *place = None;
            *number += usize::from(!place.insert(call.into()).is_continuation);
        }
        announced
    }

    /// How many calls `rank` has made.
    pub(crate) fn count(&self, rank: usize) -> usize {
        self.ranks[rank].lock().count
    }

    pub(crate) fn record_divergence(&self, divergence: Divergence) {
        let mut divergences = self.divergences.lock();
        if divergences.iter().any(|known| known.digest == divergence.digest) {
            return;
        }
        if divergences.len() == DIVERGENCES_KEPT {
            divergences.remove(DIVERGENCES_KEPT / 2);
        }
        divergences.push(divergence);
    }

    /// Lines for a report on a run that has failed, if ranks came from different lines in it.
    pub(crate) fn if_diverged(&self) -> Option<String> {
        let has_diverged = !self.divergences.lock().is_empty();
        has_diverged.then(|| self.notes(0..self.ranks.len()))
    }

    /// Ends the report of `error` with the past of `ranks`.
    #[cold]
    pub(crate) fn annotate(&self, error: Error, ranks: impl Iterator<Item = usize>) -> Error {
        error.with_notes(&self.notes(ranks))
    }

    fn notes(&self, ranks: impl Iterator<Item = usize>) -> String {
        let mut notes = String::new();
        for divergence in &*self.divergences.lock() {
            let calls = divergence.describe().replace('\n', "\n  ");
            let _ = write!(notes, "\n  ranks first came from different lines in {calls}");
        }
        notes
            + &table(ranks.map(|rank| {
                let Recent { count, number, calls } = &*self.ranks[rank].lock();
                let mut text = if *count == 0 { "no calls" } else { "last calls" }.to_owned();
                for number in number.saturating_sub(CALLS_KEPT) + 1..=*number {
                    let call = calls[number % PLACES].as_ref().expect("it was recorded");
                    let _ = write!(text, "\n    {number}. {call}");
                }
                (rank, text)
            }))
    }
}
