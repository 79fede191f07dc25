//! Running a job on the CPU.
//!
//! Every operation is element-wise, so steps need no barrier between them: a worker takes one
//! window of one lane from its first move to its last, while it is in the cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use ruccl_core::engine::Area;
use ruccl_core::kernel::Operands;
use ruccl_core::{CollectiveAlgorithm, ReduceOp};
use ruccl_plan::program::{Lane, Move, Operand};
use smallvec::SmallVec;

use super::{Job, direct, scratch};
use crate::machine::{CAN_PREFETCH, prefetch};
use crate::planner::Planner;

const CACHE_LINE: usize = 64;

/// The window of a job that prefetches. With a longer one, each move would ask for more lines than the
/// processor can have under way.
const SHORT_WINDOW: usize = 2048;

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
    /// The most operands of one lane and of one move, and the windows of scratch, that a worker needs room for.
    pointers: usize,
    widest: usize,
    slots: usize,
    /// Whether outputs are written past the caches.
    pub(super) streams: bool,
    /// Whether the moves of a window prefetch the inputs of the next.
    prefetches: bool,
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
        let (accesses, [pointers, widest], slots, reduces) = match self.direct {
            Some(it) => (direct::accesses(it, ranks), [2 * ranks; 2], 0, it.reduces()),
            None => {
                let it = self.program();
                let operands = [it.longest_lane(), it.widest_move()];
                (it.accesses_per_lane(), operands, it.scratch_slots(), it.reduces())
            }
        };
        let total = self.spans.last().map_or(0, |span| span.end);
        let traffic = total.saturating_mul(accesses);
        let cut = |item: usize, window| {
            let items = total.div_ceil(item.max(1));
            Tuning { item, items, window, traffic, pointers, widest, slots, ..Tuning::default() }
        };
        if let Some(bytes) = settings.window_bytes {
            let window = bytes.min(scratch::BUDGET).next_multiple_of(self.element.size());
            return cut(window, window);
        }
        if traffic <= machine.l1 {
            let window = total.next_multiple_of(CACHE_LINE);
            return cut(window, window);
        }

        let touched = self.regions.iter().map(|[input, output]| {
            if in_place { input.len().max(output.len()) } else { input.len() + output.len() }
        });
        let touched = touched.fold(0, usize::saturating_add).saturating_mul(self.element.size());
        // The ranks that are not in this call are probably in others like it.
        let exceeds_caches = touched > machine.l3 / (planner.world_size / ranks).clamp(1, 4);
        let is_one_move = accesses <= widest && slots == 0;
        // Memory is fastest when many buffers are read at once, but a chain of folds reads one after another.
        // Prefetching them together pays if they are most of the traffic, and two windows of each fit in the
        // first cache.
        let inputs =
            self.regions.iter().map(|[input, _]| input.len()).fold(0, usize::saturating_add);
        let mostly_reads = reduces && touched / 2 < inputs.saturating_mul(self.element.size());
        let is_slow_chain = exceeds_caches && mostly_reads && !is_one_move;
        let prefetches = CAN_PREFETCH && is_slow_chain && ranks * SHORT_WINDOW <= machine.l1 / 2;

        let lines = |bytes: usize| bytes.max(CACHE_LINE) / CACHE_LINE * CACHE_LINE;
        // Several items a core even out the finish; more would only add claims.
        let item = lines((total / (4 * machine.cores)).clamp(machine.l1 / 4, machine.l2 / 2));
        // A lane of one move reads nothing twice. Otherwise a move's result should still be in the
        // first cache for the next, and a window of every rank's memory should fit in the second.
        let window = if is_one_move {
            item
        } else {
            let in_second =
                (machine.l2 / (2 * ranks + slots)).clamp(machine.l1 / 8, machine.l1 / 2);
            let wanted = if prefetches { SHORT_WINDOW } else { in_second };
            lines(wanted.min(scratch::BUDGET / 2 / slots.max(1)))
        };

        // Streaming pays only for outputs that are not read, now or while they could stay cached.
        let is_direct = self.stats.algorithm == CollectiveAlgorithm::Direct;
        let streams = is_direct && !(in_place && reduces) && exceeds_caches;
        Tuning { streams, prefetches, ..cut(item, window) }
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
        let Tuning { window, pointers, widest, slots, .. } = self.tuning;
        let scratch_bytes = slots * window;
        let weights = if self.op == ReduceOp::Mean && self.direct.is_none() { widest } else { 0 };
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
    /// Room for the operands of one lane.
    pointers: &'a mut [MaybeUninit<usize>],
    /// Room for the weights of the sources of one move, if the job is a mean.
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
            let part = range.start.saturating_sub(lane_start)..span.len.min(range.end - lane_start);
            // SAFETY: these bytes of the lane are this thread's, and the tuning counted its operands.
            unsafe {
                match job.direct {
                    _ if part.is_empty() => {}
                    Some(collective) => job.run_direct(collective, (lane, part), self.pointers),
                    None => {
                        let lane = &job.program().lanes()[lane];
                        self.run_lane(lane, span.offset + part.start, part.len());
                    }
                }
            }
        }
    }

    /// Runs `len` bytes of `lane`, from `offset` in its share, a window at a time.
    ///
    /// # Safety
    ///
    /// The job's regions are lent. The bytes are within the lane, and no other thread runs them.
    #[inline]
    unsafe fn run_lane(&mut self, lane: &Lane, offset: usize, len: usize) {
        let (job, scratch) = (self.job, self.scratch);
        let (program, window, size) = (job.program(), job.tuning.window, job.element.size());
        let regions = &job.regions[..];
        let address = |&operand: &Operand| {
            let Some(region) = regions[operand.rank()].get(operand.area() as usize) else {
                return scratch.wrapping_add(operand.slot() * window);
            };
            // The first share starts its buffer, and is the only one of most.
            let share = if operand.slot() == 0 { 0 } else { job.share_start(operand) * size };
            region.address().wrapping_add(share + offset)
        };
        let operands = program.lane_operands(lane);
        let addresses = fill(self.pointers, operands.iter().map(address));

        // Large heap buffers share one misalignment, so a short first window starts the others on cache lines.
        let to_line = addresses.first().map_or(0, |first| first.align_offset(CACHE_LINE));
        let aligns = len > window && to_line > 0 && to_line.is_multiple_of(size);
        let mut bytes = window.min(if aligns { to_line } else { len });
        let (moves, mut done) = (program.moves(lane), 0);
        let (mut inputs, mut prefetched_per_move) = (SmallVec::<[*mut u8; 32]>::new(), 0);
        if job.tuning.prefetches {
            let is_input = |&(_, operand): &(_, &Operand)| operand.area() == Area::Input;
            inputs.extend(addresses.iter().zip(operands).filter(is_input).map(|(&it, _)| it));
            prefetched_per_move = (window / CACHE_LINE).div_ceil(moves.len().max(1));
        }
        loop {
            let mut next_window =
                (0..window / CACHE_LINE).map(|line| done + bytes + line * CACHE_LINE);
            let mut rest = &*addresses;
            for step in moves {
                // A few lines for each move keep the memory busy all the time.
                for ahead in next_window.by_ref().take(prefetched_per_move) {
                    inputs.iter().for_each(|input| prefetch(input.wrapping_add(ahead)));
                }
                let (reads, writes) = program.operands(step);
                let own =
                    rest.split_off(..reads.len() + writes.len()).expect("each has an address");
                // SAFETY: the window is within these bytes, and the moves run in order.
                unsafe { job.run_move(step, own, bytes, self.weights) };
            }
            done += bytes;
            if done == len {
                return;
            }
            for (address, operand) in addresses.iter_mut().zip(operands) {
                *address =
                    address.wrapping_add(if operand.area() == Area::Scratch { 0 } else { bytes });
            }
            bytes = window.min(len - done);
        }
    }
}

impl Job {
    /// # Safety
    ///
    /// `addresses` are those of the move's operands, in a window of `bytes` bytes of its lane. This thread alone
    /// runs the window, and the moves before this one have been run on it.
    #[inline]
    unsafe fn run_move(
        &self,
        step: &Move,
        addresses: &[*mut u8],
        bytes: usize,
        weights: &mut [MaybeUninit<usize>],
    ) {
        let (reads, writes) = self.program().operands(step);
        let (sources, destinations) = addresses.split_at(reads.len());
        // In place, a copy may name its own source.
        if matches!((sources, destinations), ([from], [to]) if from == to) {
            return;
        }
        let (weights, divisor) = match self.op {
            ReduceOp::Mean => (
                &*fill(weights, reads.iter().map(|read| read.scale().factor())),
                step.divisor() * writes[0].scale().factor(),
            ),
            _ => (&[][..], 1),
        };
        // SAFETY: the two kinds of pointer have one layout.
        let sources = unsafe { std::slice::from_raw_parts(sources.as_ptr().cast(), sources.len()) };
        let operands = Operands { sources, destinations, bytes, divisor };

        // SAFETY: the regions are as long as their shares, so each operand is within its buffer or
        // slot. The program reads only what has been written and writes no input, and chunks are
        // either the same or apart.
        unsafe { self.kernel.run_weighted(&operands, weights) };
    }
}

/// Writes `addresses` to the start of `space`, and returns them.
#[inline(always)]
pub(super) fn fill<P: Copy>(
    space: &mut [MaybeUninit<usize>],
    addresses: impl Iterator<Item = P>,
) -> &mut [P] {
    const { assert!(size_of::<P>() == size_of::<usize>() && align_of::<P>() == align_of::<usize>()) };
    let mut len = 0;
    for address in addresses {
        // SAFETY: the two types have one layout, and the slot may hold anything.
        unsafe { space[len].as_mut_ptr().cast::<P>().write(address) };
        len += 1;
    }
    // SAFETY: that many have just been written.
    unsafe { std::slice::from_raw_parts_mut(space.as_mut_ptr().cast(), len) }
}
