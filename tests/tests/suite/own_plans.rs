//! Plans that the caller supplies: required, registered, or called by name.

use ruccl_inprocess::Collective::{AllGather, AllReduce, Broadcast};
use ruccl_inprocess::{
    Collective, CollectiveAlgorithm, Communicator, ErrorKind, Plan, ReduceOp, Registry, Result,
    Strategy, World,
};
use ruccl_plan::{CustomCollective, PlanBuilder, algorithms};
use ruccl_tests::{Trial, cpu_group};

fn tree(collective: Collective, ranks: usize) -> Plan {
    algorithms::binomial_tree(collective, ranks).unwrap()
}

fn name_of(plan: &Plan) -> CollectiveAlgorithm {
    CollectiveAlgorithm::Plan(plan.spec().name.as_str().into())
}

fn trial(collective: Collective, len: usize) -> Trial {
    Trial::forms(collective, 4, len).swap_remove(0)
}

/// Each of three ranks gets the sum of its two neighbours.
fn neighbours() -> Plan {
    let others = |rank: usize| [(rank + 1) % 3, (rank + 2) % 3];
    let goal = (0..3).fold(CustomCollective::new("neighbours", 1, 1), |goal, rank| {
        goal.with_result(rank, 0, others(rank).map(|other| (other, 0)))
    });
    let mut plan = PlanBuilder::new("neighbours", goal, 3, 1);
    for rank in 0..3 {
        let sources = others(rank).map(|other| plan.input().chunk(other, 0));
        plan.transfer(rank, sources, [plan.output().chunk(rank, 0)]);
    }
    plan.build().unwrap()
}

#[test]
fn a_required_plan_runs_whatever_the_strategy_and_only_for_its_collective() {
    let plan = tree(AllReduce, 4);
    let group = cpu_group(4).with_strategy(Strategy::Ring).with_plan(plan.clone());
    let world = World::cpu(4).with_strategy(Strategy::Ring).with_plan(plan.clone());
    for trial in [1, 73].into_iter().flat_map(|len| Trial::forms(AllReduce, 4, len)) {
        let stats = trial.clone().averaged().check(&group);
        assert_eq!((&stats.algorithm, stats.steps), (&name_of(&plan), 4));
        assert_eq!(trial.check_threads(&world), stats);
    }
    assert_eq!(trial(AllGather, 5).check(&group).algorithm, CollectiveAlgorithm::Ring);
}

#[test]
fn a_required_plan_that_cannot_serve_a_call_is_an_error() {
    let group =
        cpu_group(4).with_plan(tree(AllReduce, 5)).with_plan(tree(Broadcast { root: 0 }, 4));
    let size = trial(AllReduce, 3).call(&group).unwrap_err();
    let root = trial(Broadcast { root: 2 }, 3).call(&group).unwrap_err();
    let mut integers = vec![vec![1i32], vec![2]];
    let averaging = cpu_group(2).with_plan(tree(AllReduce, 2));
    let mean = averaging.all_reduce(&mut integers, ReduceOp::Mean).unwrap_err();
    for (error, words) in [(size, "on 5 ranks"), (root, "with root 2"), (mean, "the mean of i32")] {
        assert!(error.kind() == ErrorKind::Plan && error.to_string().contains(words), "{error:?}");
    }
    assert_eq!(integers, [[1], [2]]);
}

#[test]
fn only_auto_consults_the_registry_and_only_within_a_plans_sizes() -> Result<()> {
    let mut schedule = tree(AllReduce, 4).into_schedule();
    schedule.spec.bytes = 0..=80;
    let small = schedule.verify()?;
    let registry: Registry = [small.clone()].into_iter().collect();
    let group = cpu_group(4).with_registry(registry.clone());
    let world = World::cpu(4).with_registry(registry);
    for (len, algorithm) in [(10, name_of(&small)), (11, CollectiveAlgorithm::Direct)] {
        assert_eq!(trial(AllReduce, len).check(&group).algorithm, algorithm);
        assert_eq!(trial(AllReduce, len).check_threads(&world).algorithm, algorithm);
    }
    let direct = group.with_strategy(Strategy::Direct);
    assert_eq!(trial(AllReduce, 10).check(&direct).algorithm, CollectiveAlgorithm::Direct);
    Ok(())
}

#[test]
fn a_custom_collective_is_called_by_name_through_both_doors() -> Result<()> {
    let (inputs, mut outputs) = ([vec![1.0f64], vec![2.0], vec![4.0]], vec![vec![0.0]; 3]);
    let group = cpu_group(3).with_plan(neighbours());
    let stats = group.custom(&inputs, &mut outputs, "neighbours", ReduceOp::Sum)?;
    assert_eq!(outputs, [[6.0], [5.0], [3.0]]);
    assert_eq!((stats.algorithm, stats.transferred_bytes), (name_of(&neighbours()), 48));

    let means = World::cpu(3).with_registry([neighbours()].into_iter().collect()).run(|comm| {
        let mut mean = vec![0.0];
        comm.custom(&inputs[comm.rank()], &mut mean, "neighbours", ReduceOp::Mean).map(|_| mean)
    })?;
    assert_eq!(means, [[3.0], [2.5], [1.5]]);
    Ok(())
}

#[test]
fn a_custom_call_with_a_wrong_name_or_length_changes_nothing() {
    let (group, inputs) = (cpu_group(3).with_plan(neighbours()), vec![vec![1.0f64; 2]; 3]);
    let mut outputs = vec![vec![0.0; 2], vec![0.0; 1], vec![0.0; 2]];
    let name = group.custom(&inputs, &mut outputs, "neighbors", ReduceOp::Sum).unwrap_err();
    assert_eq!(name.kind(), ErrorKind::Plan);
    assert!(name.to_string().contains(r#"there are ["neighbours"]"#), "{name}");
    let length = group.custom(&inputs, &mut outputs, "neighbours", ReduceOp::Sum).unwrap_err();
    assert_eq!(length.kind(), ErrorKind::InvalidLength);
    assert_eq!(outputs.concat(), [0.0; 5]);
}
