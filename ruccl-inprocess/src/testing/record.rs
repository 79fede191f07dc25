//! What a run communicated.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Brief, Original, Site};
use ruccl_core::{Collective, CollectiveStats, ElementType, Error};

/// Every call of every rank in one run; see [`Recorder`](super::Recorder).
///
/// It prints as a summary with a line for each call site. Totals count each successful collective
/// or message once, however many ranks took part.
#[derive(Clone, Debug)]
pub struct Record {
    pub(super) calls: Vec<RecordedCall>,
    pub(super) traffic: Traffic,
    pub(super) has_topology: bool,
}

/// One call of one rank. It prints as in `all_reduce(8 x f32, sum) at src/train.rs:12`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordedCall {
    /// The caller's rank in the world.
    pub rank: usize,
    /// The call's number on that rank, from 1, as a [`Fault`](super::Fault) uses it.
    pub number: usize,
    /// The name of the method. A message is `send` or `recv`, or `probe` if it only asks for a size.
    pub method: &'static str,
    /// Where it was made.
    pub site: Site,
    /// Its [label](crate::Communicator::with_label).
    pub label: Option<String>,
    /// The [name](crate::Communicator::with_name) of its group.
    pub group_name: Option<String>,
    /// The members of its group, as ranks of the world.
    pub group: Arc<[usize]>,
    /// What it computes, if it is a standard collective.
    pub collective: Option<Collective>,
    /// For a message, the other rank in the world, once that is known.
    pub peer: Option<usize>,
    /// For a message, its tag.
    pub tag: Option<u32>,
    /// The type of its elements, if it has buffers.
    pub element: Option<ElementType>,
    /// The size of this rank's larger buffer, input or output.
    pub bytes: usize,
    /// If it succeeded, the algorithm and the traffic of all the ranks that took part.
    pub stats: Option<CollectiveStats>,
    /// If it failed, why.
    pub error: Option<Error>,
    /// When it began, from the start of the run.
    pub start: Duration,
    /// The time until it returned or was waited for. `None` if it has not ended.
    pub duration: Option<Duration>,
    /// If the recorder has a topology and the call moved data, the cost model's time. Uneven shares
    /// are priced as even ones in a buffer as large as any rank's.
    pub predicted: Option<Duration>,
    text: Arc<str>,
    /// Whether it is part of a method, and not the first of that method's calls.
    pub(super) is_continuation: bool,
    /// Whether totals count this call. They count one rank's call for each collective or message.
    pub(super) is_counted: bool,
}

impl RecordedCall {
    /// A call with no buffers that has yet to begin.
    pub(crate) fn new(
        (rank, number): (usize, usize),
        group: Arc<[usize]>,
        method: &'static str,
        call: &Brief,
        text: String,
    ) -> Self {
        Self {
            rank,
            number,
            method: call.names.original().map_or(method, Original::method),
            site: call.site,
            label: call.names.label().map(str::to_owned),
            group_name: call.names.group().map(str::to_owned),
            group,
            collective: None,
            peer: None,
            tag: None,
            element: None,
            bytes: 0,
            stats: None,
            error: None,
            start: Duration::ZERO,
            duration: None,
            predicted: None,
            text: text.into(),
            is_continuation: call.is_continuation,
            is_counted: false,
        }
    }

    /// Whether two calls of one rank, which have yet to begin, differ only in their numbers.
    pub(super) fn is_repeat_of(&self, other: &Self) -> bool {
        #[rustfmt::skip]
        let Self {
            method, site, label, group_name, group, collective, peer, tag, element, bytes, text, is_continuation,
            rank: _, number: _, stats: _, error: _, start: _, duration: _, predicted: _, is_counted: _,
        } = self;
        (site, text, method, label, group_name)
            == (&other.site, &other.text, &other.method, &other.label, &other.group_name)
            && (*collective, *peer, *tag, *element, *bytes, *is_continuation)
                == (
                    other.collective,
                    other.peer,
                    other.tag,
                    other.element,
                    other.bytes,
                    other.is_continuation,
                )
            && Arc::ptr_eq(group, &other.group)
    }

    pub(super) fn hold(&mut self, len: usize, element: ElementType) {
        (self.element, self.bytes) = (Some(element), len * element.size());
    }

    /// Its traffic, if totals count it.
    pub(super) fn counted_stats(&self) -> Option<&CollectiveStats> {
        self.stats.as_ref().filter(|_| self.is_counted)
    }
}

impl fmt::Display for RecordedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl Record {
    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.traffic.ranks
    }

    /// Every call, ordered by rank, and then as the rank made them.
    pub fn calls(&self) -> &[RecordedCall] {
        &self.calls
    }

    /// The calls of one rank, in order.
    pub fn calls_of(&self, rank: usize) -> &[RecordedCall] {
        let from = &self.calls[self.calls.partition_point(|call| call.rank < rank)..];
        &from[..from.partition_point(|call| call.rank == rank)]
    }

    /// The bytes that crossed between ranks.
    pub fn transferred_bytes(&self) -> usize {
        self.counted().map(|stats| stats.transferred_bytes).fold(0, usize::saturating_add)
    }

    /// The part of those bytes that crossed between [nodes](crate::World::with_ranks_per_node).
    pub fn inter_node_bytes(&self) -> usize {
        self.counted().map(|stats| stats.inter_node_bytes).fold(0, usize::saturating_add)
    }

    fn counted(&self) -> impl Iterator<Item = &CollectiveStats> {
        self.calls.iter().filter_map(RecordedCall::counted_stats)
    }

    /// Who sent how much to whom.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// If the recorder has a topology, the predicted time of the busiest rank's calls, made one
    /// after another with the links to themselves. Barriers, and waiting for late peers, are free.
    pub fn predicted_time(&self) -> Option<Duration> {
        let total = |rank| {
            let times = self.calls_of(rank).iter().filter_map(|call| call.predicted);
            times.fold(Duration::ZERO, Duration::saturating_add)
        };
        (0..self.world_size()).map(total).max().filter(|_| self.has_topology)
    }
}

/// The bytes that each rank of the world sent to each other.
///
/// It prints as a table. Above 16 ranks, runs of ranks share a row, unless it is printed with
/// `{:#}`. A direct all-reduce appears as devices run it, with each rank reducing a part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub(super) ranks: usize,
    /// For each sender, the bytes for each rank that it sent any.
    pub(super) rows: Vec<BTreeMap<usize, usize>>,
}

impl Traffic {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks, rows: vec![BTreeMap::new(); ranks] }
    }

    /// Notes a transfer, unless it stays within a rank.
    pub(super) fn add(&mut self, from: usize, to: usize, bytes: usize) {
        if from != to && bytes > 0 {
            let total = self.rows[from].entry(to).or_default();
            *total = total.saturating_add(bytes);
        }
    }

    /// The bytes that went from one rank to another. A rank outside the world has none.
    pub fn bytes(&self, from: usize, to: usize) -> usize {
        self.rows.get(from).and_then(|row| row.get(&to)).copied().unwrap_or(0)
    }
}
