//! The standard collectives and the shapes of their buffers.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, names};

/// A standard collective operation.
///
/// The buffers of a collective are measured in *shares*, which are runs of elements. A buffer holds
/// one share, or one share per rank, or none if only the root uses it.
///
/// A collective prints and parses as a name such as `all-reduce`. Parsing gives root 0.
///
/// ```
/// use ruccl_core::Collective;
///
/// let gather = "gather".parse::<Collective>()?.with_root(2);
/// assert_eq!(gather.input_shares(0, 4), 1);
/// assert_eq!(gather.output_shares(0, 4), 0);
/// assert_eq!(gather.output_shares(2, 4), 4);
/// # Ok::<(), ruccl_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the root's input.
    Broadcast {
        /// The rank that has the data.
        root: usize,
    },
    /// The root gets the reduction of all inputs.
    Reduce {
        /// The rank that gets the result.
        root: usize,
    },
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets all inputs, in rank order.
    Gather {
        /// The rank that gets the result.
        root: usize,
    },
    /// Rank `r` gets share `r` of the root's input.
    Scatter {
        /// The rank that has the data.
        root: usize,
    },
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets the reduction of share `r` of all inputs.
    ReduceScatter,
    /// Rank `r` gets share `r` of every input, in rank order.
    AllToAll,
    /// Rank `r` gets the reduction of the inputs of ranks 0 to `r`, inclusive.
    Scan,
}

impl Collective {
    /// Every collective, with root 0 where it has a root.
    pub const ALL: &[Self] = &[
        Self::Broadcast { root: 0 },
        Self::Reduce { root: 0 },
        Self::AllReduce,
        Self::Gather { root: 0 },
        Self::Scatter { root: 0 },
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Scan,
    ];

    /// The root, if this collective has one.
    #[inline]
    pub fn root(mut self) -> Option<usize> {
        self.root_mut().copied()
    }

    /// Returns this collective with another root. A collective that has no root is unchanged.
    #[must_use]
    pub fn with_root(mut self, root: usize) -> Self {
        if let Some(own) = self.root_mut() {
            *own = root;
        }
        self
    }

    #[inline]
    fn root_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// Whether the collective combines elements with a [`ReduceOp`](crate::ReduceOp).
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::Reduce { .. } | Self::AllReduce | Self::ReduceScatter | Self::Scan)
    }

    /// The number of shares in the input of `rank`, in a group of size `ranks`.
    #[inline]
    pub fn input_shares(self, rank: usize, ranks: usize) -> usize {
        match self {
            Self::Broadcast { root } | Self::Scatter { root } if root != rank => 0,
            Self::Scatter { .. } | Self::ReduceScatter | Self::AllToAll => ranks,
            _ => 1,
        }
    }

    /// The number of shares in the output of `rank`, in a group of size `ranks`.
    #[inline]
    pub fn output_shares(self, rank: usize, ranks: usize) -> usize {
        match self {
            Self::Reduce { root } | Self::Gather { root } if root != rank => 0,
            Self::Gather { .. } | Self::AllGather | Self::AllToAll => ranks,
            _ => 1,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::AllReduce => "all-reduce",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "all-to-all",
            Self::Scan => "scan",
        })
    }
}

impl FromStr for Collective {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        names::parse("collective", text, Self::ALL)
    }
}
