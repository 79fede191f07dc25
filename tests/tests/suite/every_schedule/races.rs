//! Pairs of events whose order a program can see, and orders that it never can.

use ruccl_inprocess::testing::explore_all;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp, World};

use super::outcomes;

#[test]
fn a_test_races_with_the_return_of_its_peer() {
    let (has_ended, _) = outcomes(2, |comm| {
        if comm.rank() == 1 {
            // It keeps this rank from returning until rank 0 has made its test.
            return (0..2).try_for_each(|_| comm.try_probe(None, None).map(drop)).map(|()| false);
        }
        let request = comm.nonblocking().recv([0u8], 1, 0);
        let has_ended = request.test();
        assert!(request.cancel());
        Ok(has_ended)
    });
    assert_eq!(has_ended, [false, true]);
}

#[test]
fn a_cancel_races_with_a_probe_of_its_peer() {
    let (found, _) = outcomes(2, |comm| {
        let mut found = false;
        if comm.rank() == 0 {
            comm.try_probe(None, Some(1))?;
            found = comm.try_probe(Some(1), Some(0))?.is_some();
        } else {
            assert!(comm.nonblocking().send([0u8], 0, 0).cancel());
        }
        comm.barrier().map(|_| found)
    });
    assert_eq!(found, [false, true]);
}

#[test]
fn a_cancel_races_with_a_blocking_probe_that_would_otherwise_find_the_next_message() {
    let (tags, _) = outcomes(2, |comm| {
        if comm.rank() == 0 {
            let tag = comm.probe(Some(1), None)?.tag;
            return comm.recv(&mut [0u8], 1, 8).map(|_| tag);
        }
        assert!(comm.nonblocking().send([0u8], 0, 7).cancel());
        comm.send(&[0u8], 0, 8).map(|_| 0)
    });
    assert_eq!(tags, [7, 8]);
}

/// How the cancel of a receive can come out, once its rank knows that the send has been made.
fn cancels_after_the_send(is_in_a_batch: bool) -> Vec<bool> {
    let (is_withdrawn, _) = outcomes(2, |comm| {
        if comm.rank() == 0 {
            let request = comm.nonblocking().recv([0u8], 1, 0);
            comm.send(&[0u8], 1, 0)?;
            let is_withdrawn = request.cancel();
            if is_withdrawn {
                comm.recv(&mut [0u8], 1, 0)?;
            } else {
                request.finish()?;
            }
            return Ok(is_withdrawn);
        }
        if is_in_a_batch {
            comm.batch().send(&[0u8], 0, 0).recv(&mut [0u8], 0, 0).run()?;
        } else {
            let sent = comm.nonblocking().send([0u8], 0, 0);
            comm.recv(&mut [0u8], 0, 0)?;
            sent.finish()?;
        }
        Ok(false)
    });
    is_withdrawn
}

#[test]
fn a_receive_can_be_cancelled_while_the_send_of_a_batch_is_on_its_way() {
    assert_eq!(cancels_after_the_send(true), [false, true]);
}

#[test]
fn a_receive_cannot_be_cancelled_once_a_non_blocking_send_is_known_to_have_met_it() {
    assert_eq!(cancels_after_the_send(false), [false]);
}

#[test]
fn a_probe_that_claims_a_message_races_with_its_cancel_and_never_loses_it() {
    let (received, _) = outcomes(2, |comm| {
        if comm.rank() == 0 {
            return Ok(comm.recv_any_vec::<u8>(0)?.1);
        }
        let first = comm.nonblocking().send([1u8], 0, 0);
        if first.cancel() {
            comm.send(&[2u8, 2], 0, 0)?;
        } else {
            first.finish()?;
        }
        Ok(Vec::new())
    });
    assert_eq!(received, [vec![1], vec![2, 2]]);
}

/// What a receive can get that was posted behind one whose future is dropped.
fn received_behind_a_dropped_future(are_both_sent_first: bool) -> Vec<u8> {
    let (received, _) = outcomes(2, |comm| {
        let send = |value: u8| comm.nonblocking().send([value], 0, 0);
        let mut sends = Vec::new();
        if comm.rank() == 1 {
            sends.push(send(1));
            sends.extend(are_both_sent_first.then(|| send(2)));
        }
        comm.barrier()?;
        if comm.rank() == 1 {
            sends.extend((!are_both_sent_first).then(|| send(2)));
            return sends.into_iter().try_for_each(|it| it.finish().map(drop)).map(|()| 0);
        }
        let [dropped, behind] = [(); 2].map(|()| comm.nonblocking().recv([0u8], 1, 0));
        drop(dropped.into_future());
        let ([first], last) = (behind.finish()?, comm.recv_vec::<u8>(1, 0)?);
        assert_eq!(first + last[0], 3);
        Ok(first)
    });
    received
}

#[test]
fn a_message_that_is_given_back_races_with_the_next_one() {
    assert_eq!(received_behind_a_dropped_future(false), [1, 2]);
    assert_eq!(received_behind_a_dropped_future(true), [2]);
}

#[test]
fn a_message_that_is_given_back_races_with_the_return_of_its_sender() {
    // The thread fails if it looks for the message while the dropped future still has it.
    let program = |comm: Comm| {
        if comm.rank() == 1 {
            return comm.send(&[0u8], 0, 0);
        }
        let dropped = comm.nonblocking().recv([0u8], 1, 0).into_future();
        let thread = comm.spawn(|comm| comm.recv(&mut [0u8], 1, 0));
        drop(dropped);
        thread.join()
    };
    let found = explore_all(&World::cpu(2), 100, |world| world.run(program)).unwrap_err();
    assert_eq!(found.error.kind(), ErrorKind::RankLost);
}

#[test]
fn dropped_futures_finish_in_the_background_and_add_no_runs() {
    let (sums, coverage) = outcomes(3, |comm| {
        for _ in 0..3 {
            drop(comm.nonblocking().barrier().into_future());
        }
        let mut sum = [1u8];
        comm.all_reduce(&mut sum, ReduceOp::Sum).map(|_| sum[0])
    });
    assert_eq!((sums, coverage.runs), (vec![3], 1));
}
