//! The second half of lowering: assigning a memory location to every value.
//!
//! A value stays where the plan put it if that location is an output chunk of the same lane, and
//! the old value there is no longer needed. Every other value goes to scratch space.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::dataflow::{Dataflow, NONE, Value, lane_of, later_read};
use super::{Move, Operand, Program, Scale};
use crate::layout::Layout;
use crate::limits::MAX_RANKS;
use crate::memory::{self, TryGrow};
use crate::section::Section;
use crate::table::Table;
use crate::{Area, Chunk, PlanError};

/// Gives the lanes that `flow` carries their moves in `program`.
pub(super) fn allocate(
    flow: &Dataflow,
    section: &Section<'_>,
    in_place: bool,
    program: &mut Program,
) -> Result<(), PlanError> {
    let order = folds_by_lane(flow)?;
    program.reduces |= flow.folds.iter().any(|fold| fold.reads.len() > 1);
    program.can_average &= !flow.folds.iter().any(|fold| fold.delivered && fold.added_to);
    let mut allocator = Allocator::new(flow, section, in_place, program.first_lane)?;
    let same_lane = |&a: &u32, &b: &u32| flow.folds[a as usize].lane == flow.folds[b as usize].lane;
    for ids in order.chunk_by(same_lane) {
        let (first_move, first_operand) = (program.moves.len() as u32, program.operands.len());
        allocator.scratch.clear();
        for &id in ids {
            allocator.lower(id, program)?;
        }
        program.longest_lane = program.longest_lane.max(program.operands.len() - first_operand);
        program.scratch_slots = program.scratch_slots.max(allocator.scratch.len());
        program.lanes[flow.folds[ids[0] as usize].lane as usize].moves =
            first_move..program.moves.len() as u32;
    }
    Ok(())
}

/// The folds that have a lane, by lane and then in their own order. It is a counting sort.
fn folds_by_lane(flow: &Dataflow) -> Result<Vec<u32>, PlanError> {
    let lanes = flow.folds.iter().map(|fold| fold.lane).zip(0..).filter(|&(lane, _)| lane != NONE);
    let lanes = lanes.map(|(lane, id)| (lane as usize - flow.lanes.start, id));
    let mut next = memory::filled(flow.lanes.len(), 0u32)?;
    lanes.clone().for_each(|(lane, _)| next[lane] += 1);
    let total = next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    let mut order = memory::filled(total as usize, 0)?;
    for (lane, id) in lanes {
        order[next[lane] as usize] = id;
        next[lane] += 1;
    }
    Ok(order)
}

struct Allocator<'a> {
    flow: &'a Dataflow,
    layout: &'a Layout,
    in_place: bool,
    first_lane: u32,
    /// Where each value is. These have no scale, so that equal places compare equal.
    places: Vec<Operand>,
    /// For each output chunk, the last read of what it holds now.
    last_reads: Table<Option<(u32, u32)>>,
    /// The current lane's slots, by the last step that reads them.
    scratch: BinaryHeap<Reverse<(u32, u32)>>,
}

impl<'a> Allocator<'a> {
    fn new(
        flow: &'a Dataflow,
        section: &Section<'a>,
        in_place: bool,
        first_lane: u32,
    ) -> Result<Self, PlanError> {
        let layout = section.layout;
        let mut allocator = Self {
            flow,
            layout,
            in_place,
            first_lane,
            // Right for the inputs; the others are set when they are written.
            places: memory::collect(flow.values.iter().map(|it| operand(layout, it.chunk())))?,
            last_reads: section.table(layout.ranks * layout.len(Area::Output), None)?,
            scratch: BinaryHeap::new(),
        };
        for input in &flow.values[..flow.inputs] {
            if let Some(output) = allocator.overlapped_by(input) {
                *allocator.last_read(output)? = input.last_read;
            }
        }
        Ok(allocator)
    }

    /// The output chunk that may be the same memory as `input` in this call.
    fn overlapped_by(&self, input: &Value) -> Option<Chunk> {
        let Chunk { rank, index, .. } = input.chunk();
        let index = (self.layout.aliased_start(rank, Area::Input) + index)
            .checked_sub(self.layout.aliased_start(rank, Area::Output))?;
        (self.in_place && index < self.layout.len(Area::Output))
            .then(|| Chunk::new(rank, Area::Output, index))
    }

    fn last_read(&mut self, output: Chunk) -> Result<&mut Option<(u32, u32)>, PlanError> {
        self.last_reads.get_mut(output.rank * self.layout.len(Area::Output) + output.index)
    }

    fn lower(&mut self, id: u32, program: &mut Program) -> Result<(), PlanError> {
        let flow = self.flow;
        let fold = &flow.folds[id as usize];
        let reads = &flow.reads[fold.reads.start as usize..fold.reads.end as usize];
        let copied = if let &[only] = reads { Some(only as usize) } else { None };

        let start = program.operands.len();
        program.operands.try_reserve(reads.len() + fold.writes.len()).map_err(memory::exhausted)?;
        self.scratch.try_reserve(fold.writes.len()).map_err(memory::exhausted)?;
        program.operands.extend(reads.iter().map(|&value| self.scaled_place(value as usize)));
        for value in fold.writes.start as usize..fold.writes.end as usize {
            let place =
                self.in_output(value, id, copied)?.or_else(|| self.in_scratch(value, fold.step));
            if let Some(place) = place {
                self.places[value] = place;
                if copied.is_none_or(|source| self.places[source] != place) {
                    program.operands.push(self.scaled_place(value));
                }
            }
        }

        let width = program.operands.len() - start;
        if width == reads.len() {
            program.operands.truncate(start);
            return Ok(());
        }
        program.widest_move = program.widest_move.max(width);
        program.moves.try_push(Move {
            step_and_rank: fold.step * MAX_RANKS as u32 + u32::from(fold.rank),
            divisor: if fold.delivered { fold.terms } else { 1 },
            operands: start as u32..program.operands.len() as u32,
            sources: reads.len() as u32,
        })
    }

    fn scaled_place(&self, value: usize) -> Operand {
        Operand { scale: self.flow.scale(value), ..self.places[value] }
    }

    /// Claims the output chunk that the plan names for `value`, if fold `id` may write there.
    fn in_output(
        &mut self,
        value: usize,
        id: u32,
        copied: Option<usize>,
    ) -> Result<Option<Operand>, PlanError> {
        let (flow, layout) = (self.flow, self.layout);
        let value = &flow.values[value];
        let Some(output) = layout.as_output(value.chunk()) else { return Ok(None) };
        let lane = match layout.expected(output).next() {
            Some(inputs) => lane_of(layout, inputs.ranks.start, inputs.index),
            None if layout.goal.has_result() => return Ok(None),
            None => lane_of(layout, output.rank, output.index),
        };
        if lane != self.first_lane + value.lane {
            return Ok(None);
        }

        let place = operand(layout, output);
        // Copying a chunk onto itself disturbs no reader. Executors skip it.
        let onto_itself = copied.is_some_and(|source| {
            self.places[source] == place
                || source < flow.inputs && self.overlapped_by(&flow.values[source]) == Some(output)
        });
        let step = flow.folds[id as usize].step;
        let last_read = self.last_read(output)?;
        if !onto_itself && last_read.is_some_and(|read| read.0 >= step && read != (step, id)) {
            return Ok(None);
        }
        if let Some(read) = value.last_read {
            *last_read = Some(later_read(*last_read, read));
        }
        Ok(Some(place))
    }

    /// Claims a slot of scratch for `value`, unless nothing reads it.
    fn in_scratch(&mut self, value: usize, step: u32) -> Option<Operand> {
        let value = &self.flow.values[value];
        let (needed_until, _) = value.last_read?;
        let slot = match self.scratch.peek() {
            Some(&Reverse((last_read, slot))) if last_read < step => {
                self.scratch.pop();
                slot
            }
            _ => self.scratch.len() as u32,
        };
        self.scratch.push(Reverse((needed_until, slot)));
        let rank = value.chunk().rank as u16;
        Some(Operand { rank, area: Area::Scratch, slot, scale: Scale::default() })
    }
}

fn operand(layout: &Layout, chunk: Chunk) -> Operand {
    Operand {
        rank: chunk.rank as u16,
        area: chunk.area,
        slot: (chunk.index / layout.chunks_per_share) as u32,
        scale: Scale::default(),
    }
}
