use std::cell::RefCell;
use std::time::Duration;

use ruccl_plan::lockstep::Size;
use ruccl_plan::synthesis::{Finding, Optimality, Solution, SynthesisError, Synthesizer};
use ruccl_plan::{Collective, Cost, CustomCollective, Goal, Link, PlanError, Switch, Topology};

use crate::topology;

/// No test may depend on the speed of the machine.
fn patient(topology: &Topology, goal: impl Into<Goal>) -> Synthesizer<'static> {
    Synthesizer::new(topology, goal).unwrap().with_budget(Duration::MAX)
}

/// Checks the plan's own transfers against every link and switch, and returns its size.
#[track_caller]
fn checked_size(solution: &Solution) -> (usize, usize, usize) {
    let (topology, size) = (solution.algorithm.topology(), solution.algorithm.size());
    let mut rounds = 0;
    for step in &solution.algorithm.plan().schedule().steps {
        let sends: Vec<_> = step.iter().flat_map(|transfer| transfer.crossings()).collect();
        let needs = |from: &[usize], to: &[usize], bandwidth: u32| {
            let load = sends.iter().filter(|(a, b)| from.contains(a) && to.contains(b)).count();
            load.div_ceil(bandwidth as usize)
        };
        let links =
            sends.iter().map(|&(a, b)| needs(&[a], &[b], topology.link(a, b).unwrap().bandwidth));
        let switches = topology.switches().iter();
        let switches = switches.map(|it| needs(it.sources(), it.destinations(), it.bandwidth()));
        rounds += links.chain(switches).max().unwrap_or(0);
    }
    assert_eq!(rounds, size.rounds);
    assert!(size.steps >= solution.bound.steps && solution.bandwidth_gap() > 1.0 - 1e-9);
    (size.chunks, size.steps, size.rounds)
}

fn proved_frontier(topology: &Topology, goal: Collective) -> Vec<(usize, usize, usize)> {
    let synthesizer = patient(topology, goal);
    let max_chunks = 8 * synthesizer.least_chunks();
    let frontier = synthesizer.pareto(max_chunks).unwrap();
    assert!(frontier.is_complete);
    assert!(frontier.solutions.iter().all(|it| it.optimality == Optimality::Pareto { max_chunks }));
    frontier.solutions.iter().map(checked_size).collect()
}

#[test]
fn the_all_gather_frontiers_are_the_known_ones() {
    assert_eq!(proved_frontier(&topology("ring:4"), Collective::AllGather), [(2, 2, 3)]);
    assert_eq!(proved_frontier(&topology("ring:8"), Collective::AllGather), [(2, 4, 7)]);
    assert_eq!(proved_frontier(&topology("dgx1"), Collective::AllGather), [(2, 2, 3), (6, 3, 7)]);
}

#[test]
fn a_frontier_does_not_depend_on_names_or_numbering() {
    for numbers in [[5, 2, 7, 0, 3, 6, 1, 4], [1, 0, 2, 3, 4, 5, 6, 7], [7, 3, 1, 6, 0, 4, 2, 5]] {
        let mut renamed = Topology::new("ring:8", 8).unwrap();
        for link in topology("dgx1").links() {
            renamed
                .add_link(Link::new(numbers[link.from], numbers[link.to], link.bandwidth))
                .unwrap();
        }
        assert_eq!(proved_frontier(&renamed, Collective::AllGather), [(2, 2, 3), (6, 3, 7)]);
    }
}

#[test]
fn a_given_size_is_found_or_proved_impossible() {
    let news = RefCell::new(Vec::new());
    let gather = Synthesizer::new(&topology("dgx1"), Collective::AllGather).unwrap();
    let gather = gather.with_budget(Duration::MAX).with_progress(|it| news.borrow_mut().push(*it));
    assert_eq!(
        gather.exact(Size::new(3, 2, 4)).unwrap_err().to_string(),
        "(chunks, steps, rounds) = (3, 2, 4) is proved impossible"
    );
    assert_eq!(news.borrow().last().map(|it| it.finding), Some(Finding::Impossible));
    assert_eq!(checked_size(&gather.exact(Size::new(3, 2, 5)).unwrap()), (3, 2, 5));

    let reduce = patient(&topology("dgx1"), Collective::AllReduce);
    assert_eq!(checked_size(&reduce.exact(Size::new(48, 5, 16)).unwrap()), (48, 5, 16));
    let refusal = reduce.exact(Size::new(48, 5, 15)).unwrap_err();
    assert!(matches!(refusal, SynthesisError::Impossible { is_composed: true, .. }), "{refusal}");
}

#[test]
fn all_reduce_on_rings_reaches_the_bound() {
    for (ranks, size) in [(4, (8, 4, 6)), (5, (5, 4, 4)), (8, (16, 8, 14))] {
        assert_eq!(
            proved_frontier(&topology(&format!("ring:{ranks}")), Collective::AllReduce),
            [size]
        );
    }
}

/// Every rank sends one chunk a round, and receives one.
fn one_port(ranks: usize) -> Topology {
    let mut hub = topology(&format!("full:{ranks}"));
    for rank in 0..ranks {
        hub.add_switch(Switch::new("out", [rank], 0..ranks, 1)).unwrap();
        hub.add_switch(Switch::new("in", 0..ranks, [rank], 1)).unwrap();
    }
    hub
}

#[test]
fn least_steps_are_the_known_ones() {
    let cases = [
        (topology("line:4"), Collective::Scatter { root: 0 }, 2, 6),
        (topology("line:4"), Collective::Reduce { root: 1 }, 1, 2),
        (topology("star:5"), Collective::AllToAll, 1, 4),
        (topology("ring:8"), Collective::AllToAll, 1, 8),
        (topology("dgx1"), Collective::Gather { root: 3 }, 1, 2),
        (topology("dgx1"), Collective::ReduceScatter, 1, 2),
        // The holders can at most double in a step, which no flow shows.
        (one_port(5), Collective::Broadcast { root: 2 }, 1, 3),
        (one_port(4), Collective::Reduce { root: 0 }, 2, 3),
    ];
    for (topology, collective, chunks, steps) in cases {
        let solution = patient(&topology, collective).least_steps(chunks).unwrap();
        assert_eq!(checked_size(&solution), (chunks, steps, steps), "{collective}");
        assert_eq!(solution.optimality, Optimality::FewestSteps { chunks });
    }
}

#[test]
fn every_collective_is_solved_on_lopsided_topologies() {
    let mut rng = fastrand::Rng::with_seed(3);
    for ranks in [1, 2, 3, 4, 5, 6, 7] {
        let mut lopsided = Topology::new("lopsided", ranks).unwrap();
        for from in (0..ranks).filter(|_| ranks > 1) {
            for by in [1, rng.usize(1..ranks)] {
                lopsided.add_link(Link::new(from, (from + by) % ranks, rng.u32(1..4))).unwrap();
            }
        }
        lopsided.add_switch(Switch::new("half", 0..ranks / 2, 0..ranks, 2)).unwrap();
        for collective in Collective::ALL.iter().filter(|&&it| it != Collective::Scan) {
            let collective = collective.with_root(rng.usize(0..ranks));
            let synthesizer = patient(&lopsided, collective).with_budget(Duration::from_millis(20));
            let chunks = 2 * synthesizer.least_chunks();
            let mut solutions = synthesizer.pareto(chunks).unwrap().solutions;
            solutions.extend(
                [synthesizer.least_steps(chunks), synthesizer.greedy(chunks)].map(Result::unwrap),
            );
            for solution in &solutions {
                checked_size(solution);
                assert_eq!(solution.algorithm.plan().spec().goal, collective.into());
            }
        }
    }
}

#[test]
fn a_custom_collective_may_copy_and_sum_through_bystanders() {
    let goal = CustomCollective::new("ends", 2, 2)
        .with_result(0, 0, [(0, 0), (4, 0)])
        .with_result(4, 0, [(0, 0), (4, 0)])
        .with_result(4, 1, [(2, 0)]);
    let solution = patient(&topology("line:5"), goal.clone()).least_steps(2).unwrap();
    assert_eq!(checked_size(&solution), (2, 8, 8));
    assert_eq!(solution.algorithm.plan().spec().goal, goal.into());
}

#[test]
fn greedy_all_gather_on_a_large_torus_is_near_the_bound() {
    let solution = patient(&topology("torus:16x16"), Collective::AllGather).greedy(1).unwrap();
    assert_eq!(solution.bound.rounds_per_chunk, 255.0 / 4.0);
    assert!(solution.bandwidth_gap() <= 1.05, "{}", solution.algorithm.size());
}

#[test]
fn the_cost_model_agrees_with_the_size() {
    let dgx1 = topology("dgx1");
    let solution = patient(&dgx1, Collective::AllGather).exact(Size::new(6, 3, 7)).unwrap();
    let cost = Cost::of(solution.algorithm.plan(), &dgx1).unwrap();
    assert_eq!(cost.latency(), Duration::from_micros(3));
    assert!((cost.seconds_per_byte() * 8.0 * 25e9 - 7.0 / 6.0).abs() < 1e-9);
}

#[test]
fn with_no_time_a_search_returns_a_right_plan_and_claims_nothing() {
    let hasty =
        patient(&one_port(5), Collective::Broadcast { root: 0 }).with_budget(Duration::ZERO);
    let frontier = hasty.pareto(8).unwrap();
    assert!(!frontier.is_complete && !frontier.solutions.is_empty());
    for solution in frontier.solutions.iter().chain([&hasty.least_steps(1).unwrap()]) {
        checked_size(solution);
        assert_eq!(solution.optimality, Optimality::Unproved);
    }
    assert!(matches!(hasty.exact(Size::new(1, 2, 2)), Err(SynthesisError::Undecided(_))));
}

#[test]
fn a_disconnected_topology_is_refused_with_its_ranks() {
    let mut one_way = Topology::new("one way", 4).unwrap();
    for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 3), (3, 2)] {
        one_way.add_link(Link::new(from, to, 1)).unwrap();
    }
    Synthesizer::new(&one_way, Collective::Broadcast { root: 0 }).unwrap();
    Synthesizer::new(&one_way, Collective::Reduce { root: 3 }).unwrap();
    for collective in [Collective::AllGather, Collective::AllReduce, Collective::Reduce { root: 0 }]
    {
        assert_eq!(
            Synthesizer::new(&one_way, collective).unwrap_err().to_string(),
            "the topology is disconnected: no path leads from ranks 2, 3 to ranks 0, 1"
        );
    }
}

#[test]
fn senseless_and_absurd_requests_are_refused() {
    let (ring, most) = (topology("ring:4"), usize::MAX);
    let (gather, reduce) =
        (patient(&ring, Collective::AllGather), patient(&ring, Collective::AllReduce));
    let refusals = [
        (gather.greedy(0).err(), "must be at least 1, not 0"),
        (reduce.least_steps(6).err(), "must be a multiple of 4"),
        (gather.exact(Size::new(1, 3, 2)).err(), "too few rounds"),
        (gather.exact(Size::new(1, 0, 0)).err(), "proved impossible"),
        (gather.exact(Size::new(1, most, most)).err(), "the limit is"),
        (gather.least_steps(most).err(), "the limit is"),
        (gather.pareto(1000).err(), "the limit is 64"),
        (Synthesizer::new(&ring, Collective::Gather { root: 4 }).err(), "root 4"),
        (
            Synthesizer::new(&topology("ring:1025"), Collective::AllGather).err(),
            "the limit is 1024",
        ),
    ];
    for (refusal, words) in refusals {
        assert!(refusal.as_ref().is_some_and(|it| it.to_string().contains(words)), "{refusal:?}");
    }
    let scan = Synthesizer::new(&ring, Collective::Scan).unwrap_err();
    assert!(matches!(scan, SynthesisError::Plan(PlanError::Unsupported(_))), "{scan}");
}
