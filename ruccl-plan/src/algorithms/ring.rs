//! Algorithms in which each rank sends only to the next.

use std::ops::Range;

use ruccl_core::Collective;

use super::chain::{accumulate, after, ending_at, forward};
use super::{accesses, start, unsupported};
use crate::lanewise::Target;
use crate::{Plan, PlanBuilder, PlanError};

/// Sends data only from each rank to the next. The reduction of a share starts at the rank after
/// its owner, and travels around the ring to the owner.
///
/// | Collective | Steps | Bytes |
/// |---|---|---|
/// | broadcast, reduce, reduce-scatter | N-1 | (N-1)L |
/// | all-reduce | 2(N-1) | 2(N-1)L |
/// | gather, all-to-all | N-1 | N(N-1)L/2 |
/// | scatter | N-1 | (N-1)L/2 |
/// | all-gather | N-1 | N(N-1)L |
pub fn ring(collective: Collective, ranks: usize) -> Result<Plan, PlanError> {
    write_ring(collective, ranks, Target::Plan)?.build()
}

pub(crate) fn write_ring(
    collective: Collective,
    ranks: usize,
    target: Target<'_>,
) -> Result<PlanBuilder, PlanError> {
    let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
    let count = || accesses::ring(collective, ranks);
    let mut plan = start("ring", collective, (ranks, None), chunks, count, target)?;
    match collective {
        Collective::Broadcast { root } => spread(&mut plan, ranks, root..root + 1),
        Collective::AllGather => spread(&mut plan, ranks, 0..ranks),
        Collective::Reduce { root } => collect(&mut plan, ranks, root..root + 1),
        Collective::ReduceScatter => collect(&mut plan, ranks, 0..ranks),
        Collective::AllReduce => all_reduce(&mut plan, ranks),
        Collective::Gather { root } => relay(&mut plan, ranks, |rank| [(rank, 0), (root, rank)]),
        Collective::Scatter { root } => relay(&mut plan, ranks, |rank| [(root, rank), (rank, 0)]),
        Collective::AllToAll if plan.is_lanewise() => all_to_all_by_lanes(&mut plan, ranks),
        Collective::AllToAll => all_to_all(&mut plan, ranks),
        _ => return Err(unsupported("ring", collective)),
    }
    Ok(plan)
}

/// Takes the input of each of `owners` to a share of every output.
fn spread(plan: &mut PlanBuilder, ranks: usize, owners: Range<usize>) {
    let (input, output) = (plan.input(), plan.output());
    plan.rotate_lanes(owners.clone(), |plan, owner| {
        let (data, share) = (input.chunk(owner, 0), owner - owners.start);
        plan.copy(data, output.chunk(owner, share));
        forward(plan, data, after(owner, ranks).map(|rank| output.chunk(rank, share)));
    });
}

/// Folds a share of every input into the output of each of `owners`.
fn collect(plan: &mut PlanBuilder, ranks: usize, owners: Range<usize>) {
    let (input, output) = (plan.input(), plan.output());
    let partial = plan.scratch("partial", owners.len());
    plan.rotate_lanes(owners.clone(), |plan, owner| {
        let share = owner - owners.start;
        accumulate(
            plan,
            ending_at(owner, ranks),
            |rank| input.chunk(rank, share),
            |rank| if rank == owner { output.chunk(rank, 0) } else { partial.chunk(rank, share) },
        );
    });
}

fn all_reduce(plan: &mut PlanBuilder, ranks: usize) {
    let (input, output) = (plan.input(), plan.output());
    plan.rotate_lanes(0..ranks, |plan, owner| {
        let total = |rank| output.chunk(rank, owner);
        accumulate(plan, ending_at(owner, ranks), |rank| input.chunk(rank, owner), total);
        forward(plan, total(owner), after(owner, ranks).map(total));
    });
}

/// Carries one share for each rank, whose `route` is `[(rank, input share), (rank, output share)]`.
fn relay(plan: &mut PlanBuilder, ranks: usize, route: impl Fn(usize) -> [(usize, usize); 2]) {
    let (input, output) = (plan.input(), plan.output());
    let transit = plan.scratch("transit", ranks);
    for share in 0..ranks {
        let [(from, input_share), (to, output_share)] = route(share);
        let between = after(from, ranks).take_while(|&rank| from != to && rank != to);
        let stops = between.map(|rank| transit.chunk(rank, share));
        forward(
            plan,
            input.chunk(from, input_share),
            stops.chain([output.chunk(to, output_share)]),
        );
        plan.end_lanes();
    }
}

/// Each input travels round as a bundle, in the order of its receivers, and loses its first share
/// at every stop.
fn all_to_all(plan: &mut PlanBuilder, ranks: usize) {
    let (input, output) = (plan.input(), plan.output());
    let bundle = plan.scratch("bundle", ranks);
    for rank in 0..ranks {
        plan.copy(input.chunk(rank, rank), output.chunk(rank, rank));
        for (place, receiver) in after(rank, ranks).enumerate() {
            plan.copy(input.chunk(rank, receiver), bundle.chunk(rank, place));
        }
    }
    for hops in 1..ranks {
        let left = ranks - hops;
        plan.simultaneously(|plan| {
            for rank in 0..ranks {
                let (previous, origin) = ((rank + ranks - 1) % ranks, (rank + left) % ranks);
                plan.copy(bundle.chunk(previous, 0), output.chunk(rank, origin));
                if left > 1 {
                    plan.copy(bundle.chunks(previous, 1..left), bundle.chunks(rank, 0..left - 1));
                }
            }
        });
    }
}

/// The same moves in the same steps, with each share followed on its own.
fn all_to_all_by_lanes(plan: &mut PlanBuilder, ranks: usize) {
    let (input, output) = (plan.input(), plan.output());
    let bundle = plan.scratch("bundle", ranks);
    plan.rotate_lanes(0..ranks, |plan, to| {
        for from in 0..ranks {
            let carriers = (from..ranks).chain(0..from).take_while(|&rank| rank != to);
            let stops = carriers.map(|rank| bundle.chunk(rank, from));
            forward(plan, input.chunk(from, to), stops.chain([output.chunk(to, from)]));
        }
    });
}
