//! All-to-all with one message between each pair of peers.

use ruccl_core::Collective;

use super::{accesses, start};
use crate::lanewise::Target;
use crate::{Plan, PlanBuilder, PlanError};

/// All-to-all in two steps, with fewer and larger messages between nodes.
///
/// First, local rank `g` of each node collects its node's data for local rank `g` of every other
/// node. Then it sends one combined message to each of those ranks. Shares that stay within a node
/// are sent directly.
///
/// This moves (M-1)GL bytes between nodes in N(M-1) messages. The direct algorithm needs G times as
/// many messages.
pub fn two_step_all_to_all(nodes: usize, ranks_per_node: usize) -> Result<Plan, PlanError> {
    let ranks = nodes.saturating_mul(ranks_per_node);
    let count = || accesses::hierarchical(Collective::AllToAll, nodes, ranks_per_node);
    let mut plan = start(
        "two-step",
        Collective::AllToAll,
        (ranks, Some(ranks_per_node)),
        1,
        count,
        Target::Plan,
    )?;
    write(&mut plan, nodes, ranks_per_node);
    plan.build()
}

pub(super) fn write(plan: &mut PlanBuilder, nodes: usize, size: usize) {
    let (input, output) = (plan.input(), plan.output());
    let outbox = plan.scratch("outbox", nodes * size);
    for receiver in 0..nodes * size {
        let (far_node, local) = (receiver / size, receiver % size);
        for node in 0..nodes {
            let senders = node * size..(node + 1) * size;
            if node == far_node {
                for sender in senders {
                    plan.copy(input.chunk(sender, receiver), output.chunk(receiver, sender));
                }
                continue;
            }
            let (relay, message) = (node * size + local, far_node * size..(far_node + 1) * size);
            for (sender, place) in senders.clone().zip(message.clone()) {
                plan.copy(input.chunk(sender, receiver), outbox.chunk(relay, place));
            }
            plan.copy(outbox.chunks(relay, message), output.chunks(receiver, senders));
        }
        plan.end_lanes();
    }
}
