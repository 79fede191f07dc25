//! Algorithms on a binomial tree.

use ruccl_core::Collective;

use super::{accesses, start, unsupported};
use crate::lanewise::Target;
use crate::{Chunks, Plan, PlanBuilder, PlanError, memory};

/// Sends whole buffers along a binomial tree: the ranks that have the data double in every step.
/// All-reduce is a reduce to rank 0 and then a broadcast.
///
/// | Collective | Steps | Bytes |
/// |---|---|---|
/// | broadcast, reduce | ⌈log₂N⌉ | (N-1)L |
/// | all-reduce | 2⌈log₂N⌉ | 2(N-1)L |
pub fn binomial_tree(collective: Collective, ranks: usize) -> Result<Plan, PlanError> {
    let count = || accesses::binomial_tree(collective, ranks);
    let mut plan = start("tree", collective, (ranks, None), 1, count, Target::Plan)?;
    let tree = Tree { root: collective.root().unwrap_or(0), ranks };
    let (input, output) = (plan.input().chunk(tree.root, 0), plan.output().chunk(tree.root, 0));
    match collective {
        Collective::Broadcast { .. } => {
            plan.copy(input, output);
            tree.broadcast(&mut plan, input);
        }
        Collective::Reduce { .. } => tree.reduce(&mut plan)?,
        Collective::AllReduce => {
            tree.reduce(&mut plan)?;
            tree.broadcast(&mut plan, output);
        }
        _ => return Err(unsupported("tree", collective)),
    }
    plan.build()
}

#[derive(Clone, Copy)]
struct Tree {
    root: usize,
    ranks: usize,
}

impl Tree {
    /// The `(parent, child)` pairs of each level, from the leaves up.
    fn levels(self) -> impl DoubleEndedIterator<Item = impl Iterator<Item = (usize, usize)>> {
        let rank = move |place| (self.root + place) % self.ranks;
        (0..self.ranks.next_power_of_two().ilog2()).map(move |level| {
            let distance = 1 << level;
            let children = (distance..self.ranks).step_by(2 * distance);
            children.map(move |child| (rank(child - distance), rank(child)))
        })
    }

    fn broadcast(self, plan: &mut PlanBuilder, data: Chunks) {
        let output = plan.output();
        for level in self.levels().rev() {
            for (parent, child) in level {
                let from = if parent == self.root { data } else { output.chunk(parent, 0) };
                plan.copy(from, output.chunk(child, 0));
            }
            plan.end_phase();
        }
    }

    fn reduce(self, plan: &mut PlanBuilder) -> Result<(), PlanError> {
        let (input, result) = (plan.input(), plan.output().chunk(self.root, 0));
        let partial = plan.scratch("partial", 1);
        let mut totals = memory::collect((0..self.ranks).map(|rank| input.chunk(rank, 0)))?;
        for level in self.levels() {
            for (parent, child) in level {
                let total = if parent == self.root { result } else { partial.chunk(parent, 0) };
                plan.transfer(parent, [totals[parent], totals[child]], [total]);
                totals[parent] = total;
            }
            plan.end_phase();
        }
        if self.ranks == 1 {
            plan.copy(totals[0], result);
        }
        Ok(())
    }
}
