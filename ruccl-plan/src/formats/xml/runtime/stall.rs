//! Checking that a plan finishes with the runtimes' bounded FIFOs.
//!
//! A step sends its chunks in pieces, each filling at most one FIFO slot. A forwarding step needs a
//! free outgoing slot before it receives a piece. The outcome does not depend on scheduling, and
//! fewer pieces never cause a stall. So one simulation at the file's largest message size is
//! enough.

use std::collections::HashMap;

use super::{MAX_COUNT, Profile};
use crate::Protocol;
use crate::formats::xml::model::{Algo, Fifo, ThreadBlock};

/// The pieces that a FIFO holds.
fn capacity(protocol: Protocol) -> usize {
    if protocol == Protocol::Simple { 2 } else { 8 }
}

#[derive(Default)]
struct FifoState {
    pieces: usize,
    /// The blocks at its ends.
    ends: Vec<usize>,
}

struct BlockState<'a> {
    rank: usize,
    id: usize,
    block: &'a ThreadBlock,
    outgoing: usize,
    incoming: usize,
    step: usize,
    pieces_done: usize,
    /// The blocks that wait for one of its steps.
    watchers: Vec<usize>,
}

struct Simulation<'a> {
    capacity: usize,
    chunks_per_piece: usize,
    blocks: Vec<BlockState<'a>>,
    fifos: Vec<FifoState>,
    runnable: Vec<usize>,
}

/// How many chunks travel together in the largest call that selects the file.
fn chunks_per_piece(algo: &Algo, profile: &Profile) -> usize {
    let largest = algo.largest_selected(profile.dialect).unwrap_or(u64::MAX);
    let chunk_bytes = largest.div_ceil(algo.chunks_per_loop.unwrap_or(1).max(1) as u64).max(1);
    let piece_bytes = profile.piece_bytes(algo.protocol.unwrap_or_default(), algo.coll.as_deref());
    ((piece_bytes / chunk_bytes) as usize).clamp(1, MAX_COUNT)
}

/// Describes the stall, if there is one. The plan must be right with unbounded FIFOs.
pub(crate) fn find(algo: &Algo, profile: &Profile) -> Option<String> {
    let protocol = algo.protocol.unwrap_or_default();
    let mut simulation = Simulation::new(algo, capacity(protocol), chunks_per_piece(algo, profile));
    while let Some(index) = simulation.runnable.pop() {
        simulation.advance(index);
    }
    let Simulation { capacity, chunks_per_piece, blocks, fifos, .. } = simulation;
    blocks.iter().find_map(|state| {
        let step = state.block.steps.get(state.step)?;
        let is_held_up = step.kind.sends() && fifos[state.outgoing].pieces == capacity;
        let fifo = state.block.outgoing(state.rank).filter(|_| is_held_up)?;
        Some(format!(
            "it can stall on large messages, when a FIFO holds {} chunks under {protocol}: \
             {} waits for ever for room on {fifo}",
            capacity * chunks_per_piece,
            step.place(state.rank, state.id, state.step),
        ))
    })
}

impl<'a> Simulation<'a> {
    fn new(algo: &'a Algo, capacity: usize, chunks_per_piece: usize) -> Self {
        let mut numbers: HashMap<Fifo, usize> = HashMap::new();
        // FIFO 0 stands in for the ends that blocks lack.
        let mut fifos = vec![FifoState::default()];
        let mut fifo_number = |fifo: Option<Fifo>, index| {
            let Some(fifo) = fifo else { return 0 };
            let number = *numbers.entry(fifo).or_insert(fifos.len());
            fifos.resize_with(fifos.len().max(number + 1), FifoState::default);
            fifos[number].ends.push(index);
            number
        };
        let blocks = algo.blocks().enumerate().map(|(index, (rank, id, block))| BlockState {
            rank,
            id,
            block,
            outgoing: fifo_number(block.outgoing(rank), index),
            incoming: fifo_number(block.incoming(rank), index),
            step: 0,
            pieces_done: 0,
            watchers: Vec::new(),
        });
        let blocks: Vec<_> = blocks.collect();
        Self { capacity, chunks_per_piece, runnable: (0..blocks.len()).collect(), blocks, fifos }
    }

    /// Runs a block until it ends or must wait.
    fn advance(&mut self, index: usize) {
        let BlockState { id, block, outgoing, incoming, .. } = self.blocks[index];
        while let Some(step) = block.steps.get(self.blocks[index].step) {
            if let Some((other, after)) = step.dependency {
                let other = &mut self.blocks[index - id + other];
                if other.step <= after {
                    return other.watchers.push(index);
                }
            }
            let (sends, receives) = (step.kind.sends(), step.kind.receives());
            let left = step.count.div_ceil(self.chunks_per_piece) - self.blocks[index].pieces_done;
            let room = if sends { self.capacity - self.fifos[outgoing].pieces } else { left };
            let arrived = if receives { self.fifos[incoming].pieces } else { left };
            let moved = left.min(room).min(arrived);
            if sends && moved > 0 {
                self.fifos[outgoing].pieces += moved;
                self.wake_other_end(outgoing, index);
            }
            if receives && moved > 0 {
                self.fifos[incoming].pieces -= moved;
                self.wake_other_end(incoming, index);
            }
            let state = &mut self.blocks[index];
            state.pieces_done += moved;
            if moved < left {
                return;
            }
            (state.step, state.pieces_done) = (state.step + 1, 0);
            if step.announces {
                self.runnable.append(&mut state.watchers);
            }
        }
    }

    fn wake_other_end(&mut self, fifo: usize, index: usize) {
        self.runnable.extend(self.fifos[fifo].ends.iter().filter(|&&end| end != index));
    }
}
