//! Finding the best algorithm for a topology.
//!
//! A search trades latency against bandwidth, measured as a [`Size`] of chunks, steps and rounds.
//!
//! ```
//! use ruccl_plan::Collective;
//! use ruccl_plan::lockstep::Size;
//! use ruccl_plan::synthesis::{Optimality, Synthesizer};
//!
//! let frontier = Synthesizer::new(&"ring:4".parse()?, Collective::AllGather)?.pareto(8)?;
//! let best = &frontier.solutions[0];
//! assert_eq!(best.algorithm.size(), Size::new(2, 2, 3));
//! assert_eq!(best.optimality, Optimality::Pareto { max_chunks: 8 });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Collectives
//!
//! - Broadcast, gather, scatter, all-gather and all-to-all are solved directly.
//! - Reduce and reduce-scatter are solved as broadcast and all-gather over the reversed links, and
//!   then run backwards.
//! - All-reduce is solved as a reduce-scatter followed by an all-gather. On four ranks, two halves
//!   of size (2, 2, 3) make an all-reduce of size (8, 4, 6).
//! - Custom collectives are solved in the same ways. All ranks that need a sum of some data must
//!   need the same sum, which rules out scan.
//!
//! # Method
//!
//! 1. **Greedy routing** gives the first results. In each round, every rank assigns its incoming
//!    links to the chunks that are hardest to get otherwise. It uses only shortest paths.
//! 2. **Network flows** give lower bounds. The data that must reach a rank, leave a rank or cross a
//!    bottleneck has to fit through the network, step by step. For example, this rules out
//!    all-gather at (3, 2, 4) on a DGX-1.
//! 3. **A SAT solver** (batsat) decides the remaining sizes. It first looks for a solution that has
//!    the topology's symmetries. A size counts as impossible only if the solver also refutes it
//!    without assuming symmetry.
//!
//! Each size gets a small effort at first, and more in later passes, so that one hard size cannot
//! use up the budget. Finding an algorithm is usually much easier than proving it optimal. For
//! example, all-to-all on `star:5` reaches its lower bound at once, but its frontier stays
//! unproved.
//!
//! # Limits
//!
//! Below, *total chunks* counts the chunks of all ranks.
//!
//! - The topology may have [`MAX_RANKS`] ranks.
//! - Total chunks × ranks may be at most 2²⁶. This allows all-to-all on 406 ranks.
//! - The solver is used for up to 256 steps, and while total chunks × links × steps is at most 2²¹.
//!   Larger problems get greedy results.

mod bounds;
mod greedy;
mod outcome;
mod phases;
mod problem;
mod sat;
mod search;
mod symmetry;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::{Duration, Instant};

use bounds::Ratio;
pub use outcome::{Finding, Frontier, LowerBound, Optimality, Progress, Solution, SynthesisError};
use phases::{Phases, best_combinations, total};
use problem::Routing;
use search::Search;

use crate::limits::{MAX_ACCESSES, MAX_CHUNKS, MAX_STEPS, within};
use crate::lockstep::{Algorithm, Conditions, Size};
use crate::{Collective, Goal, PlanError, Topology};

type Result<T, E = SynthesisError> = std::result::Result<T, E>;

/// The most ranks that synthesis supports.
pub const MAX_RANKS: usize = 1024;

/// The most chunks that [`Synthesizer::pareto`] may try. For all-reduce, the limit is this times
/// the number of ranks.
pub const MAX_FRONTIER_CHUNKS: usize = 64;

/// Searches for algorithms for one collective on one topology.
///
/// Chunk counts are per share, as in [`Size`]. All-reduce has one share, of which each rank sums a
/// part. Its chunk count must therefore be a multiple of [`least_chunks`](Self::least_chunks).
pub struct Synthesizer<'a> {
    topology: Topology,
    conditions: Conditions,
    phases: Phases,
    budget: Duration,
    progress: Box<dyn Fn(&Progress) + 'a>,
}

impl<'a> Synthesizer<'a> {
    /// The default time limit of a search.
    pub const DEFAULT_BUDGET: Duration = Duration::from_secs(10);

    /// Prepares to search for `goal` on all the ranks of `topology`.
    pub fn new(topology: &Topology, goal: impl Into<Goal>) -> Result<Self> {
        let ranks = within("ranks to synthesize for", topology.ranks(), MAX_RANKS)?;
        let goal = goal.into();
        // Its conditions alone take hundreds of megabytes at a size that no search accepts.
        if goal == Goal::Standard(Collective::AllToAll) {
            check_places(ranks * (ranks - 1), ranks)?;
        }
        Self::from_conditions(topology, Conditions::new(goal, ranks)?)
    }

    /// Prepares to search for the collective that `conditions` defines, such as one read from a
    /// collective file.
    pub fn from_conditions(topology: &Topology, conditions: Conditions) -> Result<Self> {
        within("ranks to synthesize for", topology.ranks(), MAX_RANKS)?;
        conditions.check_ranks(topology)?;
        Ok(Self {
            phases: Phases::new(topology, &conditions)?,
            topology: topology.clone(),
            conditions,
            budget: Self::DEFAULT_BUDGET,
            progress: Box::new(|_| {}),
        })
    }

    /// Sets the time limit of each search. At the limit, a search returns its best result so far.
    ///
    /// A search that has no result yet gets one extra second. The limit does not interrupt
    /// computing the lower bounds or verifying the results.
    #[must_use]
    pub fn with_budget(self, budget: Duration) -> Self {
        // Longer than anyone waits, and short enough to add to any clock.
        Self { budget: budget.min(Duration::from_secs(1 << 28)), ..self }
    }

    /// Sets a callback that receives the [`Progress`] of each search.
    #[must_use]
    pub fn with_progress(self, report: impl Fn(&Progress) + 'a) -> Self {
        Self { progress: Box::new(report), ..self }
    }

    /// The fewest chunks that a result can have. This is 1, except for all-reduce, where it is the
    /// number of ranks.
    pub fn least_chunks(&self) -> usize {
        self.phases.parts
    }

    /// Finds an algorithm with exactly `size.chunks` chunks, and at most `size.steps` steps and
    /// `size.rounds` rounds. Returns [`SynthesisError::Impossible`] if it proves that none exists.
    pub fn exact(&self, size: Size) -> Result<Solution> {
        let chunks = self.chunks_in_phase(size.chunks)?;
        within("rounds", size.rounds, MAX_STEPS)?;
        if size.rounds < size.steps {
            let problem = format!("each step takes a round, so {size} has too few rounds");
            return Err(PlanError::Invalid(problem).into());
        }
        let (mut searches, deadline) = self.start();
        searches.iter_mut().for_each(|search| search.deadline = deadline);
        let phases: Vec<usize> = self.phases.phases.iter().map(|phase| phase.problem).collect();
        let routings = search::exact(&mut searches, &phases, Size { chunks, ..size });
        let routings = routings.map_err(|finding| match finding {
            Finding::Impossible => {
                SynthesisError::Impossible { size, is_composed: self.is_composed() }
            }
            _ => self.undecided(&format!("{size} is neither found nor refuted"), deadline),
        })?;

        let meets_bounds = |(search, routing): (&Search<'_>, &Routing)| {
            (routing.size.steps, Ratio::of(routing.size))
                == (search.bounds.steps, search.bounds.ratio)
        };
        let optimality = match self.by_phase(&searches).zip(&routings).all(meets_bounds) {
            true => Optimality::Pareto { max_chunks: size.chunks },
            false => Optimality::Unproved,
        };
        self.solution(&searches, &routings.iter().collect::<Vec<_>>(), optimality)
    }

    /// Finds the algorithm with the fewest steps, given `chunks` chunks and one round per step. If
    /// the problem is too large for the solver, this is the same as [`greedy`](Self::greedy).
    pub fn least_steps(&self, chunks: usize) -> Result<Solution> {
        self.shortest(chunks, Search::least_steps)
    }

    /// Finds an algorithm with `chunks` chunks and one round per step, without the solver. The
    /// result may not be optimal.
    pub fn greedy(&self, chunks: usize) -> Result<Solution> {
        self.shortest(chunks, Search::greedy)
    }

    /// Finds the Pareto frontier: the fewest rounds per chunk for each number of steps, using up to
    /// `max_chunks` chunks. The search stops adding steps when it reaches the bandwidth lower
    /// bound.
    pub fn pareto(&self, max_chunks: usize) -> Result<Frontier> {
        let most = self.chunks_in_phase(max_chunks)?;
        within("chunks to try", max_chunks, MAX_FRONTIER_CHUNKS * self.least_chunks())?;
        let searches = self.run(|search| search.pareto(most))?;
        let least_steps = self.bound(&searches).steps;
        let is_settled = |spare_steps: usize| {
            searches
                .iter()
                .all(|it| it.is_settled(it.bounds.steps.saturating_add(spare_steps), most))
        };
        let mut solutions = Vec::new();
        for routings in best_combinations(self.by_phase(&searches).map(Search::frontier)) {
            let optimality = match is_settled(total(&routings).steps - least_steps) {
                true => Optimality::Pareto { max_chunks },
                false => Optimality::Unproved,
            };
            solutions.push(self.solution(&searches, &routings, optimality)?);
        }
        Ok(Frontier { solutions, is_complete: is_settled(usize::MAX) })
    }

    fn shortest<'s>(
        &'s self,
        chunks: usize,
        strategy: fn(&mut Search<'s>, usize),
    ) -> Result<Solution> {
        let in_phase = self.chunks_in_phase(chunks)?;
        let searches = self.run(|search| strategy(search, in_phase))?;
        let optimality = match searches.iter().all(Search::has_fewest_steps) {
            true => Optimality::FewestSteps { chunks },
            false => Optimality::Unproved,
        };
        let routings: Vec<_> = self.by_phase(&searches).filter_map(Search::fewest_steps).collect();
        self.solution(&searches, &routings, optimality)
    }

    /// The chunks of each demand, if a plan with `chunks` chunks a share can exist.
    fn chunks_in_phase(&self, chunks: usize) -> Result<usize, PlanError> {
        let parts = self.least_chunks();
        if chunks == 0 || !chunks.is_multiple_of(parts) {
            let (goal, ranks) = (self.conditions.goal(), self.conditions.ranks());
            let rule = match parts {
                1 => "at least 1".to_owned(),
                _ => format!("a multiple of {parts}, since each rank sums a part of the buffer"),
            };
            return Err(PlanError::Invalid(format!(
                "the chunks of {goal} on {ranks} ranks must be {rule}, not {chunks}"
            )));
        }
        let each = within("chunks", chunks, MAX_CHUNKS)? / parts;
        for problem in &self.phases.problems {
            check_places(problem.demands.len().saturating_mul(each), self.topology.ranks())?;
            let deliveries: usize = problem.demands.iter().map(|demand| demand.to.len()).sum();
            within("chunk accesses", deliveries.saturating_mul(2 * each), MAX_ACCESSES)?;
        }
        Ok(each)
    }

    /// A search for each problem, and the time by which all must end.
    fn start(&self) -> (Vec<Search<'_>>, Instant) {
        let (start, is_half) = (Instant::now(), self.is_composed());
        let report = move |size, finding| {
            (self.progress)(&Progress { elapsed: start.elapsed(), size, is_half, finding });
        };
        let problems = self.phases.problems.iter();
        (
            problems.map(|problem| Search::new(problem, Box::new(report))).collect(),
            start + self.budget,
        )
    }

    /// Runs `strategy` on each problem, with an equal share of the time that is left.
    fn run<'s>(&'s self, strategy: impl Fn(&mut Search<'s>)) -> Result<Vec<Search<'s>>> {
        let (mut searches, deadline) = self.start();
        for (waiting, search) in searches.iter_mut().enumerate().rev() {
            let now = Instant::now();
            search.deadline = now + deadline.saturating_duration_since(now) / (waiting as u32 + 1);
            strategy(search);
            if search.fewest_steps().is_none() {
                return Err(self.undecided("no algorithm was found", now));
            }
        }
        Ok(searches)
    }

    fn undecided(&self, result: &str, deadline: Instant) -> SynthesisError {
        SynthesisError::Undecided(match Instant::now() >= deadline {
            true => format!("{result} within the budget of {:?}", self.budget),
            false => format!("{result}: it is too large for the solver, and no greedy result fits"),
        })
    }

    fn is_composed(&self) -> bool {
        self.phases.phases.len() > 1
    }

    fn by_phase<'b, T>(&self, by_problem: &'b [T]) -> impl Iterator<Item = &'b T> {
        self.phases.phases.iter().map(|phase| &by_problem[phase.problem])
    }

    fn bound(&self, searches: &[Search<'_>]) -> LowerBound {
        let bounds = || self.by_phase(searches).map(|search| &search.bounds);
        let rounds = bounds().fold(0.0, |sum, bounds| sum + bounds.ratio.to_f64());
        LowerBound {
            steps: bounds().map(|bounds| bounds.steps).sum(),
            rounds_per_chunk: rounds / self.least_chunks() as f64,
        }
    }

    fn solution(
        &self,
        searches: &[Search<'_>],
        routings: &[&Routing],
        optimality: Optimality,
    ) -> Result<Solution> {
        let sends = self.phases.join(routings.iter().map(|routing| &routing.sends))?;
        let what = match self.conditions.goal() {
            Goal::Standard(collective) => collective.to_string(),
            Goal::Custom(_) => self.conditions.name().to_owned(),
        };
        let (place, chunks, steps) = (self.topology.name(), sends.chunks, sends.steps.len());
        let name = format!("{what} for {place}, chunks={chunks}, steps={steps}");
        let algorithm =
            Algorithm::new(&name, self.conditions.clone(), self.topology.clone(), sends)
                .map_err(PlanError::from)?;
        Ok(Solution {
            algorithm,
            optimality,
            bound: self.bound(searches),
            is_composed: self.is_composed(),
        })
    }
}

/// A search keeps a table of which ranks hold which chunks.
fn check_places(chunks: usize, ranks: usize) -> Result<(), PlanError> {
    within("chunks times ranks", chunks.saturating_mul(ranks), 4 * MAX_CHUNKS).map(drop)
}

impl fmt::Debug for Synthesizer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Synthesizer")
            .field("topology", &self.topology)
            .field("goal", self.conditions.goal())
            .field("budget", &self.budget)
            .finish_non_exhaustive()
    }
}
