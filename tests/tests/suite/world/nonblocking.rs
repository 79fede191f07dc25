//! Calls that go on while their ranks compute.

use std::mem::forget;
use std::sync::{Arc, Barrier};

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Communicator, Error, ErrorKind, Request, World};

use super::{own_error, panic_message, report, two_handles};

/// Too much work for the rank that starts a call to do at once.
const LARGE: usize = 1 << 18;

fn poll<B>(request: &Request<'_, B>) {
    while !request.test() {
        std::thread::yield_now();
    }
}

#[test]
fn calls_end_although_no_rank_waits() {
    let result = World::cpu(3).run(|comm| {
        let (rank, calls) = (comm.rank(), comm.nonblocking());
        let sum = calls.all_reduce(vec![1u32; LARGE], Sum);
        let sent = calls.send(vec![rank as u32; LARGE], (rank + 1) % 3, 0);
        let received = calls.recv(vec![9u32; LARGE], (rank + 2) % 3, 0);
        // Testing does none of the work.
        [&sum, &sent, &received].into_iter().for_each(poll);
        assert!(sum.wait()?.0 == vec![3; LARGE]);
        assert!(received.wait()?.0 == vec![(rank as u32 + 2) % 3; LARGE]);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn a_call_is_unfinished_until_its_peers_have_made_it() {
    let [first, second] = two_handles();
    let request = first.nonblocking().all_gather([1u8], [0; 2]);
    assert!(!request.test());
    second.all_gather(&[2u8], &mut [0; 2]).unwrap();
    assert!(request.test());
    assert_eq!(request.wait().unwrap().0, ([1], [1, 2]));
}

#[test]
fn requests_can_be_stored_and_waited_for_in_any_order() {
    struct Buckets(Vec<Request<'static, Vec<u32>>>);

    let result = World::cpu(3).run(|comm| {
        let start = |bucket: u32| comm.nonblocking().all_reduce(vec![bucket; 1 << bucket], Sum);
        let mut buckets = Buckets((0..18).map(start).collect());
        comm.barrier()?;
        buckets.0.rotate_left(comm.rank() * 5);
        for request in buckets.0.into_iter().rev() {
            let (sums, _) = request.wait()?;
            assert!(sums == vec![3 * sums.len().ilog2(); sums.len()]);
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn a_failed_call_gives_its_buffers_back_unchanged() {
    let results = World::cpu(2).run(|comm| {
        let request = comm.nonblocking().all_reduce(vec![7u8; comm.rank() + 1], Sum);
        let failed = request.wait().unwrap_err();
        Ok((failed.error.kind(), failed.buffers))
    });
    let kind = ErrorKind::Mismatch;
    assert_eq!(results.unwrap(), [(kind, vec![7]), (kind, vec![7, 7])]);
}

#[test]
fn a_forgotten_request_keeps_its_buffers_and_still_serves_its_peers() {
    let [first, second] = two_handles();
    let input = Arc::new(vec![1u32; LARGE]);
    forget(first.nonblocking().all_reduce_into(Arc::clone(&input), vec![0; LARGE], Sum));
    drop(first);
    let mut sums = vec![2u32; LARGE];
    second.all_reduce(&mut sums, Sum).unwrap();
    assert!(sums == vec![3; LARGE]);
    assert_eq!(Arc::strong_count(&input), 2);
}

#[test]
fn a_dropped_request_waits_and_then_frees_its_buffers() {
    let input = Arc::new([5u8]);
    let results = World::cpu(2).run(|comm| {
        if comm.rank() == 1 {
            return comm.recv_vec(0, 0);
        }
        drop(comm.nonblocking().send(Arc::clone(&input), 1, 0));
        Ok(vec![Arc::strong_count(&input) as u8])
    });
    assert_eq!(results.unwrap(), [[1], [5]]);
}

#[test]
fn a_scope_borrows_buckets_and_ends_even_forgotten_calls() {
    let result = World::cpu(3).run(|comm| {
        let mut gradient = vec![0u32; 4 * LARGE + 1];
        comm.scope(|scope| {
            for bucket in gradient.chunks_mut(LARGE) {
                bucket.fill(comm.rank() as u32);
                forget(scope.all_reduce(bucket, Sum));
            }
            Ok(())
        })?;
        Ok(gradient.iter().all(|&sum| sum == 3))
    });
    assert_eq!(result.unwrap(), [true; 3]);
}

#[test]
fn a_block_can_be_read_while_it_is_sent() {
    let sums = World::cpu(2).run(|comm| {
        let (peer, block) = (1 - comm.rank(), vec![comm.rank() as u32 + 1; LARGE]);
        let mut next = vec![0u32; LARGE];
        comm.scope(|scope| {
            scope.send(&block, peer, 0);
            let arriving = scope.recv(&mut next, peer, 0);
            let own: u32 = block.iter().sum();
            Ok(own + arriving.wait()?.0.iter().sum::<u32>())
        })
    });
    assert_eq!(sums.unwrap(), [3 * LARGE as u32; 2]);
}

#[test]
fn a_scope_reports_a_failure_unless_its_body_has_seen_it() {
    let results = World::cpu(2).run(|comm| {
        let uneven = || vec![0u8; comm.rank()];
        let unseen = comm.scope(|scope| {
            scope.all_reduce(uneven(), Sum);
            Ok(())
        });
        let seen = comm.scope(|scope| Ok(scope.all_reduce(uneven(), Sum).wait().is_err()));
        Ok((unseen.map_err(|error| error.kind()), seen))
    });
    assert_eq!(results.unwrap(), vec![(Err(ErrorKind::Mismatch), Ok(true)); 2]);
}

#[test]
fn a_scope_can_return_the_callers_own_error() {
    let outcome = World::cpu(2).run_with(|comm| {
        comm.scope_with(|scope| -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
            scope.barrier().wait()?;
            Err("disk full".into())
        })
    });
    assert_eq!(outcome.unwrap_err().to_string(), "disk full");
}

#[test]
fn a_panic_in_a_scope_withdraws_the_borrowed_buffers() {
    let unwound = Barrier::new(2);
    let told = World::cpu(2).run_each(|comm| {
        let mut values = [1u8; 4];
        if comm.rank() == 0 {
            let message = panic_message(|| {
                comm.scope::<()>(|scope| {
                    scope.all_reduce(&mut values, Sum);
                    panic!("bad batch")
                })
            });
            assert_eq!(message, "bad batch");
        }
        unwound.wait();
        let error = comm.all_reduce(&mut [1u8; 4], Sum).unwrap_err();
        assert_eq!(values, [1; 4]);
        Ok(error)
    });
    assert_snapshot!(report(told.unwrap()[1].as_ref().unwrap()), @"
    RankLost [0]
    rank 0 panicked
      it left unfinished all_reduce(4 x u8, sum) at SITE, call 1 of the world
    ");
}

#[test]
fn an_error_with_a_call_unfinished_is_still_the_first_cause() {
    let result = World::cpu(2).run(|comm| {
        if comm.rank() == 1 {
            return comm.barrier();
        }
        let _unfinished = comm.nonblocking().recv([0u8], 1, 0);
        Err(Error::other("no disk"))
    });
    assert_eq!(result, Err(own_error(0, "no disk")));
}

#[test]
fn a_rank_that_polls_hears_that_its_peer_has_left() {
    let result = World::cpu(3).run(|comm| {
        if comm.rank() > 0 {
            let request = comm.nonblocking().barrier();
            poll(&request);
            request.wait()?;
        }
        Ok(())
    });
    assert_snapshot!(report(&result.unwrap_err()), @"
    RankLost [0]
    rank 0 never arrived
      rank 0: returned
      ranks 1-2: waiting for rank 0 in barrier() at SITE, call 1 of the world
    ");
}
