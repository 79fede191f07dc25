//! What a back end is given when a program observes a value.

use super::Snapshot;
use crate::Result;
use crate::backend::Site;

/// How the members of a group hold the value that a single rank would hold whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// Every member has the whole value.
    Replicated,
    /// The value is the members' pieces, joined in rank order along this dimension. They may be uneven.
    Shard(usize),
    /// The value is the sum of the members' values.
    Partial,
}

/// Who asked for an observation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// The program, which must make it on one rank and on several.
    Program,
    /// A library, in passing. It cannot know how the value lies on ranks that it was not given, so the value is
    /// compared only if its layout accounts for the whole world.
    Library,
}

/// One rank's part of a named value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Observation {
    /// The name of the value.
    pub name: String,
    /// What this rank holds of it.
    pub piece: Snapshot,
    /// As [`Layout::axes`](super::Layout::axes) gives them.
    pub axes: Vec<(Placement, usize)>,
    /// As [`Layout::known_ranks`](super::Layout::known_ranks) gives it.
    pub known_ranks: usize,
    /// Who asked for it.
    pub origin: Origin,
    /// Where that was.
    pub site: Site,
}

/// What takes the observations of a run.
pub trait Observer {
    /// Takes values that member `rank` of a group with these `members` has observed together.
    fn take(&self, rank: usize, members: &[usize], together: Vec<Observation>) -> Result<()>;
}
