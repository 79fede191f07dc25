//! Strategies, plans and registries, held against those of threads.

use ruccl_inprocess::{World, f16};
use ruccl_mpi::{
    Collective, CollectiveAlgorithm, CollectiveStats, Comm, Communicator, ErrorKind, MpiWorld,
    Plan, ReduceOp, Registry, Result, Strategy,
};
use ruccl_plan::{CustomCollective, PlanBuilder, algorithms};

use crate::collectives::{every_collective, float};
use crate::failures::fails;
use crate::launch::{in_job, run};

/// Runs `program` on MPI and on as many threads, and checks that this rank gets the same from both.
#[track_caller]
fn assert_same<T: PartialEq + Send>(
    (mpi, threads): (MpiWorld, World),
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> T {
    let (rank, here) = mpi.run(|comm| Ok((comm.rank(), program(comm)?))).unwrap();
    assert!(here == threads.run(&program).unwrap()[rank]);
    here
}

#[test]
fn strategies_give_the_bits_and_statistics_of_threads() {
    in_job(4, || {
        for &strategy in Strategy::ALL {
            let mpi = MpiWorld::cpu().with_strategy(strategy).with_ranks_per_node(2);
            let threads = World::cpu(4).with_strategy(strategy).with_ranks_per_node(2);
            let records = assert_same((mpi, threads), |comm| {
                let all = |len| every_collective(&comm, (len, ReduceOp::Mean), float);
                let mut records =
                    [0, 1, 3, 64, 4501].map(all).into_iter().collect::<Result<Vec<_>>>()?;
                let across = comm.split(comm.rank() % 2, 0)?;
                records.push(every_collective(&across, (20_001, ReduceOp::Sum), float)?);
                Ok(records)
            });
            let ran = records[1][2].2.algorithm.to_string();
            assert_eq!(ran, strategy.to_string().replace("auto", "direct"));
        }
    });
}

#[test]
fn a_mean_is_finite_under_every_strategy() {
    in_job(4, || {
        for &strategy in Strategy::ALL {
            let world = MpiWorld::cpu().with_strategy(strategy).with_ranks_per_node(2);
            let means = world.run(|comm| {
                let mut halves = vec![f16::from_f32(49_152.0); 4501];
                let mut singles = [2f32.powi(127); 3];
                comm.all_reduce(&mut halves, ReduceOp::Mean)?;
                comm.all_reduce(&mut singles, ReduceOp::Mean)?;
                Ok((halves, singles))
            });
            assert!(means == Ok((vec![f16::from_f32(49_152.0); 4501], [2f32.powi(127); 3])));
        }
    });
}

/// Each rank but the first gets the sum of the two shares of the rank before it.
pub(crate) fn shift() -> Plan {
    let result = |goal: CustomCollective, to| goal.with_result(to, 0, [(to - 1, 0), (to - 1, 1)]);
    let goal = (1..3).fold(CustomCollective::new("shift", 2, 1), result);
    let mut plan = PlanBuilder::new("shift", goal, 3, 1);
    let (input, output) = (plan.input(), plan.output());
    for to in 1..3 {
        let shares = [0, 1].map(|share| input.chunk(to - 1, share));
        plan.transfer((to + 1) % 3, shares, [output.chunk(to, 0)]);
    }
    plan.build().unwrap()
}

fn sum(comm: &Comm, len: usize, in_place: bool) -> Result<(Vec<f32>, CollectiveStats)> {
    let value = |index| float(((index * 3 + comm.rank() + 1) as u32).wrapping_mul(2_654_435_761));
    let input = Vec::from_iter((0..len).map(value));
    let mut output = input.clone();
    let stats = match in_place {
        true => comm.with_label("mixed").all_reduce(&mut output, ReduceOp::Sum)?,
        false => comm.with_label("mixed").all_reduce_into(&input, &mut output, ReduceOp::Sum)?,
    };
    Ok((output, stats))
}

#[test]
fn the_programs_own_plans_run_as_on_threads() {
    let named = |name: &str| CollectiveAlgorithm::Plan(name.into());
    in_job(3, || {
        let tree =
            algorithms::binomial_tree(Collective::AllReduce, 3).unwrap().replicate(2).unwrap();
        let mpi =
            MpiWorld::cpu().with_native_reduction(true).with_plan(tree.clone()).with_plan(shift());
        let (stats, shifted, errors) =
            assert_same((mpi, World::cpu(3).with_plan(tree).with_plan(shift())), |comm| {
                let sums = [sum(&comm, 5, comm.rank() == 1)?, sum(&comm, 300_001, false)?];
                let (input, mut output) = ([1, 2, 30, 40].map(|it| it * (comm.rank() + 1)), [7; 2]);
                let stats = comm.custom(&input, &mut output, "shift", ReduceOp::Sum)?;
                let errors = [
                    comm.custom(&input, &mut vec![0; 1 + comm.rank()], "shift", ReduceOp::Sum),
                    comm.all_reduce(&mut [1u32], ReduceOp::Mean),
                ];
                Ok(((sums, stats), output, errors.map(|it| it.unwrap_err().kind())))
            });
        assert_eq!(stats.0[0].1.algorithm, named("tree all-reduce"));
        assert_eq!(shifted, [[7, 7], [31, 42], [62, 84]][run(|comm| Ok(comm.rank()))]);
        assert_eq!(errors, [ErrorKind::InvalidLength, ErrorKind::Plan]);

        // The first rank's call says whether a plan that is in place may be chosen.
        let mut ring = algorithms::ring(Collective::AllReduce, 3).unwrap().into_schedule();
        (ring.spec.in_place, ring.spec.bytes) = (true, 0..=100);
        let registry = Registry::from_iter([ring.verify().unwrap()]);
        for check in [true, false] {
            let mpi = MpiWorld::cpu().with_mismatch_check(check).with_registry(registry.clone());
            let sums = assert_same((mpi, World::cpu(3).with_registry(registry.clone())), |comm| {
                let is_first = comm.rank() == 0;
                Ok([sum(&comm, 9, is_first)?, sum(&comm, 9, !is_first)?, sum(&comm, 99, true)?])
            });
            let direct = CollectiveAlgorithm::Direct;
            let expected = [named("ring all-reduce"), direct.clone(), direct];
            assert_eq!(sums.map(|(_, stats)| stats.algorithm), expected);
        }

        let mut odd = shift().into_schedule();
        odd.steps[0][0].rank = run(|comm| Ok(comm.rank() / 2));
        let differ = MpiWorld::cpu().with_plan(odd.verify().unwrap()).run(|_| Ok(()));
        fails(differ, ErrorKind::InvalidArgument, &[0, 2]);
        for size in [0, 2] {
            let uneven = MpiWorld::cpu().with_ranks_per_node(size).run(|_| Ok(()));
            fails(uneven, ErrorKind::InvalidArgument, &[]);
        }
    });
}
