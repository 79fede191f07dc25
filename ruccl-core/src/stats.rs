//! What a call reports about the plan that ran.

use std::fmt;
use std::sync::Arc;

/// The algorithm that served a call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollectiveAlgorithm {
    /// Every result is made straight from the inputs, in one step.
    #[default]
    Direct,
    /// Data moves only from each rank to the next.
    Ring,
    /// Data moves inside nodes and between them in separate phases.
    Hierarchical,
    /// A plan that the caller supplied, by name.
    Plan(Arc<str>),
    /// The transport's own, such as MPI's reduction. Its traffic is unknown, and reported as none.
    Native,
}

impl fmt::Display for CollectiveAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Ring => "ring",
            Self::Hierarchical => "hierarchical",
            Self::Plan(name) => name,
            Self::Native => "native",
        })
    }
}

/// The communication that one call caused, over all of its ranks.
///
/// The figures come from the plan that ran. A transfer runs on one rank, and moves its length once
/// for each source on another rank and once for each other rank that it writes to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveStats {
    /// What ran. Where the chosen strategy cannot serve a call, this is what served it instead.
    pub algorithm: CollectiveAlgorithm,
    /// The number of steps in which bytes crossed between ranks.
    pub steps: usize,
    /// The bytes that crossed between ranks.
    pub transferred_bytes: usize,
    /// The part of those bytes that crossed between nodes.
    pub inter_node_bytes: usize,
}

impl CollectiveStats {
    /// Adds the traffic of a call that ran at the same time.
    pub(crate) fn include(&mut self, other: &Self) {
        self.steps = self.steps.max(other.steps);
        self.transferred_bytes += other.transferred_bytes;
        self.inter_node_bytes += other.inter_node_bytes;
    }
}
