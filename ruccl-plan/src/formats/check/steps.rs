//! Laying out race-free operations as steps of transfers, each as early as its data allows.
//!
//! A message is not copied: its receiver reads the sender's chunks. Only if the sender overwrites
//! them too soon are they put aside in extra scratch.

use std::collections::VecDeque;

use super::order::Event;
use super::{BlockProgram, Op, OpId};
use crate::layout::Layout;
use crate::{Area, Chunk, Origin, Schedule, Transfer};

pub(super) fn lay_out(program: &BlockProgram, layout: &Layout, done: &[(OpId, Event)]) -> Schedule {
    let mut steps = Steps {
        program,
        layout,
        schedule: program.frame.clone(),
        cells: vec![Cell::default(); layout.cells()],
        in_flight: vec![VecDeque::new(); program.queues.len()],
        scratch_used: vec![program.frame.scratch_chunks; layout.ranks],
    };
    done.iter().for_each(|&(id, _)| steps.add(id));
    steps.schedule.scratch_chunks = steps.scratch_used.into_iter().max().unwrap_or(0);
    steps.schedule
}

struct Steps<'a> {
    program: &'a BlockProgram,
    layout: &'a Layout,
    schedule: Schedule,
    cells: Vec<Cell>,
    in_flight: Vec<VecDeque<InFlight>>,
    scratch_used: Vec<usize>,
}

/// The first steps in which a cell may be used.
#[derive(Clone, Copy, Default)]
struct Cell {
    read_from: u32,
    write_from: u32,
    /// `read_from` as it was before the last write.
    was_read_from: u32,
}

#[derive(Clone, Copy)]
struct InFlight {
    sender: OpId,
    source: Chunk,
    /// The first step in which `source` holds it.
    ready: u32,
}

impl Steps<'_> {
    fn add(&mut self, id: OpId) {
        let (op, block) = (self.program.op(id), &self.program.blocks[id.block]);
        let message = op.take.and_then(|queue| self.in_flight[queue].pop_front());
        let queue = op.post.filter(|&queue| self.program.queues[queue].carries_data);
        if op.count == 0 || (queue.is_none() && op.writes.is_empty()) {
            return;
        }
        let mut step = self.earliest(op);
        let mut sent = op.reads.first().map(|&source| (source, step));
        if message.is_some() || !op.writes.is_empty() {
            let mut origin = self.program.place(id);
            let mut transfer =
                Transfer::new(block.rank, op.count, op.reads.clone(), op.writes.clone());
            if let Some(message) = message {
                transfer.sources.insert(0, self.receive(message, op.count, &mut step));
                origin =
                    format!("{origin} with the message of {}", self.program.place(message.sender));
            }
            if op.writes.is_empty() {
                transfer.destinations.push(self.extra_scratch(block.rank, op.count));
            }
            sent = Some((transfer.destinations[0], step + 1));
            self.place(transfer, step, id, origin);
        }
        if let Some((queue, (source, ready))) = queue.zip(sent) {
            self.note_read(source, op.count, ready);
            self.in_flight[queue].push_back(InFlight { sender: id, source, ready });
        }
    }

    /// The cells of a range. Extra scratch has none, since it is written only once.
    fn cells(&mut self, first: Chunk, count: usize) -> &mut [Cell] {
        if first.index >= self.layout.len(first.area) {
            return &mut [];
        }
        &mut self.cells[self.layout.cell(first)..][..count]
    }

    fn earliest(&self, op: &Op) -> u32 {
        let cells = |&first| &self.cells[op.cells(first, self.layout)];
        let reads = op.reads.iter().flat_map(cells).map(|cell| cell.read_from);
        reads.chain(op.writes.iter().flat_map(cells).map(|cell| cell.write_from)).max().unwrap_or(0)
    }

    fn note_read(&mut self, first: Chunk, count: usize, step: u32) {
        // A chunk may be overwritten in the very step that reads it.
        self.cells(first, count).iter_mut().for_each(|it| it.write_from = it.write_from.max(step));
    }

    /// Where a transfer can read `message`, and in which `step` at the earliest.
    fn receive(&mut self, message: InFlight, count: usize, step: &mut u32) -> Chunk {
        let InFlight { sender, source, ready } = message;
        *step = ready.max(*step);
        let intact = |cell: &Cell| {
            cell.read_from <= ready || (cell.was_read_from <= ready && *step < cell.read_from)
        };
        if self.cells(source, count).iter().all(intact) {
            return source;
        }
        let aside = self.extra_scratch(source.rank, count);
        let copy = Transfer::new(source.rank, count, vec![source], vec![aside]);
        self.place(copy, ready, sender, self.program.place(sender));
        *step = (ready + 1).max(*step);
        aside
    }

    fn extra_scratch(&mut self, rank: usize, count: usize) -> Chunk {
        let start = self.scratch_used[rank];
        self.scratch_used[rank] += count;
        Chunk::new(rank, Area::Scratch, start)
    }

    fn place(&mut self, mut transfer: Transfer, step: u32, id: OpId, origin: String) {
        for &first in &transfer.sources {
            self.note_read(first, transfer.count, step);
        }
        for &first in &transfer.destinations {
            for cell in self.cells(first, transfer.count) {
                *cell = Cell {
                    read_from: step + 1,
                    write_from: step + 1,
                    was_read_from: cell.read_from,
                };
            }
        }
        transfer.channel = self.program.blocks[id.block].channel;
        transfer.origin = Some(Origin::File(origin.into()));
        let steps = &mut self.schedule.steps;
        steps.resize_with(steps.len().max(step as usize + 1), Vec::new);
        steps[step as usize].push(transfer);
    }
}
