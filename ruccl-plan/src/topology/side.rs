//! The senders or the receivers of a switch.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A set of ranks. Clones share it.
#[derive(Clone)]
pub(crate) enum Side {
    /// In order.
    Listed(Arc<[usize]>),
    /// A list for each node of a large cluster would take more memory than all the rest.
    Outside(Arc<Outside>),
}

/// Every rank but those of one node.
pub(crate) struct Outside {
    node: Range<usize>,
    ranks: usize,
    /// Made only if it is asked for.
    list: OnceLock<Box<[usize]>>,
}

impl Side {
    pub(super) fn outside(node: Range<usize>, ranks: usize) -> Self {
        Self::Outside(Arc::new(Outside { node, ranks, list: OnceLock::new() }))
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Listed(ranks) => ranks.len(),
            Self::Outside(it) => it.ranks - it.node.len(),
        }
    }

    pub(super) fn highest(&self) -> Option<usize> {
        match self {
            Self::Listed(ranks) => ranks.last().copied(),
            Self::Outside(it) => (0..it.node.start).chain(it.node.end..it.ranks).next_back(),
        }
    }

    pub(super) fn contains(&self, rank: usize) -> bool {
        match self {
            Self::Listed(ranks) => ranks.binary_search(&rank).is_ok(),
            Self::Outside(it) => rank < it.ranks && !it.node.contains(&rank),
        }
    }

    pub(super) fn list(&self) -> &[usize] {
        match self {
            Self::Listed(ranks) => ranks,
            Self::Outside(it) => {
                it.list.get_or_init(|| (0..it.node.start).chain(it.node.end..it.ranks).collect())
            }
        }
    }
}

impl From<&Arc<[usize]>> for Side {
    fn from(ranks: &Arc<[usize]>) -> Self {
        Self::Listed(Arc::clone(ranks))
    }
}

impl PartialEq for Side {
    fn eq(&self, other: &Self) -> bool {
        self.list() == other.list()
    }
}

impl Eq for Side {}

impl fmt::Debug for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.list().fmt(f)
    }
}
