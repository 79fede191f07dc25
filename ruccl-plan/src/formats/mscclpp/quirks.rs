//! Where the MSCCL++ runtime would not do what a right plan says.

use std::collections::BTreeMap;

use super::model::{ChannelType, File, Operation, ThreadBlock};

/// The first place at which each quirk or limit applies.
pub(super) fn warnings(file: &File) -> Vec<String> {
    let mut found = BTreeMap::new();
    for gpu in &file.gpus {
        for block in &gpu.threadblocks {
            for problem in of_block(block) {
                found.entry(problem).or_insert_with(|| block.name(gpu.id));
            }
            for (label, operation) in block.operations() {
                for problem in of_operation(operation) {
                    found.entry(problem).or_insert_with(|| label.within(&block.name(gpu.id), "op"));
                }
            }
        }
    }
    found
        .into_iter()
        .map(|(problem, place)| format!("{place}: the MSCCL++ runtime {problem}"))
        .collect()
}

fn applying<const N: usize>(
    rules: [(bool, &'static str); N],
) -> impl Iterator<Item = &'static str> {
    rules.into_iter().filter_map(|(applies, problem)| applies.then_some(problem))
}

fn of_block(block: &ThreadBlock) -> impl Iterator<Item = &'static str> {
    let mut lists = block.channels.iter().chain(&block.remote_buffer_refs);
    applying([
        (block.operations().count() > 64, "loads at most 64 operations a block"),
        (
            lists.any(|list| list.channel_ids.len() > 16),
            "has room for 16 channels and 16 remote buffers of each type a block",
        ),
    ])
}

fn of_operation(operation: &Operation) -> impl Iterator<Item = &'static str> {
    let Operation { name, src_buff, dst_buff, .. } = operation;
    let is_memory_put =
        (name == "put" || name == "ppkt") && operation.channel_type == ChannelType::Memory;
    applying([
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
        (src_buff.len().max(dst_buff.len()) > 10, "has room for 10 sources and 10 destinations"),
        (operation.channel_ids.len() > 8, "has room for 8 channel ids in an operation"),
        (operation.semaphore_ids.len() > 16, "has room for 16 semaphore ids in an operation"),
        (operation.barrier_id >= Some(16), "has 16 barriers"),
    ])
}
