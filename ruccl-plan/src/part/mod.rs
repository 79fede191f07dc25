//! One rank's part of a plan, for back ends whose ranks share no memory.

mod builder;
mod lengths;
mod traffic;

use std::ops::Range;

pub(crate) use builder::PartBuilder;
use lengths::Lanes;
pub use lengths::Lengths;
use ruccl_core::kernel::Weighting;
use ruccl_core::{Collective, CollectiveAlgorithm, CollectiveStats, Error, ErrorKind};
use traffic::Traffic;

use crate::lanewise::Target;
use crate::layout::{Layout, standard_result};
use crate::program::{Folding, Program, Scale, weighting};
use crate::{Area, Goal, Plan, PlanError, algorithms};

/// The sends, receives and local reductions that one rank performs to run a plan.
///
/// Every rank must execute its [`rounds`](Self::rounds) with the same lengths and window. The
/// outputs are then bitwise identical to running the plan on threads.
///
/// A rank's input and output may overlap as in the collective's in-place form. For all-to-all and
/// custom collectives, they must not overlap.
///
/// ```
/// use ruccl_plan::{Area, Collective, Lengths, Part, Piece, algorithms};
///
/// let plan = algorithms::ring(Collective::AllReduce, 4)?;
/// let part = Part::new(&plan, 1, &[0, 0, 1, 1])?; // rank 1, on the first of two nodes
/// let first = part.rounds(Lengths::Even(8), usize::MAX).next().unwrap();
/// assert_eq!(first.sends, [(2, Piece { area: Area::Input, range: 0..2 })]);
/// assert_eq!(part.stats(Lengths::Even(8), size_of::<f32>()).inter_node_bytes, 96);
/// # Ok::<(), ruccl_plan::PlanError>(())
/// ```
#[derive(Debug)]
pub struct Part {
    layout: Layout,
    rank: usize,
    /// In order of their rounds.
    actions: Vec<Action>,
    places: Vec<Place>,
    scratch_slots: usize,
    traffic: Traffic,
    folding: Folding,
    algorithm: CollectiveAlgorithm,
}

/// A batch of sends and receives that may run concurrently, followed by local reductions.
///
/// Between two ranks, the nth send matches the nth receive, and the two have the same length. No
/// piece is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Round {
    /// The pieces to send, each with its destination rank.
    pub sends: Vec<(usize, Piece)>,
    /// The pieces to receive, each with its source rank.
    pub receives: Vec<(usize, Piece)>,
    /// The reductions to run, in order, after the sends and receives complete.
    pub folds: Vec<Fold>,
}

/// A range of elements in a rank's input, output or scratch space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The buffer that holds the elements.
    pub area: Area,
    /// The elements' indices in that buffer.
    pub range: Range<usize>,
}

/// One call of the reduction [kernel](ruccl_core::kernel::Kernel), on pieces of equal length.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fold {
    /// The pieces to reduce, in order. With one source, the fold is a copy.
    pub sources: Vec<Piece>,
    /// The pieces to write. Each is either identical to a source or overlaps no source.
    pub destinations: Vec<Piece>,
    /// The divisor, if the operator is a mean.
    pub divisor: usize,
    /// The scaling that keeps the partial sums of a mean from overflowing. It is set if the fold
    /// reads or writes a partial sum.
    ///
    /// Apply the weighting either in every fold on every rank, or in none.
    pub weighting: Option<Weighting>,
}

impl Fold {
    /// The weights and the divisor for [`Kernel::run_weighted`](ruccl_core::kernel::Kernel::run_weighted).
    pub fn weights_and_divisor(&self) -> (&[usize], usize) {
        self.weighting.as_ref().map_or((&[], self.divisor), |it| (&it.weights, it.divisor))
    }
}

/// A send, a receive or a fold of one lane, whatever its length.
#[derive(Debug)]
struct Action {
    round: u32,
    lane: u32,
    kind: Kind,
    /// A range of `Part::places`.
    places: Range<u32>,
}

impl Action {
    fn places(&self) -> Range<usize> {
        self.places.start as usize..self.places.end as usize
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Send(u16),
    Receive(u16),
    Fold { sources: u32, divisor: u32 },
}

/// A share of the input or output, or a slot of scratch.
#[derive(Clone, Copy, Debug)]
struct Place {
    area: Area,
    slot: u32,
    scale: Scale,
}

/// Whether to lower the plan for in-place calls. Some ranks may call in place while others do not,
/// and all must agree on the messages. So a part is lowered as in place whenever that is possible.
pub(crate) fn may_be_in_place(layout: &Layout) -> bool {
    matches!(layout.goal, Goal::Standard(collective) if collective != Collective::AllToAll)
}

impl Part {
    /// Extracts the part of `rank` from `plan`. `nodes` gives each rank's node number.
    pub fn new(plan: &Plan, rank: usize, nodes: &[usize]) -> Result<Self, PlanError> {
        let name = plan.spec().name.as_str();
        let layout = plan.layout();
        let mut part = PartBuilder::new(&layout, rank, nodes)?;
        let program = Program::new(plan, may_be_in_place(&layout), nodes)?;
        part.add(&program)?;
        part.finish(program.folding(), CollectiveAlgorithm::Plan(name.into()))
    }

    /// The part of `rank` in the [direct](algorithms::direct) plan. This avoids building the whole
    /// plan in memory.
    pub fn direct(collective: Collective, rank: usize, nodes: &[usize]) -> Result<Self, PlanError> {
        let (ranks, target) = (nodes.len(), Target::Part { rank, nodes });
        let plan = algorithms::write_direct(collective, ranks, ranks, target)?;
        plan.finish_lanes()?.into_part(CollectiveAlgorithm::Direct)
    }

    /// The rounds of one call.
    ///
    /// Each pass through the plan moves at most `window` elements of each chunk. The passes repeat
    /// until all elements have moved.
    pub fn rounds<'a>(
        &'a self,
        lengths: Lengths<'a>,
        window: usize,
    ) -> impl Iterator<Item = Round> + 'a {
        let (lanes, longest) = (self.lanes(lengths), self.longest_lane(lengths));
        let window = window.min(longest).max(1);
        let starts = [Area::Input, Area::Output]
            .map(|area| lengths.starts(self.rank, area, self.shares(area)));
        let rounds = || self.actions.chunk_by(|a, b| a.round == b.round);
        let passes = (0..longest).step_by(window);
        let rounds = passes.flat_map(move |done| rounds().map(move |actions| (done, actions)));
        let rounds = rounds.map(move |(done, actions)| {
            let mut round = Round::default();
            for action in actions {
                let lane = lanes.range(action.lane as usize);
                let len = lane.len().saturating_sub(done).min(window);
                let piece = |&Place { area, slot, .. }: &Place| {
                    let start = match area {
                        Area::Scratch => window.saturating_mul(slot as usize),
                        _ => starts[area as usize][slot as usize].saturating_add(lane.start + done),
                    };
                    Piece { area, range: start..start.saturating_add(len) }
                };
                let places = &self.places[action.places()];
                match action.kind {
                    _ if len == 0 => {}
                    Kind::Send(to) => round.sends.push((to.into(), piece(&places[0]))),
                    Kind::Receive(from) => round.receives.push((from.into(), piece(&places[0]))),
                    Kind::Fold { sources, divisor } => {
                        let pieces = |places: &[Place]| places.iter().map(piece).collect();
                        let (sources, destinations) = places.split_at(sources as usize);
                        let (scales, divisor) =
                            (sources.iter().map(|it| it.scale), divisor as usize);
                        let weighting = weighting(scales, destinations[0].scale, divisor);
                        let (sources, destinations) = (pieces(sources), pieces(destinations));
                        round.folds.push(Fold { sources, destinations, divisor, weighting });
                    }
                }
            }
            round
        });
        rounds.filter(|round| *round != Round::default())
    }

    /// The number of scratch elements that [`rounds`](Self::rounds) needs for the same arguments.
    pub fn scratch_len(&self, lengths: Lengths<'_>, window: usize) -> usize {
        window.max(1).min(self.longest_lane(lengths)).saturating_mul(self.scratch_slots)
    }

    /// The traffic of the whole call, over all of its ranks.
    #[inline]
    pub fn stats(&self, lengths: Lengths<'_>, element_size: usize) -> CollectiveStats {
        let mut stats = self.traffic.stats(self.lanes(lengths), element_size);
        stats.algorithm = self.algorithm.clone();
        stats
    }

    #[inline]
    fn lanes<'a>(&self, lengths: Lengths<'a>) -> Lanes<'a> {
        Lanes { lengths, ranks: self.layout.ranks, chunks_per_share: self.layout.chunks_per_share }
    }

    fn longest_lane(&self, lengths: Lengths<'_>) -> usize {
        let lanes = self.lanes(lengths);
        self.actions.iter().map(|it| lanes.range(it.lane as usize).len()).max().unwrap_or(0)
    }

    fn shares(&self, area: Area) -> usize {
        self.layout.len(area) / self.layout.chunks_per_share
    }
}

/// Only ruccl's own back ends should use these methods; they may change in any release.
#[doc(hidden)]
impl Part {
    pub fn folding(&self) -> Folding {
        self.folding
    }

    #[inline]
    pub fn algorithm(&self) -> &CollectiveAlgorithm {
        &self.algorithm
    }

    /// Describes each share of this rank's output in a standard collective, in order. Each item is
    /// the range of ranks whose inputs are reduced, and the range of elements taken from each
    /// input.
    #[inline]
    pub fn results(&self, lengths: Lengths<'_>) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (rank, ranks) = (self.rank, self.layout.ranks);
        let results = (0..).map_while(move |share| {
            let Goal::Standard(collective) = self.layout.goal else { return None };
            let result = standard_result(collective, ranks, rank, share);
            Some((collective, result.filter(|_| share < collective.output_shares(rank, ranks))?))
        });
        results.map(move |(collective, (sources, share))| {
            let from = sources.start;
            // An input of one share, as in a gather, is as long as its rank's share of the output.
            let whose = if collective.input_shares(from, ranks) == 1 { from } else { share };
            let start = lengths.start(from, Area::Input, share);
            [sources, start..start + lengths.share(from, Area::Input, whose)]
        })
    }

    /// The length of a share, when the plan is called by name on buffers of these lengths.
    pub fn share_len(&self, input: usize, output: usize) -> ruccl_core::Result<usize> {
        let (inputs, outputs) = match self.layout.goal {
            Goal::Standard(it) => {
                (self.shares(Area::Input), it.output_shares(self.rank, self.layout.ranks))
            }
            Goal::Custom(_) => (self.shares(Area::Input), self.shares(Area::Output)),
        };
        let len = input / inputs;
        if input == len * inputs && (outputs == 0 || len.checked_mul(outputs) == Some(output)) {
            return Ok(len);
        }
        let problem = format!(
            "plan {} needs an input of {inputs} equal shares and an output of {outputs}, but \
             these have {input} and {output} elements",
            crate::Quoted(&self.algorithm.to_string())
        );
        Err(Error::new(ErrorKind::InvalidLength, problem))
    }
}
