//! Time limits, aborts, and what is left after a failure.

use std::sync::Barrier;
use std::time::Duration;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::testing::Fault;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Result, World};

use super::{dawdle, report, shared_error, the_same};

#[test]
fn a_time_limit_names_the_absent_ranks_to_everyone() {
    let gave_up = Barrier::new(3);
    let error = shared_error(3, |comm| {
        if comm.rank() > 0 {
            gave_up.wait();
            return comm.barrier();
        }
        let result = comm.with_time_limit(Duration::from_millis(5)).barrier();
        gave_up.wait();
        result
    });
    assert_snapshot!(report(&error), @"
    TimedOut [1, 2]
    gave up on ranks 1-2 after 5ms
      awaited in barrier() at SITE, call 1 of the world
    ");
}

#[test]
fn forks_and_requests_inherit_a_time_limit() {
    let [first, _second] = World::cpu(2).handles().unwrap().try_into().unwrap();
    let request = first.with_time_limit(Duration::ZERO).fork().nonblocking().recv([0u8], 1, 3);
    assert_snapshot!(report(&request.wait().unwrap_err().error), @"
    TimedOut [1]
    gave up on rank 1 after 0ns
      awaited by rank 0 in recv(1 x u8, from 1, tag 3) at SITE
    ");
}

#[test]
fn a_time_limit_belongs_to_one_handle_and_hides_no_deadlock() {
    let error = shared_error(2, |comm| {
        let _hasty = comm.with_time_limit(Duration::ZERO);
        if comm.rank() == 0 {
            dawdle();
        }
        comm.barrier().unwrap();
        comm.with_time_limit(Duration::MAX).recv(&mut [0u8], 1 - comm.rank(), 0)
    });
    assert_eq!(error.kind(), ErrorKind::Deadlock);
}

#[test]
fn abort_ends_every_kind_of_wait_in_every_group() {
    let (split, ended) = (Barrier::new(5), Barrier::new(5));
    let error = shared_error(5, |comm| {
        let twin = comm.split(0, 0).unwrap();
        split.wait();
        let result = match comm.rank() {
            0 => comm.barrier().map(drop),
            1 => twin.recv(&mut [0u8], 4, 0).map(drop),
            2 => twin.nonblocking().barrier().wait().map(drop).map_err(Error::from),
            3 => comm.send(&[0u8], 4, 0).map(drop),
            _ => {
                dawdle();
                comm.abort("the loss is NaN");
                twin.barrier().map(drop)
            }
        };
        // Nobody leaves, so only the abort can have ended the waits.
        ended.wait();
        result
    });
    assert_snapshot!(report(&error), @"
    Aborted [4]
    rank 4 aborted at SITE: the loss is NaN
    ");
}

#[test]
fn abort_reaches_groups_that_are_just_being_made() {
    for _ in 0..50 {
        let aborted = Barrier::new(4);
        let error = shared_error(4, |comm| {
            let alone = comm.split(comm.rank(), 0);
            if comm.rank() == 0 {
                comm.abort("enough");
            }
            aborted.wait();
            alone?.barrier()
        });
        assert_eq!(error.kind(), ErrorKind::Aborted);
    }
}

fn sum_of_ranks(comm: &Comm) -> Result<u32> {
    let mut sum = [comm.members()[comm.rank()] as u32];
    comm.all_reduce(&mut sum, Sum).map(|_| sum[0])
}

#[test]
fn after_a_deadlock_only_shrink_works() {
    let sums = World::cpu(2).run(|comm| {
        let peer = 1 - comm.rank();
        let error = the_same([
            comm.send(&[0u8], peer, 0).unwrap_err(),
            comm.barrier().unwrap_err(),
            comm.recv(&mut [0u8], peer, 0).unwrap_err(),
            comm.nonblocking().barrier().wait().unwrap_err().error,
            comm.split(0, 0).unwrap_err(),
        ]);
        assert_eq!(error.kind(), ErrorKind::Deadlock);
        sum_of_ranks(&comm.shrink()?)
    });
    assert_eq!(sums.unwrap(), [1, 1]);
}

#[test]
fn survivors_regroup_after_each_loss() {
    for ranks in [4, 20] {
        let results = World::cpu(ranks).run_each(|mut comm| {
            let rank = comm.rank();
            for victim in [2, 0] {
                if rank == victim {
                    return Err(Error::other("no disk"));
                }
                assert_eq!(sum_of_ranks(&comm).unwrap_err().ranks(), [victim]);
                comm = comm.shrink()?;
            }
            Ok((comm.members().to_vec(), sum_of_ranks(&comm)? as usize))
        });
        let survivors: Vec<usize> = (1..ranks).filter(|&rank| rank != 2).collect();
        let results = results.unwrap();
        for &rank in &survivors {
            assert_eq!(results[rank], Ok((survivors.clone(), survivors.iter().sum())));
        }
    }
}

#[test]
fn a_shrink_calls_back_survivors_that_wait_in_another_group() {
    let results = World::cpu(3).run_each(|comm| {
        let pair = comm.split(comm.rank() / 2, 0)?;
        let error = match comm.rank() {
            0 => comm.barrier().unwrap_err(),
            1 => pair.barrier().unwrap_err(),
            _ => return Err(Error::other("no disk")),
        };
        assert_eq!(error.ranks(), [2]);
        sum_of_ranks(&comm.shrink()?)
    });
    assert_eq!(results.unwrap()[..2], [Ok(1), Ok(1)]);
}

#[test]
fn a_shrink_that_times_out_can_be_tried_again() {
    let [first, second] = World::cpu(2).handles().unwrap().try_into().unwrap();
    let error = first.with_time_limit(Duration::ZERO).shrink().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimedOut, &[1][..]));
    assert_snapshot!(report(&second.barrier().unwrap_err()), @"
    Aborted [0]
    rank 0 ended the world with shrink() at SITE
    ");
    drop(second);
    assert_eq!(first.shrink().unwrap().members(), [0]);
}

#[test]
fn a_second_shrink_from_any_handle_leaves_out_the_second_loss() {
    for seed in 0..20 {
        let results = World::cpu(4).with_seed(seed).run_each(|comm| {
            if comm.rank() == 3 {
                return Err(Error::other("no disk"));
            }
            comm.barrier().unwrap_err();
            let first = comm.shrink()?;
            if comm.rank() == 2 {
                return Err(Error::other("no disk"));
            }
            assert_eq!(first.barrier().unwrap_err().ranks(), [2]);
            let second = [&comm, &first][comm.rank()].shrink()?;
            Ok((second.members().to_vec(), sum_of_ranks(&second)?))
        });
        assert_eq!(results.unwrap()[..2], [Ok((vec![0, 1], 1)), Ok((vec![0, 1], 1))]);
    }
}

#[test]
fn many_shrinks_in_a_row_build_no_chain_to_overflow_the_stack() {
    let sizes = World::cpu(1).run(|comm| {
        let last = (0..15_000).try_fold(comm.clone(), |comm, _| comm.with_name("data").shrink())?;
        Ok(last.world_size())
    });
    assert_eq!(sizes.unwrap(), [1]);
}

#[test]
fn a_time_limit_ends_a_loop_of_tests_and_says_who_waits_for_whom() {
    let program = |comm: Comm| {
        let limited = comm.with_time_limit(Duration::from_millis(50));
        let request = limited.nonblocking().recv([0u8], 1 - comm.rank(), 0);
        request.test();
        comm.barrier()?;
        while !request.test() {
            std::thread::yield_now();
        }
        request.finish()
    };
    assert_eq!(World::cpu(2).run(program).unwrap_err().kind(), ErrorKind::TimedOut);
    let report = report(&World::cpu(2).with_seed(1).run(program).unwrap_err());
    assert!(report.starts_with("TimedOut"), "{report}");
    assert!(
        report.contains("rank 0: waiting for rank 1 in recv")
            && report.contains("rank 1: waiting for rank 0")
    );
}

#[test]
fn a_time_limit_ends_a_loop_of_probes() {
    let world = World::cpu(2).with_time_limit(Duration::from_millis(20));
    let probe_for_ever = |comm: Comm| -> Result<()> {
        while comm.try_probe(None, None)?.is_none() {}
        Ok(())
    };
    for world in [world.clone(), world.with_seed(0)] {
        assert_eq!(world.run(probe_for_ever).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn a_time_limit_blames_the_rank_at_the_end_of_the_chain() {
    let delay = Fault::Delay { rank: 2, number: 1, duration: Duration::MAX };
    let error =
        certain_error_under_seeds(World::cpu(3).with_fault(delay), |comm| match comm.rank() {
            0 => comm.with_time_limit(Duration::from_secs(5)).recv(&mut [0u8], 1, 0),
            rank => comm.recv(&mut [0u8], (rank + 1) % 3, 0),
        });
    assert_snapshot!(report(&error), @"
    TimedOut [2]
    gave up on rank 1 after 5s
      awaited by rank 0 in recv(1 x u8, from 1, tag 0) at SITE
      rank 0: waiting for rank 1 in recv(1 x u8, from 1, tag 0) at SITE
      rank 1: waiting for rank 2 in recv(1 x u8, from 2, tag 0) at SITE
      rank 2: running, or waiting outside ruccl
    ");
}

fn certain_error_under_seeds<T: std::fmt::Debug + Send>(
    world: World,
    program: fn(Comm) -> Result<T>,
) -> Error {
    the_same((0..20).map(|seed| world.clone().with_seed(seed).run(program).unwrap_err()))
}

#[test]
fn a_seeded_delay_without_end_takes_no_time() {
    let delay = Fault::Delay { rank: 1, number: 1, duration: Duration::MAX };
    World::cpu(2).with_seed(0).with_fault(delay).run(|comm| comm.barrier()).unwrap();
}

#[test]
fn a_seeded_rank_that_waits_outside_ruccl_is_caught_by_the_time_limit() {
    let lock = std::sync::Mutex::new(());
    let world = World::cpu(2).with_seed(0).with_time_limit(Duration::from_millis(10));
    let error = world.run(|comm| {
        let _held = lock.lock().unwrap();
        comm.barrier()
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::TimedOut);
}
