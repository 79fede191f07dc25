//! Explaining a deadlock between blocks.

use super::matching::Traffic;
use super::run::Wait;
use super::{BlockProgram, Op, OpId};
use crate::formats::{FormatError, FormatErrorKind, Result};

/// The most waits that are followed in search of a cycle, and the most that are shown.
const FOLLOWED: usize = 64;
const SHOWN: usize = 6;

/// For each block that has not finished, its next operation and what that waits for.
type Stuck = [Option<(usize, Wait)>];

/// Fails if any block is stuck. With `contended`, they are stuck only in the worst case.
pub(super) fn check(
    program: &BlockProgram,
    traffic: &[Traffic],
    stuck: &Stuck,
    contended: bool,
) -> Result<()> {
    let mut next = stuck.iter().position(Option::is_some);
    if next.is_none() {
        return Ok(());
    }
    // Blocks that merely wait for a cycle say little, so the chain is cut down to the cycle.
    let mut chain: Vec<(usize, String)> = Vec::new();
    while let Some(block) = next.filter(|_| chain.len() < FOLLOWED) {
        if let Some(start) = chain.iter().position(|link| link.0 == block) {
            chain.drain(..start);
            break;
        }
        let Some((index, wait)) = stuck[block] else { break };
        let (what, culprit) = explain(program, traffic, stuck, wait);
        chain.push((block, format!("{} waits {what}", program.place(OpId { block, index }))));
        next = culprit.map(|id| id.block);
    }
    let shown = &chain[chain.len().saturating_sub(SHOWN)..];
    let message = format!(
        "{}: {}; stuck thread blocks: {} of {}",
        if contended { "possible deadlock, as blocks compete for signals" } else { "deadlock" },
        shown.iter().map(|link| link.1.as_str()).collect::<Vec<_>>().join("; "),
        stuck.iter().flatten().count(),
        stuck.len(),
    );
    Err(FormatError::new(FormatErrorKind::Deadlock, message))
}

/// A wait in words, and an operation still to come that would end it.
fn explain(
    program: &BlockProgram,
    traffic: &[Traffic],
    stuck: &Stuck,
    wait: Wait,
) -> (String, Option<OpId>) {
    let to_come = |id: OpId| stuck[id.block].is_some_and(|(next, _)| next <= id.index);
    let find = |ends_wait: &dyn Fn(OpId, &Op) -> bool| {
        program.ops().find(|&(id, op)| to_come(id) && ends_wait(id, op)).map(|(id, _)| id)
    };
    let (what, culprit) = match wait {
        Wait::Op(id) => return (format!("for {}", program.place(id)), Some(id)),
        Wait::Queue(queue) => {
            let post = traffic[queue].posts.iter().copied().find(|&id| to_come(id));
            (format!("on {}", program.queues[queue].name), post)
        }
        Wait::Barrier { rank, id: barrier } => {
            let latecomer = find(&|id, op| {
                program.blocks[id.block].rank == rank
                    && op.barrier.is_some_and(|it| it.id == barrier)
                    && stuck[id.block].is_some_and(|(_, other)| other != wait)
            });
            (format!("at barrier {barrier}"), latecomer)
        }
        Wait::Packet(chunk) => {
            let writer = find(&|_, op| {
                op.writes.iter().any(|&first| (first..first.offset(op.count)).contains(&chunk))
            });
            (format!("on {}", program.describe(chunk)), writer)
        }
    };
    let whom = culprit.map_or("something that never comes".to_owned(), |id| program.place(id));
    (format!("{what} for {whom}"), culprit)
}
