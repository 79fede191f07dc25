//! The statistics that a call returns.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};
use std::sync::Arc;

/// The algorithm that served a call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollectiveAlgorithm {
    /// Every result is computed straight from the inputs, in one step.
    #[default]
    Direct,
    /// Data moves only from each rank to the next.
    Ring,
    /// Data moves inside nodes and between them in separate phases.
    Hierarchical,
    /// A plan that the caller supplied, by name.
    Plan(Arc<str>),
    /// The transport's own algorithm, such as MPI's reduction. Its traffic is unknown, and reported
    /// as zero.
    Native,
    /// Different algorithms, in statistics that were summed over several calls.
    Several,
}

impl fmt::Display for CollectiveAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Ring => "ring",
            Self::Hierarchical => "hierarchical",
            Self::Plan(name) => name,
            Self::Native => "native",
            Self::Several => "several",
        })
    }
}

/// The communication that one call caused, over all of its ranks.
///
/// The figures are computed from the plan that ran. Each transfer of the plan runs on one rank. Its
/// length counts once for each source on another rank, and once for each other rank that it writes
/// to. A call on one rank, or with no elements, takes 0 steps.
///
/// The figures of calls that ran one after another can be added up, with `+` or `sum`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveStats {
    /// The algorithm that ran. This is the fallback if the chosen strategy could not serve the
    /// call.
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

impl AddAssign for CollectiveStats {
    fn add_assign(&mut self, later: Self) {
        // A call that moved nothing says nothing of the algorithm. Nor does the default, with which a sum starts.
        if *self == Self::default() {
            self.algorithm = later.algorithm;
        } else if self.algorithm != later.algorithm && later != Self::default() {
            self.algorithm = CollectiveAlgorithm::Several;
        }
        self.steps += later.steps;
        self.transferred_bytes += later.transferred_bytes;
        self.inter_node_bytes += later.inter_node_bytes;
    }
}

impl Add for CollectiveStats {
    type Output = Self;

    fn add(mut self, later: Self) -> Self {
        self += later;
        self
    }
}

impl Sum for CollectiveStats {
    fn sum<I: Iterator<Item = Self>>(calls: I) -> Self {
        calls.fold(Self::default(), Self::add)
    }
}

#[cfg(test)]
mod tests {
    use super::CollectiveAlgorithm::{Direct, Ring, Several};
    use super::*;

    #[test]
    fn a_sum_names_the_algorithm_if_there_was_only_one() {
        let stats = |algorithm, n| CollectiveStats {
            algorithm,
            steps: n,
            transferred_bytes: 8 * n,
            inter_node_bytes: 2 * n,
        };
        assert_eq!(
            [stats(Ring, 1), stats(Direct, 0), stats(Ring, 2)].into_iter().sum::<CollectiveStats>(),
            stats(Ring, 3)
        );
        assert_eq!(stats(Ring, 1) + stats(Direct, 1), stats(Several, 2));
    }
}
