//! Each rank's last few calls, kept in case a report needs them.

use std::fmt::Write;

use ruccl_core::Error;
use ruccl_core::backend::{Brief, table};

use crate::sync::{Padded, plain::Mutex};

/// How many of a rank's calls are kept.
const CALLS_KEPT: usize = 4;

pub(super) struct History(Box<[Padded<Mutex<Recent>>]>);

#[derive(Default)]
struct Recent {
    count: usize,
    /// Call `n`, from 0, is at `n % CALLS_KEPT`.
    calls: [Option<Brief>; CALLS_KEPT],
}

impl History {
    pub(super) fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Padded::default()).collect())
    }

    #[inline]
    pub(super) fn record(&self, rank: usize, call: Brief) {
        let Recent { count, calls } = &mut *self.0[rank].lock();
        calls[*count % CALLS_KEPT] = Some(call);
        *count += 1;
    }

    /// How many calls `rank` has made.
    pub(super) fn count(&self, rank: usize) -> usize {
        self.0[rank].lock().count
    }

    /// Ends the report of `error` with the last calls of `ranks`.
    #[cold]
    pub(super) fn annotate(&self, error: Error, ranks: impl Iterator<Item = usize>) -> Error {
        error.with_notes(table(ranks.map(|rank| {
            let Recent { count, calls } = &*self.0[rank].lock();
            let mut text = if *count == 0 { "no calls" } else { "last calls" }.to_owned();
            for index in count.saturating_sub(CALLS_KEPT)..*count {
                let call = calls[index % CALLS_KEPT].as_ref().expect("it has been recorded");
                let _ = write!(text, "\n    {}. {call}", index + 1);
            }
            (rank, text)
        })))
    }
}
