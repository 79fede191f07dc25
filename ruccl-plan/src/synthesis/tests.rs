//! Proofs of impossibility leave nothing to verify, so the methods check each other here.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::bounds::Bounds;
use super::problem::{Demand, Network, Problem};
use super::{greedy, sat, symmetry};
use crate::lockstep::{Hop, Sends, Size, least_rounds};
use crate::{Link, Switch, Topology};

/// A one-way ring with some more links and switches, and demands between any ranks.
fn random_problem(rng: &mut Rng, ranks: usize, demands: usize) -> Problem {
    let mut topology = Topology::new("random", ranks).unwrap();
    for (from, by) in (0..ranks).flat_map(|from| (1..ranks).map(move |by| (from, by))) {
        if by == 1 || rng.bool() {
            topology.add_link(Link::new(from, (from + by) % ranks, rng.u32(1..3))).unwrap();
        }
    }
    for _ in 0..rng.usize(0..3) {
        let [sources, destinations] =
            [(); 2].map(|()| (0..ranks).filter(|_| rng.bool()).collect::<Vec<_>>());
        topology.add_switch(Switch::new("", sources, destinations, rng.u32(1..3))).unwrap();
    }
    let demand = |_| {
        let mut order: Vec<usize> = (0..ranks).collect();
        rng.shuffle(&mut order);
        let holders = if rng.usize(0..4) == 0 { 2 } else { 1 };
        let (mut from, mut to) =
            (order[..holders].to_vec(), order[holders..=rng.usize(holders..ranks)].to_vec());
        from.sort_unstable();
        to.sort_unstable();
        Demand { from, to }
    };
    Problem { demands: (0..demands).map(demand).collect(), network: Network::new(topology) }
}

fn never() -> Instant {
    Instant::now() + Duration::from_secs(1 << 20)
}

fn is_satisfiable(problem: &Problem, chunks: usize, rounds: &[usize]) -> bool {
    let no_symmetry = symmetry::groups(problem).pop().unwrap();
    sat::solve(problem, chunks, rounds, &no_symmetry, u64::MAX, never()).unwrap().is_some()
}

/// Tries every set of sends in every step. `has` is, for each demand, a bit for each rank.
fn has_solution(problem: &Problem, has: &[u32], rounds: &[usize]) -> bool {
    let Some((&length, later)) = rounds.split_first() else {
        let is_delivered =
            |(demand, has): (&Demand, &u32)| demand.to.iter().all(|to| has >> to & 1 == 1);
        return problem.demands.iter().zip(has).all(is_delivered);
    };
    let mut possible = Vec::new();
    for (address, has) in has.iter().enumerate() {
        let links = problem.network.links.iter().filter(|it| has >> it.from & 1 > has >> it.to & 1);
        possible.extend(links.map(|link| Hop { address, from: link.from, to: link.to }));
    }
    (0..1u32 << possible.len()).any(|chosen| {
        let hops = possible.iter().enumerate().filter(|(index, _)| chosen >> index & 1 == 1);
        let sends = Sends { chunks: 1, steps: vec![hops.map(|(_, &hop)| hop).collect()] };
        let mut next = has.to_vec();
        sends.steps[0].iter().for_each(|hop| next[hop.address] |= 1 << hop.to);
        least_rounds(&problem.network.topology, &sends).unwrap()[0] <= length
            && has_solution(problem, &next, later)
    })
}

#[test]
fn the_formula_agrees_with_trying_everything() {
    let (mut rng, mut verdicts) = (Rng::with_seed(1), [0, 0]);
    for case in 0..300 {
        let problem = random_problem(&mut rng, 3 + case % 2, 4 - case % 2);
        let rounds: Vec<usize> = (0..rng.usize(1..3)).map(|_| rng.usize(1..3)).collect();
        let holders = |demand: &Demand| demand.from.iter().map(|rank| 1 << rank).sum();
        let has: Vec<u32> = problem.demands.iter().map(holders).collect();
        let expected = has_solution(&problem, &has, &rounds);
        assert_eq!(is_satisfiable(&problem, 1, &rounds), expected, "case {case}");
        verdicts[usize::from(expected)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 50), "{verdicts:?}");
}

#[test]
fn putting_the_chunks_of_a_demand_in_order_loses_no_solution() {
    let mut rng = Rng::with_seed(3);
    for case in 0..200 {
        let mut problem = random_problem(&mut rng, 4, 2);
        let rounds = [rng.usize(1..4), rng.usize(1..4)];
        let in_chunks = is_satisfiable(&problem, 3, &rounds);
        problem.demands = [&problem.demands[..]; 3].concat();
        assert_eq!(in_chunks, is_satisfiable(&problem, 1, &rounds), "case {case}");
    }
}

#[test]
fn no_bound_refutes_what_can_be_done_and_no_greedy_routing_escapes_the_formula() {
    let (mut rng, mut refuted, mut routed) = (Rng::with_seed(2), 0, 0);
    for case in 0..200 {
        let problem = random_problem(&mut rng, 4 + case % 2, 2 + case % 4);
        let mut bounds = Bounds::new(&problem);
        for _ in 0..6 {
            let chunks = rng.usize(1..3);
            let rounds: Vec<usize> = (0..rng.usize(2..4)).map(|_| rng.usize(1..3)).collect();
            let size = Size::new(chunks, rounds.len(), rounds.iter().sum());
            let is_refuted = !bounds.allows(size)
                || (0..rounds.len()).any(|known| !bounds.allows_start(size, &rounds[..known]))
                || bounds.refutes(chunks, &rounds, never());
            let is_routed = greedy::route(&problem, chunks, rounds.clone(), 0, never()).is_some();
            let is_possible = is_satisfiable(&problem, chunks, &rounds);
            assert!(if is_possible { !is_refuted } else { !is_routed }, "case {case}: {rounds:?}");
            refuted += usize::from(is_refuted);
            routed += usize::from(is_routed);
        }
    }
    assert!(refuted > 200 && routed > 200, "{refuted} refuted, {routed} routed");
}

#[test]
fn the_solver_alone_finds_the_tightest_dgx1_all_gather_under_a_symmetry() {
    let demand = |rank| Demand { from: vec![rank], to: (0..8).filter(|&to| to != rank).collect() };
    let network = Network::new("dgx1".parse().unwrap());
    let problem = Problem { network, demands: (0..8).map(demand).collect() };
    let groups = symmetry::groups(&problem);
    assert_eq!(groups[0].len(), 4);
    let routing =
        sat::solve(&problem, 6, &[2, 3, 2], &groups[0], u64::MAX, never()).unwrap().unwrap();
    assert_eq!(routing.size, Size::new(6, 3, 7));
    assert_eq!(routing.sends.steps.iter().flatten().count(), 8 * 7 * 6);
}
