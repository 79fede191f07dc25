//! The plans that are installed when no others are named.

use std::ops::RangeInclusive;

use ruccl_core::Collective;

use super::PlanStore;
use crate::{Plan, PlanBuilder, PlanError, Protocol, Spec};

const RANKS_PER_NODE: usize = 8;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

impl PlanStore {
    /// The default plans: in-place all-reduce for nodes of 8 ranks.
    ///
    /// | Nodes | Message sizes |
    /// |---|---|
    /// | 2 | 1 KiB to 64 KiB, and 128 KiB to 2 MiB |
    /// | 4, 8 | 1 KiB to 8 MiB |
    ///
    /// Latency dominates at these sizes, so each plan has only three steps: a direct reduce-scatter
    /// within nodes, a direct all-reduce across nodes, and a direct all-gather within nodes.
    pub fn default_plans() -> Result<Vec<Plan>, PlanError> {
        let set = [
            (2, "1K-64K", KIB..=64 * KIB, 1),
            (2, "128K-2M", 128 * KIB..=2 * MIB, 4),
            (4, "1K-8M", KIB..=8 * MIB, 1),
            (8, "1K-8M", KIB..=8 * MIB, 1),
        ];
        set.into_iter()
            .map(|(nodes, sizes, bytes, instances)| all_reduce(nodes, sizes, bytes, instances))
            .collect()
    }
}

fn all_reduce(
    nodes: usize,
    sizes: &str,
    bytes: RangeInclusive<u64>,
    instances: usize,
) -> Result<Plan, PlanError> {
    let ranks = nodes * RANKS_PER_NODE;
    let spec = Spec {
        ranks_per_node: Some(RANKS_PER_NODE),
        in_place: true,
        protocol: Protocol::Ll,
        instances,
        bytes,
        ..Spec::new(
            format!("all-reduce {nodes}x{RANKS_PER_NODE} {sizes}"),
            Collective::AllReduce,
            ranks,
        )
    };
    let mut plan = PlanBuilder::from_spec(spec, ranks);
    let data = plan.output();
    // A rank looks after one shard within its node, and one chunk of that shard across nodes.
    let neighbours =
        |rank: usize| (0..RANKS_PER_NODE).map(move |it| rank - rank % RANKS_PER_NODE + it);
    let peers = |rank: usize| (rank % RANKS_PER_NODE..ranks).step_by(RANKS_PER_NODE);
    let first = |rank: usize| rank % RANKS_PER_NODE * nodes;
    let shard = |of: usize| move |rank| data.chunks(rank, first(of)..first(of) + nodes);
    let chunk = |of: usize| move |rank| data.chunk(rank, first(of) + of / RANKS_PER_NODE);
    for rank in 0..ranks {
        plan.transfer(rank, neighbours(rank).map(shard(rank)), [shard(rank)(rank)]);
    }
    for rank in 0..ranks {
        plan.transfer(rank, peers(rank).map(chunk(rank)), peers(rank).map(chunk(rank)));
    }
    for rank in 0..ranks {
        let others = neighbours(rank).filter(|&other| other != rank);
        plan.transfer(rank, [shard(rank)(rank)], others.map(shard(rank)));
    }
    plan.build()
}
