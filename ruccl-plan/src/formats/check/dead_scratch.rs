//! Detecting whether all of a file's errors are in scratch space that no output depends on.

use fixedbitset::FixedBitSet;

use crate::layout::Layout;
use crate::{Area, Chunk, Schedule, Transfer};

/// The cells of `layout` that count: the caller's, and the scratch from which any chain of
/// transfers leads to them. The order of the steps is ignored, since a race could change it.
pub(super) fn live_cells(schedule: &Schedule, layout: &Layout) -> Option<FixedBitSet> {
    // The steps may use more scratch than the file declares.
    let full = Layout::of(schedule).ok()?;
    let transfers: Vec<&Transfer> = schedule.steps.iter().flatten().collect();
    // For each single chunk that is written: its cell, its transfer, and its place in the range.
    let mut writes = Vec::new();
    for (index, transfer) in (0u32..).zip(&transfers) {
        for &first in &transfer.destinations {
            let cells = full.cell(first) as u32..;
            writes.extend(
                cells.zip(0..transfer.count as u32).map(|(cell, part)| (cell, index, part)),
            );
        }
    }
    writes.sort_unstable();

    let mut live = FixedBitSet::with_capacity(layout.cells());
    let mut seen = FixedBitSet::with_capacity(full.cells());
    // A transfer with several destinations is followed once, which keeps the work linear.
    let mut followed: Vec<_> =
        transfers.iter().map(|it| FixedBitSet::with_capacity(it.count)).collect();
    let (mut callers, mut pending) = (layout.outputs().chain(layout.inputs()), Vec::new());
    while let Some(chunk) = pending.pop().or_else(|| callers.next()) {
        let cell = full.cell(chunk);
        if seen.put(cell) {
            continue;
        }
        if chunk.index < layout.len(chunk.area) {
            live.insert(layout.cell(chunk));
        }
        let from = writes.partition_point(|write| (write.0 as usize) < cell);
        for &(_, index, part) in writes[from..].iter().take_while(|it| it.0 as usize == cell) {
            let (index, part) = (index as usize, part as usize);
            if !followed[index].put(part) {
                pending.extend(transfers[index].sources.iter().map(|first| first.offset(part)));
            }
        }
    }
    Some(live)
}

/// The schedule with its scratch filled first, so that all of it may be read. The filler is an input
/// counted twice, which spoils any output that it reaches.
pub(super) fn with_scratch_filled(mut schedule: Schedule, layout: &Layout) -> Schedule {
    let (ranks, len) = (0..layout.ranks, schedule.scratch_chunks);
    let scratch = |rank, index| Chunk::new(rank, Area::Scratch, index);
    let mut steps = Vec::new();
    if let Some(input) = layout.inputs().next().filter(|_| len > 0) {
        let firsts = ranks.clone().map(|rank| scratch(rank, 0)).collect();
        steps.push(vec![Transfer::new(input.rank, 1, vec![input; 2], firsts)]);
    }
    // Doubling keeps the number of transfers small, however long the scratch is.
    for filled in (0..usize::BITS).map(|bit| 1 << bit).take_while(|&filled| filled < len) {
        let double = |rank| {
            let count = filled.min(len - filled);
            Transfer::new(rank, count, vec![scratch(rank, 0)], vec![scratch(rank, filled)])
        };
        steps.push(ranks.clone().map(double).collect());
    }
    schedule.steps.splice(..0, steps);
    schedule
}
