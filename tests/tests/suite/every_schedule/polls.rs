//! Loops that poll: which counts of failures are tried, and what becomes of a loop that cannot end.

use std::time::Duration;

use ruccl_inprocess::testing::{Incomplete, explore_all};
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{block_on, outcomes, poll_once};

/// Rank 1 sends one message, and rank 0 runs `receive`.
fn with_a_sender<T: Default>(
    receive: impl Fn(Comm) -> Result<T> + Sync,
) -> impl Fn(Comm) -> Result<T> + Sync {
    move |comm| match comm.rank() {
        0 => receive(comm),
        _ => comm.send(&[0u8], 0, 0).map(|_| T::default()),
    }
}

#[test]
fn receives_that_are_polled_in_turn_end_in_every_order() {
    let (orders, _) = outcomes(4, |comm| {
        if comm.rank() > 0 {
            return comm.send(&[0u8], 0, 0).map(|_| Vec::new());
        }
        let requests = [1, 2, 3].map(|peer| comm.nonblocking().recv([0u8], peer, 0));
        let mut order = Vec::new();
        while order.len() < 3 {
            for (request, peer) in requests.iter().zip(1..) {
                if !order.contains(&peer) && request.test() {
                    order.push(peer);
                }
            }
        }
        requests.into_iter().try_for_each(|it| it.finish().map(drop)).map(|()| order)
    });
    assert_eq!(orders, [[1, 2, 3], [1, 3, 2], [2, 1, 3], [2, 3, 1], [3, 1, 2], [3, 2, 1]]);
}

#[test]
fn a_loop_without_an_end_of_its_own_is_bounded_and_the_result_says_so() {
    let tests = with_a_sender(|comm| {
        let request = comm.nonblocking().recv([0u8], 1, 0);
        let failures = (0..).take_while(|_| !request.test()).count();
        request.finish().map(|_| failures)
    });
    let (failures, coverage) = outcomes(2, tests);
    assert_eq!(failures, [0, 1, 2, 3, 100]);
    assert_eq!(
        coverage.to_string(),
        "every schedule in 5 runs, if ranks share nothing outside ruccl; \
         in a loop, a poll failed at most 3 times, or else 100"
    );

    let probes = with_a_sender(|comm| {
        let failures = (0..).take_while(|_| matches!(comm.try_probe(None, None), Ok(None))).count();
        comm.recv(&mut [0u8], 1, 0).map(|_| failures)
    });
    assert_eq!(outcomes(2, probes), (failures, coverage));

    let awaits = with_a_sender(|comm| {
        let mut future = comm.nonblocking().recv([0u8], 1, 0).into_future();
        Ok((0..).take_while(|_| poll_once(&mut future).is_none()).count())
    });
    assert_eq!(outcomes(2, awaits).0, [0, 1, 100]);
}

#[test]
fn a_loop_that_gives_up_is_tried_with_every_count() {
    let (tries, coverage) = outcomes(
        2,
        with_a_sender(|comm| {
            let request = comm.nonblocking().recv([0u8], 1, 0);
            let tries = (0..10).take_while(|_| !request.test()).count();
            request.finish().map(|_| tries)
        }),
    );
    assert_eq!(
        (tries, coverage.runs, coverage.has_bounded_polls),
        (Vec::from_iter(0..=10), 11, false)
    );
}

#[test]
fn every_count_is_combined_with_the_races_that_follow_it() {
    let (seen, _) = outcomes(3, |comm| {
        if comm.rank() > 0 {
            return comm.send(&[0u8], 0, 0).and_then(|_| comm.send(&[0u8], 0, 1)).map(|_| (0, 0));
        }
        let requests = [1, 2].map(|peer| comm.nonblocking().recv([0u8], peer, 0));
        let tries = (0..6).take_while(|_| !requests[0].test()).count();
        let (first, _) = comm.recv_any(&mut [0u8], 1)?;
        comm.recv_any(&mut [0u8], 1)?;
        requests.into_iter().try_for_each(|it| it.finish().map(drop)).map(|()| (tries, first))
    });
    assert_eq!(seen, Vec::from_iter((0..=6).flat_map(|tries| [(tries, 1), (tries, 2)])));
}

#[test]
fn a_loop_that_communicates_between_its_polls_is_bounded_too() {
    let (steps, coverage) = outcomes(2, |comm| {
        let mut steps = 0;
        if comm.rank() == 0 {
            let stop = comm.nonblocking().recv([0u8], 1, 0);
            while !stop.test() {
                comm.send(&[1u8], 1, 0)?;
                steps += 1;
            }
            comm.send(&[0u8], 1, 0)?;
            return stop.finish().map(|_| steps);
        }
        (0..7).try_for_each(|_| comm.recv(&mut [0u8], 0, 0).map(drop))?;
        let stop = comm.nonblocking().send([0u8], 0, 0);
        while comm.recv_vec::<u8>(0, 0)? == [1] {}
        stop.finish().map(|_| steps)
    });
    // The stop can be sent as soon as the seventh step has been received.
    assert_eq!((steps, coverage.has_bounded_polls), (vec![7, 8, 9, 10, 107], true));
}

/// Rank 1 sends only after it has probed in vain `tries` times. Rank 2 sends at once.
fn sends_after_giving_up(tries: usize) -> impl Fn(Comm) -> Result<usize> + Sync {
    move |comm| {
        if comm.rank() == 0 {
            let (first, _) = comm.recv_any(&mut [0u8], 0)?;
            return comm.recv_any(&mut [0u8], 0).map(|_| first);
        }
        for _ in 0..if comm.rank() == 1 { tries } else { 0 } {
            comm.try_probe(None, None)?;
        }
        comm.send(&[0u8], 0, 0).map(|_| 0)
    }
}

#[test]
fn a_race_after_many_failed_polls_is_covered_or_else_an_error() {
    assert_eq!(outcomes(3, sends_after_giving_up(200)).0, [1, 2]);
    let found = explore_all(&World::cpu(3), 100, |world| world.run(sends_after_giving_up(1000)));
    assert_eq!(found.unwrap_err().incomplete, Some(Incomplete::LongRace));
}

#[test]
fn polls_that_nothing_can_satisfy_are_reported_as_a_deadlock() {
    // Each rank waits for the next in another way.
    let ring = |comm: Comm| {
        let next = (comm.rank() + 1) % 3;
        match comm.rank() {
            0 => block_on(async { comm.nonblocking().recv([0u8], next, 0).await.map(drop) })?,
            1 => {
                let request = comm.nonblocking().recv([0u8], next, 0);
                while !request.test() {}
                request.finish()?;
            }
            _ => while comm.try_probe(Some(next), None)?.is_none() {},
        }
        Ok(())
    };
    let found = explore_all(&World::cpu(3), 100, |world| world.run(ring)).unwrap_err();
    let report = found.error.to_string();
    assert_eq!(found.error.kind(), ErrorKind::Deadlock, "{report}");
    for line in [
        "deadlock in the cycle 0 -> 1 -> 2 -> 0",
        "rank 0: waiting for rank 1 in recv(",
        "rank 1: waiting for rank 2 in recv(",
        "rank 2: waiting for rank 0 in try_probe(",
    ] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn a_time_limit_passes_before_polls_are_taken_to_be_endless() {
    let await_each_other = |comm: Comm| {
        let comm = comm.with_time_limit(Duration::from_secs(1_000_000));
        Ok(block_on(comm.nonblocking().recv([0u8], 1 - comm.rank(), 0).into_future())?)
    };
    let found = explore_all(&World::cpu(2), 100, |world| world.run(await_each_other));
    assert_eq!(found.unwrap_err().error.kind(), ErrorKind::TimedOut);
}
