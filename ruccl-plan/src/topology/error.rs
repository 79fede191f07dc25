//! Errors from building and using topologies.

use ruccl_core::{Error, ErrorKind};

use crate::PlanError;

/// An error from building a topology, or from routing data over it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// The topology is invalid, or does not fit the plan.
    #[error("{0}")]
    Invalid(String),

    /// Data must move between ranks that have no path between them.
    #[error(
        "the topology is disconnected: no path leads from {} to {}",
        name_ranks(from),
        name_ranks(to)
    )]
    #[non_exhaustive]
    Disconnected {
        /// The ranks that have no path to any rank in `to`.
        from: Vec<usize>,
        /// All the other ranks.
        to: Vec<usize>,
    },
}

impl TopologyError {
    /// Splits `0..ranks` into those that have a path to some receiver, and those that have none.
    pub(crate) fn disconnected(ranks: usize, has_path: impl Fn(usize) -> bool) -> Self {
        let (to, from) = (0..ranks).partition(|&rank| has_path(rank));
        Self::Disconnected { from, to }
    }
}

impl From<TopologyError> for Error {
    fn from(error: TopologyError) -> Self {
        Self::new(ErrorKind::InvalidArgument, error.to_string())
    }
}

impl From<TopologyError> for PlanError {
    fn from(error: TopologyError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Writes sorted ranks as in `ranks 0 to 3, 6, 7`.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first} to {last}")],
        _ => run.iter().map(usize::to_string).collect(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}
