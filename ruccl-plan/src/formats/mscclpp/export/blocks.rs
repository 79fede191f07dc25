//! Putting instructions into thread blocks, with semaphores between the blocks of a rank.

use std::collections::HashMap;
use std::ops::Range;

use super::lower::{Action, Instruction, Lowered, Region};
use crate::formats::dependencies::{BlockId, Dependencies};
use crate::layout::Layout;

pub(super) struct Placement {
    /// One for each instruction.
    pub(super) places: Vec<Place>,
    /// For each signal, the blocks that send it and wait for it.
    pub(super) signals: Vec<[usize; 2]>,
    /// The number that each rank has.
    pub(super) blocks: Vec<usize>,
    pub(super) semaphores: Vec<usize>,
}

/// Where an instruction runs, and what it is ordered with.
#[derive(Default)]
pub(super) struct Place {
    pub(super) block: usize,
    /// The last instruction of its own block that it must follow.
    pub(super) follows: Option<usize>,
    pub(super) acquires: Vec<usize>,
    pub(super) releases: Vec<usize>,
}

/// The lanes of a rank and channel share at most `width` blocks at a time. A block takes `load`
/// instructions, and then its lanes go on in a new one. `layout` includes all the scratch.
pub(super) fn place(lowered: &Lowered, layout: &Layout, width: usize, load: usize) -> Placement {
    let mut placement = Placement {
        places: Vec::with_capacity(lowered.instructions.len()),
        signals: vec![[0; 2]; lowered.signals],
        blocks: vec![0; layout.ranks],
        semaphores: vec![0; layout.ranks],
    };
    // For each rank and channel, its lanes numbered in the order of first use.
    let mut numbers: HashMap<(usize, u32), HashMap<usize, usize>> = HashMap::new();
    // The block that takes a lane's instructions, and how many the lane has had.
    let mut current = HashMap::new();
    for Instruction { rank, lane, action, .. } in &lowered.instructions {
        let lane = lane.map(|lane| {
            let numbers = numbers.entry((*rank, lane.channel)).or_default();
            let next = numbers.len();
            (lane.channel, *numbers.entry(lane.distance).or_insert(next) % width)
        });
        let (block, taken) = current.entry((*rank, lane)).or_insert((0, 0));
        if *taken % load == 0 {
            *block = placement.blocks[*rank];
            placement.blocks[*rank] += 1;
        }
        *taken += 1;
        match *action {
            Action::Send { signal: Some(signal), .. } => placement.signals[signal][0] = *block,
            Action::Wait { signal, .. } => placement.signals[signal][1] = *block,
            _ => {}
        }
        placement.places.push(Place { block: *block, ..Place::default() });
    }
    add_semaphores(&mut placement, lowered, layout);
    placement
}

/// Each ordered pair of blocks has its own semaphore. A block waits for ever later instructions of
/// another, so the k-th acquire meets the k-th release.
fn add_semaphores(placement: &mut Placement, lowered: &Lowered, layout: &Layout) {
    let mut dependencies = Dependencies::new(layout.cells() + layout.ranks);
    let mut ids: HashMap<(BlockId, BlockId), usize> = HashMap::new();
    for (index, instruction) in lowered.instructions.iter().enumerate() {
        let block = (instruction.rank, placement.places[index].block);
        let (reads, writes) = accesses(instruction, lowered, layout);
        let needs = dependencies.add(block, reads.into_iter().flatten(), writes);
        placement.places[index].follows = needs.in_own_block;
        for (other, earlier) in needs.in_other_blocks {
            let id = *ids.entry((other, block)).or_insert_with(|| {
                placement.semaphores[instruction.rank] += 1;
                placement.semaphores[instruction.rank] - 1
            });
            placement.places[earlier].releases.push(id);
            placement.places[index].acquires.push(id);
        }
    }
}

/// The cells of its own rank that an instruction reads, and those that it writes.
fn accesses(
    instruction: &Instruction,
    lowered: &Lowered,
    layout: &Layout,
) -> (Vec<Range<usize>>, Range<usize>) {
    let cells = |region: Region| {
        let start = layout.cell(lowered.first_chunk(region));
        start..start + instruction.count
    };
    // One more cell stands for the barrier: its waits write it, and whatever signals reads it.
    let barrier = layout.cells() + instruction.rank..layout.cells() + instruction.rank + 1;
    match &instruction.action {
        Action::Fold { sources, destination } => {
            (sources.iter().copied().map(cells).collect(), cells(*destination))
        }
        Action::Send { data, signal, .. } => {
            let source = data.map(|[source, _]| cells(source));
            (source.into_iter().chain(signal.map(|_| barrier)).collect(), 0..0)
        }
        Action::Wait { data, .. } => (Vec::new(), data.map_or(barrier, cells)),
    }
}
