//! Where non-blocking collectives queue.

use std::collections::VecDeque;
use std::sync::Arc;

use ruccl_core::Result;
use smallvec::{SmallVec, smallvec};

use super::gate::Gate;
use super::posting::Posting;
use crate::sync::{AtomicU64, Mutex, Ordering};

/// For each member, its posting for one call, if it has made it. That of a few members shares a cache line
/// with its entry.
pub(crate) type Row = SmallVec<[Option<Arc<Posting>>; 4]>;

/// A few emptied rows are kept, so that a repeated call allocates nothing.
const SPARE_ROWS: usize = 16;

#[derive(Default)]
pub(crate) struct Board {
    /// The highest number that has been posted.
    latest: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// In the order of their numbers.
    entries: VecDeque<Entry>,
    spare: Vec<Row>,
}

struct Entry {
    number: u64,
    row: Row,
    missing: usize,
}

pub(crate) enum Arrival {
    First,
    Middle,
    /// The row is full, and has been taken off the board for the caller to lead.
    Last(Row),
}

impl Board {
    /// Whether some member has posted this number or a later one.
    #[inline]
    pub(crate) fn has_reached(&self, number: u64) -> bool {
        self.latest.load(Ordering::Acquire) >= number
    }

    /// Adds `posting` to call `number` of a group of `size`, unless its `gate` is closed.
    pub(crate) fn post(
        &self,
        gate: &Gate,
        size: usize,
        number: u64,
        posting: &Arc<Posting>,
    ) -> Result<Arrival> {
        let State { entries, spare } = &mut *self.state.lock();
        gate.check()?;
        let index = entries.partition_point(|entry| entry.number < number);
        let is_first = entries.get(index).is_none_or(|entry| entry.number != number);
        if is_first {
            let row = spare.pop().unwrap_or_else(|| smallvec![None; size]);
            entries.insert(index, Entry { number, row, missing: size });
            self.latest.fetch_max(number, Ordering::AcqRel);
        }
        let entry = &mut entries[index];
        entry.row[posting.member] = Some(Arc::clone(posting));
        entry.missing -= 1;
        let full = (entry.missing == 0).then(|| entries.remove(index)).flatten();
        let arrival = if is_first { Arrival::First } else { Arrival::Middle };
        Ok(full.map_or(arrival, |entry| Arrival::Last(entry.row)))
    }

    /// Takes the posting of `member` out of call `number`, unless that has left the board.
    pub(crate) fn withdraw(&self, number: u64, member: usize) -> bool {
        let entries = &mut self.state.lock().entries;
        let Some(entry) = entries.iter_mut().find(|entry| entry.number == number) else {
            return false;
        };
        let was_there = entry.row[member].take().is_some();
        entry.missing += usize::from(was_there);
        was_there
    }

    /// Takes back a row whose postings have been taken out.
    pub(crate) fn recycle(&self, row: Row) {
        if !row.spilled() {
            return;
        }
        let spare = &mut self.state.lock().spare;
        if spare.len() < SPARE_ROWS {
            spare.push(row);
        }
    }

    /// Shows `look` the row of call `number`, unless it has left the board.
    pub(crate) fn with_row<R>(&self, number: u64, look: impl FnOnce(&Row) -> R) -> Option<R> {
        let entries = &self.state.lock().entries;
        let index = entries.binary_search_by_key(&number, |entry| entry.number).ok()?;
        Some(look(&entries[index].row))
    }

    /// Takes every posting out.
    pub(crate) fn drain(&self) -> impl Iterator<Item = Arc<Posting>> {
        let entries = std::mem::take(&mut self.state.lock().entries);
        entries.into_iter().flat_map(|entry| entry.row).flatten()
    }
}
