//! Checking that every message and signal has exactly one receiver, and the reverse.

use super::{BlockProgram, OpId};
use crate::formats::{FormatError, FormatErrorKind, Result};

/// The operations at the two ends of one queue, block by block.
#[derive(Clone, Default)]
pub(super) struct Traffic {
    pub(super) posts: Vec<OpId>,
    pub(super) takes: Vec<OpId>,
}

impl Traffic {
    /// Whether several blocks use one end.
    pub(super) fn is_shared(&self) -> bool {
        let mixed = |ops: &[OpId]| ops.first().map(|op| op.block) != ops.last().map(|op| op.block);
        mixed(&self.posts) || mixed(&self.takes)
    }
}

/// Those of `ops`, one end of a queue, that belong to `block`.
pub(super) fn of_block(ops: &[OpId], block: usize) -> &[OpId] {
    let start = ops.partition_point(|op| op.block < block);
    &ops[start..ops.partition_point(|op| op.block <= block)]
}

pub(super) fn check(program: &BlockProgram) -> Result<Vec<Traffic>> {
    let mut traffic = vec![Traffic::default(); program.queues.len()];
    for (id, op) in program.ops() {
        op.post.inspect(|&queue| traffic[queue].posts.push(id));
        op.take.inspect(|&queue| traffic[queue].takes.push(id));
    }
    match (0..traffic.len()).find_map(|queue| mismatch(program, queue, &traffic[queue])) {
        Some(problem) => Err(FormatError::new(FormatErrorKind::Unmatched, problem)),
        None => Ok(traffic),
    }
}

fn mismatch(
    program: &BlockProgram,
    queue: usize,
    Traffic { posts, takes }: &Traffic,
) -> Option<String> {
    let queue = &program.queues[queue];
    let item = if queue.carries_data { "message" } else { "signal" };
    let unmatched = |surplus: OpId, fault: &str| {
        let (place, sent, received) = (program.place(surplus), posts.len(), takes.len());
        format!(
            "unmatched {item}: {place} {fault}: {} has {sent} sent and {received} received",
            queue.name
        )
    };
    if let Some(&surplus) = posts.get(takes.len()) {
        return Some(unmatched(surplus, "sends one that is never received"));
    }
    if let Some(&surplus) = takes.get(posts.len()) {
        return Some(unmatched(surplus, "waits for one that is never sent"));
    }
    let count = |id| program.op(id).count;
    let mut pairs = posts.iter().zip(takes).filter(|_| queue.carries_data);
    let (&send, &receive) = pairs.find(|&(&send, &receive)| count(send) != count(receive))?;
    Some(format!(
        "unmatched message: {} sends with cnt {}, but {} receives it with cnt {}",
        program.place(send),
        count(send),
        program.place(receive),
        count(receive),
    ))
}
