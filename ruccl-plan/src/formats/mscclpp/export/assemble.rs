//! From placed instructions to the gpus of a file: operations, and the lists that their ids go through.

use std::collections::HashMap;

use super::blocks::{Place, Placement};
use super::lower::{Action, Instruction, Lowered, Region};
use super::nodes::Nodes;
use super::threads::OperationList;
use crate::Area;
use crate::formats::mscclpp::model::{
    BufferSelection, ChannelSelection, ChannelType, Channels, Gpu, Operand, Operation,
    RemoteBuffer, Semaphore, ThreadBlock,
};
use crate::formats::mscclpp::quirks::MAX_SEMAPHORE_IDS;
use crate::layout::Layout;

/// The types that lists are kept for, each at the index of its discriminant.
const TYPES: [ChannelType; 2] = [ChannelType::Memory, ChannelType::Port];

/// A rank, and the block that uses its end of a channel. Packets are sent to no block in particular.
type End = (usize, Option<usize>);

pub(super) fn gpus(
    lowered: &Lowered,
    placement: &Placement,
    layout: &Layout,
    nodes: Nodes,
) -> Vec<Gpu> {
    let rank = |&blocks: &usize| RankLists {
        // A kernel cannot be launched with no block.
        blocks: (0..blocks.max(1)).map(|_| BlockLists::default()).collect(),
        ..RankLists::default()
    };
    let ranks = placement.blocks.iter().map(rank).collect();
    let mut assembler = Assembler { lowered, placement, nodes, ranks, channels: HashMap::new() };
    (0..lowered.instructions.len()).for_each(|index| assembler.add(index));

    let gpu = |(id, rank): (usize, RankLists)| Gpu {
        id,
        input_chunks: layout.len(Area::Input),
        output_chunks: layout.len(Area::Output),
        scratch_chunks: layout.len(Area::Scratch),
        channels: by_type(rank.channels, Channels::to_peers),
        remote_buffers: Vec::from_iter(rank.remote_scratch.into_iter().map(|peer| RemoteBuffer {
            rank: peer,
            buffer: Area::Scratch.into(),
            access_channel_types: vec![nodes.channel_type(id, peer)],
        })),
        semaphores: vec![Semaphore { init_value: 0 }; placement.semaphores[id]],
        threadblocks: rank.blocks.into_iter().enumerate().map(thread_block).collect(),
    };
    assembler.ranks.into_iter().enumerate().map(gpu).collect()
}

fn thread_block((id, block): (usize, BlockLists)) -> ThreadBlock {
    ThreadBlock {
        id,
        channels: by_type(block.channels, |channel_type, channel_ids| ChannelSelection {
            channel_type,
            channel_ids,
        }),
        remote_buffer_refs: by_type(
            block.remote_buffers,
            |access_channel_type, remote_buffer_ids| BufferSelection {
                access_channel_type,
                remote_buffer_ids,
            },
        ),
        ops: block.operations.operations,
    }
}

fn by_type<T>(lists: [Vec<usize>; 2], entry: impl Fn(ChannelType, Vec<usize>) -> T) -> Vec<T> {
    let used = TYPES.into_iter().zip(lists).filter(|(_, list)| !list.is_empty());
    used.map(|(kind, list)| entry(kind, list)).collect()
}

/// The position of `item` in `list`, to which it is added if it is new.
fn id_in(list: &mut Vec<usize>, item: usize) -> usize {
    list.iter().position(|&it| it == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

#[derive(Default)]
struct RankLists {
    /// For each type, the peer of each channel.
    channels: [Vec<usize>; 2],
    /// The peers whose scratch it writes.
    remote_scratch: Vec<usize>,
    blocks: Vec<BlockLists>,
}

/// For each type, positions in the rank's lists.
#[derive(Default)]
struct BlockLists {
    channels: [Vec<usize>; 2],
    remote_buffers: [Vec<usize>; 2],
    operations: OperationList,
}

struct Assembler<'a> {
    lowered: &'a Lowered,
    placement: &'a Placement,
    nodes: Nodes,
    ranks: Vec<RankLists>,
    /// The position of a channel in the list of its first end's rank.
    channels: HashMap<[End; 2], usize>,
}

impl Assembler<'_> {
    fn add(&mut self, index: usize) {
        let Instruction { rank, count, ref action, .. } = self.lowered.instructions[index];
        let Place { block, follows, ref acquires, ref releases } = self.placement.places[index];
        let own = (rank, block);
        on_semaphores("sem_acquire", acquires).for_each(|it| self.list(own).wait(it));
        match *action {
            Action::Fold { ref sources, destination } => {
                let name = match (&sources[..], destination.is_packet) {
                    (_, true) => "cpkt",
                    ([only], _) if only.is_packet => "upkt",
                    ([_], _) => "copy",
                    ([_, second, ..], _) if second.is_packet => "repkt",
                    _ => "re",
                };
                let operation = Operation {
                    src_buff: sources.iter().map(|&it| self.local(it, count)).collect(),
                    dst_buff: vec![self.local(destination, count)],
                    ..Operation::named(name)
                };
                self.list(own).work(operation, index, follows);
            }
            Action::Send { peer, data, signal } => {
                let receiver = (peer, signal.map(|it| self.placement.signals[it][1]));
                let mut owes_signal = signal.is_some();
                if let Some([source, arrival]) = data {
                    let name = match (self.nodes.channel_type(rank, peer), arrival.is_packet) {
                        // A `flush` of its own would do nothing.
                        (ChannelType::Port, false) => "pwsf",
                        (_, false) => "put",
                        (_, true) if source.is_packet => "rppkt",
                        (_, true) => "ppkt",
                    };
                    owes_signal &= name != "pwsf";
                    let operation = Operation {
                        src_buff: vec![self.local(source, count)],
                        dst_buff: vec![self.remote(own, arrival, count)],
                        ..self.on_channel(name, own, receiver)
                    };
                    self.list(own).work(operation, index, follows);
                }
                if owes_signal {
                    let operation = self.on_channel("signal", own, receiver);
                    self.list(own).signal(operation);
                }
            }
            Action::Wait { peer, signal, .. } => {
                let sender = (peer, Some(self.placement.signals[signal][0]));
                let operation = self.on_channel("wait", own, sender);
                self.list(own).wait(operation);
            }
        }
        on_semaphores("sem_release", releases).for_each(|it| self.list(own).signal(it));
    }

    fn list(&mut self, (rank, block): (usize, usize)) -> &mut OperationList {
        &mut self.ranks[rank].blocks[block].operations
    }

    fn local(&self, region: Region, size: usize) -> Operand {
        let first = self.lowered.first_chunk(region);
        Operand { buffer: Some(first.area.into()), index: first.index, size, ..Operand::default() }
    }

    fn remote(&mut self, (rank, block): (usize, usize), region: Region, size: usize) -> Operand {
        let first = self.lowered.first_chunk(region);
        let (lists, kind) = (&mut self.ranks[rank], self.nodes.channel_type(rank, first.rank));
        let of_rank = id_in(&mut lists.remote_scratch, first.rank);
        let id = id_in(&mut lists.blocks[block].remote_buffers[kind as usize], of_rank);
        Operand { buffer_id: Some(id), index: first.index, size, ..Operand::default() }
    }

    /// An operation on the channel between two blocks. Since no other block uses it, the k-th wait
    /// meets the k-th signal.
    fn on_channel(&mut self, name: &str, (rank, block): (usize, usize), other: End) -> Operation {
        let (own, kind) = ((rank, Some(block)), self.nodes.channel_type(rank, other.0));
        if !self.channels.contains_key(&[own, other]) {
            // Both ends are listed at once, since the runtime pairs channels by their order.
            for ends @ [(rank, _), (peer, _)] in [[own, other], [other, own]] {
                let peers = &mut self.ranks[rank].channels[kind as usize];
                self.channels.insert(ends, peers.len());
                peers.push(peer);
            }
        }
        let of_block = &mut self.ranks[rank].blocks[block].channels[kind as usize];
        let id = id_in(of_block, self.channels[&[own, other]]);
        Operation { channel_type: Some(kind), channel_ids: vec![id], ..Operation::named(name) }
    }
}

fn on_semaphores(name: &str, ids: &[usize]) -> impl Iterator<Item = Operation> {
    let operation =
        |ids: &[usize]| Operation { semaphore_ids: ids.to_vec(), ..Operation::named(name) };
    ids.chunks(MAX_SEMAPHORE_IDS).map(operation)
}
