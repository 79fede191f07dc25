//! Joining the slices of thread-block groups again, once they are known not to race.

use std::collections::HashMap;

use super::subdivision::gcd;
use crate::{Chunk, Schedule, Transfer};

/// Joins neighbouring transfers and makes the chunks as large as they can be, up to `cuts` of the
/// present ones. Also returns how many of the new chunks make that many.
pub(super) fn coarsen(mut schedule: Schedule, cuts: usize) -> (Schedule, usize) {
    if cuts == 1 {
        return (schedule, 1);
    }
    schedule.steps.iter_mut().for_each(join_neighbours);
    let transfers = schedule.steps.iter().flatten();
    let bounds = transfers.flat_map(|it| operands(it).map(|chunk| chunk.index).chain([it.count]));
    let factor = bounds.fold(cuts, gcd);
    for transfer in schedule.steps.iter_mut().flatten() {
        *transfer = transfer.with_chunks(|chunk| Chunk { index: chunk.index / factor, ..chunk });
        transfer.count /= factor;
    }
    schedule.chunks_per_share /= factor;
    schedule.scratch_chunks /= factor;
    (schedule, cuts / factor)
}

fn operands(transfer: &Transfer) -> impl Iterator<Item = Chunk> {
    transfer.sources.iter().chain(&transfer.destinations).copied()
}

fn join_neighbours(step: &mut Vec<Transfer>) {
    step.sort_by_key(|transfer| (transfer.rank, transfer.sources[0]));
    let key = |transfer: &Transfer, by| {
        let chunks: Vec<_> = operands(transfer).map(|first| first.offset(by)).collect();
        (transfer.rank, transfer.sources.len(), chunks)
    };
    let mut joined: Vec<Transfer> = Vec::new();
    // For each joined transfer, how one that continues it would start.
    let mut ends = HashMap::new();
    for transfer in step.drain(..) {
        let index = ends.remove(&key(&transfer, 0)).unwrap_or(joined.len());
        ends.insert(key(&transfer, transfer.count), index);
        match joined.get_mut(index) {
            Some(earlier) => earlier.count += transfer.count,
            None => joined.push(transfer),
        }
    }
    *step = joined;
}
