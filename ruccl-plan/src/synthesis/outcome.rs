//! What a search reports, on its way and at its end.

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
    /// What has been proved about it.
    pub optimality: Optimality,
    /// What no algorithm can beat.
    pub bound: LowerBound,
    /// Whether it is a reduce-scatter and then an all-gather. If so, `optimality` and `bound`
    /// speak only of algorithms of that form.
    pub is_composed: bool,
}

impl Solution {
    /// Its rounds for each chunk as a multiple of the lower bound: 1 is the best there can be.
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
    /// Each has more steps than the one before, and fewer rounds for each chunk.
    pub solutions: Vec<Solution>,
    /// Whether it is proved that there are no others, up to the chunks that were allowed.
    pub is_complete: bool,
}

/// What has been proved about a [`Solution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimality {
    /// No algorithm with up to `max_chunks` chunks has fewer steps, or fewer rounds for each chunk,
    /// without having more of the other.
    Pareto {
        /// The most chunks that the proof covers.
        max_chunks: usize,
    },
    /// No algorithm with `chunks` chunks and one round a step has fewer steps.
    FewestSteps {
        /// The chunks that the proof covers.
        chunks: usize,
    },
    /// There may be a better one.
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

/// What no algorithm can beat, with any number of chunks. It may be that none can reach it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LowerBound {
    /// The hops to the farthest receiver.
    pub steps: usize,
    /// What the narrowest cut that was found needs.
    pub rounds_per_chunk: f64,
}

/// News from a running search.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The time since it began.
    pub elapsed: Duration,
    /// The size that it looked at.
    pub size: Size,
    /// Whether that is the size of one half of a composed algorithm.
    pub is_half: bool,
    /// What it learned.
    pub finding: Finding,
}

/// What a search learned about one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// It has an algorithm of that size.
    Found,
    /// It has proved that there is none.
    Impossible,
    /// It has put the size aside for now.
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
    /// The collective or the request makes no sense, is not supported, or is too large.
    #[error(transparent)]
    Plan(#[from] PlanError),

    /// The topology cannot carry the collective.
    #[error(transparent)]
    Topology(#[from] TopologyError),

    /// It is proved that no algorithm has the size that was asked for.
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

    /// The budget ran out, or the size is beyond the solver, before anything was found or refuted.
    #[error("{0}")]
    Undecided(String),
}
