//! Algorithms that keep traffic inside nodes apart from traffic between them.

use std::ops::Range;

use ruccl_core::Collective;

use super::chain::{accumulate, after, ending_at, forward};
use super::{accesses, start, two_step, unsupported};
use crate::lanewise::Target;
use crate::{Plan, PlanBuilder, PlanError};

/// Communicates within nodes and across nodes in separate phases. Across nodes, a rank communicates
/// only with ranks that have the same local index.
///
/// All-reduce is a ring reduce-scatter within each node, another across nodes, and then the two
/// all-gathers in reverse order. All-to-all is [`two_step_all_to_all`](super::two_step_all_to_all).
///
/// | Collective | Steps | Bytes between nodes |
/// |---|---|---|
/// | broadcast, reduce | (G-1) + (M-1) | (M-1)L |
/// | all-reduce | 2(G-1) + 2(M-1) | 2(M-1)L |
/// | gather | 2 | (M-1)GL |
/// | scatter | 2 | (M-1)L/M |
/// | all-gather | (G-1) + (M-1) | N(M-1)L |
/// | reduce-scatter | (G-1) + (M-1) | (M-1)L |
pub fn hierarchical(
    collective: Collective,
    nodes: usize,
    ranks_per_node: usize,
) -> Result<Plan, PlanError> {
    write_hierarchical(collective, nodes, ranks_per_node, Channels::Auto, Target::Plan)?.build()
}

pub(crate) fn write_hierarchical(
    collective: Collective,
    nodes: usize,
    ranks_per_node: usize,
    channels: Channels,
    target: Target<'_>,
) -> Result<PlanBuilder, PlanError> {
    let cluster = Cluster { nodes, size: ranks_per_node };
    let ranks = nodes.saturating_mul(ranks_per_node);
    let count = || accesses::hierarchical(collective, nodes, ranks_per_node);
    let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
    let mut plan =
        start("hierarchical", collective, (ranks, Some(ranks_per_node)), chunks, count, target)?;
    match collective {
        Collective::Broadcast { root } => cluster.spread(&mut plan, root..root + 1),
        Collective::AllGather => cluster.spread(&mut plan, 0..ranks),
        Collective::Reduce { root } => cluster.collect(&mut plan, root..root + 1),
        Collective::ReduceScatter => cluster.collect(&mut plan, 0..ranks),
        Collective::AllReduce => cluster.all_reduce(&mut plan, channels),
        Collective::Gather { root } => cluster.gather(&mut plan, root),
        Collective::Scatter { root } => cluster.scatter(&mut plan, root),
        Collective::AllToAll => two_step::write(&mut plan, nodes, ranks_per_node),
        _ => return Err(unsupported("hierarchical", collective)),
    }
    Ok(plan)
}

/// How the transfers of [`hierarchical_all_reduce`] get their channels on a GPU runtime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Channels {
    /// The file writer chooses the channels, and uses as few as it can.
    #[default]
    Auto,
    /// Channel 0 reduces inside nodes, 1 works across them, and 2 gathers inside nodes, so that
    /// each phase has thread blocks of its own.
    Manual,
}

/// The all-reduce of [`hierarchical`], with a choice of channels.
pub fn hierarchical_all_reduce(
    nodes: usize,
    ranks_per_node: usize,
    channels: Channels,
) -> Result<Plan, PlanError> {
    write_hierarchical(Collective::AllReduce, nodes, ranks_per_node, channels, Target::Plan)?
        .build()
}

/// The steps of a pass along `ranks` ranks. A single rank takes one to copy its own chunk.
fn hops(ranks: usize) -> usize {
    (ranks - 1).max(1)
}

#[derive(Clone, Copy)]
struct Cluster {
    nodes: usize,
    size: usize,
}

impl Cluster {
    fn rank(self, node: usize, local: usize) -> usize {
        node * self.size + local
    }

    fn node_and_local(self, rank: usize) -> (usize, usize) {
        (rank / self.size, rank % self.size)
    }

    /// Takes the input of each of `owners` to a share of every output.
    fn spread(self, plan: &mut PlanBuilder, owners: Range<usize>) {
        let (input, output) = (plan.input(), plan.output());
        plan.rotate_lanes(owners.clone(), |plan, owner| {
            let share = owner - owners.start;
            let (home, local) = self.node_and_local(owner);
            let peers = after(home, self.nodes).map(|node| self.rank(node, local));
            plan.start_at(0);
            plan.copy(input.chunk(owner, 0), output.chunk(owner, share));
            forward(plan, input.chunk(owner, 0), peers.map(|rank| output.chunk(rank, share)));
            plan.start_at(hops(self.nodes));
            for node in 0..self.nodes {
                let at = |local| output.chunk(self.rank(node, local), share);
                forward(plan, at(local), after(local, self.size).map(at));
            }
        });
    }

    /// Folds a share of every input into the output of each of `owners`.
    fn collect(self, plan: &mut PlanBuilder, owners: Range<usize>) {
        let (input, output) = (plan.input(), plan.output());
        let scratch = plan.scratch("partial", owners.len());
        plan.rotate_lanes(owners.clone(), |plan, owner| {
            let share = owner - owners.start;
            let (home, local) = self.node_and_local(owner);
            let partial = |rank| scratch.chunk(rank, share);
            for node in 0..self.nodes {
                let neighbours = ending_at(local, self.size).map(|local| self.rank(node, local));
                accumulate(plan, neighbours, |rank| input.chunk(rank, share), partial);
            }
            let peers = ending_at(home, self.nodes).map(|node| self.rank(node, local));
            let total = |rank| if rank == owner { output.chunk(rank, 0) } else { partial(rank) };
            accumulate(plan, peers, partial, total);
        });
    }

    fn all_reduce(self, plan: &mut PlanBuilder, channels: Channels) {
        let channel = |phase| (channels == Channels::Manual).then_some(phase);
        let (input, output) = (plan.input(), plan.output());
        // The ranks with one local index look after one shard, a chunk for each node.
        let width = if plan.is_lanewise() { 1 } else { self.nodes };
        let firsts = (0..self.nodes * self.size).step_by(width);
        let owners = firsts.map(|first| self.rank(first % self.nodes, first / self.nodes));
        plan.rotate_lanes(owners, |plan, owner| {
            let (home, local) = self.node_and_local(owner);
            let first = local * self.nodes + home;
            let shard = first..first + width;
            plan.start_at(0);
            let own = |rank| input.chunks(rank, shard.clone());
            let total = |rank| output.chunks(rank, shard.clone());
            plan.set_channel(channel(0));
            for node in 0..self.nodes {
                let neighbours = ending_at(local, self.size).map(|local| self.rank(node, local));
                accumulate(plan, neighbours, own, total);
            }
            plan.set_channel(channel(1));
            for (home, index) in shard.clone().map(|index| (index % self.nodes, index)) {
                let (peer, chunk) =
                    (|node| self.rank(node, local), |rank| output.chunk(rank, index));
                accumulate(plan, ending_at(home, self.nodes).map(peer), chunk, chunk);
                forward(plan, chunk(peer(home)), after(home, self.nodes).map(peer).map(chunk));
            }
            plan.set_channel(channel(2));
            plan.start_at(hops(self.size) + 2 * (self.nodes - 1));
            for node in 0..self.nodes {
                let at = |local| total(self.rank(node, local));
                forward(plan, at(local), after(local, self.size).map(at));
            }
        });
    }

    fn gather(self, plan: &mut PlanBuilder, root: usize) {
        let (input, output) = (plan.input(), plan.output());
        let bundle = plan.scratch("bundle", self.size);
        for (leader, members) in self.leaders(root) {
            for (local, rank) in members.clone().enumerate() {
                plan.copy(input.chunk(rank, 0), bundle.chunk(leader, local));
            }
            plan.copy(bundle.chunks(leader, 0..self.size), output.chunks(root, members));
        }
    }

    fn scatter(self, plan: &mut PlanBuilder, root: usize) {
        let (input, output) = (plan.input(), plan.output());
        let bundle = plan.scratch("bundle", self.size);
        for (leader, members) in self.leaders(root) {
            plan.copy(input.chunks(root, members.clone()), bundle.chunks(leader, 0..self.size));
            for (local, rank) in members.enumerate() {
                plan.copy(bundle.chunk(leader, local), output.chunk(rank, 0));
            }
        }
    }

    /// For each node, the rank that talks to `root`, and all of its ranks.
    fn leaders(self, root: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..self.nodes).map(move |node| {
            (self.rank(node, root % self.size), self.rank(node, 0)..self.rank(node + 1, 0))
        })
    }
}
