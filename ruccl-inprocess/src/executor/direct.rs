//! The direct algorithm on the host, which needs no plan.
//!
//! As a plan, a direct all-gather or all-to-all lists every pair of ranks. Here its operands are
//! worked out as they are needed, so only the data grows with the square of the ranks. A test checks
//! that results and statistics are those of the plan, which devices still run.

use std::mem::MaybeUninit;
use std::ops::Range;

use ruccl_core::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast, Gather};
use ruccl_core::Collective::{Reduce, ReduceScatter, Scan, Scatter};
use ruccl_core::engine::Area;
use ruccl_core::kernel::Operands;
use ruccl_core::{CollectiveStats, ReduceOp};

use super::{Job, Span};
use crate::planner::Nodes;

/// The members whose inputs are folded into `share` of the output of `member`, and the share that is
/// read from each.
#[inline]
pub(crate) fn sources(
    collective: Collective,
    ranks: usize,
    member: usize,
    share: usize,
) -> (Range<usize>, usize) {
    match collective {
        Broadcast { root } => (root..root + 1, 0),
        Scatter { root } => (root..root + 1, member),
        Gather { .. } | AllGather => (share..share + 1, 0),
        AllToAll => (share..share + 1, member),
        ReduceScatter => (0..ranks, member),
        Scan => (0..member + 1, 0),
        _ => (0..ranks, 0),
    }
}

/// The traffic when the share of each member has `bytes(member)`. In an all-to-all, that is the size
/// of each share that it receives.
pub(crate) fn stats(
    collective: Collective,
    nodes: &Nodes,
    bytes: impl Fn(usize) -> usize,
) -> CollectiveStats {
    let members = 0..nodes.len();
    let with_all = |member| [nodes.len() - 1, nodes.remote_from(member)];
    let add_up = |crossings: &dyn Fn(usize) -> [usize; 2]| {
        members.clone().fold([0usize; 2], |totals, member| {
            let [all, remote] = crossings(member).map(|it| it.saturating_mul(bytes(member)));
            [totals[0].saturating_add(all), totals[1].saturating_add(remote)]
        })
    };
    stats_of(match collective {
        Broadcast { root } | Reduce { root } | Gather { root } | Scatter { root } => {
            add_up(&|member| [member != root, nodes.are_apart(member, root)].map(usize::from))
        }
        // The first member reads every input, and writes every output.
        AllReduce => with_all(0).map(|peers| bytes(0).saturating_mul(2 * peers)),
        // Of each pair, only the later reads from the other.
        Scan => add_up(&with_all).map(|total| total / 2),
        _ => add_up(&with_all),
    })
}

/// The traffic of an all-to-all in which one member sends `bytes(from, to)` to another.
#[inline]
pub(crate) fn pairwise_stats(
    nodes: &Nodes,
    bytes: impl Fn(usize, usize) -> usize,
) -> CollectiveStats {
    let [mut all, mut remote] = [0; 2];
    for to in 0..nodes.len() {
        for from in (0..nodes.len()).filter(|&from| from != to) {
            all += bytes(from, to);
            remote += if nodes.are_apart(from, to) { bytes(from, to) } else { 0 };
        }
    }
    stats_of([all, remote])
}

/// The traffic of one step that moves so many bytes between ranks, and between nodes.
#[inline]
pub(crate) fn stats_of([all, remote]: [usize; 2]) -> CollectiveStats {
    let mut stats = CollectiveStats::default();
    (stats.steps, stats.transferred_bytes, stats.inter_node_bytes) = (all.min(1), all, remote);
    stats
}

/// How many shares the inputs and outputs of all ranks have.
pub(crate) fn shares(collective: Collective, ranks: usize) -> usize {
    let of = |rank| collective.input_shares(rank, ranks) + collective.output_shares(rank, ranks);
    (0..ranks).map(of).sum()
}

/// How many places one byte of a lane is read from and written to.
pub(super) fn accesses(collective: Collective, ranks: usize) -> usize {
    match collective {
        Gather { .. } | Scatter { .. } | AllToAll => 2,
        AllReduce | Scan => 2 * ranks,
        _ => ranks + 1,
    }
}

impl Job {
    /// Lays the lanes out. A lane is what a member gives in a gather or gets in a scatter, its whole
    /// output in an all-to-all, and otherwise the only one.
    pub(super) fn measure_direct_lanes(&mut self, collective: Collective) {
        let (regions, size) = (&self.regions, self.element.size());
        let (members, area) = match collective {
            Broadcast { root } => (root..root + 1, Area::Input),
            Reduce { .. } | AllReduce | Scan => (0..1, Area::Input),
            Gather { .. } | AllGather => (0..regions.len(), Area::Input),
            _ => (0..regions.len(), Area::Output),
        };
        let mut end = 0;
        self.spans.clear();
        self.spans.extend(regions[members].iter().map(|regions| {
            let len = regions[area as usize].len() * size;
            end += len;
            Span { offset: 0, len, end }
        }));
    }

    /// The traffic of the lanes that have been laid out.
    pub(super) fn direct_stats(&self, collective: Collective, nodes: &Nodes) -> CollectiveStats {
        let size = self.element.size();
        let start = |member, share| self.shares.start(member, Area::Output, share) * size;
        match collective {
            AllToAll if self.shares.starts.is_empty() => stats(collective, nodes, |_| start(0, 1)),
            AllToAll => pairwise_stats(nodes, |from, to| start(to, from + 1) - start(to, from)),
            _ => stats(collective, nodes, |it| self.spans.get(it).unwrap_or(&self.spans[0]).len),
        }
    }

    /// Runs the bytes in `range` of one lane.
    ///
    /// # Safety
    ///
    /// The job's regions are lent, and no other thread runs these bytes. `space` holds two pointers
    /// for each rank.
    #[inline]
    pub(super) unsafe fn run_direct(
        &self,
        collective: Collective,
        (lane, range): (usize, Range<usize>),
        space: &mut [MaybeUninit<usize>],
    ) {
        let (regions, size) = (&self.regions[..], self.element.size());
        let start = |member, area, share| self.shares.start(member, area, share) * size;
        if collective == AllToAll {
            // SAFETY: the regions are lent, and these bytes are this thread's.
            return unsafe { self.run_all_to_all(lane, range) };
        }
        let everyone = 0..regions.len();
        let (readers, read, writers, written) = match collective {
            Broadcast { root } => (root..root + 1, 0, everyone, 0),
            Reduce { root } => (everyone, 0, root..root + 1, 0),
            Gather { root } => (lane..lane + 1, 0, root..root + 1, lane),
            Scatter { root } => (root..root + 1, lane, lane..lane + 1, 0),
            AllGather => (lane..lane + 1, 0, everyone, lane),
            ReduceScatter => (everyone, lane, lane..lane + 1, 0),
            _ => (everyone.clone(), 0, everyone, 0),
        };
        // Apart from an all-to-all's, every buffer that has shares has the same ones.
        let [read, written] = [read, written].map(|it| start(0, Area::Input, it) + range.start);
        let (sources, destinations) = space.split_at_mut(readers.len());
        let inputs = regions[readers].iter().map(|[input, _]| input.address().wrapping_add(read));
        let sources = &*super::host::fill(sources, inputs.map(<*mut u8>::cast_const));
        // The root of a broadcast may have no output, and in place a copy may name its own source.
        let copied = if let &[only] = sources { only } else { std::ptr::null() };
        let outputs = regions[writers].iter().filter(|[_, output]| !output.is_empty());
        let outputs = outputs.map(|[_, output]| output.address().wrapping_add(written));
        let destinations = super::host::fill(destinations, outputs.filter(|&to| copied != to));
        let divisor = if self.op == ReduceOp::Mean { sources.len() } else { 1 };
        let operands = Operands { sources, destinations, bytes: range.len(), divisor };
        // SAFETY: the regions are as long as their shares, so each operand is within its buffer, and an
        // input is either an output or apart from all. In a scan, each rank has both.
        unsafe {
            match collective {
                _ if destinations.is_empty() => {}
                Scan => self.kernel.scan(&operands),
                _ => self.kernel.run(&operands),
            }
        }
    }

    /// Fills the bytes in `range` of the output of member `to`.
    ///
    /// # Safety
    ///
    /// The job's regions are lent, and no other thread runs these bytes.
    unsafe fn run_all_to_all(&self, to: usize, range: Range<usize>) {
        let size = self.element.size();
        let start = |member, area, share| self.shares.start(member, area, share) * size;
        let mut from = self.shares.share_at(to, Area::Output, range.start / size);
        let mut offset = range.start;
        while offset < range.end {
            let end = range.end.min(start(to, Area::Output, from + 1));
            let read = start(from, Area::Input, to) + offset - start(to, Area::Output, from);
            let sources = &[self.regions[from][0].address().wrapping_add(read).cast_const()];
            let destinations = &[self.regions[to][1].address().wrapping_add(offset)];
            let operands = Operands { sources, destinations, bytes: end - offset, divisor: 1 };
            // SAFETY: the two ranks agree on the length of this share, which is within both buffers,
            // and an all-to-all is never in place.
            unsafe { self.kernel.run(&operands) };
            (from, offset) = (from + 1, end);
        }
    }
}
