//! Observations, and the trait through which a back end receives them.

use super::Snapshot;
use crate::Result;
use crate::backend::Site;

/// How a value is divided among the members of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// Every member has the whole value.
    Replicated,
    /// The value is the members' pieces, concatenated in rank order along this dimension. The
    /// pieces may be uneven.
    Shard(usize),
    /// The value is the sum of the members' values.
    Partial,
}

/// Who asked for an observation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// The program. It must make the observation both on one rank and on several.
    Program,
    /// A library, without being asked. A library knows only the groups that it was given, so the
    /// value is compared only if its layout accounts for the whole world.
    Library,
}

/// One rank's part of a named value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Observation {
    /// The name of the value.
    pub name: String,
    /// This rank's part of the value.
    pub piece: Snapshot,
    /// The placement and size of each axis, from [`Layout::axes`](super::Layout::axes).
    pub axes: Vec<(Placement, usize)>,
    /// The number of ranks accounted for, from [`Layout::known_ranks`](super::Layout::known_ranks).
    pub known_ranks: usize,
    /// Who asked for the observation.
    pub origin: Origin,
    /// The call site of the observation.
    pub site: Site,
}

/// The receiver of a run's observations.
pub trait Observer {
    /// Receives the values that `rank` observed together, in a group with these `members`.
    fn take(&self, rank: usize, members: &[usize], together: Vec<Observation>) -> Result<()>;
}
