//! The checker that the readers of thread-block formats share.
//!
//! A reader describes its file as a [`BlockProgram`]: blocks that run at once, each a list of
//! operations. The checker then
//!
//! 1. pairs every message and signal with its receiver (`matching`);
//! 2. runs the blocks once, to find deadlocks and to learn what happens before what (`run`);
//! 3. requires that order between any two accesses to one chunk, of which one writes (`races`);
//! 4. lays the operations out as steps of transfers (`steps`).
//!
//! Without races every interleaving gives the same values, so verifying those steps proves the file.
//! Where the threads of one block do not keep in step by themselves, `threads` looks for their races.

mod dead_scratch;
mod deadlock;
mod matching;
mod order;
mod races;
mod run;
mod steps;
mod threads;

use std::ops::Range;

use super::{FormatErrorKind, Result};
use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, within};
use crate::{Area, Chunk, Plan, Schedule};

/// Thread blocks on all ranks, and what they synchronise through.
pub(super) struct BlockProgram {
    /// The description and buffer sizes. It has no steps yet.
    pub(super) frame: Schedule,
    pub(super) blocks: Vec<Block>,
    pub(super) queues: Vec<Queue>,
    /// What the format calls an operation.
    pub(super) op_word: &'static str,
    /// How many of the frame's chunks make one chunk of the file.
    pub(super) cuts: usize,
    /// Where packets start in the scratch. A packet is written once, and can be waited for.
    pub(super) first_packet: usize,
}

/// Operations that run one after another.
pub(super) struct Block {
    pub(super) rank: usize,
    /// As in `gpu 0 tb 1`.
    pub(super) name: String,
    pub(super) channel: Option<u32>,
    pub(super) ops: Vec<Op>,
}

/// A first-in first-out queue of messages, or of signals, which carry nothing.
pub(super) struct Queue {
    /// As in `channel 0 from gpu 1 to gpu 2`.
    pub(super) name: String,
    /// The signals that it starts and must end with.
    pub(super) initial: usize,
    /// A queue of messages has one block at each end.
    pub(super) carries_data: bool,
}

/// Waits for all that it names, folds its message and its reads, then writes and posts the result.
#[derive(Clone, Default)]
pub(super) struct Op {
    pub(super) label: Label,
    /// Another block's operation to wait for.
    pub(super) after: Option<OpId>,
    /// A queue to take from.
    pub(super) take: Option<usize>,
    /// A barrier to meet at.
    pub(super) barrier: Option<Barrier>,
    /// The length of every range and message.
    pub(super) count: usize,
    pub(super) reads: Vec<Chunk>,
    /// How many of the last reads are of packets that it waits for.
    pub(super) polled: usize,
    pub(super) writes: Vec<Chunk>,
    /// A queue to post to.
    pub(super) post: Option<usize>,
    /// A port that does the work later, in the order of asking, while the block goes on.
    pub(super) port: Option<usize>,
    /// Whether the block waits for that port after all.
    pub(super) flush: bool,
    /// Which of its block's threads carry it out. Only [`BlockProgram::check_threads`] looks at this.
    pub(super) threads: Threads,
}

/// The threads of a block that take part in an operation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Threads {
    /// Each works on its part, and waits for no other.
    #[default]
    All,
    /// Only the thread with this number.
    One(usize),
    /// All of them wait for each other.
    Meeting,
}

/// An operation's place and name in the file.
#[derive(Clone, Copy, Default)]
pub(super) struct Label {
    pub(super) number: usize,
    /// Its place within the operation `number`, if that holds others.
    pub(super) inner: Option<usize>,
    pub(super) name: &'static str,
}

/// An operation, by its indices in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct OpId {
    pub(super) block: usize,
    pub(super) index: usize,
}

/// A place where `blocks` blocks of one rank meet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Barrier {
    pub(super) id: usize,
    pub(super) blocks: usize,
}

impl BlockProgram {
    /// A program with no blocks yet, no packets, and chunks that are the file's own.
    pub(super) fn new(frame: Schedule, op_word: &'static str) -> Self {
        Self {
            frame,
            blocks: Vec::new(),
            queues: Vec::new(),
            op_word,
            cuts: 1,
            first_packet: usize::MAX,
        }
    }

    /// Finds unmatched messages, deadlocks and races, and then hands the steps to `verify`. The
    /// reader has checked that all ranges are in bounds.
    pub(super) fn prove(mut self, verify: impl Fn(Schedule) -> Result<Plan>) -> Result<Plan> {
        let layout = self.prepare()?;
        let traffic = matching::check(&self)?;
        let mut execution = run::run(&self, &layout, &traffic)?;
        let fault = match races::check(&self, &layout, &mut execution, |_| true)
            .and_then(|()| verify(steps::lay_out(&self, &layout, &execution.done)))
        {
            Ok(plan) => return Ok(plan),
            Err(fault) => fault,
        };
        let is_in_data =
            matches!(fault.kind(), FormatErrorKind::Race | FormatErrorKind::WrongResult);
        if is_in_data && self.has_right_outputs(&layout, &mut execution) {
            return Err(fault.noting("it lies only in scratch that reaches no output"));
        }
        Err(fault)
    }

    /// Checks its size and drops what has no effect.
    fn prepare(&mut self) -> Result<Layout> {
        let layout = Layout::of(&self.frame)?;
        let accesses =
            self.ops().map(|(_, op)| op.count.saturating_mul(op.reads.len() + op.writes.len()));
        within("chunk accesses", accesses.fold(0, usize::saturating_add), MAX_ACCESSES)?;
        self.drop_idle_writes(&layout);
        Ok(layout)
    }

    /// Whether the stated result is reached in every run, whatever happens in unused scratch.
    fn has_right_outputs(&self, layout: &Layout, execution: &mut run::Execution) -> bool {
        if !self.frame.spec.goal.has_result() || self.frame.scratch_chunks == 0 {
            return false;
        }
        let schedule = steps::lay_out(self, layout, &execution.done);
        dead_scratch::live_cells(&schedule, layout)
            .is_some_and(|live| races::check(self, layout, execution, |it| live[it]).is_ok())
            && dead_scratch::with_scratch_filled(schedule, layout).verify().is_ok()
    }

    /// Copying a range onto itself changes nothing, whoever else is reading it.
    fn drop_idle_writes(&mut self, layout: &Layout) {
        for op in self.blocks.iter_mut().flat_map(|block| &mut block.ops) {
            if let ([source], None) = (&op.reads[..], op.take) {
                op.writes.retain(|&first| layout.cell(first) != layout.cell(*source));
            }
        }
    }

    fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.blocks.iter().enumerate().flat_map(|(block, Block { ops, .. })| {
            ops.iter().enumerate().map(move |(index, op)| (OpId { block, index }, op))
        })
    }

    fn op(&self, id: OpId) -> &Op {
        &self.blocks[id.block].ops[id.index]
    }

    /// As in `gpu 0 tb 1 step 2 (rrc)`.
    fn place(&self, id: OpId) -> String {
        self.op(id).label.within(&self.blocks[id.block].name, self.op_word)
    }

    fn is_packet(&self, chunk: Chunk) -> bool {
        chunk.area == Area::Scratch && chunk.index >= self.first_packet
    }

    /// Names a chunk as the file counts them.
    fn describe(&self, chunk: Chunk) -> String {
        let (kind, index) = match self.is_packet(chunk) {
            true => ("the packets in ", chunk.index - self.first_packet),
            false => ("", chunk.index),
        };
        format!("{kind}{}", Chunk { index: index / self.cuts, ..chunk })
    }
}

impl Op {
    fn cells(&self, first: Chunk, layout: &Layout) -> Range<usize> {
        let start = layout.cell(first);
        start..start + self.count
    }

    /// The `nth` single packet that it waits for.
    fn polled_chunk(&self, nth: usize) -> Option<Chunk> {
        let ranges = &self.reads[self.reads.len() - self.polled..];
        ranges.get(nth.checked_div(self.count)?).map(|first| first.offset(nth % self.count))
    }
}

impl Label {
    /// Its full name, given that of its block.
    pub(super) fn within(self, block: &str, op_word: &str) -> String {
        let Self { number, inner, name } = self;
        match inner {
            Some(inner) => format!("{block} {op_word} {number}.{inner} ({name})"),
            None => format!("{block} {op_word} {number} ({name})"),
        }
    }
}
