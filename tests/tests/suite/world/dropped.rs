//! Requests that are dropped: no error goes unseen, and a rank on its way out is no deadlock.

use std::sync::{Arc, Barrier, Mutex};

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Result, World};

use super::{always_passes, certain_error, report};

#[test]
fn a_mismatch_that_only_a_dropped_request_knew_of_fails_the_run() {
    let results = World::cpu(2).run_each(|comm| {
        comm.nonblocking().all_reduce(vec![0u8; 4 + comm.rank()], Sum);
        comm.barrier()
    });
    assert_snapshot!(report(results.unwrap()[1].as_ref().unwrap_err()), @"
    Mismatch [1]
    rank 1 dropped a request that failed: ranks disagree on the length in call 1 of the world
      rank 0: all_reduce(4 x u8, sum) at SITE
      rank 1: all_reduce(5 x u8, sum) at SITE
    ");
}

#[test]
fn sends_that_both_ranks_ignore_are_a_deadlock_that_says_so() {
    for receives in [false, true] {
        let program = |comm: Comm| {
            comm.nonblocking().send([0u8], 1 - comm.rank(), 0);
            if receives { comm.recv(&mut [0u8], 1 - comm.rank(), 0).map(drop) } else { Ok(()) }
        };
        for world in [World::cpu(2), World::cpu(2).with_seed(1)] {
            let error = world.run(program).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
            let report = report(&error);
            assert!(
                report.contains("rank 0: waiting for rank 1 in the dropped request of send(1 x u8"),
                "{report}"
            );
            assert!(report.contains("hint: dropping a request waits for it"), "{report}");
        }
    }
}

#[test]
fn a_send_that_is_dropped_and_never_received_fails_the_run() {
    let error = certain_error(World::cpu(2), |comm| {
        (comm.rank()..1).for_each(|_| drop(comm.nonblocking().send([0u8], 1, 0)));
        Ok(())
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]));
}

#[test]
fn requests_dropped_after_a_fatal_error_that_the_rank_has_seen_fail_nothing() {
    always_passes(World::cpu(2), |comm| {
        let twin = comm.split(0, 0)?;
        let never_sent = twin.nonblocking().recv([0u8], 1 - comm.rank(), 0);
        comm.recv(&mut [0u8], 1 - comm.rank(), 0).unwrap_err();
        comm.nonblocking().barrier();
        drop(never_sent);
        comm.shrink().map(drop)
    });
}

#[test]
fn a_refusal_that_was_handled_does_not_excuse_a_dropped_request() {
    let result = World::cpu(2).run(|comm| {
        let _uneven = comm.nonblocking().all_reduce(vec![0u8; comm.rank()], Sum);
        comm.broadcast(&mut [0u8], 7).unwrap_err();
        Ok(())
    });
    assert!(
        result.unwrap_err().to_string().contains("dropped a request that failed: ranks disagree")
    );
}

#[test]
fn the_error_of_a_batch_stands_for_all_of_its_messages() {
    for label in [None, Some("through the mailbox")] {
        always_passes(World::cpu(2), |comm| {
            let (comm, peer) =
                (label.map_or(comm.clone(), |it| comm.with_label(it)), 1 - comm.rank());
            let error = comm.send_recv(&[0u8], &mut [0u8; 2], peer, peer, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            Ok(())
        });
    }
}

#[test]
fn a_scope_frees_the_buffers_of_dropped_requests_as_they_end() {
    World::cpu(1)
        .run(|comm| {
            let data: Arc<[u8]> = Arc::from([7; 16]);
            comm.scope(|scope| {
                for _ in 0..1000 {
                    scope.send(Arc::clone(&data), 0, 0);
                    comm.recv(&mut [0u8; 16], 0, 0)?;
                    assert!(Arc::strong_count(&data) <= 10);
                }
                Ok(())
            })
        })
        .unwrap();
}

#[test]
fn a_rank_that_fails_with_calls_outstanding_is_a_lost_rank() {
    let ways: [fn(&Comm) -> Result<()>; 3] = [
        |comm| {
            let _requests = [0, 1].map(|tag| comm.nonblocking().recv([0u8], 1, tag));
            Err(Error::other("no disk"))
        },
        |comm| {
            comm.scope(|scope| {
                scope.recv([0u8], 1, 0);
                Err(Error::other("no disk"))
            })
        },
        |comm| {
            let _request = comm.with_name("all").group(&[0, 1])?.nonblocking().barrier();
            Err(Error::other("no disk"))
        },
    ];
    for (way, fail) in ways.into_iter().enumerate() {
        let told = Mutex::new(Vec::new());
        let error = certain_error(World::cpu(2), |comm| match comm.rank() {
            0 => fail(&comm),
            _ => {
                let _pair = (way == 2).then(|| comm.group(&[0, 1]));
                comm.barrier()
                    .map(drop)
                    .inspect_err(|error| told.lock().unwrap().push(report(error)))
            }
        });
        assert_eq!(report(&error), "Other [0]\nrank 0 failed: no disk");
        for told in told.into_inner().unwrap() {
            assert!(told.starts_with("RankLost [0]\nrank 0 failed: no disk\n"), "{told}");
        }
    }
}

#[test]
fn a_rank_that_is_let_out_of_a_deadlock_and_then_waits_elsewhere_hangs_nobody() {
    let told = Barrier::new(2);
    let result = World::cpu(2).run(|comm| {
        let result = match comm.rank() {
            0 => {
                drop(comm.nonblocking().recv([0u8], 1, 0));
                Ok(())
            }
            _ => comm.barrier().map(drop),
        };
        told.wait();
        result
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Deadlock);
}

#[test]
fn the_error_of_a_borrowing_request_can_go_into_a_box() {
    let result = World::cpu(2).run_with(|comm| {
        let mut values = vec![0f32; comm.rank()];
        comm.scope_with(|scope| -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
            Ok(scope.all_reduce(&mut values[..], Sum).finish()?.len())
        })
    });
    assert_eq!(result.unwrap_err().downcast_ref::<Error>().unwrap().kind(), ErrorKind::Mismatch);
}
