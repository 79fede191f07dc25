//! What a plan must compute.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ruccl_core::Collective;

use crate::Quoted;

/// What a plan must compute.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goal {
    /// One of the standard collectives.
    Standard(Collective),
    /// A user-defined collective.
    Custom(Arc<CustomCollective>),
}

impl From<Collective> for Goal {
    fn from(collective: Collective) -> Self {
        Self::Standard(collective)
    }
}

impl From<CustomCollective> for Goal {
    fn from(custom: CustomCollective) -> Self {
        Self::Custom(Arc::new(custom))
    }
}

impl Goal {
    #[cfg(feature = "formats")]
    pub(crate) fn standard(&self) -> Option<Collective> {
        match self {
            Self::Standard(collective) => Some(*collective),
            Self::Custom(_) => None,
        }
    }

    /// Whether the goal specifies any output. It is false only for a custom collective with no
    /// results.
    pub fn has_result(&self) -> bool {
        !matches!(self, Self::Custom(custom) if custom.results.is_empty())
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Standard(collective) => match collective.root() {
                Some(root) => write!(f, "{collective} with root {root}"),
                None => write!(f, "{collective}"),
            },
            Self::Custom(custom) => write!(f, "custom collective {}", Quoted(&custom.name)),
        }
    }
}

/// A collective defined by what each output share must hold.
///
/// All ranks have the same number of input shares, and the same number of output shares. All shares
/// have the same length.
///
/// ```
/// use ruccl_plan::CustomCollective;
///
/// // Each rank gets the input of the rank before it.
/// let shift = (0..4).fold(CustomCollective::new("shift", 1, 1), |shift, rank| {
///     shift.with_result(rank, 0, [((rank + 3) % 4, 0)])
/// });
/// assert_eq!(shift.results[&(0, 0)], [(3, 0)]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CustomCollective {
    /// The collective's name.
    pub name: String,
    /// The number of shares in each rank's input.
    pub input_shares: usize,
    /// The number of shares in each rank's output.
    pub output_shares: usize,
    /// Maps each `(rank, output share)` to the list of `(rank, input share)` that are reduced into
    /// it. Outputs that are not listed stay unchanged.
    ///
    /// If the map is empty, verification checks only that the plan is safe to run, and the outputs
    /// are whatever the plan writes.
    pub results: BTreeMap<(usize, usize), Vec<(usize, usize)>>,
}

impl CustomCollective {
    /// A collective with no required results yet.
    pub fn new(name: impl Into<String>, input_shares: usize, output_shares: usize) -> Self {
        Self { name: name.into(), input_shares, output_shares, results: BTreeMap::new() }
    }

    /// Requires output `share` of `rank` to hold the reduction of `inputs`, each `(rank, share)`.
    #[must_use]
    pub fn with_result(
        mut self,
        rank: usize,
        share: usize,
        inputs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self {
        self.results.insert((rank, share), inputs.into_iter().collect());
        self
    }
}
