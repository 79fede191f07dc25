//! Time limits, aborts, and what is left after a failure.

use std::sync::Barrier;
use std::time::Duration;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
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
