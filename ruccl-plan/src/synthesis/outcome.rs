//! The progress reports, results and errors of a search.

use std::fmt;
use std::time::Duration;

use crate::lockstep::{Algorithm, Size};
use crate::{PlanError, TopologyError};

/// A synthesized algorithm, and how good it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Solution {
    /// The algorithm, verified and within the topology's bandwidths.
    pub algorithm: Algorithm,
    /// What has been proved about the algorithm's optimality.
    pub optimality: Optimality,
    /// Lower bounds for any algorithm for this collective and topology.
    pub bound: LowerBound,
    /// Whether the algorithm is a reduce-scatter followed by an all-gather. If so, `optimality` and
    /// `bound` cover only algorithms of that form.
    pub is_composed: bool,
}

impl Solution {
    /// The algorithm's rounds per chunk, divided by the lower bound. A value of 1 is optimal.
    pub fn bandwidth_gap(&self) -> f64 {
        match self.algorithm.size() {
            Size { rounds: 0, .. } => 1.0,
            size => size.rounds_per_chunk() / self.bound.rounds_per_chunk,
        }
    }
}

/// The best trade-offs between latency and bandwidth that a search found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Frontier {
    /// The solutions, in order of increasing steps and decreasing rounds per chunk.
    pub solutions: Vec<Solution>,
    /// Whether the frontier is proved complete, up to the allowed number of chunks.
    pub is_complete: bool,
}

/// What has been proved about a [`Solution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimality {
    /// No algorithm with up to `max_chunks` chunks improves on the steps or the rounds per chunk
    /// without making the other worse.
    Pareto {
        /// The most chunks that the proof covers.
        max_chunks: usize,
    },
    /// No algorithm with `chunks` chunks and one round per step has fewer steps.
    FewestSteps {
        /// The chunks that the proof covers.
        chunks: usize,
    },
    /// A better algorithm may exist.
    Unproved,
}

impl fmt::Display for Optimality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count: usize| if count == 1 { "" } else { "s" };
        match *self {
            Self::Pareto { max_chunks } => {
                write!(f, "proved optimal up to {max_chunks} chunk{}", plural(max_chunks))
            }
            Self::FewestSteps { chunks } => {
                write!(
                    f,
                    "proved optimal for {chunks} chunk{} and one round a step",
                    plural(chunks)
                )
            }
            Self::Unproved => f.write_str("not proved optimal"),
        }
    }
}

/// Lower bounds that hold for any number of chunks. They may not be attainable.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LowerBound {
    /// The fewest steps: the number of hops to the farthest receiver.
    pub steps: usize,
    /// The fewest rounds per chunk, set by the narrowest cut that was found.
    pub rounds_per_chunk: f64,
}

/// A progress report from a running search.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The time since the search began.
    pub elapsed: Duration,
    /// The size that the search examined.
    pub size: Size,
    /// Whether `size` describes one half of a composed algorithm.
    pub is_half: bool,
    /// The outcome for that size.
    pub finding: Finding,
}

/// What a search learned about one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// An algorithm of that size was found.
    Found,
    /// No algorithm of that size exists.
    Impossible,
    /// The size is still undecided. The search may return to it.
    Undecided,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let half = if self.is_half { " for one half" } else { "" };
        let finding = match self.finding {
            Finding::Found => "found",
            Finding::Impossible => "proved impossible",
            Finding::Undecided => "undecided so far",
        };
        write!(f, "{:7.3} s  {}{half} {finding}", self.elapsed.as_secs_f64(), self.size)
    }
}

/// Why a search has no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SynthesisError {
    /// The collective or the request is invalid, unsupported or too large.
    #[error(transparent)]
    Plan(#[from] PlanError),

    /// The topology cannot carry the collective.
    #[error(transparent)]
    Topology(#[from] TopologyError),

    /// The search proved that no algorithm has the requested size.
    #[error(
        "(chunks, steps, rounds) = {size} is proved impossible{}",
        if *is_composed { " for a reduce-scatter followed by an all-gather" } else { "" }
    )]
    #[non_exhaustive]
    Impossible {
        /// The size.
        size: Size,
        /// Whether the proof covers only a reduce-scatter followed by an all-gather.
        is_composed: bool,
    },

    /// The search neither found an algorithm nor ruled one out. Either the budget ran out, or the
    /// problem is too large for the solver.
    #[error("{0}")]
    Undecided(String),
}
