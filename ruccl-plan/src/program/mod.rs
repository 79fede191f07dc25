//! A plan compiled (*lowered*) to a form that is safe to run on a caller's buffers. Only ruccl's
//! executor should use this module; it may change in any release.
//!
//! A program is a set of independent *lanes*. A lane holds every move that contributes to one chunk
//! of the result, so all its moves have the same length in any call. Lowering adds scratch space as
//! needed to guarantee that:
//!
//! - inputs are never written;
//! - a lane's moves may run one after another, and the moves of one step may run all at once;
//! - only scratch space and the outputs that the goal specifies are written.

mod allocate;
mod dataflow;
mod rotation;
mod scale;

use std::ops::Range;

pub(crate) use rotation::Rotation;
use ruccl_core::CollectiveStats;
use ruccl_core::kernel::Weighting;
pub use scale::Scale;
pub(crate) use scale::weighting;

use crate::layout::Layout;
use crate::limits::{MAX_RANKS, MAX_STEPS};
use crate::memory::TryGrow;
use crate::section::Section;
use crate::{Area, Plan, PlanError};

/// A [`Plan`], lowered.
#[derive(Debug)]
pub struct Program {
    chunks_per_share: usize,
    /// The number of lanes dropped by `forget_lanes`.
    first_lane: u32,
    lanes: Vec<Lane>,
    moves: Vec<Move>,
    operands: Vec<Operand>,
    scratch_slots: usize,
    widest_move: usize,
    longest_lane: usize,
    input_shares: usize,
    /// For each step, the runs of lanes whose chunks cross ranks in it.
    crossing_steps: Vec<Vec<Range<u32>>>,
    reduces: bool,
    can_average: bool,
}

/// The properties of a plan that determine which operators it supports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Folding {
    /// Whether any move has more than one source, and so needs an operator.
    pub reduces: bool,
    /// Whether the plan can compute a mean. It cannot if it adds one result into another.
    pub can_average: bool,
}

/// The moves that carry one chunk of the result.
#[derive(Clone, Debug, Default)]
pub struct Lane {
    rank: u32,
    share: u32,
    part: u32,
    moves: Range<u32>,
    crossings: u32,
    inter_node_crossings: u32,
}

impl Lane {
    /// A rank, and a share of its input, that this lane takes a chunk of.
    #[inline]
    pub fn source(&self) -> (usize, usize) {
        (self.rank as usize, self.share as usize)
    }

    /// How often its chunk crosses between ranks, and how often between nodes.
    pub(crate) fn crossings(&self) -> (u32, u32) {
        (self.crossings, self.inter_node_crossings)
    }
}

/// Folds one chunk from each source, and writes it to each destination.
#[derive(Clone, Debug)]
pub struct Move {
    /// In one word, since the moves are most of a large program.
    step_and_rank: u32,
    divisor: u32,
    operands: Range<u32>,
    sources: u32,
}

// The results are copied in a step after the last.
const _: () = assert!((MAX_STEPS as u64 + 1) * MAX_RANKS as u64 <= 1 << 32);

impl Move {
    /// The step that it belongs to.
    pub fn step(&self) -> usize {
        self.step_and_rank as usize / MAX_RANKS
    }

    /// The rank that it runs on.
    pub fn rank(&self) -> usize {
        self.step_and_rank as usize % MAX_RANKS
    }

    /// The divisor for a mean: the number of terms if this move completes a sum, and otherwise 1.
    #[inline]
    pub fn divisor(&self) -> usize {
        self.divisor as usize
    }
}

/// A lane's chunk within one share of a buffer, or one slot of the lane's own scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    rank: u16,
    area: Area,
    slot: u32,
    scale: Scale,
}

impl Operand {
    /// Whose memory it is.
    #[inline]
    pub fn rank(self) -> usize {
        self.rank.into()
    }

    /// Which buffer it is in.
    #[inline]
    pub fn area(self) -> Area {
        self.area
    }

    /// The share of the input or output, or the slot of scratch.
    #[inline]
    pub fn slot(self) -> usize {
        self.slot as usize
    }

    /// For a mean, how the value that the move reads or writes here is scaled.
    #[inline]
    pub fn scale(self) -> Scale {
        self.scale
    }
}

impl Program {
    /// Lowers `plan`. `nodes` gives each rank's node number.
    ///
    /// With `in_place`, the program is correct whether or not a rank's input and output overlap as
    /// in the collective's in-place form. For all-to-all and custom collectives, they must not
    /// overlap.
    ///
    /// It fails only if memory runs out.
    ///
    /// # Panics
    ///
    /// If `nodes` does not have one entry per rank.
    pub fn new(plan: &Plan, in_place: bool, nodes: &[usize]) -> Result<Self, PlanError> {
        assert_eq!(nodes.len(), plan.spec().ranks, "one node for each rank");
        let layout = plan.layout();
        let mut program = Self::empty(&layout);
        program.add(&Section::whole(plan.schedule(), &layout), in_place, nodes)?;
        Ok(program)
    }

    pub(crate) fn empty(layout: &Layout) -> Self {
        Self {
            chunks_per_share: layout.chunks_per_share,
            first_lane: 0,
            lanes: Vec::new(),
            moves: Vec::new(),
            operands: Vec::new(),
            scratch_slots: 0,
            widest_move: 0,
            longest_lane: 0,
            input_shares: layout.len(Area::Input) / layout.chunks_per_share,
            crossing_steps: Vec::new(),
            reduces: false,
            can_average: true,
        }
    }

    /// Lowers a verified section, whose lanes come after those that it has.
    pub(crate) fn add(
        &mut self,
        section: &Section<'_>,
        in_place: bool,
        nodes: &[usize],
    ) -> Result<(), PlanError> {
        let flow = dataflow::trace(section, nodes, self)?;
        allocate::allocate(&flow, section, in_place, self)
    }

    /// Records how often the chunk of `lane` crosses between ranks in one move, and between nodes.
    #[inline(always)]
    fn add_crossings(
        &mut self,
        lane: u32,
        step: usize,
        (crossings, inter_node): (u32, u32),
    ) -> Result<(), PlanError> {
        if crossings == 0 {
            return Ok(());
        }
        self.lanes[lane as usize].crossings += crossings;
        self.lanes[lane as usize].inter_node_crossings += inter_node;
        self.crossing_steps.try_grow_to(step + 1)?;
        let runs = &mut self.crossing_steps[step];
        match runs.last_mut() {
            Some(run) if run.contains(&lane) => {}
            Some(run) if run.end == lane => run.end += 1,
            _ => runs.try_push(lane..lane + 1)?,
        }
        Ok(())
    }

    /// Makes room for the next lanes, for a caller that has taken what it needs from these.
    pub(crate) fn forget_lanes(&mut self) {
        self.first_lane += self.lanes.len() as u32;
        self.lanes.clear();
        self.moves.clear();
        self.operands.clear();
        self.crossing_steps.iter_mut().for_each(Vec::clear);
    }

    /// The number in the whole plan of the first of [`lanes`](Self::lanes).
    pub(crate) fn first_lane(&self) -> u32 {
        self.first_lane
    }

    /// Each `(lane, step)` in which a chunk crosses between ranks, perhaps more than once.
    pub(crate) fn crossings(&self) -> impl Iterator<Item = (u32, u32)> {
        let steps = self.crossing_steps.iter().zip(0..);
        steps.flat_map(|(runs, step)| runs.iter().cloned().flatten().map(move |lane| (lane, step)))
    }

    /// The lanes.
    #[inline]
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// The elements that `lane` takes from a share of `share_len` elements.
    #[inline]
    pub fn part(&self, lane: &Lane, share_len: usize) -> Range<usize> {
        if self.chunks_per_share == 1 {
            return 0..share_len;
        }
        let (base, extra) = (share_len / self.chunks_per_share, share_len % self.chunks_per_share);
        let start = |part: usize| part * base + part.min(extra);
        start(lane.part as usize)..start(lane.part as usize + 1)
    }

    /// The moves of `lane`, in order.
    #[inline]
    pub fn moves(&self, lane: &Lane) -> &[Move] {
        &self.moves[lane.moves.start as usize..lane.moves.end as usize]
    }

    /// The sources and the destinations of a move.
    #[inline]
    pub fn operands(&self, of: &Move) -> (&[Operand], &[Operand]) {
        self.operands[of.operands.start as usize..of.operands.end as usize]
            .split_at(of.sources as usize)
    }

    /// The operands of all the moves of `lane`, in order, with each move's sources before its destinations.
    #[inline]
    pub fn lane_operands(&self, lane: &Lane) -> &[Operand] {
        let moves = self.moves(lane);
        let ends = moves.first().zip(moves.last());
        ends.map_or(&[], |(first, last)| {
            &self.operands[first.operands.start as usize..last.operands.end as usize]
        })
    }

    /// For a mean, the weighting of a move that reads or writes a partial sum.
    pub fn weighting(&self, of: &Move) -> Option<Weighting> {
        let (sources, destinations) = self.operands(of);
        weighting(sources.iter().map(|it| it.scale), destinations[0].scale, of.divisor())
    }

    /// The most slots of scratch that a lane uses.
    #[inline]
    pub fn scratch_slots(&self) -> usize {
        self.scratch_slots
    }

    /// The most operands that a move has.
    #[inline]
    pub fn widest_move(&self) -> usize {
        self.widest_move
    }

    /// The most operands that a lane has.
    #[inline]
    pub fn longest_lane(&self) -> usize {
        self.longest_lane
    }

    /// The mean number of operands in a lane, rounded up.
    #[inline]
    pub fn accesses_per_lane(&self) -> usize {
        self.operands.len().div_ceil(self.lanes.len().max(1))
    }

    /// Whether an input has more than one share.
    #[inline]
    pub fn splits_inputs(&self) -> bool {
        self.input_shares > 1
    }

    /// The number of shares in an input. For a rooted collective it is the root's.
    pub fn input_shares(&self) -> usize {
        self.input_shares
    }

    /// Whether any move has more than one source, and so needs an operator.
    pub fn reduces(&self) -> bool {
        self.reduces
    }

    /// Whether it can compute a mean. It cannot if one result is added into another.
    pub fn can_average(&self) -> bool {
        self.can_average
    }

    /// [`reduces`](Self::reduces) and [`can_average`](Self::can_average) together.
    pub fn folding(&self) -> Folding {
        Folding { reduces: self.reduces, can_average: self.can_average }
    }

    /// The traffic when lane `i` is `lane_bytes(i)` long. The algorithm is left for the caller.
    #[inline]
    pub fn stats(&self, lane_bytes: impl Fn(usize) -> usize) -> CollectiveStats {
        let mut stats = CollectiveStats::default();
        for (index, lane) in self.lanes.iter().enumerate() {
            let add = |total: usize, crossings: u32| {
                total.saturating_add(lane_bytes(index).saturating_mul(crossings as usize))
            };
            stats.transferred_bytes = add(stats.transferred_bytes, lane.crossings);
            stats.inter_node_bytes = add(stats.inter_node_bytes, lane.inter_node_crossings);
        }
        let carries_bytes = |runs: &&Vec<Range<u32>>| {
            runs.iter().cloned().flatten().any(|lane| lane_bytes(lane as usize) > 0)
        };
        stats.steps = self.crossing_steps.iter().filter(carries_bytes).count();
        stats
    }
}
