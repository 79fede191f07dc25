//! Calls report the steps and bytes that the documentation gives.

use ruccl_inprocess::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scan, Scatter,
};
use ruccl_inprocess::{
    Collective, CollectiveAlgorithm, CollectiveStats, PointToPointTransfer, ReduceOp, Strategy,
    World,
};
use ruccl_tests::{Trial, cpu_group};

/// A share that every algorithm can cut evenly.
const LEN: usize = 72;

/// The statistics, which all forms and both doors must share, and the bytes in the root's input.
fn run(
    strategy: Strategy,
    collective: Collective,
    (nodes, size): (usize, usize),
) -> (CollectiveStats, usize) {
    let ranks = nodes * size;
    let group = cpu_group(ranks).with_strategy(strategy).with_ranks_per_node(size);
    let world = World::cpu(ranks).with_strategy(strategy).with_ranks_per_node(size);
    let mut all: Vec<_> = Trial::forms(collective, ranks, LEN)
        .into_iter()
        .flat_map(|trial| [trial.clone().check(&group), trial.check_threads(&world)])
        .collect();
    all.dedup();
    assert_eq!(all.len(), 1, "{collective}: {all:?}");
    let shares = collective.input_shares(collective.root().unwrap_or(0), ranks);
    (all.remove(0), shares * LEN * size_of::<f64>())
}

fn collectives(root: usize) -> impl Iterator<Item = Collective> {
    Collective::ALL.iter().map(move |collective| collective.with_root(root))
}

#[test]
fn direct_takes_one_step() {
    for n in [2, 3, 5, 8] {
        for collective in collectives(n - 1) {
            let (stats, l) = run(Strategy::Direct, collective, (1, n));
            let bytes = match collective {
                AllReduce => 2 * (n - 1) * l,
                Scatter { .. } => (n - 1) * l / n,
                AllGather => n * (n - 1) * l,
                Scan => n * (n - 1) * l / 2,
                _ => (n - 1) * l,
            };
            let found =
                (stats.algorithm, stats.steps, stats.transferred_bytes, stats.inter_node_bytes);
            assert_eq!(found, (CollectiveAlgorithm::Direct, 1, bytes, 0), "{collective} on {n}");
        }
    }
}

#[test]
fn a_ring_takes_a_step_for_each_hop() {
    for n in [2, 3, 5, 8] {
        for collective in collectives(1).filter(|&it| it != Scan) {
            let (stats, l) = run(Strategy::Ring, collective, (n, 1));
            let (steps, bytes) = match collective {
                AllReduce => (2 * (n - 1), 2 * (n - 1) * l),
                Gather { .. } | AllToAll => (n - 1, n * (n - 1) * l / 2),
                Scatter { .. } => (n - 1, (n - 1) * l / 2),
                AllGather => (n - 1, n * (n - 1) * l),
                _ => (n - 1, (n - 1) * l),
            };
            let found = (stats.algorithm, stats.steps, stats.transferred_bytes);
            assert_eq!(found, (CollectiveAlgorithm::Ring, steps, bytes), "{collective} on {n}");
            assert_eq!(stats.inter_node_bytes, bytes, "every rank is a node");
        }
    }
}

#[test]
fn a_hierarchy_sends_little_between_nodes() {
    for (m, g) in [(2, 2), (2, 4), (3, 2), (3, 3)] {
        for collective in collectives(g + 1).filter(|&it| it != Scan) {
            let (stats, l) = run(Strategy::Hierarchical, collective, (m, g));
            let hops = (g - 1) + (m - 1);
            let (steps, bytes) = match collective {
                Broadcast { .. } | Reduce { .. } | ReduceScatter => (hops, (m - 1) * l),
                AllReduce => (2 * hops, 2 * (m - 1) * l),
                Gather { .. } | AllToAll => (2, (m - 1) * g * l),
                Scatter { .. } => (2, (m - 1) * l / m),
                _ => (hops, m * g * (m - 1) * l),
            };
            assert_eq!(
                (stats.algorithm, stats.steps, stats.inter_node_bytes),
                (CollectiveAlgorithm::Hierarchical, steps, bytes),
                "{collective} on {m} nodes of {g}"
            );
        }
    }
}

#[test]
fn one_rank_or_no_elements_take_no_steps() {
    for &strategy in Strategy::ALL {
        for (ranks, len) in [(1, 9), (1, 0), (4, 0)] {
            let group = cpu_group(ranks).with_strategy(strategy);
            for trial in collectives(0).flat_map(|it| Trial::forms(it, ranks, len)) {
                let stats = trial.check(&group);
                assert_eq!((stats.steps, stats.transferred_bytes), (0, 0), "{group:?}");
            }
        }
    }
}

#[test]
fn a_range_is_counted_only_if_it_crosses_ranks() {
    let group = cpu_group(4).with_ranks_per_node(2);
    let traffic = |from, range, to| {
        let transfer = PointToPointTransfer::new(from, range, to, 0);
        let stats = group.send_recv_within(&mut vec![vec![1.0f64; 8]; 4], &transfer).unwrap();
        (stats.steps, stats.transferred_bytes, stats.inter_node_bytes)
    };
    assert_eq!(traffic(0, 1..4, 1), (1, 24, 0));
    assert_eq!(traffic(1, 1..4, 2), (1, 24, 24));
    assert_eq!(traffic(0, 4..4, 3), (0, 0, 0));
    assert_eq!(traffic(2, 1..4, 2), (0, 0, 0));
}

#[test]
fn uneven_shares_are_counted_as_they_are() {
    let inputs = [vec![1.0f64; 5], vec![], vec![1.0; 2]];
    let (_, stats) = cpu_group(3).gather_v(&inputs, &[5, 0, 2], 0).unwrap();
    assert_eq!((stats.steps, stats.transferred_bytes), (1, 2 * 8));
}

#[test]
fn a_strategy_that_cannot_serve_a_call_does_not_take_the_credit() {
    for strategy in [Strategy::Auto, Strategy::Ring, Strategy::Hierarchical] {
        assert_eq!(run(strategy, Scan, (2, 2)).0, run(Strategy::Direct, Scan, (2, 2)).0);
        let group = cpu_group(4).with_strategy(strategy);
        let mean = group.all_reduce(&mut vec![vec![1i32; 8]; 4], ReduceOp::Mean).unwrap();
        assert_eq!((mean.algorithm, mean.steps), (CollectiveAlgorithm::Direct, 1));
    }
}
