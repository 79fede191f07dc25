//! Unverified plans.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::{Area, Plan, PlanError, Spec, memory};

/// An unverified plan. Edit its fields freely, then call [`verify`](Self::verify) to get a
/// [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// What the schedule computes, and which calls it is meant for.
    pub spec: Spec,
    /// The number of chunks that each share of the input and output is cut into.
    pub chunks_per_share: usize,
    /// The number of chunks of scratch that each rank has.
    pub scratch_chunks: usize,
    /// The steps, in order. Transfers read the values from before their step.
    pub steps: Vec<Vec<Transfer>>,
}

impl Schedule {
    /// A schedule with no steps and no scratch.
    pub fn new(spec: Spec, chunks_per_share: usize) -> Self {
        Self { spec, chunks_per_share, scratch_chunks: 0, steps: Vec::new() }
    }

    /// Proves that the schedule computes its goal.
    ///
    /// The verifier runs the schedule on symbols, tracking each chunk as a multiset of input
    /// chunks. It checks that:
    ///
    /// - every access is in bounds;
    /// - no chunk is read before it is written;
    /// - no step writes a chunk twice;
    /// - every output ends with each of its required inputs exactly once.
    pub fn verify(self) -> Result<Plan, PlanError> {
        Plan::new(self)
    }

    /// The number of single chunks that its transfers read and write.
    pub(crate) fn accesses(&self) -> usize {
        self.steps.iter().flatten().map(Transfer::accesses).fold(0, usize::saturating_add)
    }
}

/// An operation that reduces ranges of chunks in order, and writes the result to one or more
/// ranges.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The rank that runs the transfer.
    pub rank: usize,
    /// The number of consecutive chunks in each range.
    pub count: usize,
    /// The first chunk of each range to read. With one source, the transfer is a copy.
    pub sources: Vec<Chunk>,
    /// The first chunk of each range to write.
    pub destinations: Vec<Chunk>,
    /// A hint for GPU runtimes, which run channels in parallel.
    pub channel: Option<u32>,
    /// Where the transfer was defined. Equality ignores this field.
    pub origin: Option<Origin>,
}

impl Transfer {
    /// A transfer with no channel and no origin.
    pub fn new(rank: usize, count: usize, sources: Vec<Chunk>, destinations: Vec<Chunk>) -> Self {
        Self { rank, count, sources, destinations, channel: None, origin: None }
    }

    /// The messages that the transfer needs, as `(from, to)` ranks. There is one for each remote
    /// source, and one for each remote destination rank.
    pub fn crossings(&self) -> impl Iterator<Item = (usize, usize)> {
        let remote = |chunk: &Chunk| Some(chunk.rank).filter(|&rank| rank != self.rank);
        let mut receivers: Vec<usize> = self.destinations.iter().filter_map(remote).collect();
        receivers.sort_unstable();
        receivers.dedup();
        let inbound = self.sources.iter().filter_map(remote).map(|from| (from, self.rank));
        inbound.chain(receivers.into_iter().map(|to| (self.rank, to)))
    }

    /// The same transfer with the first chunk of each range changed.
    #[cfg(feature = "formats")]
    pub(crate) fn with_chunks(&self, change: impl Fn(Chunk) -> Chunk) -> Self {
        self.clone().map_chunks(change)
    }

    /// Changes the first chunk of each range.
    pub(crate) fn map_chunks(mut self, change: impl Fn(Chunk) -> Chunk) -> Self {
        self.sources.iter_mut().chain(&mut self.destinations).for_each(|it| *it = change(*it));
        self
    }

    pub(crate) fn try_clone(&self) -> Result<Self, PlanError> {
        Ok(Self {
            sources: memory::collect(self.sources.iter().copied())?,
            destinations: memory::collect(self.destinations.iter().copied())?,
            origin: self.origin.clone(),
            ..*self
        })
    }

    /// The number of single chunks that it reads and writes.
    pub(crate) fn accesses(&self) -> usize {
        self.count.saturating_mul(self.sources.len() + self.destinations.len())
    }
}

impl PartialEq for Transfer {
    fn eq(&self, other: &Self) -> bool {
        (self.rank, self.count, self.channel) == (other.rank, other.count, other.channel)
            && self.sources == other.sources
            && self.destinations == other.destinations
    }
}

impl Eq for Transfer {}

/// One chunk of one rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chunk {
    /// The rank that holds the chunk.
    pub rank: usize,
    /// The buffer that holds the chunk.
    pub area: Area,
    /// The chunk's index in that buffer.
    pub index: usize,
}

impl Chunk {
    /// The chunk at `index` in `area` of `rank`.
    pub fn new(rank: usize, area: Area, index: usize) -> Self {
        Self { rank, area, index }
    }

    /// The chunk `by` places further on.
    pub(crate) fn offset(self, by: usize) -> Self {
        Self::new(self.rank, self.area, self.index.saturating_add(by))
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} {}[{}]", self.rank, self.area, self.index)
    }
}

/// Where a transfer was defined.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// A line of Rust that called the builder.
    Code(&'static Location<'static>),
    /// A location in a plan file, such as a GPU, thread block and step.
    File(Arc<str>),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(location) => write!(f, "{}:{}", location.file(), location.line()),
            Self::File(place) => f.write_str(place),
        }
    }
}
