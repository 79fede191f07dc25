//! Algorithms expressed as sends over the links of a topology. Synthesis produces this form, and
//! MSCCL JSON stores it.
//!
//! Each piece of data has an *address*. A rank holds at most one value per address: the sum of some
//! of the contributions to that address. A send passes that value to a neighbour. The neighbour
//! stores it, adds it to its own value, or uses it to replace a partial sum that it includes.
//!
//! Each step lasts a whole number of *rounds*. A link's bandwidth is the number of sends that it
//! carries per round.

mod bandwidth;
mod conditions;
mod execute;

use std::fmt;

pub(crate) use bandwidth::least_rounds;
pub use conditions::Conditions;
pub(crate) use conditions::Contribution;

use crate::limits::{MAX_ACCESSES, within};
use crate::trace::{self, Message};
use crate::{Chunk, Collective, Goal, Link, Plan, PlanError, Quoted, Topology};

/// The chunks, steps and rounds of an algorithm, which determine its running time.
///
/// The time is `steps` latencies, plus `rounds / chunks` times the time to send one share over a
/// link of bandwidth 1. It prints as `(chunks, steps, rounds)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    /// The number of chunks that each share is cut into.
    pub chunks: usize,
    /// The number of steps.
    pub steps: usize,
    /// The total number of rounds in all steps.
    pub rounds: usize,
}

impl Size {
    /// The size with these numbers.
    pub fn new(chunks: usize, steps: usize, rounds: usize) -> Self {
        Self { chunks, steps, rounds }
    }

    /// The bandwidth cost, `rounds / chunks`.
    pub fn rounds_per_chunk(self) -> f64 {
        self.rounds as f64 / self.chunks as f64
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("({}, {}, {})", self.chunks, self.steps, self.rounds))
    }
}

/// One chunk crossing one link. With `c` chunks a share, part `p` of address `a` is `a * c + p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hop {
    pub(crate) address: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "send [{}, {}, {}]", self.address, self.from, self.to)
    }
}

/// The sends of each step, for some number of chunks a share.
#[derive(Clone, Debug)]
pub(crate) struct Sends {
    pub(crate) chunks: usize,
    pub(crate) steps: Vec<Vec<Hop>>,
}

impl Sends {
    /// A send for each chunk of `plan` that crosses ranks. Whether they compute its goal is still
    /// to be proved.
    fn of(plan: &Plan, conditions: &Conditions) -> Result<Self, PlanError> {
        let (chunks, inputs) = (plan.schedule().chunks_per_share, conditions.inputs());
        let address =
            |at: Chunk| Some(inputs[at.rank].get(at.index / chunks)? * chunks + at.index % chunks);
        // What has no address is an unused input, or a mixture. No result needs either.
        let hop = |Message { label, from, to, .. }| {
            label.filter(|_| from != to).map(|address| Hop { address, from, to })
        };
        let waves = trace::waves(plan, address)?.flatten();
        let steps = waves.map(|wave| wave.into_iter().filter_map(hop).collect::<Vec<_>>());
        Ok(Self { chunks, steps: steps.filter(|step| !step.is_empty()).collect() })
    }

    /// The same traffic with each chunk cut further, into a multiple of the present number.
    pub(crate) fn cut_into(&self, chunks: usize) -> Result<Self, PlanError> {
        let pieces = chunks / self.chunks;
        let sends: usize = self.steps.iter().map(Vec::len).sum();
        within("sends", sends.saturating_mul(pieces), MAX_ACCESSES)?;
        let cut = |&hop: &Hop| {
            (0..pieces).map(move |piece| Hop { address: hop.address * pieces + piece, ..hop })
        };
        let steps = self.steps.iter().map(|step| step.iter().flat_map(cut).collect()).collect();
        Ok(Self { chunks, steps })
    }

    /// These steps and then those of `next`, in the fewest chunks that suit both.
    pub(crate) fn then(&self, next: &Self) -> Result<Self, PlanError> {
        let chunks = common_multiple(self.chunks, next.chunks);
        let mut both = self.cut_into(chunks)?;
        both.steps.extend(next.cut_into(chunks)?.steps);
        Ok(both)
    }

    /// A topology with just the links that these sends use.
    fn links_used(&self, plan: &Plan) -> Result<Topology, PlanError> {
        let mut topology = Topology::new("the links that the plan uses", plan.spec().ranks)?;
        if let Some(size) = plan.spec().ranks_per_node {
            topology.set_ranks_per_node(size)?;
        }
        for hop in self.steps.iter().flatten() {
            topology.add_link(Link::new(hop.from, hop.to, 1))?;
        }
        Ok(topology)
    }
}

pub(crate) fn common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

/// Why sends are not an algorithm.
#[derive(Debug)]
pub(crate) enum SendsError {
    /// They do not compute the collective.
    WrongResult(String),
    /// Anything else.
    Plan(PlanError),
}

impl From<PlanError> for SendsError {
    fn from(error: PlanError) -> Self {
        Self::Plan(error)
    }
}

impl From<SendsError> for PlanError {
    fn from(error: SendsError) -> Self {
        match error {
            SendsError::WrongResult(problem) => Self::Invalid(problem),
            SendsError::Plan(error) => error,
        }
    }
}

/// A verified [`Plan`] that respects the links and bandwidths of a [`Topology`].
///
/// ```
/// use ruccl_plan::lockstep::{Algorithm, Size};
/// use ruccl_plan::{Collective, algorithms};
///
/// let scatter = algorithms::ring(Collective::ReduceScatter, 4)?;
/// let gather = algorithms::ring(Collective::AllGather, 4)?;
/// let all_reduce = Algorithm::compose(&scatter, &gather, Some(&"ring:4".parse()?))?;
/// assert_eq!(all_reduce.size(), Size::new(4, 6, 6));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "formats"), allow(dead_code))]
pub struct Algorithm {
    plan: Plan,
    pub(crate) conditions: Conditions,
    pub(crate) topology: Topology,
    pub(crate) sends: Sends,
    /// The length of each step.
    pub(crate) rounds: Vec<usize>,
    /// The steps between the starts of successive calls, if they overlap.
    pub(crate) pipeline: Option<usize>,
}

impl Algorithm {
    /// Proves `sends`, and gives each step the fewest rounds that it needs.
    pub(crate) fn new(
        name: &str,
        conditions: Conditions,
        topology: Topology,
        sends: Sends,
    ) -> Result<Self, SendsError> {
        conditions.check_ranks(&topology)?;
        let rounds = least_rounds(&topology, &sends)?;
        let mut schedule = execute::schedule(name, &conditions, &sends)?;
        schedule.spec.ranks_per_node = topology.ranks_per_node();
        Ok(Self { plan: schedule.verify()?, conditions, topology, sends, rounds, pipeline: None })
    }

    /// Converts `plan` to sends over `topology`. With `None`, the topology consists of the links
    /// that the plan uses.
    ///
    /// Fails if the plan uses a link that the topology lacks, or if a rank must hold two separate
    /// partial sums of the same data.
    pub fn from_plan(plan: &Plan, topology: Option<&Topology>) -> Result<Self, PlanError> {
        // Before the conditions are made, since they grow with the plan's chunks too.
        plan.check_expandable()?;
        let conditions = Conditions::new(plan.spec().goal.clone(), plan.spec().ranks)?;
        let sends = Sends::of(plan, &conditions)?;
        Self::restate(&plan.spec().name, plan, conditions, topology, sends)
    }

    /// Builds an all-reduce that runs `reduce_scatter` and then `all_gather` over `topology`. With
    /// `None`, the topology consists of the links that the plans use.
    pub fn compose(
        reduce_scatter: &Plan,
        all_gather: &Plan,
        topology: Option<&Topology>,
    ) -> Result<Self, PlanError> {
        let ranks = reduce_scatter.spec().ranks;
        let half = |plan: &Plan, which: &str, collective| {
            let spec = plan.spec();
            if spec.goal != Goal::Standard(collective) || spec.ranks != ranks {
                return Err(PlanError::Invalid(format!(
                    "the {which} plan must be {collective} on {ranks} ranks, but {} is {} on {}",
                    Quoted(&spec.name),
                    spec.goal,
                    spec.ranks
                )));
            }
            Sends::of(plan, &Conditions::new(collective, ranks)?)
        };
        let first = half(reduce_scatter, "first", Collective::ReduceScatter)?;
        let mut sends = first.then(&half(all_gather, "second", Collective::AllGather)?)?;
        // The halves have an address for each rank, which are all parts of the all-reduce's one.
        sends.chunks = sends.chunks.saturating_mul(ranks);
        let name = format!("{} + {}", reduce_scatter.spec().name, all_gather.spec().name);
        let conditions = Conditions::new(Collective::AllReduce, ranks)?;
        Self::restate(&name, reduce_scatter, conditions, topology, sends)
    }

    /// Proves the sends that were traced from `plan`.
    fn restate(
        name: &str,
        plan: &Plan,
        conditions: Conditions,
        topology: Option<&Topology>,
        sends: Sends,
    ) -> Result<Self, PlanError> {
        let topology =
            topology.map_or_else(|| sends.links_used(plan), |given| Ok(given.clone()))?;
        Self::new(name, conditions, topology, sends).map_err(|error| match error {
            SendsError::WrongResult(problem) => PlanError::Unsupported(format!(
                "{} keeps partial sums of the same data apart on one rank, where a send \
                 must add them up on arrival; as sends, {problem}",
                Quoted(name)
            )),
            SendsError::Plan(error) => error,
        })
    }

    /// The algorithm as a plan, ready to run or to write to a file.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The topology that the algorithm runs on.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The algorithm's chunks, steps and rounds.
    pub fn size(&self) -> Size {
        let rounds = self.rounds.iter().fold(0, |sum: usize, &rounds| sum.saturating_add(rounds));
        Size::new(self.sends.chunks, self.rounds.len(), rounds)
    }
}
