//! From a plan to a [`File`].
//!
//! Transfers become sends, waits and local operations in one global order (`lower`). These are put
//! into thread blocks, which semaphores keep in that order (`blocks`), and written as the runtime's
//! operations (`assemble`), with the `nop`s that a block's threads need (`threads`).
//!
//! A rank must not write to a peer's scratch while the peer is still in the previous call. Plain sends
//! therefore wait for a barrier. Packets alternate between two halves of the scratch instead, which is
//! enough if no rank leaves a call before all have entered it.

mod assemble;
mod blocks;
mod lower;
mod nodes;
mod threads;

use ruccl_core::Collective;

use super::model::{File, Gpu};
use super::quirks;
use crate::formats::{FormatError, Result, Runtime, purpose};
use crate::layout::Layout;
use crate::{Area, Plan, Protocol};
use lower::Lowered;
use nodes::Nodes;

/// All of a rank's blocks must be resident at once. An A100 holds this many of 1024 threads.
const MAX_BLOCKS: usize = 108;

/// The runtime's default `buffer_alignment`, and so the least that a chunk can grow by.
const ALIGNMENT: u64 = 16;

/// The payload that fits one half of the scratch that plans with `reuse_resources` share.
const SHARED_SCRATCH_BYTES: u64 = 32 << 20;

/// The file, and warnings about it.
pub(super) fn export(plan: &Plan) -> Result<(File, Vec<String>)> {
    purpose::check_message_count(plan)?;
    let spec = plan.spec();
    if plan.output_shares() == 0 {
        return Err(FormatError::unsupported("MSCCL++ needs a plan to have an output"));
    }
    let (collective, nodes) = (spec.goal.standard(), Nodes::of(spec));
    let name = collective.and_then(name_of);
    let uses_packets = spec.protocol == Protocol::Ll;
    // In the collectives that MSCCL++ has names for, every rank needs data from every other.
    let lowered = lower::lower(plan, nodes, uses_packets, !uses_packets || name.is_none());
    let scratch_chunks = lowered.plain_chunks + lowered.packet_chunks;
    let layout = Layout::new(spec, plan.schedule().chunks_per_share, scratch_chunks)?;

    let scale = super::size_scale(&layout);
    let (wanted, possible) = (spec.bytes.end() / scale, largest_message(&layout, uses_packets));
    let file = File {
        name: spec.name.clone(),
        collective: name.unwrap_or("custom").to_owned(),
        protocol: if uses_packets { Protocol::Ll } else { Protocol::Simple }.to_string(),
        inplace: spec.in_place,
        // The halves of a private scratch would not be aligned for every message size.
        reuse_resources: uses_packets,
        use_double_scratch_buffer: uses_packets,
        min_message_size: spec.bytes.start().div_ceil(scale),
        max_message_size: Some(wanted.min(possible)),
        ruccl_collective: collective.filter(|_| name.is_none()).map(|it| it.to_string()),
        ruccl_root: collective.and_then(Collective::root),
        ruccl_ranks_per_node: spec.ranks_per_node,
        ruccl_instances: Some(spec.instances).filter(|&instances| instances > 1),
        gpus: gpus(&lowered, &layout, nodes)?,
    };
    let warnings = [
        (spec.ranks_per_node.is_none() && spec.ranks > 1).then(|| {
            format!(
                "the plan has no node size, so its {} ranks are taken to share a node",
                spec.ranks
            )
        }),
        (possible < wanted).then(|| {
            let reason = if uses_packets { "scratch is fixed" } else { "offsets have 32 bits" };
            format!("it takes messages of at most {possible} bytes, since the runtime's {reason}")
        }),
        (spec.protocol == Protocol::Ll128)
            .then(|| "MSCCL++ has no LL128, so it is written for Simple".to_owned()),
        (uses_packets && lowered.plain_chunks > 0).then(|| {
            "it keeps plain data in scratch beside packets, and a later call of another size could \
             mistake that data for a packet; Simple has no such risk"
                .to_owned()
        }),
    ];
    Ok((file, warnings.into_iter().flatten().collect()))
}

fn name_of(collective: Collective) -> Option<&'static str> {
    match collective {
        Collective::AllReduce => Some("allreduce"),
        Collective::AllGather => Some("allgather"),
        Collective::ReduceScatter => Some("reducescatter"),
        Collective::AllToAll => Some("alltoall"),
        _ => None,
    }
}

/// The largest size, as the runtime measures it, at which every chunk is where the file says.
fn largest_message(layout: &Layout, uses_packets: bool) -> u64 {
    let [input, output, scratch] =
        [Area::Input, Area::Output, Area::Scratch].map(|area| layout.len(area) as u64);
    let mut chunk_bytes = u64::from(u32::MAX) / input.max(output).max(scratch);
    if uses_packets && scratch > 0 {
        chunk_bytes = chunk_bytes.min(SHARED_SCRATCH_BYTES / scratch);
    }
    let measured = if layout.goal == Collective::AllGather.into() { output } else { input };
    chunk_bytes / ALIGNMENT * ALIGNMENT * measured
}

/// Prefers a block for each peer, and long blocks, as far as the runtime's limits allow.
fn gpus(lowered: &Lowered, layout: &Layout, nodes: Nodes) -> Result<Vec<Gpu>> {
    for width in [16, 4, 1] {
        for load in [48, 32, 24, 18, 14, 10, 6, 3, 1] {
            let placement = blocks::place(lowered, layout, width, load);
            if placement.blocks.iter().any(|&blocks| blocks > MAX_BLOCKS) {
                break;
            }
            let gpus = assemble::gpus(lowered, &placement, layout, nodes);
            let mut blocks = gpus.iter().flat_map(|gpu| &gpu.threadblocks);
            if blocks.all(|block| quirks::of_block(block).next().is_none()) {
                return Ok(gpus);
            }
        }
    }
    Err(Runtime::Mscclpp.cannot_run(format_args!(
        "a gpu needs more than {MAX_BLOCKS} thread blocks of 64 operations, and all must run at once"
    )))
}
