//! Races between the threads of one block, which synchronise only at barriers.
//!
//! Each block is split into several: one for the data operations, and one for each thread that
//! signals or waits. They share a barrier wherever the threads synchronise. The usual race check
//! then applies.

use std::collections::HashMap;

use super::races::{self, race};
use super::{Barrier, Block, BlockProgram, Op, OpId, Threads, matching, run};
use crate::formats::Result;
use crate::layout::Layout;
use crate::limits::{MAX_ELEMENTS, within};

/// What decides which thread works on an element of a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Division {
    /// The chunk's place in the operation's range.
    offset: usize,
    /// A thread takes fewer elements at a time if the operation has packets.
    has_packets: bool,
}

/// How a chunk has been used since the threads last met.
struct Use {
    /// The first operation that used it.
    by: OpId,
    /// `None` once two reads have differed.
    division: Option<Division>,
    is_written: bool,
}

impl BlockProgram {
    /// Fails if the threads of a block can race. The program must have been proved.
    pub(in crate::formats) fn check_threads(mut self) -> Result<()> {
        let layout = self.prepare()?;
        self.check_divisions(&layout)?;
        let ops = self.blocks.iter().map(|it| it.ops.len().saturating_mul(parts(it)));
        within("operations over all threads", ops.fold(0, usize::saturating_add), MAX_ELEMENTS)?;
        self.blocks = self.blocks.into_iter().enumerate().flat_map(split).collect();
        let mut execution = run::run(&self, &layout, &matching::check(&self)?)?;
        races::check(&self, &layout, &mut execution, |_| true)
    }

    /// Two data operations with no meeting between them are ordered only within each thread. So
    /// they must divide a chunk among the threads in the same way, unless both only read it.
    fn check_divisions(&self, layout: &Layout) -> Result<()> {
        let mut uses: HashMap<usize, Use> = HashMap::new();
        for (id, op) in self.ops() {
            // The packets that an operation waits for may order it after any earlier one.
            if id.index == 0 || op.threads == Threads::Meeting || op.polled > 0 {
                uses = HashMap::new();
            }
            let reads = op.reads.iter().map(|&first| (first, false));
            let ranges = reads.chain(op.writes.iter().map(|&first| (first, true)));
            let has_packets = ranges.clone().any(|(first, _)| self.is_packet(first));
            // A reader waits for each packet, whichever thread writes it.
            for (first, writes) in ranges.filter(|it| op.port.is_none() && !self.is_packet(it.0)) {
                for (offset, cell) in op.cells(first, layout).enumerate() {
                    let division = Some(Division { offset, has_packets });
                    let used =
                        uses.entry(cell).or_insert(Use { by: id, division, is_written: false });
                    used.is_written |= writes;
                    if used.division != division && used.is_written {
                        return Err(race(format!(
                            "race on {}: {} and {} use it from different threads",
                            self.describe(first.offset(offset)),
                            self.place(used.by),
                            self.place(id),
                        )));
                    }
                    used.division = used.division.filter(|&it| Some(it) == division);
                }
            }
        }
        Ok(())
    }
}

/// The part of a split block that carries out `op`.
fn part_of(op: &Op) -> usize {
    match op.threads {
        Threads::One(thread) => 1 + thread,
        Threads::All | Threads::Meeting => 0,
    }
}

fn parts(block: &Block) -> usize {
    1 + block.ops.iter().map(part_of).max().unwrap_or(0)
}

fn split((index, block): (usize, Block)) -> impl Iterator<Item = Block> {
    // Files number their own barriers from 0.
    let barrier = Some(Barrier { id: usize::MAX - index, blocks: parts(&block) });
    let mut parts = vec![Vec::new(); parts(&block)];
    let Block { rank, name, channel, ops } = block;
    for op in ops {
        let meeting = Op { label: op.label, barrier, ..Op::default() };
        let meet = |parts: &mut [Vec<Op>]| parts.iter_mut().for_each(|it| it.push(meeting.clone()));
        // All threads wait for the packets and meet, before one hands them to a port.
        if op.port.is_some() && op.polled > 0 {
            parts[0].push(Op { writes: Vec::new(), port: None, ..op.clone() });
            meet(&mut parts);
        }
        if op.barrier.is_some() {
            meet(&mut parts);
        }
        let is_meeting = op.threads == Threads::Meeting;
        parts[part_of(&op)].push(op);
        if is_meeting {
            meet(&mut parts);
        }
    }
    parts.into_iter().map(move |ops| Block { rank, name: name.clone(), channel, ops })
}
