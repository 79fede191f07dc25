//! Injected faults end in errors that name them, and the survivors regroup.

use std::time::Duration;

use ruccl_inprocess::testing::{Fault, try_every_fault};
use ruccl_inprocess::{
    Buffer, Communicator, CpuDevice, Error, ErrorKind, Loan, ReduceOp, Result, Strategy, World,
};

fn names(error: &Error, fault: Fault) -> bool {
    error.to_string().contains(&format!("injected fault: {fault}"))
        && error.ranks() == [fault.rank()]
}

#[test]
fn a_rank_lost_before_a_call_fails_that_call_everywhere_and_changes_no_buffer() {
    let fault = Fault::BeforeCall { rank: 1, number: 2 };
    let results = World::cpu(3).with_fault(fault).run_each(|comm| {
        let mut values = [1u32; 8];
        comm.all_reduce(&mut values, ReduceOp::Sum)?;
        let error = comm.all_reduce(&mut values, ReduceOp::Sum).unwrap_err();
        Ok((error, values))
    });
    for (error, values) in results.unwrap().into_iter().map(Result::unwrap) {
        assert!(names(&error, fault) && error.kind() == ErrorKind::RankLost, "{error:?}");
        assert_eq!(values, [3; 8]);
    }
}

#[test]
fn a_rank_lost_inside_a_collective_leaves_outputs_half_written() {
    let fault = Fault::InsideCall { rank: 2, number: 1 };
    for (&strategy, len) in Strategy::ALL.iter().flat_map(|it| [(it, 16), (it, 100_000)]) {
        let results = World::cpu(4).with_strategy(strategy).with_fault(fault).run_each(|comm| {
            let mut values = vec![1u32; len];
            let error = comm.all_reduce(&mut values, ReduceOp::Sum).unwrap_err();
            Ok((error, values.iter().filter(|&&value| value == 4).count()))
        });
        for (error, summed) in results.unwrap().into_iter().map(Result::unwrap) {
            assert!(names(&error, fault), "{error:?}");
            assert!((len * 2 / 5..=len * 3 / 5).contains(&summed), "{summed} of {len}, {strategy}");
        }
    }
}

#[test]
fn a_sender_lost_inside_a_message_delivers_half_of_it() {
    let fault = Fault::InsideCall { rank: 0, number: 1 };
    let results = World::cpu(2).with_fault(fault).run_each(|comm| {
        let mut values = [1 - comm.rank() as u8; 4];
        let result =
            if comm.rank() == 0 { comm.send(&values, 1, 0) } else { comm.recv(&mut values, 0, 0) };
        Ok((names(&result.unwrap_err(), fault), values))
    });
    assert_eq!(results.unwrap(), [Ok((true, [1; 4])), Ok((true, [1, 1, 0, 0]))]);
}

#[test]
fn a_buffer_that_refuses_like_a_lost_rank_is_never_read() {
    struct Impostor(Error);
    impl Buffer<CpuDevice> for Impostor {
        type Element = u8;
        fn lend<'a>(&'a self, _: &'a CpuDevice) -> Result<Loan<'a, u8>> {
            Err(self.0.clone())
        }
    }
    let world = World::cpu(2).with_fault(Fault::InsideCall { rank: 0, number: 1 });
    let injected = world.run(|comm| comm.barrier()).unwrap_err();
    let outputs = World::cpu(2).with_seed(0).run_each(|comm| {
        let mut output = [7u8; 8];
        comm.all_gather_v(&Impostor(injected.clone()), &mut output, &[4, 4]).unwrap_err();
        Ok(output)
    });
    assert_eq!(outputs.unwrap(), [Ok([7; 8]), Ok([7; 8])]);
}

#[test]
fn a_lost_rank_stays_lost_even_if_its_program_carries_on() {
    let fault = Fault::BeforeCall { rank: 0, number: 1 };
    let results = World::cpu(3).with_fault(fault).run_each(|comm| {
        comm.barrier().unwrap_err();
        if comm.rank() == 0 {
            comm.abort("from beyond");
        }
        let survivors = comm.shrink()?;
        survivors.barrier()?;
        Ok(survivors.members().to_vec())
    });
    let results = results.unwrap();
    assert!(names(results[0].as_ref().unwrap_err(), fault));
    assert_eq!(results[1..], [Ok(vec![1, 2]), Ok(vec![1, 2])]);
}

#[test]
fn every_copy_of_a_rank_can_fail_and_the_survivors_regroup() {
    let world = World::cpu(4).with_fallible_devices();
    let train = |comm: &ruccl_inprocess::Comm<_>| {
        let mut gradient = comm.upload(&[1u32; 32])?;
        for _ in 0..3 {
            comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
        }
        assert_eq!(gradient.download()?, [64; 32]);
        comm.barrier()
    };
    let mut copies_of_rank_2 = Vec::new();
    let tried = try_every_fault(
        &world,
        |comm| match train(&comm) {
            Ok(_) => Ok(None),
            Err(error) if error.ranks() == [comm.rank()] => Err(error),
            Err(error) => {
                let (survivors, mut count) = (comm.shrink()?, [1u8]);
                survivors.all_reduce(&mut count, ReduceOp::Sum)?;
                Ok(Some((error, survivors.members().to_vec(), count[0])))
            }
        },
        |fault, mut results| {
            if let Fault::Copy { rank: 2, number } = fault {
                copies_of_rank_2.push(number);
            }
            assert!(names(&results.remove(fault.rank()).unwrap_err(), fault));
            for result in results {
                let (error, members, count) = result?.expect("everyone hears of it");
                assert!(names(&error, fault), "{error:?}");
                assert!(members.into_iter().eq((0..4).filter(|&rank| rank != fault.rank())));
                assert_eq!(count, 3);
            }
            Ok(())
        },
    );
    // An upload, a copy each way for each all-reduce, and a download.
    assert_eq!(copies_of_rank_2, [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(tried, Ok(4 * (2 * 4 + 1 + 8)));
}

#[test]
fn survivors_in_other_groups_hear_the_cause_and_agree_on_who_is_left() {
    let fault = Fault::InsideCall { rank: 3, number: 2 };
    for seed in 0..50 {
        let results = World::cpu(4).with_seed(seed).with_fault(fault).run_each(|comm| {
            let work = || comm.split(comm.rank() / 2, 0)?.barrier().and_then(|_| comm.barrier());
            let error = work().unwrap_err();
            assert!(error.to_string().contains(&fault.to_string()), "seed {seed}: {error:?}");
            Ok(comm.shrink()?.members().to_vec())
        });
        assert!(results.unwrap()[..3].iter().all(|members| *members == Ok(vec![0, 1, 2])));
    }
}

#[test]
fn a_receive_from_any_that_needed_the_lost_rank_names_it_and_no_deadlock() {
    let fault = Fault::BeforeCall { rank: 2, number: 1 };
    let results = World::cpu(3).with_fault(fault).run_each(|comm| {
        match comm.rank() {
            0 => (0..2).try_for_each(|_| comm.recv_any(&mut [0u8], 0).map(drop))?,
            _ => drop(comm.send(&[0u8], 0, 0)?),
        }
        match comm.rank() {
            0 => comm.send(&[0u8], 1, 1),
            _ => comm.recv(&mut [0u8], 0, 1),
        }
    });
    for error in results.unwrap().into_iter().map(Result::unwrap_err) {
        assert!(names(&error, fault) && error.kind() == ErrorKind::RankLost, "{error:?}");
    }
}

#[test]
fn the_sweep_names_the_fault_that_a_trusting_program_does_not_survive() {
    let found = try_every_fault(
        &World::cpu(2),
        |comm| {
            let mut weights = [1u8; 8];
            let _ = comm.all_reduce(&mut weights, ReduceOp::Sum);
            Ok(weights)
        },
        |_, results| {
            let is_whole = |weights: &[u8; 8]| weights.iter().all(|&it| it == weights[0]);
            assert!(results.iter().flatten().all(is_whole), "torn weights");
            Ok(())
        },
    );
    let found = found.unwrap_err();
    assert_eq!(found.fault, Some(Fault::InsideCall { rank: 0, number: 1 }));
    assert_eq!(
        Error::from(found).to_string(),
        "failed in a world `.with_fault(Fault::InsideCall { rank: 0, number: 1 })`: \
         panicked: torn weights"
    );
}

#[test]
fn the_sweep_refuses_a_program_that_fails_by_itself() {
    let found =
        try_every_fault(&World::cpu(2), |comm| comm.broadcast(&mut [0u8], 2), |_, _| Ok(()));
    let found = found.unwrap_err();
    assert_eq!((found.fault, found.error.kind()), (None, ErrorKind::OutOfBounds));
}

#[test]
fn the_sweep_reaches_the_recovery_from_a_fault_that_the_world_already_has() {
    let world = World::cpu(3).with_fault(Fault::BeforeCall { rank: 0, number: 1 });
    let recover = |comm: ruccl_inprocess::Comm| {
        comm.barrier().unwrap_err();
        Ok(comm.shrink()?.members().to_vec())
    };
    let mut alone = 0;
    let tried = try_every_fault(&world, recover, |_, results| {
        alone += usize::from(results[1] == Ok(vec![1]));
        Ok(())
    });
    assert_eq!((tried, alone), (Ok(12), 4));
}

#[test]
fn each_run_counts_afresh() {
    let fault = Fault::Allocation { rank: 0, number: 2 };
    let world = World::cpu(1).with_fault(fault).with_fallible_devices();
    for _ in 0..2 {
        let failed = world.run(|comm| Ok([(); 3].map(|()| comm.allocate::<u8>(1).is_err())));
        assert_eq!(failed.unwrap(), [[false, true, false]]);
    }
}

#[test]
fn a_delayed_rank_is_named_by_a_time_limit_but_is_no_deadlock() {
    let delay = |duration| Fault::Delay { rank: 1, number: 1, duration };
    World::cpu(3).with_fault(delay(Duration::from_millis(20))).run(|comm| comm.barrier()).unwrap();

    let hour = Duration::from_secs(3600);
    let world = World::cpu(3).with_seed(0).with_fault(delay(2 * hour));
    let error = world.run(|comm| comm.with_time_limit(hour).barrier()).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimedOut, &[1][..]));
    world.run(|comm| comm.with_time_limit(3 * hour).barrier()).unwrap();
}

#[test]
fn a_fault_that_cannot_happen_is_refused() {
    for (fault, problem) in [
        (Fault::BeforeCall { rank: 2, number: 1 }, "the world has 2 ranks"),
        (Fault::InsideCall { rank: 0, number: 0 }, "numbers start at 1"),
        (Fault::Copy { rank: 0, number: 1 }, "with_fallible_devices"),
    ] {
        let error = World::cpu(2).with_fault(fault).run(|comm| comm.barrier()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(problem));
    }
}
