use std::time::Duration;

use ruccl_plan::algorithms::{binomial_tree, direct, hierarchical, ring};
use ruccl_plan::{Collective, Cost, Link, Plan, Switch, Topology, TopologyError};

use crate::topology;

const BYTES: u64 = 3 << 28;

/// Checks for `latencies` microseconds, plus `messages` times the whole message over one link.
#[track_caller]
fn assert_costs(cost: Result<Cost, TopologyError>, latencies: usize, messages: f64) {
    let expected = latencies as f64 * 1e-6 + messages * BYTES as f64 / 25e9;
    let found = cost.unwrap().time(BYTES).as_secs_f64();
    assert!((found - expected).abs() < 2e-9, "{found} s, expected {expected} s");
}

fn cost(plan: Result<Plan, ruccl_plan::PlanError>, on: &str) -> Result<Cost, TopologyError> {
    Cost::of(&plan.unwrap(), &topology(on))
}

#[test]
fn ring_agrees_with_its_formula() {
    for n in [2, 3, 8, 13] {
        let (on, part) = (format!("ring:{n}"), (n - 1) as f64 / n as f64);
        assert_costs(cost(ring(Collective::AllReduce, n), &on), 2 * (n - 1), 2.0 * part);
        assert_costs(cost(ring(Collective::AllGather, n), &on), n - 1, part);
        assert_costs(cost(ring(Collective::ReduceScatter, n), &on), n - 1, part);
    }
}

#[test]
fn a_tree_agrees_with_its_formula() {
    for (n, depth) in [(2, 1), (5, 3), (8, 3), (33, 6)] {
        let on = format!("full:{n}");
        assert_costs(
            cost(binomial_tree(Collective::Broadcast { root: 1 }, n), &on),
            depth,
            depth as f64,
        );
        assert_costs(
            cost(binomial_tree(Collective::AllReduce, n), &on),
            2 * depth,
            2.0 * depth as f64,
        );
    }
}

#[test]
fn direct_agrees_with_its_formula() {
    for n in [2, 5, 16] {
        let (on, share) = (format!("full:{n}"), 1.0 / n as f64);
        assert_costs(cost(direct(Collective::AllReduce, n), &on), 2, 2.0 * share);
        assert_costs(cost(direct(Collective::AllToAll, n), &on), 1, share);
        assert_costs(cost(direct(Collective::Broadcast { root: 1 }, n), &on), 1, 1.0);
    }
}

#[test]
fn hierarchical_all_reduce_on_1024_ranks_agrees_with_its_formula() {
    let inside = 2.0 * 7.0 / 8.0 / 12.0;
    let between = 2.0 * 127.0 / 1024.0;
    let cost = cost(hierarchical(Collective::AllReduce, 128, 8), "cluster:128x8");
    assert_costs(cost, 2 * 7 + 2 * 127 * 5, inside + between);
}

#[test]
fn messages_that_share_a_link_or_a_switch_wait_for_each_other() {
    // Each link of a ring of n carries n * n / 8 of the n shares of an all-to-all.
    assert_costs(cost(direct(Collective::AllToAll, 8), "ring:8"), 4, 1.0);
    assert_costs(cost(direct(Collective::AllToAll, 8), "line:8"), 7, 2.0);
    assert_costs(cost(direct(Collective::Broadcast { root: 1 }, 5), "star:5"), 2, 4.0);

    let mut shared = topology("full:4");
    shared.add_switch(Switch::new("bus", 0..4, 0..4, 3)).unwrap();
    assert_costs(Cost::of(&direct(Collective::AllToAll, 4).unwrap(), &shared), 1, 1.0);
}

#[test]
fn a_message_spreads_over_the_shortest_paths_by_their_bandwidth() {
    let mut square = topology("ring:4");
    assert_costs(Cost::of_message(&square, 0, 2), 2, 0.5);
    square.add_link(Link::new(0, 1, 3).with_latency(Duration::from_micros(7))).unwrap();
    square.add_link(Link::new(1, 2, 3)).unwrap();
    assert_costs(Cost::of_message(&square, 0, 2), 8, 0.25);
    assert_costs(Cost::of_message(&square, 2, 2), 0, 0.0);
}

#[test]
fn a_group_pays_for_the_links_between_its_own_ranks() {
    let (plan, cluster) = (ring(Collective::AllGather, 4).unwrap(), topology("cluster:4x4"));
    assert_costs(Cost::on_ranks(&plan, &cluster, &[4, 5, 6, 7]), 3, 0.75 / 12.0);
    assert_costs(Cost::on_ranks(&plan, &cluster, &[1, 5, 9, 13]), 15, 0.75);
    for placement in [&[0, 1, 2][..], &[0, 1, 2, 16]] {
        let refusal = Cost::on_ranks(&plan, &cluster, placement);
        assert!(matches!(refusal, Err(TopologyError::Invalid(_))), "{refusal:?}");
    }
}

#[test]
fn ranks_with_no_path_between_them_are_named() {
    let mut islands = Topology::new("islands", 5).unwrap();
    for (from, to) in [(0, 1), (1, 2), (2, 0), (3, 4), (4, 3)] {
        islands.add_link(Link::new(from, to, 1)).unwrap();
    }
    assert_eq!(
        Cost::of_message(&islands, 1, 4).unwrap_err().to_string(),
        "the topology is disconnected: no path leads from ranks 0 to 2 to ranks 3, 4"
    );
}

#[test]
fn each_range_of_sizes_names_the_least_cost() {
    let plans = [
        ring(Collective::AllReduce, 32),
        hierarchical(Collective::AllReduce, 4, 8),
        direct(Collective::AllReduce, 32),
        direct(Collective::AllReduce, 32),
    ];
    let costs = plans.map(|plan| cost(plan, "cluster:4x8").unwrap());
    let ranges = Cost::fastest(&costs);
    let crossover = costs[2].crossover(&costs[1]).unwrap();
    assert_eq!(ranges, [(0..=crossover - 1, 2), (crossover..=u64::MAX, 1)]);
    assert!(costs[2].time(crossover - 1000) < costs[1].time(crossover - 1000));
    assert!(costs[2].time(crossover + 1000) > costs[1].time(crossover + 1000));
    assert_eq!(costs[1].crossover(&costs[0]), None);
    assert_eq!(Cost::fastest(&[]), []);
}
