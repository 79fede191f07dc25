//! Running a job on the CPU.
//!
//! Every operation is element-wise, so steps need no barrier between them: a worker takes one
//! window of one lane from its first move to its last, while it is in the cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use ruccl_core::kernel::Operands;
use ruccl_core::{CollectiveAlgorithm, ReduceOp};
use ruccl_plan::program::{Move, Operand};

use super::{Job, direct, scratch};
use crate::planner::Planner;

const CACHE_LINE: usize = 64;

/// How a job is cut up. All sizes are in bytes. Only a `Plain` element, which is never folded, may be cut.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tuning {
    /// What a worker claims at a time.
    item: usize,
    pub(super) items: usize,
    /// What it takes through all the moves of a lane at a time.
    window: usize,
    /// Roughly how much memory the job reads and writes.
    traffic: usize,
    /// The most operands of one move, and the windows of scratch, that a worker needs room for.
    pointers: usize,
    slots: usize,
    /// Whether outputs are written past the caches.
    pub(super) streams: bool,
}

impl Job {
    /// The number of pieces of work for the host, which may run in any order or all at once.
    #[inline]
    pub(crate) fn items(&self) -> usize {
        if self.is_idle { 0 } else { self.tuning.items }
    }

    /// Roughly how many bytes the host reads and writes.
    #[inline]
    pub(crate) fn traffic(&self) -> usize {
        self.tuning.traffic
    }

    #[inline]
    pub(super) fn tune(&self, planner: &Planner, in_place: bool) -> Tuning {
        let settings = &*planner.settings;
        let (ranks, machine) = (self.regions.len(), settings.machine);
        let (accesses, pointers, slots, reduces) = match self.direct {
            Some(it) => (direct::accesses(it, ranks), 2 * ranks, 0, it.reduces()),
            None => {
                let it = self.program();
                (it.accesses_per_lane(), it.widest_move(), it.scratch_slots(), it.reduces())
            }
        };
        let total = self.spans.last().map_or(0, |span| span.end);
        let traffic = total.saturating_mul(accesses);
        let cut = |item: usize, window, streams| {
            let items = total.div_ceil(item.max(1));
            Tuning { item, items, window, traffic, pointers, slots, streams }
        };
        if let Some(bytes) = settings.window_bytes {
            let window = bytes.min(scratch::BUDGET).next_multiple_of(self.element.size());
            return cut(window, window, false);
        }
        if traffic <= machine.l1 {
            let window = total.next_multiple_of(CACHE_LINE);
            return cut(window, window, false);
        }

        let lines = |bytes: usize| bytes.max(CACHE_LINE) / CACHE_LINE * CACHE_LINE;
        // Several items a core even out the finish; more would only add claims.
        let item = lines((total / (4 * machine.cores)).clamp(machine.l1 / 4, machine.l2 / 2));
        // A lane of one move reads nothing twice. Otherwise a move's result should still be in the
        // first cache for the next, and a window of every rank's memory should fit in the second.
        let window = if accesses <= pointers && slots == 0 {
            item
        } else {
            let in_second = machine.l2 / (2 * ranks + slots);
            lines(
                in_second
                    .clamp(machine.l1 / 8, machine.l1 / 2)
                    .min(scratch::BUDGET / 2 / slots.max(1)),
            )
        };

        // Streaming pays only for outputs that are not read, now or while they could stay cached.
        let is_direct = self.stats.algorithm == CollectiveAlgorithm::Direct;
        let touched = self.regions.iter().map(|[input, output]| {
            if in_place { input.len().max(output.len()) } else { input.len() + output.len() }
        });
        let touched = touched.fold(0, usize::saturating_add).saturating_mul(self.element.size());
        // The ranks that are not in this call are probably in others like it.
        let last_cache = machine.l3 / (planner.world_size / ranks).clamp(1, 4);
        cut(item, window, is_direct && !(in_place && reduces) && touched > last_cache)
    }

    /// Runs the items that `next` hands out.
    ///
    /// # Safety
    ///
    /// The regions that were bound are still lent, and no item is handed out twice.
    #[inline]
    pub(crate) unsafe fn run(&self, next: impl Iterator<Item = usize>) {
        let item = self.tuning.item;
        // SAFETY: the regions are lent, and each item was handed to no other thread.
        unsafe { self.run_ranges(next.map(|index| index * item..(index + 1) * item)) }
    }

    /// One of so many equal `stripes` of the lanes, laid end to end.
    #[inline]
    pub(super) fn range_of(&self, stripe: usize, stripes: usize) -> Range<usize> {
        let total = self.spans.last().map_or(0, |span| span.end);
        let bytes = total.div_ceil(stripes).next_multiple_of(CACHE_LINE);
        stripe * bytes..(stripe + 1) * bytes
    }

    /// # Safety
    ///
    /// The job's regions are lent, and no other thread runs these bytes, which are whole elements.
    #[inline]
    pub(super) unsafe fn run_ranges(&self, ranges: impl Iterator<Item = Range<usize>>) {
        let Tuning { window, pointers, slots, .. } = self.tuning;
        let scratch_bytes = slots * window;
        let weights = if self.op == ReduceOp::Mean && self.direct.is_none() { pointers } else { 0 };
        let words = pointers + weights + scratch_bytes.div_ceil(size_of::<usize>());
        self.scratch.with_space(words, |space| {
            let (pointers, space) = space.split_at_mut(pointers);
            let (weights, scratch) = space.split_at_mut(weights);
            let scratch = scratch.as_mut_ptr().cast();
            let mut worker = Worker { job: self, pointers, weights, scratch };
            // SAFETY: the regions are lent, and these bytes are this thread's.
            ranges.for_each(|range| unsafe { worker.run(range) });
        });
    }
}

struct Worker<'a> {
    job: &'a Job,
    /// Room for the operands of one move.
    pointers: &'a mut [MaybeUninit<usize>],
    /// Room for the weights of its sources, if the job is a mean.
    weights: &'a mut [MaybeUninit<usize>],
    /// A window for each slot.
    scratch: *mut u8,
}

impl Worker<'_> {
    /// Runs the bytes in `range` of the lanes laid end to end.
    ///
    /// # Safety
    ///
    /// The job's regions are lent, and no other thread runs these bytes.
    #[inline]
    unsafe fn run(&mut self, range: Range<usize>) {
        let job = self.job;
        let first = job.spans.partition_point(|span| span.end <= range.start);
        for (lane, span) in job.spans.iter().enumerate().skip(first) {
            let lane_start = span.end - span.len;
            if lane_start >= range.end {
                break;
            }
            let mut start = range.start.saturating_sub(lane_start);
            let end = span.len.min(range.end - lane_start);
            if let Some(collective) = job.direct.filter(|_| start < end) {
                // SAFETY: these bytes of the lane are this thread's, and the tuning counted its operands.
                unsafe { job.run_direct(collective, (lane, start..end), self.pointers) };
                continue;
            }
            while start < end {
                let (program, bytes) = (job.program(), job.tuning.window.min(end - start));
                for step in program.moves(&program.lanes()[lane]) {
                    // SAFETY: the window lies within the lane's part of `range`, which is this thread's.
                    unsafe { self.run_move(step, span.offset + start, bytes) };
                }
                start += bytes;
            }
        }
    }

    /// # Safety
    ///
    /// `offset..offset + bytes` is at most a window of the move's own lane, which this thread alone
    /// runs, and the moves before this one have been run on it.
    #[inline]
    unsafe fn run_move(&mut self, step: &Move, offset: usize, bytes: usize) {
        let (job, scratch) = (self.job, self.scratch);
        let (program, window, size) = (job.program(), job.tuning.window, job.element.size());
        let regions = &job.regions[..];
        let address = |operand: Operand| {
            let Some(region) = regions[operand.rank()].get(operand.area() as usize) else {
                return scratch.wrapping_add(operand.slot() * window);
            };
            // The first share starts its buffer, and is the only one of most.
            let share = if operand.slot() == 0 { 0 } else { job.share_start(operand) * size };
            region.address().wrapping_add(share + offset)
        };
        let (reads, writes) = program.operands(step);
        let (sources, destinations) = self.pointers.split_at_mut(reads.len());
        let sources = fill(sources, reads.iter().map(|&read| address(read).cast_const()));
        // In place, a copy may name its own source.
        let copied = if let &[only] = sources { only } else { std::ptr::null() };
        let destinations =
            fill(destinations, writes.iter().map(|&it| address(it)).filter(|&to| copied != to));
        if destinations.is_empty() {
            return;
        }
        let (weights, divisor) = match job.op {
            ReduceOp::Mean => (
                fill(self.weights, reads.iter().map(|read| read.scale().factor())),
                step.divisor() * writes[0].scale().factor(),
            ),
            _ => (&[][..], 1),
        };
        let operands = Operands { sources, destinations, bytes, divisor };

        // SAFETY: the regions are as long as their shares, so each operand is within its buffer or
        // slot. The program reads only what has been written and writes no input, and chunks are
        // either the same or apart.
        unsafe { job.kernel.run_weighted(&operands, weights) };
    }
}

/// Writes `addresses` to the start of `space`, and returns them.
#[inline(always)]
pub(super) fn fill<P: Copy>(
    space: &mut [MaybeUninit<usize>],
    addresses: impl Iterator<Item = P>,
) -> &[P] {
    const { assert!(size_of::<P>() == size_of::<usize>() && align_of::<P>() == align_of::<usize>()) };
    let mut len = 0;
    for address in addresses {
        // SAFETY: the two types have one layout, and the slot may hold anything.
        unsafe { space[len].as_mut_ptr().cast::<P>().write(address) };
        len += 1;
    }
    // SAFETY: that many have just been written.
    unsafe { std::slice::from_raw_parts(space.as_ptr().cast(), len) }
}
