//! The first half of lowering: which value each transfer reads and makes, chunk by chunk.

use std::ops::Range;

use ruccl_core::Collective;

use super::{Lane, Program, Scale};
use crate::layout::Layout;
use crate::memory::{self, TryGrow};
use crate::section::Section;
use crate::table::Table;
use crate::{Area, Chunk, Goal, PlanError};

/// Stands for no value, no fold or no lane. The tables are too large for `Option`.
pub(super) const NONE: u32 = u32::MAX;

/// What one chunk holds between being written and being overwritten.
pub(super) struct Value {
    /// `NONE` for a sum over several lanes, which no verified result can contain.
    pub(super) lane: u32,
    /// The fold that did the last addition in it, if any did.
    summed_by: u32,
    /// Where the plan keeps it.
    rank: u16,
    area: Area,
    index: u32,
    /// The last step that reads it, and the fold that does unless there are several.
    pub(super) last_read: Option<(u32, u32)>,
}

impl Value {
    pub(super) fn chunk(&self) -> Chunk {
        Chunk::new(self.rank.into(), self.area, self.index as usize)
    }
}

/// One chunk's worth of a transfer.
pub(super) struct Fold {
    pub(super) lane: u32,
    pub(super) step: u32,
    pub(super) rank: u16,
    /// A range of `Dataflow::reads`.
    pub(super) reads: Range<u32>,
    /// A range of `Dataflow::values`.
    pub(super) writes: Range<u32>,
    /// The number of inputs in its result.
    pub(super) terms: u32,
    /// Whether its result reaches an output unchanged, and whether it is added to again.
    pub(super) delivered: bool,
    pub(super) added_to: bool,
}

/// A schedule in single-assignment form. The values start with the inputs, and the folds end with
/// an extra step that copies each result to its output.
pub(super) struct Dataflow {
    pub(super) inputs: usize,
    pub(super) values: Vec<Value>,
    pub(super) folds: Vec<Fold>,
    pub(super) reads: Vec<u32>,
    /// Those of the program's lanes that it carries.
    pub(super) lanes: Range<usize>,
}

/// The lane that carries chunk `index` of the input of `rank`. Lanes are ordered by the rank that
/// the direct algorithm runs them on, so that a worker's run of them stays with one rank's memory.
pub(super) fn lane_of(layout: &Layout, rank: usize, index: usize) -> u32 {
    let per_share = layout.chunks_per_share;
    let (share, part) = (index / per_share, index % per_share);
    let group = match layout.goal {
        Goal::Standard(Collective::Gather { .. } | Collective::AllGather) => rank,
        Goal::Standard(Collective::AllToAll) => share * layout.ranks + rank,
        Goal::Standard(_) => share,
        // Anything may be added to anything, so all shares go together. They have one length.
        Goal::Custom(_) => 0,
    };
    (group * per_share + part) as u32
}

/// Adds the section's lanes, without their moves, to `program`.
pub(super) fn trace(
    section: &Section<'_>,
    nodes: &[usize],
    program: &mut Program,
) -> Result<Dataflow, PlanError> {
    let Section { schedule, layout, .. } = *section;
    let mut flow = Dataflow::of_inputs(section, program)?;
    let mut cells = section.table(layout.cells(), NONE)?;
    let mut receivers = Vec::new();
    let mut stored = 0;
    let mut store_new_values = |flow: &Dataflow, cells: &mut Table<u32>| {
        for id in std::mem::replace(&mut stored, flow.values.len())..flow.values.len() {
            *cells.get_mut(layout.cell(flow.values[id].chunk()))? = id as u32;
        }
        Ok::<(), PlanError>(())
    };

    for (step, transfers) in schedule.steps.iter().enumerate() {
        store_new_values(&flow, &mut cells)?;
        for transfer in transfers {
            let operands = [&transfer.sources, &transfer.destinations];
            let [from, to] = operands.map(|chunks| chunks.iter().map(|chunk| chunk.rank));
            let crossings = count_crossings(transfer.rank, from, to, nodes, &mut receivers)?;
            for part in 0..transfer.count {
                let sources =
                    transfer.sources.iter().map(|at| cells.get(layout.cell(at.offset(part))));
                let destinations = transfer.destinations.iter().map(|at| at.offset(part));
                let lane = flow.push_fold(step, transfer.rank, sources, destinations);
                if lane != NONE {
                    program.add_crossings(lane, step, crossings)?;
                }
            }
        }
    }

    store_new_values(&flow, &mut cells)?;
    for output in section.outputs() {
        let result = cells.get(layout.cell(output));
        let wanted = layout.expected(output).next().is_some() || !layout.goal.has_result();
        if wanted && result != NONE {
            let summed_by = flow.values[result as usize].summed_by;
            if let Some(fold) = flow.folds.get_mut(summed_by as usize) {
                fold.delivered = true;
            }
            flow.push_fold(schedule.steps.len(), output.rank, [result], [output]);
        }
    }
    Ok(flow)
}

/// The number of [`Transfer::crossings`](crate::Transfer::crossings) of a fold on `rank` whose operands are
/// on these ranks, and of those that leave a node. `receivers` is a buffer to reuse.
#[inline]
pub(super) fn count_crossings(
    rank: usize,
    sources: impl Iterator<Item = usize>,
    destinations: impl Iterator<Item = usize>,
    nodes: &[usize],
    receivers: &mut Vec<usize>,
) -> Result<(u32, u32), PlanError> {
    let (mut all, mut inter_node) = (0, 0);
    let mut count = |peer: usize| {
        all += u32::from(peer != rank);
        inter_node += u32::from(nodes[peer] != nodes[rank]);
    };
    sources.for_each(&mut count);
    receivers.clear();
    for peer in destinations.filter(|&peer| peer != rank) {
        receivers.try_push(peer)?;
    }
    receivers.sort_unstable();
    receivers.dedup();
    receivers.iter().copied().for_each(count);
    Ok((all, inter_node))
}

impl Dataflow {
    /// Holds the inputs, with room for every value, fold and read that can follow.
    fn of_inputs(section: &Section<'_>, program: &mut Program) -> Result<Self, PlanError> {
        let (Section { schedule, layout, .. }, [inputs, outputs]) = (section, section.ends());
        let (mut values, mut folds, mut reads) = (inputs + outputs, outputs, outputs);
        for transfer in schedule.steps.iter().flatten() {
            values += transfer.count * transfer.destinations.len();
            folds += transfer.count;
            reads += transfer.count * transfer.sources.len();
        }
        let mut flow = Self {
            inputs: 0,
            values: memory::with_capacity(values)?,
            folds: memory::with_capacity(folds)?,
            reads: memory::with_capacity(reads)?,
            lanes: program.lanes.len()..0,
        };
        for chunk in section.inputs() {
            let lane = lane_of(layout, chunk.rank, chunk.index).checked_sub(program.first_lane);
            let Some(lane) = lane.filter(|&lane| lane as usize >= flow.lanes.start) else {
                return Err(PlanError::Invalid(format!("the lane of {chunk} has been ended")));
            };
            flow.push_value(lane, NONE, chunk);
            program.lanes.try_grow_to(lane as usize + 1)?;
            program.lanes[lane as usize] = Lane {
                rank: chunk.rank as u32,
                share: (chunk.index / layout.chunks_per_share) as u32,
                part: (chunk.index % layout.chunks_per_share) as u32,
                ..Lane::default()
            };
        }
        (flow.inputs, flow.lanes.end) = (flow.values.len(), program.lanes.len());
        Ok(flow)
    }

    /// How a mean stores `value`.
    pub(super) fn scale(&self, value: usize) -> Scale {
        let sum = self.folds.get(self.values[value].summed_by as usize);
        let partial = sum.filter(|sum| !sum.delivered);
        partial.map(|sum| Scale::of_sum(sum.terms)).unwrap_or_default()
    }

    fn push_value(&mut self, lane: u32, summed_by: u32, chunk: Chunk) {
        self.values.push(Value {
            lane,
            summed_by,
            rank: chunk.rank as u16,
            area: chunk.area,
            index: chunk.index as u32,
            last_read: None,
        });
    }

    /// Records a fold, and returns its lane.
    fn push_fold(
        &mut self,
        step: usize,
        rank: usize,
        sources: impl IntoIterator<Item = u32>,
        destinations: impl IntoIterator<Item = Chunk>,
    ) -> u32 {
        let (id, step) = (self.folds.len() as u32, step as u32);
        let first_read = self.reads.len();
        self.reads.extend(sources);
        let sources = &self.reads[first_read..];
        let first = &self.values[sources[0] as usize];
        let adds = sources.len() > 1;
        let (mut lane, summed_by) = (first.lane, if adds { id } else { first.summed_by });

        let mut terms = 0u32;
        for &source in sources {
            let value = &mut self.values[source as usize];
            value.last_read = Some(later_read(value.last_read, (step, id)));
            lane = if value.lane == lane { lane } else { NONE };
            let earlier = self.folds.get_mut(value.summed_by as usize);
            terms = terms.saturating_add(earlier.map_or(1, |fold| {
                fold.added_to |= adds;
                fold.terms
            }));
        }

        let first_write = self.values.len() as u32;
        for chunk in destinations {
            self.push_value(lane, summed_by, chunk);
        }
        self.folds.push(Fold {
            lane,
            step,
            rank: rank as u16,
            reads: first_read as u32..self.reads.len() as u32,
            writes: first_write..self.values.len() as u32,
            terms,
            delivered: false,
            added_to: false,
        });
        lane
    }
}

/// The later of two reads, each a step and a fold. Two folds in one step leave no single reader.
pub(super) fn later_read(known: Option<(u32, u32)>, read: (u32, u32)) -> (u32, u32) {
    match known {
        Some(known) if known.0 == read.0 && known.1 != read.1 => (read.0, NONE),
        Some(known) => known.max(read),
        None => read,
    }
}
