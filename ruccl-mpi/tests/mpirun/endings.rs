//! What fails a run whose body has returned `Ok`, and how a rank's own error is reported.

use ruccl_mpi::{Comm, Communicator, Error, ErrorKind, MpiWorld, ReduceOp, Result};

use crate::failures::{LONG, fails};
use crate::launch::{in_job, run, standard_error};
use crate::requests::await_once;

fn own_rank() -> usize {
    run(|comm| Ok(comm.rank()))
}

#[test]
fn a_fatal_error_fails_the_run_unless_a_shrink_follows() {
    in_job(3, || {
        let rank = own_rank();
        let aborted = MpiWorld::cpu().run(|comm| {
            if rank == 1 {
                comm.abort("NaN");
            }
            Ok(comm.recv(&mut [0u8], 1, 0).is_ok())
        });
        let report = fails(aborted, ErrorKind::Aborted, &[1]);
        assert!(report.starts_with(&format!("rank {rank} returned Ok with no shrink")), "{report}");
        assert!(report.ends_with("NaN"), "{report}");

        let again = MpiWorld::cpu().run(|comm| {
            comm.abort("first");
            comm.shrink()?.abort("second");
            Ok(())
        });
        assert!(again.unwrap_err().to_string().ends_with("second"));

        // Rank 1 is left out. The others meet the old group's error again after their shrink.
        run(|comm| {
            if rank == 1 {
                comm.abort("NaN");
                return Ok(());
            }
            assert_eq!(comm.shrink()?.members(), [0, 2]);
            assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Aborted);
            Ok(())
        });
    });
}

#[test]
fn a_message_that_was_never_received_fails_the_run() {
    in_job(2, || {
        let rank = own_rank();
        let check = |result: Result<()>, loser, call| {
            if rank != loser {
                return result.unwrap();
            }
            let report = fails(result, ErrorKind::Mismatch, &[0, 1]);
            assert!(report.starts_with("a message was never received"), "{report}");
            assert!(report.contains(call) && report.contains(file!()), "{report}");
        };
        for len in [1, LONG] {
            let forget =
                |comm: &Comm| std::mem::forget(comm.nonblocking().send(vec![1u8; len], 1, 4));
            let forgotten = MpiWorld::cpu().run(|comm| {
                if rank == 0 {
                    forget(&comm);
                }
                Ok(())
            });
            check(forgotten, 0, "to 1, tag 4)");

            let given_back = MpiWorld::cpu().run(|comm| {
                if rank == 0 {
                    return comm.send(&vec![1u8; len], 1, 4).and_then(|_| comm.barrier()).map(drop);
                }
                let _future = comm.nonblocking().recv(vec![0u8; len], 0, 4).into_future();
                comm.barrier().map(drop)
            });
            check(given_back, 1, "dropped recv");

            run(|comm| {
                match rank {
                    0 => forget(&comm),
                    _ => assert_eq!(comm.recv_vec::<u8>(0, 4)?.len(), len),
                }
                comm.barrier()
            });
        }
    });
}

#[test]
fn only_a_fatal_error_excuses_a_dropped_request() {
    let mismatch =
        |comm: &Comm| comm.nonblocking().all_reduce(vec![0u8; comm.rank()], ReduceOp::Sum);
    in_job(2, || {
        let after_a_refusal = MpiWorld::cpu().run(|comm| {
            let _request = mismatch(&comm);
            comm.broadcast(&mut [0u8], 5).unwrap_err();
            Ok(())
        });
        assert!(fails(after_a_refusal, ErrorKind::Mismatch, &[1]).starts_with("a dropped request"));

        run(|comm| {
            let _requests = [mismatch(&comm), comm.nonblocking().recv(vec![0], 0, 0)];
            comm.abort("enough");
            comm.shrink().map(drop)
        });
    });
}

#[test]
fn a_request_that_is_dropped_with_its_result_fails_the_run_unless_checks_are_relaxed() {
    let drops = |comm: Comm| {
        comm.nonblocking().all_reduce(vec![1u8], ReduceOp::Sum);
        Ok(())
    };
    in_job(2, || {
        let report = fails(MpiWorld::cpu().run(drops), ErrorKind::InvalidArgument, &[own_rank()]);
        assert!(
            report.contains("all_reduce(1 x u8, sum) at") && report.contains("owns its buffer")
        );
        assert_eq!(MpiWorld::cpu().with_relaxed_checks().run(drops), Ok(()));

        let lent = run(|comm| {
            let mut one = [1u8];
            comm.scope(|calls| {
                calls.all_reduce(&mut one, ReduceOp::Sum);
                Ok::<_, Error>(())
            })?;
            Ok(one)
        });
        assert_eq!(lent, [2]);
    });
}

#[test]
fn an_early_return_reaches_a_task_and_a_poller() {
    in_job(3, || {
        for polls in [false, true] {
            run(|comm| {
                let side = comm.split(0, 0)?;
                side.barrier()?;
                let sum = || comm.nonblocking().all_reduce([1u8], ReduceOp::Sum);
                let release = || side.send(&[0u8], 1, 0).map(drop);
                let result = match comm.rank() {
                    0 if polls => {
                        let request = sum();
                        release()?;
                        while !request.test() {}
                        request.finish()
                    }
                    0 => {
                        let mut is_released = false;
                        let result = await_once(sum(), || release().map(|()| is_released = true));
                        if is_released { result } else { release().and(result) }
                    }
                    1 => {
                        side.recv(&mut [0u8], 0, 0)?;
                        let _late = sum();
                        comm.recv(&mut [0u8], 0, 0).map(|_| [0])
                    }
                    _ => return Ok(()),
                };
                fails(result, ErrorKind::RankLost, &[2]);
                comm.shrink().map(drop)
            });
        }
    });
}

#[test]
fn a_ranks_own_error_is_reported_with_its_rank_although_its_guard_mismatches() {
    struct Guard<'a>(&'a Comm);
    impl Drop for Guard<'_> {
        fn drop(&mut self) {
            let _ = self.0.barrier();
        }
    }
    let said = standard_error(3, || {
        let result = MpiWorld::cpu().run(|comm| {
            let _guard = Guard(&comm);
            if comm.rank() == 2 {
                return Err(Error::other("the shard is corrupt"));
            }
            comm.all_reduce(&mut [1u8], ReduceOp::Sum)
        });
        match own_rank() {
            2 => {
                let report = fails(result, ErrorKind::Other, &[]);
                assert_eq!(report, "the shard is corrupt\n  returned by rank 2");
            }
            _ => {
                // A peer's guard finds rank 2 gone, and that news can overtake the mismatch.
                let error = result.unwrap_err();
                let is_consequence =
                    [ErrorKind::Mismatch, ErrorKind::RankLost].contains(&error.kind());
                assert!(is_consequence && error.ranks() == [2], "{error}");
            }
        }
    });
    let Some(said) = said else { return };
    let lines = Vec::from_iter(said.lines().filter(|line| line.starts_with("ruccl-mpi")));
    assert_eq!(lines, ["ruccl-mpi: rank 2 failed: the shard is corrupt"]);
}
