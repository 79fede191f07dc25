//! Every way in which ranks can meet gives the same sum.

use ruccl_inprocess::{Communicator, CpuDevice, InProcessCollective, ReduceOp, Strategy, World};

#[test]
fn blocking_and_non_blocking_ranks_meet_in_groups_of_every_size() {
    for (ranks, len) in [1, 2, 5, 20].into_iter().flat_map(|n| [0, 3, 100_000].map(|len| (n, len)))
    {
        for &strategy in Strategy::ALL {
            let inputs: Vec<Vec<u32>> =
                (0..ranks).map(|rank| (0..len).map(|i| rank * 7 + i).collect()).collect();
            let mut expected = inputs.clone();
            let group = InProcessCollective::new(vec![CpuDevice::default(); inputs.len()]).unwrap();
            let stats =
                group.with_strategy(strategy).all_reduce(&mut expected, ReduceOp::Sum).unwrap();
            assert!(
                (0..len).map(|i| ranks * (ranks - 1) / 2 * 7 + ranks * i).eq(expected[0].clone())
            );

            let world = World::cpu(inputs.len()).with_strategy(strategy);
            let outcome = world.run(|comm| {
                for round in 0..12 {
                    let mut values = inputs[comm.rank()].clone();
                    let found = if (round + comm.rank()) % 7 < round / 4 {
                        comm.nonblocking().all_reduce(values, ReduceOp::Sum).wait()?
                    } else {
                        let stats = comm.all_reduce(&mut values, ReduceOp::Sum)?;
                        (values, stats)
                    };
                    assert!(
                        found.0 == expected[0] && found.1 == stats,
                        "{ranks} x {len}, {strategy}"
                    );
                }
                Ok(())
            });
            outcome.unwrap();
        }
    }
}
