//! Ordering the work of one step, for the file writers.
//!
//! Transfers read the values from before their step. So if one transfer writes a chunk that another
//! reads, the write must wait until the end of the step.

use crate::layout::Layout;
use crate::{Chunk, Transfer};

/// The parts of a step. Sends come before receives, so that no rank waits for another to receive.
#[derive(Clone, Copy)]
pub(super) enum Phase {
    SendSources,
    Fold,
    SendResults,
    Store,
    /// Writes to what the step reads.
    Commit,
}

/// What the current step reads.
pub(super) struct StepReads {
    layout: Layout,
    readers: Vec<Reader>,
}

/// Who reads a cell in the current step.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Nobody,
    /// One transfer, as this chunk of a range.
    One {
        transfer: u32,
        part: u32,
    },
    Several,
}

/// A destination, and whether it must be left as it is until the step ends.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) chunk: Chunk,
    pub(super) is_still_read: bool,
}

impl StepReads {
    pub(super) fn new(layout: Layout) -> Self {
        Self { readers: vec![Reader::Nobody; layout.cells()], layout }
    }

    pub(super) fn begin(&mut self, step: &[Transfer]) {
        self.mark(step, |known, own| match known {
            Reader::Nobody => own,
            _ if known == own => own,
            _ => Reader::Several,
        });
    }

    pub(super) fn end(&mut self, step: &[Transfer]) {
        self.mark(step, |_, _| Reader::Nobody);
    }

    fn mark(&mut self, step: &[Transfer], mark: impl Fn(Reader, Reader) -> Reader) {
        for (index, transfer) in step.iter().enumerate() {
            for &first in &transfer.sources {
                let cells = &mut self.readers[self.layout.cell(first)..][..transfer.count];
                for (part, cell) in (0..).zip(cells) {
                    *cell = mark(*cell, Reader::One { transfer: index as u32, part });
                }
            }
        }
    }

    /// Where `parts` of the ranges of `step[index]` go: grouped by rank, and first in each group those
    /// that can be written at once. A transfer may overwrite its own source, chunk for chunk.
    pub(super) fn targets(
        &self,
        step: &[Transfer],
        index: usize,
        parts: std::ops::Range<usize>,
    ) -> Vec<Target> {
        let target = |&first: &Chunk| {
            let readers = &self.readers[self.layout.cell(first)..];
            let is_still_read = parts.clone().any(|part| {
                let own = Reader::One { transfer: index as u32, part: part as u32 };
                ![Reader::Nobody, own].contains(&readers[part])
            });
            Target { chunk: first.offset(parts.start), is_still_read }
        };
        let mut targets: Vec<_> = step[index].destinations.iter().map(target).collect();
        targets.sort_by_key(|target| (target.chunk.rank, target.is_still_read));
        targets
    }
}
