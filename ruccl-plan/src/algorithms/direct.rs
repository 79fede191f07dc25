//! The one-step algorithm that computes each result directly from the inputs.

use ruccl_core::Collective;

use super::{accesses, start, unsupported};
use crate::lanewise::Target;
use crate::{Plan, PlanBuilder, PlanError};

/// Computes each result directly from the inputs, reducing in rank order.
///
/// | Collective | Steps | Bytes |
/// |---|---|---|
/// | broadcast, reduce, gather, reduce-scatter, all-to-all | 1 | (N-1)L |
/// | all-reduce | 1 | 2(N-1)L |
/// | scatter | 1 | (N-1)L/N |
/// | all-gather | 1 | N(N-1)L |
/// | scan | 1 | N(N-1)L/2 |
pub fn direct(collective: Collective, ranks: usize) -> Result<Plan, PlanError> {
    direct_in_shards(collective, ranks, ranks)
}

/// Like [`direct`], but only the first `shards` ranks do the work of an all-reduce.
///
/// The results and the bytes moved are the same, but the plan is smaller. This suits ranks that
/// share memory. Only ruccl's executor should use this function; it may change in any release.
#[doc(hidden)]
pub fn direct_in_shards(
    collective: Collective,
    ranks: usize,
    shards: usize,
) -> Result<Plan, PlanError> {
    write_direct(collective, ranks, shards, Target::Plan)?.build()
}

pub(crate) fn write_direct(
    collective: Collective,
    ranks: usize,
    shards: usize,
    target: Target<'_>,
) -> Result<PlanBuilder, PlanError> {
    let chunks = if collective == Collective::AllReduce { shards.min(ranks) } else { 1 };
    let count = || accesses::direct_in_shards(collective, ranks, chunks);
    let mut plan = start("direct", collective, (ranks, None), chunks, count, target)?;
    let (input, output) = (plan.input(), plan.output());
    let inputs = |index| (0..ranks).map(move |rank| input.chunk(rank, index));
    let outputs = |index| (0..ranks).map(move |rank| output.chunk(rank, index));
    let own_input = |rank| [input.chunk(rank, 0)];
    let own_output = |rank| [output.chunk(rank, 0)];

    for rank in 0..ranks {
        match collective {
            Collective::Broadcast { root } | Collective::Reduce { root } if root != rank => {}
            Collective::Broadcast { .. } => plan.transfer(rank, own_input(rank), outputs(0)),
            Collective::Reduce { .. } => plan.transfer(rank, inputs(0), own_output(rank)),
            Collective::AllReduce if rank >= chunks => {}
            Collective::AllReduce => plan.transfer(rank, inputs(rank), outputs(rank)),
            Collective::Gather { root } => {
                plan.transfer(rank, own_input(rank), [output.chunk(root, rank)]);
            }
            Collective::Scatter { root } => {
                plan.transfer(rank, [input.chunk(root, rank)], own_output(rank));
            }
            Collective::AllGather => plan.transfer(rank, own_input(rank), outputs(rank)),
            Collective::ReduceScatter => plan.transfer(rank, inputs(rank), own_output(rank)),
            Collective::AllToAll => {
                for share in inputs(rank) {
                    plan.copy(share, output.chunk(rank, share.rank()));
                }
            }
            Collective::Scan => plan.transfer(rank, inputs(0).take(rank + 1), own_output(rank)),
            _ => return Err(unsupported("direct", collective)),
        }
        // All the results of a scan are one lane.
        if collective != Collective::Scan {
            plan.end_lanes();
        }
    }
    Ok(plan)
}
