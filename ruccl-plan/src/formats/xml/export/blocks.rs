//! Putting instructions into thread blocks, and fusing a receive with the send that forwards it.

use std::collections::HashMap;

use super::lower::{Instruction, Lowered, Route};
use crate::formats::xml::model::{Fifo, Kind, ThreadBlock};
use crate::layout::Layout;
use crate::{Area, Chunk};

/// Empty blocks for each rank, and the instructions for them, still in their global order.
pub(super) struct Placement {
    pub(super) blocks: Vec<Vec<ThreadBlock>>,
    /// Each with its rank and block.
    pub(super) instructions: Vec<(usize, usize, Instruction)>,
}

/// A connection shares a block with another only if no message of it is longer than
/// `longest_shared`. A block gets at most `load` local steps.
pub(super) fn place(
    lowered: &Lowered,
    layout: &Layout,
    longest_shared: usize,
    load: usize,
) -> Placement {
    let forwarded = forwarded(lowered, layout);
    let partners = pair(lowered, &forwarded, longest_shared);
    let mut instructions: Vec<_> = lowered.instructions.iter().copied().map(Some).collect();
    if lowered.may_fuse {
        fuse(&mut instructions, &forwarded, &partners);
        skip_dead_stores(&mut instructions, layout);
    }

    let mut blocks: Vec<Vec<ThreadBlock>> = (0..layout.ranks).map(|_| Vec::new()).collect();
    let mut add = |rank: usize, send, recv, channel| {
        blocks[rank].push(ThreadBlock { send, recv, channel, steps: Vec::new() });
        (rank, blocks[rank].len() - 1)
    };
    let fifo = |connection: usize| lowered.connections[connection].fifo;
    let (mut senders, mut receivers) = (vec![None; partners.len()], Vec::new());
    for (incoming, &outgoing) in partners.iter().enumerate() {
        let Fifo { from, to, channel } = fifo(incoming);
        receivers.push(add(to, outgoing.map(|it| fifo(it).to), Some(from), channel));
        outgoing.inspect(|&outgoing| senders[outgoing] = Some(receivers[incoming]));
    }
    // For each rank and channel, the block that takes local steps, and how many it has.
    let mut locals = HashMap::new();
    let instructions = instructions.into_iter().flatten().map(|instruction| {
        let (rank, block) = match instruction.route {
            Route::Connection(index) if instruction.kind != Kind::Send => receivers[index],
            Route::Connection(index) => *senders[index].get_or_insert_with(|| {
                let Fifo { from, to, channel } = fifo(index);
                add(from, Some(to), None, channel)
            }),
            Route::Local { channel } => {
                let rank = instruction.destination.rank;
                let (block, steps) = locals.entry((rank, channel)).or_insert(((rank, 0), 0));
                if *steps % load == 0 {
                    *block = add(rank, None, None, channel);
                }
                *steps += 1;
                *block
            }
        };
        (rank, block, instruction)
    });
    Placement { instructions: instructions.collect(), blocks }
}

fn connection(instruction: &Instruction) -> Option<usize> {
    match instruction.route {
        Route::Connection(index) => Some(index),
        Route::Local { .. } => None,
    }
}

/// For each send of exactly what a receiving block stored, the instruction that stored it.
fn forwarded(lowered: &Lowered, layout: &Layout) -> Vec<Option<usize>> {
    let mut writers = vec![u32::MAX; layout.cells()];
    let feeder = |(index, instruction): (usize, &Instruction)| {
        instruction.writes(layout).inspect(|cells| writers[cells.clone()].fill(index as u32));
        let cells = instruction.reads(layout).next().filter(|_| instruction.kind == Kind::Send)?;
        let writer = writers[cells.start];
        let receive =
            lowered.instructions.get(writer as usize).filter(|it| connection(it).is_some())?;
        let is_whole =
            receive.count == cells.len() && writers[cells].iter().all(|&it| it == writer);
        is_whole.then_some(writer as usize)
    };
    lowered.instructions.iter().enumerate().map(feeder).collect()
}

/// For each connection, the outgoing one that shares its receiver's block: first one that forwards
/// its messages, or else the one back to its sender.
fn pair(
    lowered: &Lowered,
    forwarded: &[Option<usize>],
    longest_shared: usize,
) -> Vec<Option<usize>> {
    let Lowered { instructions, connections, .. } = lowered;
    let forwards = forwarded
        .iter()
        .zip(instructions)
        .filter_map(|(receive, send)| connection(&instructions[(*receive)?]).zip(connection(send)));
    let by_fifo: HashMap<Fifo, usize> = connections.iter().map(|it| it.fifo).zip(0..).collect();
    let replies = connections.iter().enumerate().filter_map(|(incoming, it)| {
        Some((incoming, *by_fifo.get(&Fifo { from: it.fifo.to, to: it.fifo.from, ..it.fifo })?))
    });
    let (mut partners, mut is_taken) =
        (vec![None; connections.len()], vec![false; connections.len()]);
    for (incoming, outgoing) in forwards.chain(replies) {
        let (a, b) = (&connections[incoming], &connections[outgoing]);
        let suits = a.fifo.channel == b.fifo.channel && a.longest.max(b.longest) <= longest_shared;
        if suits && partners[incoming].is_none() && !is_taken[outgoing] {
            (partners[incoming], is_taken[outgoing]) = (Some(outgoing), true);
        }
    }
    partners
}

/// Moves a send up into its receive, unless it would overtake another on its connection.
fn fuse(
    instructions: &mut [Option<Instruction>],
    forwarded: &[Option<usize>],
    partners: &[Option<usize>],
) {
    let mut last_sends = vec![None; partners.len()];
    for (index, &receive) in forwarded.iter().enumerate() {
        let send = instructions[index].filter(|it| it.kind == Kind::Send);
        let Some(outgoing) = send.as_ref().and_then(connection) else { continue };
        let last_send = last_sends[outgoing].replace(index);
        if let Some(at) = receive.filter(|_| receive > last_send)
            && let Some(receive) = &mut instructions[at]
            && connection(receive).is_some_and(|incoming| partners[incoming] == Some(outgoing))
        {
            receive.kind = match receive.kind {
                Kind::Receive => Kind::ReceiveCopySend,
                _ => Kind::ReceiveReduceCopySend,
            };
            (instructions[index], last_sends[outgoing]) = (None, Some(at));
        }
    }
}

/// A sum that is only passed on need not be stored.
fn skip_dead_stores(instructions: &mut [Option<Instruction>], layout: &Layout) {
    let mut is_live = vec![true; layout.cells()];
    for rank in 0..layout.ranks {
        let scratch = layout.cell(Chunk::new(rank, Area::Scratch, 0));
        is_live[scratch..][..layout.len(Area::Scratch)].fill(false);
    }
    for instruction in instructions.iter_mut().rev().flatten() {
        if let Some(cells) = instruction.writes(layout) {
            if instruction.kind == Kind::ReceiveReduceCopySend
                && !is_live[cells.clone()].contains(&true)
            {
                instruction.kind = Kind::ReceiveReduceSend;
            }
            is_live[cells].fill(false);
        }
        instruction.reads(layout).for_each(|cells| is_live[cells].fill(true));
    }
}
