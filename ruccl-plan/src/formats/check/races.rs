//! Any two accesses to one chunk, of which one writes, must be ordered.

use super::order::Event;
use super::run::Execution;
use super::{BlockProgram, Op, OpId};
use crate::formats::history::History;
use crate::formats::{FormatError, FormatErrorKind, Result};
use crate::layout::Layout;
use crate::{Area, Chunk};

/// Only the cells for which `matters` holds are looked at.
pub(super) fn check(
    program: &BlockProgram,
    layout: &Layout,
    execution: &mut Execution,
    matters: impl Fn(usize) -> bool,
) -> Result<()> {
    let mut history = History::new(layout.cells());
    for (position, &(id, event)) in execution.done.iter().enumerate() {
        check_overlap(program, layout, id)?;
        let op = program.op(id);
        let cells = |&first: &Chunk| op.cells(first, layout).filter(|&cell| matters(cell));
        let (reads, writes) = (op.reads.iter().flat_map(cells), op.writes.iter().flat_map(cells));
        let conflicts = history.record(position, reads, writes);
        let conflicts: Vec<Event> =
            conflicts.iter().map(|&earlier| execution.done[earlier].1).collect();
        if let Some(other) = execution.order.find_unordered(&conflicts, event)? {
            let other = execution.done[execution.done.partition_point(|done| done.1 < other)].0;
            return Err(race(describe(program, layout, other, id)));
        }
    }
    check_remote_accesses(program, execution)
}

pub(super) fn race(message: String) -> FormatError {
    FormatError::new(FormatErrorKind::Race, message)
}

/// The first chunk that a range of `a` and a range of `b` share.
fn overlap(layout: &Layout, (a, of_a): (Chunk, &Op), (b, of_b): (Chunk, &Op)) -> Option<Chunk> {
    let (cells, others) = (of_a.cells(a, layout), of_b.cells(b, layout));
    let start = cells.start.max(others.start);
    (start < cells.end.min(others.end)).then(|| a.offset(start - cells.start))
}

fn describe(program: &BlockProgram, layout: &Layout, first: OpId, second: OpId) -> String {
    let accesses = |id| {
        let op = program.op(id);
        let writes = op.writes.iter().map(move |&chunk| ("writes", (chunk, op)));
        writes.chain(op.reads.iter().map(move |&chunk| ("reads", (chunk, op))))
    };
    let pairs = accesses(first).flat_map(|a| accesses(second).map(move |b| (a, b)));
    let (chunk, does, other_does) = pairs
        .filter(|(a, b)| a.0 == "writes" || b.0 == "writes")
        .find_map(|(a, b)| Some((overlap(layout, a.1, b.1)?, a.0, b.0)))
        .expect("the history found these two to conflict");
    format!(
        "race on {}: {} {does} it and {} {other_does} it, and nothing orders them",
        program.describe(chunk),
        program.place(first),
        program.place(second),
    )
}

/// A block's threads work on a range all at once, so it cannot be shifted onto itself.
fn check_overlap(program: &BlockProgram, layout: &Layout, id: OpId) -> Result<()> {
    let op = program.op(id);
    let mut writes = op.writes.clone();
    writes.sort_unstable_by_key(|&first| layout.cell(first));
    for &read in &op.reads {
        let next = writes.partition_point(|&first| layout.cell(first) < layout.cell(read));
        let neighbours = writes.iter().skip(next.saturating_sub(1)).take(3);
        let mut shifted = neighbours.filter(|&&first| layout.cell(first) != layout.cell(read));
        if let Some(chunk) = shifted.find_map(|&write| overlap(layout, (read, op), (write, op))) {
            let (chunk, place) = (program.describe(chunk), program.place(id));
            return Err(race(format!(
                "race on {chunk}: the ranges that {place} reads and writes overlap"
            )));
        }
    }
    Ok(())
}

/// Another rank's input and output may be touched only while that rank is in the call.
fn check_remote_accesses(program: &BlockProgram, execution: &mut Execution) -> Result<()> {
    let mut accesses = vec![Vec::new(); execution.entry_and_exit.len()];
    let fault = |id, chunk: Chunk, when: &str| {
        let (place, described) = (program.place(id), program.describe(chunk));
        race(format!("race on {described}: {place} may touch it {when} the call"))
    };
    for &(id, event) in &execution.done {
        let op = program.op(id);
        for &chunk in op.reads.iter().chain(&op.writes) {
            if chunk.area != Area::Scratch && chunk.rank != program.blocks[id.block].rank {
                if !execution.order.happens_before(execution.entry_and_exit[chunk.rank].0, event)? {
                    return Err(fault(id, chunk, "before its owner has entered"));
                }
                accesses[chunk.rank].push((event, id, chunk));
            }
        }
    }
    for (accesses, &(_, left)) in accesses.iter().zip(&execution.entry_and_exit) {
        let events: Vec<Event> = accesses.iter().map(|access| access.0).collect();
        let late = execution.order.find_unordered(&events, left)?;
        if let Some(&(_, id, chunk)) = accesses.iter().find(|access| Some(access.0) == late) {
            return Err(fault(id, chunk, "after its owner has left"));
        }
    }
    Ok(())
}
