//! Plans that were written, exported and read again run on real buffers, through both interfaces.

use ruccl_inprocess::{
    Collective, CollectiveAlgorithm, Communicator, CpuDevice, ErrorKind, InProcessCollective, Plan,
    ReduceOp, World,
};
use ruccl_plan::formats::{self, Format, ReadOptions, WriteOptions};
use ruccl_plan::{PlanBuilder, PlanStore, algorithms};

const RANKS: usize = 4;

fn through(format: Format, plan: &Plan) -> Plan {
    let text = formats::write(plan, format, &WriteOptions::default()).unwrap().text;
    formats::read(text.as_bytes(), &ReadOptions::default()).unwrap().plan().unwrap().clone()
}

fn group(ranks: usize) -> InProcessCollective<CpuDevice> {
    InProcessCollective::new(vec![CpuDevice::default(); ranks]).unwrap()
}

fn inputs(ranks: usize, len: usize) -> Vec<Vec<i64>> {
    let value = |rank: usize, index: usize| ((rank * 1009 + index + 1) as i64).pow(3);
    (0..ranks).map(|rank| (0..len).map(|index| value(rank, index)).collect()).collect()
}

fn named(plan: &Plan) -> CollectiveAlgorithm {
    CollectiveAlgorithm::Plan(plan.spec().name.as_str().into())
}

/// Runs `plan` at awkward lengths and with tiny windows. Its inputs are lent read-only.
fn check(plan: &Plan) {
    let name = &plan.spec().name;
    for (len, window) in [(0, 64), (1, 64), (7, 8), (101, 24), (1025, 1 << 16)] {
        let given = inputs(RANKS, len * plan.input_shares());
        let blank = || vec![-1; len * plan.output_shares()];
        let mut expected = vec![blank(); RANKS];
        for ((rank, share), terms) in plan.results() {
            for at in 0..len {
                let terms = terms.iter().map(|&(rank, share)| given[rank][share * len + at]);
                expected[rank][share * len + at] = terms.sum();
            }
        }

        let mut outputs = vec![blank(); RANKS];
        let one_caller = group(RANKS).with_plan(plan.clone()).with_window_bytes(window);
        let stats = one_caller.custom(&given, &mut outputs, name, ReduceOp::Sum).unwrap();
        assert_eq!((&outputs, stats.algorithm), (&expected, named(plan)), "{name}, {len}");

        let world = World::cpu(RANKS).with_plan(plan.clone()).with_window_bytes(window);
        let outputs = world.run(|comm| {
            let mut output = blank();
            comm.custom(&given[comm.rank()], &mut output, name, ReduceOp::Sum)?;
            Ok(output)
        });
        assert_eq!(outputs.unwrap(), expected, "{name}, {len}");
        assert_eq!(given, inputs(RANKS, len * plan.input_shares()), "{name} changed its input");
    }
}

#[test]
fn built_in_algorithms_run_after_export_and_import() {
    for collective in Collective::ALL.iter().map(|it| it.with_root(1)) {
        let plans = [
            algorithms::direct(collective, RANKS),
            algorithms::ring(collective, RANKS).and_then(|plan| plan.replicate(2)),
            algorithms::hierarchical(collective, 2, 2),
            algorithms::binomial_tree(collective, RANKS),
            algorithms::halving_doubling(collective, RANKS),
        ];
        for plan in plans.iter().flatten() {
            check(plan);
            check(&through(Format::MscclXml, plan));
            check(&through(Format::MscclJson, plan));
        }
    }
}

/// An all-reduce that adds up in its inputs, and then spoils them.
fn spoiler() -> Plan {
    let mut plan = PlanBuilder::new("spoiler", Collective::AllReduce, RANKS, 3);
    let (input, output) = (plan.input(), plan.output());
    let chain = (0..RANKS).map(|rank| input.chunks(rank, 0..3));
    let total = chain.reduce(|sum, next| plan.reduce(sum, next)).unwrap();
    for rank in 0..RANKS {
        plan.copy(total, output.chunks(rank, 0..3));
        plan.copy(total, input.chunks(0, 0..3));
    }
    plan.build().unwrap()
}

#[test]
fn a_plan_that_overwrites_its_input_leaves_a_read_only_one_alone() {
    check(&spoiler());
    check(&through(Format::MscclXml, &spoiler()));
    let mut in_place = algorithms::ring(Collective::AllToAll, RANKS).unwrap().into_schedule();
    in_place.spec.in_place = true;
    check(&through(Format::MscclXml, &in_place.verify().unwrap()));
}

#[test]
fn a_plan_that_was_asked_for_runs_or_is_an_error() {
    let plan = through(Format::MscclXml, &spoiler());
    let mut buffers = vec![vec![1, 2]; RANKS];
    let stats =
        group(RANKS).with_plan(plan.clone()).all_reduce(&mut buffers, ReduceOp::Sum).unwrap();
    assert_eq!((stats.algorithm, buffers), (named(&plan), vec![vec![4, 8]; RANKS]));

    let mut buffers = vec![vec![1, 2]; 3];
    let too_few = group(3).with_plan(plan.clone()).all_reduce(&mut buffers, ReduceOp::Sum);
    let unknown = group(3).custom(&[[1], [2], [3]], &mut buffers, "spoiler", ReduceOp::Sum);
    let in_world =
        World::cpu(3).with_plan(plan).run(|comm| comm.all_reduce(&mut [1], ReduceOp::Sum));
    for error in [too_few.unwrap_err(), unknown.unwrap_err(), in_world.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Plan, "{error}");
        assert!(error.to_string().contains("\"spoiler\""), "{error}");
    }
    assert_eq!(buffers, [[1, 2]; 3]);
}

#[test]
fn auto_takes_the_best_installed_plan_and_otherwise_runs_direct() {
    let folder = tempfile::tempdir().unwrap();
    let store = PlanStore::new(folder.path());
    store.install(&PlanStore::default_plans().unwrap()).unwrap();
    let group = group(16).with_ranks_per_node(8).with_registry(store.registry().unwrap());
    for (len, algorithm) in
        [(127, "direct"), (129, "all-reduce 2x8 1K-64K"), (16385, "all-reduce 2x8 128K-2M")]
    {
        let mut buffers = inputs(16, len);
        let sums: Vec<i64> =
            (0..len).map(|at| buffers.iter().map(|buffer| buffer[at]).sum()).collect();
        let stats = group.all_reduce(&mut buffers, ReduceOp::Sum).unwrap();
        assert_eq!(stats.algorithm.to_string(), algorithm);
        assert!(buffers.iter().all(|buffer| *buffer == sums));
    }
}
