//! Whether a plan finishes when its FIFOs are as short as the runtimes'.
//!
//! With large messages each chunk travels as a piece of its own, and a step that forwards needs room
//! for a piece before it takes one. Such a run has only one outcome, so one simulation decides.

use std::collections::HashMap;

use super::model::{Algo, Fifo, ThreadBlock};
use crate::Protocol;

/// The pieces that a FIFO holds.
fn capacity(protocol: Protocol) -> usize {
    if protocol == Protocol::Simple { 2 } else { 8 }
}

#[derive(Default)]
struct Pipe {
    pieces: usize,
    /// The runners at its ends.
    ends: Vec<usize>,
}

struct Runner<'a> {
    rank: usize,
    id: usize,
    block: &'a ThreadBlock,
    outgoing: usize,
    incoming: usize,
    step: usize,
    pieces_done: usize,
    /// The runners that wait for one of its steps.
    watchers: Vec<usize>,
}

struct Simulation<'a> {
    capacity: usize,
    runners: Vec<Runner<'a>>,
    pipes: Vec<Pipe>,
    runnable: Vec<usize>,
}

/// Describes the stall, if there is one. The plan must be right with unbounded FIFOs.
pub(super) fn find(algo: &Algo) -> Option<String> {
    let protocol = algo.protocol.unwrap_or_default();
    let mut simulation = Simulation::new(algo, capacity(protocol));
    while let Some(runner) = simulation.runnable.pop() {
        simulation.advance(runner);
    }
    let Simulation { capacity, runners, pipes, .. } = simulation;
    runners.iter().find_map(|runner| {
        let step = runner.block.steps.get(runner.step)?;
        let is_held_up = step.kind.sends() && pipes[runner.outgoing].pieces == capacity;
        let fifo = runner.block.outgoing(runner.rank).filter(|_| is_held_up)?;
        Some(format!(
            "it can stall on large messages, when a FIFO holds {capacity} chunks under {protocol}: \
             {} waits for ever for room on {fifo}",
            step.place(runner.rank, runner.id, runner.step),
        ))
    })
}

impl<'a> Simulation<'a> {
    fn new(algo: &'a Algo, capacity: usize) -> Self {
        let mut numbers: HashMap<Fifo, usize> = HashMap::new();
        // Pipe 0 stands in for the ends that blocks lack.
        let mut pipes = vec![Pipe::default()];
        let mut pipe = |fifo: Option<Fifo>, runner| {
            let Some(fifo) = fifo else { return 0 };
            let number = *numbers.entry(fifo).or_insert(pipes.len());
            pipes.resize_with(pipes.len().max(number + 1), Pipe::default);
            pipes[number].ends.push(runner);
            number
        };
        let runners = algo.blocks().enumerate().map(|(runner, (rank, id, block))| Runner {
            rank,
            id,
            block,
            outgoing: pipe(block.outgoing(rank), runner),
            incoming: pipe(block.incoming(rank), runner),
            step: 0,
            pieces_done: 0,
            watchers: Vec::new(),
        });
        let runners: Vec<_> = runners.collect();
        Self { capacity, runnable: (0..runners.len()).collect(), runners, pipes }
    }

    /// Runs a block until it ends or must wait.
    fn advance(&mut self, index: usize) {
        let Runner { id, block, outgoing, incoming, .. } = self.runners[index];
        while let Some(step) = block.steps.get(self.runners[index].step) {
            if let Some((other, after)) = step.dependency {
                let other = &mut self.runners[index - id + other];
                if other.step <= after {
                    return other.watchers.push(index);
                }
            }
            let (sends, receives) = (step.kind.sends(), step.kind.receives());
            let left = step.count - self.runners[index].pieces_done;
            let room = if sends { self.capacity - self.pipes[outgoing].pieces } else { left };
            let arrived = if receives { self.pipes[incoming].pieces } else { left };
            let moved = left.min(room).min(arrived);
            if sends && moved > 0 {
                self.pipes[outgoing].pieces += moved;
                self.wake_other_end(outgoing, index);
            }
            if receives && moved > 0 {
                self.pipes[incoming].pieces -= moved;
                self.wake_other_end(incoming, index);
            }
            let runner = &mut self.runners[index];
            runner.pieces_done += moved;
            if moved < left {
                return;
            }
            (runner.step, runner.pieces_done) = (runner.step + 1, 0);
            if step.announces {
                self.runnable.append(&mut runner.watchers);
            }
        }
    }

    fn wake_other_end(&mut self, pipe: usize, runner: usize) {
        self.runnable.extend(self.pipes[pipe].ends.iter().filter(|&&end| end != runner));
    }
}
