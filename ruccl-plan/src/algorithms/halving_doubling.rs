//! Algorithms in which ranks pair up at distances that halve or double.

use std::ops::Range;

use ruccl_core::Collective;

use super::{accesses, start, unsupported};
use crate::lanewise::Target;
use crate::{Chunks, Plan, PlanBuilder, PlanError};

/// Reduce-scatter by recursive halving, all-gather by recursive doubling, and all-reduce as the two
/// in sequence.
///
/// | Collective | Steps | Bytes |
/// |---|---|---|
/// | reduce-scatter | log₂N | (N-1)L |
/// | all-gather | log₂N | N(N-1)L |
/// | all-reduce | 2 log₂N | 2(N-1)L |
///
/// Reduce-scatter and all-gather need N to be a power of two. All-reduce also takes other N, in
/// 2⌊log₂N⌋ + 2 steps: each extra rank sends its input to a partner, and receives the result from
/// it.
pub fn halving_doubling(collective: Collective, ranks: usize) -> Result<Plan, PlanError> {
    let paired = ranks.checked_ilog2().map_or(1, |levels| 1 << levels);
    let chunks = if collective == Collective::AllReduce { paired } else { 1 };
    let count = || accesses::halving_doubling(collective, ranks);
    let mut plan =
        start("halving-doubling", collective, (ranks, None), chunks, count, Target::Plan)?;
    let (input, output) = (plan.input(), plan.output());
    match collective {
        Collective::AllReduce => all_reduce(&mut plan, ranks, paired),
        Collective::ReduceScatter | Collective::AllGather if paired != ranks => {
            return Err(PlanError::Unsupported(format!(
                "halving-doubling {collective} needs a power of two of ranks, not {ranks}"
            )));
        }
        Collective::ReduceScatter => {
            let partial = plan.scratch("partial", ranks);
            let total = |rank, part: Range<usize>| match part.len() {
                1 => output.chunk(rank, 0),
                _ => partial.chunks(rank, part),
            };
            halve(&mut plan, ranks, |rank, part| input.chunks(rank, part), total);
        }
        Collective::AllGather => {
            for rank in 0..ranks {
                plan.copy(input.chunk(rank, 0), output.chunk(rank, rank));
            }
            double(&mut plan, ranks);
        }
        _ => return Err(unsupported("halving-doubling", collective)),
    }
    plan.build()
}

fn all_reduce(plan: &mut PlanBuilder, ranks: usize, paired: usize) {
    let (input, output) = (plan.input(), plan.output());
    let (spare, all) = (ranks - paired, 0..paired);
    for rank in 0..spare {
        let inputs = [rank, paired + rank].map(|rank| input.chunks(rank, all.clone()));
        plan.transfer(rank, inputs, [output.chunks(rank, all.clone())]);
    }
    plan.end_phase();
    let own = |rank, part| if rank < spare { output } else { input }.chunks(rank, part);
    halve(plan, paired, own, |rank, part| output.chunks(rank, part));
    double(plan, paired);
    for rank in 0..spare {
        plan.copy(output.chunks(rank, all.clone()), output.chunks(paired + rank, all.clone()));
    }
}

/// The aligned run of `len` chunks that holds the chunk of `rank`.
fn part_of(rank: usize, len: usize) -> Range<usize> {
    let start = rank / len * len;
    start..start + len
}

/// Leaves each rank with the sum of its own chunk, starting from `own` and adding up in `total`.
fn halve(
    plan: &mut PlanBuilder,
    ranks: usize,
    own: impl Fn(usize, Range<usize>) -> Chunks,
    total: impl Fn(usize, Range<usize>) -> Chunks,
) {
    if ranks == 1 {
        plan.copy(own(0, 0..1), total(0, 0..1));
    }
    for distance in (0..ranks.ilog2()).rev().map(|level| 1 << level) {
        let held = |rank| match 2 * distance {
            len if len == ranks => own(rank, 0..ranks),
            len => total(rank, part_of(rank, len)),
        };
        for rank in 0..ranks {
            let half = if rank & distance == 0 { 0..distance } else { distance..2 * distance };
            let halves = [rank, rank ^ distance].map(|rank| held(rank).slice(half.clone()));
            plan.transfer(rank, halves, [total(rank, part_of(rank, distance))]);
        }
    }
}

/// Spreads each rank's own chunk of the output to all.
fn double(plan: &mut PlanBuilder, ranks: usize) {
    let output = plan.output();
    for distance in (0..ranks.ilog2()).map(|level| 1 << level) {
        for rank in 0..ranks {
            let part = part_of(rank, distance);
            plan.copy(output.chunks(rank, part.clone()), output.chunks(rank ^ distance, part));
        }
    }
}
