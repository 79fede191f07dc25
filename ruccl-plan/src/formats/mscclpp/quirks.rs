//! Cases in which the MSCCL++ runtime executes a correct plan wrongly, or cannot load it.

use std::collections::BTreeMap;

use super::model::{Buffer, ChannelType, File, Gpu, Operand, Operation, ThreadBlock};
use super::operations::Locality;
use super::scope::{RankScope, Scope};
use crate::Area;

/// The most sources of an operation, and the most destinations.
pub(super) const MAX_OPERANDS: usize = 10;

pub(super) const MAX_SEMAPHORE_IDS: usize = 16;

/// All that keeps the runtime from running the file: what it cannot load, and its quirks.
pub(super) fn objections(file: &File) -> Vec<String> {
    let mut found: BTreeMap<_, _> =
        of_header(file).map(|it| (it, "the header".to_owned())).collect();
    for gpu in &file.gpus {
        for problem in of_gpu(gpu) {
            found.entry(problem).or_insert_with(|| format!("gpu {}", gpu.id));
        }
    }
    [in_words(found), warnings(file)].concat()
}

/// The first place at which each quirk or limit of the kernel applies.
pub(super) fn warnings(file: &File) -> Vec<String> {
    let mut found = BTreeMap::new();
    for gpu in &file.gpus {
        let rank_scope = RankScope::new(gpu);
        for block in &gpu.threadblocks {
            for problem in of_block(block) {
                found.entry(problem).or_insert_with(|| block.name(gpu.id));
            }
            let scope = Scope::new(&rank_scope, block);
            for (label, operation) in block.operations() {
                for problem in of_operation(file, &scope, operation) {
                    found.entry(problem).or_insert_with(|| label.within(&block.name(gpu.id), "op"));
                }
            }
        }
    }
    in_words(found)
}

fn in_words(places: BTreeMap<&str, String>) -> Vec<String> {
    places
        .into_iter()
        .map(|(problem, place)| format!("{place}: the MSCCL++ runtime {problem}"))
        .collect()
}

fn applying<const N: usize>(
    rules: [(bool, &'static str); N],
) -> impl Iterator<Item = &'static str> {
    rules.into_iter().filter_map(|(applies, problem)| applies.then_some(problem))
}

fn of_header(file: &File) -> impl Iterator<Item = &'static str> {
    applying([
        (i32::try_from(file.min_message_size).is_err(), "holds min_message_size in 32 signed bits"),
        (
            file.max_message_size.is_some_and(|most| most < file.min_message_size),
            "takes no message, since min_message_size is above the largest possible",
        ),
        (
            file.protocol != "LL" && file.operations().any(Operation::uses_packets),
            "makes room for packets only if the protocol is exactly \"LL\"",
        ),
    ])
}

fn of_gpu(gpu: &Gpu) -> impl Iterator<Item = &'static str> {
    let mut selections = gpu.threadblocks.iter().flat_map(|block| &block.remote_buffer_refs);
    let is_unregistered = |kind, id: usize| {
        gpu.remote_buffers.get(id).is_some_and(|it| !it.access_channel_types.contains(&kind))
    };
    applying([
        (
            gpu.input_chunks == 0 || gpu.output_chunks == 0,
            "divides by input_chunks and output_chunks, so neither may be 0",
        ),
        (gpu.threadblocks.is_empty(), "cannot launch a gpu that has no thread block"),
        (
            gpu.channels.iter().any(|it| it.buff.is_some() && it.buffer_type.is_none()),
            "needs buffer_type in place of buff",
        ),
        (
            selections.any(|it| {
                it.remote_buffer_ids.iter().any(|&id| is_unregistered(it.access_channel_type, id))
            }),
            "reaches a remote buffer only through its access_channel_types",
        ),
    ])
}

pub(super) fn of_block(block: &ThreadBlock) -> impl Iterator<Item = &'static str> {
    let channels = block.channels.iter().map(|it| &it.channel_ids);
    let mut lists = channels.chain(block.remote_buffer_refs.iter().map(|it| &it.remote_buffer_ids));
    applying([
        (block.operations().count() > 64, "loads at most 64 operations a block"),
        (
            lists.any(|list| list.len() > 16),
            "has room for 16 channels and 16 remote buffers of each type a block",
        ),
    ])
}

fn of_operation(
    file: &File,
    scope: &Scope,
    operation: &Operation,
) -> impl Iterator<Item = &'static str> {
    let Operation { name, src_buff, dst_buff, .. } = operation;
    let kind = operation.channel_type();
    let is_memory_put = (name == "put" || name == "ppkt") && kind == ChannelType::Memory;
    let operands = || src_buff.iter().chain(dst_buff);
    let uses_channels = operands().any(|it| it.buffer_id.is_some())
        || name.ends_with("signal")
        || name.ends_with("wait");
    let is_remote_scratch =
        |it| matches!(scope.buffers(it, Locality::Remote, kind), Ok((Area::Scratch, _)));
    let is_port_scratch =
        |it: &Operand| kind == ChannelType::Port && it.buffer == Some(Buffer::Scratch);
    applying([
        (uses_channels && operation.channel_type.is_none(), "needs a channel_type here"),
        (
            file.use_double_scratch_buffer
                && !operation.uses_packets()
                && operands().any(|it| is_remote_scratch(it) || is_port_scratch(it)),
            "sends plain data only to and from the first half of a double scratch",
        ),
        (
            name == "get" && src_buff.iter().zip(dst_buff).any(|(from, to)| from.index != to.index),
            "exchanges the source and destination offsets of a get",
        ),
        (
            is_memory_put && src_buff.windows(2).any(|pair| pair[0].buffer != pair[1].buffer),
            "reads every source of a put from the first one's buffer",
        ),
        (name == "flush", "does nothing for a flush that stands alone"),
        (
            operation.reduce_op.as_ref().is_some_and(|op| op != "sum"),
            "always sums, whatever reduce_op says",
        ),
        (
            src_buff.len().max(dst_buff.len()) > MAX_OPERANDS,
            "has room for 10 sources and 10 destinations",
        ),
        (operation.channel_ids.len() > 8, "has room for 8 channel ids in an operation"),
        (
            operation.semaphore_ids.len() > MAX_SEMAPHORE_IDS,
            "has room for 16 semaphore ids in an operation",
        ),
        (operation.barrier_id >= Some(16), "has 16 barriers"),
    ])
}
