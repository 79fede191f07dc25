//! A broadcast in which the other ranks forward the root's data.

use ruccl_core::Collective;

use super::start;
use crate::lanewise::Target;
use crate::{PlanBuilder, PlanError};

/// The root sends a different chunk to each other rank, and each of those forwards its chunk to the
/// rest. This takes two steps, and moves as many bytes as the direct broadcast.
pub(crate) fn write_relayed_broadcast(
    root: usize,
    ranks: usize,
    target: Target<'_>,
) -> Result<PlanBuilder, PlanError> {
    let (collective, chunks) = (Collective::Broadcast { root }, ranks.saturating_sub(1));
    let count = || chunks * (ranks + 3);
    let mut plan = start("relayed", collective, (ranks, None), chunks, count, target)?;
    let (input, output) = (plan.input(), plan.output());
    let helpers = (0..ranks).filter(|&rank| rank != root);
    for (index, helper) in helpers.clone().enumerate() {
        plan.copy(input.chunk(root, index), output.chunk(root, index));
        let chunk = plan.copy(input.chunk(root, index), output.chunk(helper, index));
        if ranks > 2 {
            let others = helpers.clone().filter(|&rank| rank != helper);
            plan.transfer(helper, [chunk], others.map(|rank| output.chunk(rank, index)));
        }
        plan.end_lanes();
    }
    Ok(plan)
}
