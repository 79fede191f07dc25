//! How many runs a search takes, in which order, and when it is an error.

use std::collections::BTreeSet;

use ruccl_inprocess::testing::{Fault, Incomplete, explore_all};
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, ReduceOp, Request, Result, World};

use super::outcomes;

fn collect(comm: Comm) -> Result<Vec<usize>> {
    match comm.rank() {
        0 => (1..comm.world_size()).map(|_| Ok(comm.recv_any(&mut [0u8], 0)?.0)).collect(),
        _ => comm.send(&[0u8], 0, 0).map(|_| Vec::new()),
    }
}

#[test]
fn five_senders_to_one_receiver_take_120_runs() {
    let (orders, coverage) = outcomes(6, collect);
    assert_eq!((orders.len(), coverage.runs, coverage.complete), (120, 120, true));
    assert_eq!(explore_all(&World::cpu(6), 120, |world| world.run(collect)), Ok(coverage));
}

#[test]
fn a_search_that_reaches_its_limit_is_an_error() {
    let cut_off =
        |limit| explore_all(&World::cpu(6), limit, |world| world.run(collect)).unwrap_err();
    for limit in [0, 1, 119] {
        assert_eq!(
            (cut_off(limit).incomplete, cut_off(limit).schedule),
            (Some(Incomplete::Limit), None)
        );
    }
    let error = Error::from(cut_off(7));
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert_eq!(
        error.to_string(),
        "`explore_all` cannot cover this test, so sample it with `explore`: \
         the search tried only some schedules, in 7 runs: there are more than its limit"
    );
}

/// Hands ten tasks to whichever workers ask, and returns the order in which they were heard.
fn farm(comm: Comm) -> Result<Vec<usize>> {
    let mut heard = Vec::new();
    if comm.rank() == 0 {
        for task in 0..10 + comm.world_size() - 1 {
            let (worker, _) = comm.recv_any(&mut [0u8], 0)?;
            comm.send(&[u8::from(task < 10)], worker, 0)?;
            heard.push(worker);
        }
    } else {
        let mut has_task = [1u8];
        while has_task == [1] {
            comm.send(&[0u8], 0, 0)?;
            comm.recv(&mut has_task, 0, 0)?;
        }
    }
    Ok(heard)
}

#[test]
fn a_search_that_is_cut_off_has_varied_its_early_and_its_late_choices() {
    let mut orders = Vec::new();
    let test = |world: &World| world.run(farm).map(|mut heard| orders.push(heard.swap_remove(0)));
    assert_eq!(
        explore_all(&World::cpu(5), 40, test).unwrap_err().incomplete,
        Some(Incomplete::Limit)
    );
    let heard_at =
        |runs: usize, at: usize| BTreeSet::from_iter(orders[..runs].iter().map(|it| it[at]));
    assert_eq!(heard_at(4, 0).len(), 4);
    assert_eq!(BTreeSet::from_iter(orders[..16].iter().map(|it| &it[..2])).len(), 16);
    assert_eq!(heard_at(40, 13).len(), 4);
}

#[test]
fn a_bug_in_one_schedule_of_eight_is_found_long_before_the_limit_and_replays() {
    for at in [0, 7] {
        let test = |world: &World| match world.run(collect)?[0][at] {
            5 => Err(Error::other("rank 5 is not expected there")),
            _ => Ok(()),
        };
        let found = explore_all(&World::cpu(9), 100, test).unwrap_err();
        assert_eq!(test(&World::cpu(9).with_schedule(&found.schedule.unwrap())), Err(found.error));
    }
}

#[test]
fn a_program_without_choices_takes_one_run() {
    let (_, coverage) = outcomes(4, |comm| {
        let (next, last) = ((comm.rank() + 1) % 4, (comm.rank() + 3) % 4);
        let pair = comm.split(comm.rank() / 2, 0)?;
        for _ in 0..5 {
            let sent = comm.nonblocking().send([0u8], next, 0);
            // Only one rank can be the sender.
            assert_eq!(comm.recv_any(&mut [0u8], 0)?.0, last);
            sent.finish()?;
            pair.spawn(|pair| pair.all_reduce(&mut [1u8; 5000], ReduceOp::Sum)).join()?;
        }
        Ok(())
    });
    assert_eq!(
        coverage.to_string(),
        "every schedule in 1 run, if ranks share nothing outside ruccl"
    );
}

/// Rank 2 can send to rank 0 only after its own receive from any.
fn late_sender(comm: Comm) -> Result<usize> {
    match comm.rank() {
        0 => [(); 2].map(|()| comm.recv_any(&mut [0u8], 0))[0].clone().map(|(sender, _)| sender),
        1 => comm.send(&[0u8], 0, 0).map(|_| 0),
        2 => comm.recv_any(&mut [0u8], 0).and_then(|_| comm.send(&[0u8], 0, 0)).map(|_| 0),
        _ => comm.send(&[0u8], 2, 0).map(|_| 0),
    }
}

#[test]
fn a_sender_that_becomes_possible_only_after_another_match_is_found_and_replays() {
    let trusts_rank_1 = |world: &World| {
        world.run(|comm| comm.barrier())?;
        let first = world.run(late_sender)?[0];
        if first == 1 { Ok(()) } else { Err(Error::other(format!("rank {first} came first"))) }
    };
    let found = explore_all(&World::cpu(4), 100, trusts_rank_1).unwrap_err();
    let schedule = found.schedule.clone().unwrap();
    assert_eq!(
        found.to_string(),
        format!("failed in a world `.with_schedule({schedule:?})`: rank 2 came first")
    );
    assert!(schedule.len() < 12, "{schedule}");
    let replay = World::cpu(4).with_schedule(&schedule);
    (0..3).for_each(|_| assert_eq!(trusts_rank_1(&replay).as_ref(), Err(&found.error)));
    let garbled = World::cpu(1).with_schedule("0:x").run(|comm| comm.barrier());
    assert_eq!(garbled.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn deadlocks_lost_ranks_and_time_limits_are_still_found() {
    let kind = |program: fn(Comm) -> Result<()>| {
        let world = World::cpu(2).with_strict_checks();
        explore_all(&world, 100, |world| world.run(program)).unwrap_err().error.kind()
    };
    assert_eq!(kind(|comm| comm.recv_any(&mut [0u8], 0).map(drop)), ErrorKind::Deadlock);
    let polls_for_one_that_left = |comm: Comm| {
        let request = (comm.rank() == 0).then(|| comm.nonblocking().barrier());
        while request.as_ref().is_some_and(|it| !it.test()) {}
        request.map_or(Ok(()), Request::finish)
    };
    assert_eq!(kind(polls_for_one_that_left), ErrorKind::RankLost);
    let probes_for_ever = |comm: Comm| loop {
        comm.try_probe(None, None)?;
    };
    assert_eq!(kind(probes_for_ever), ErrorKind::TimedOut);
}

#[test]
fn ranks_that_communicate_until_another_stops_them_do_not_keep_a_run_from_ending() {
    let pings_until_stopped = |comm: Comm| match comm.rank() {
        0 => {
            while comm.recv_any(&mut [0u8], 0)?.0 == 1 {
                comm.send(&[1u8], 1, 0)?;
            }
            comm.recv(&mut [0u8], 1, 0)?;
            comm.send(&[0u8], 1, 0)
        }
        1 => loop {
            let sent = comm.send(&[0u8], 0, 0)?;
            if comm.recv_vec::<u8>(0, 0)? == [0] {
                break Ok(sent);
            }
        },
        // The explorer puts a cancel after every match.
        _ => {
            comm.nonblocking().recv([0u8], 0, 0).cancel();
            comm.send(&[0u8], 0, 0)
        }
    };
    let found = explore_all(&World::cpu(3), 3, |world| world.run(pings_until_stopped));
    assert_eq!(found.unwrap_err().incomplete, Some(Incomplete::Limit));
}

#[test]
fn a_test_that_outlives_a_failure_is_incomplete() {
    let faulty = World::cpu(2).with_fault(Fault::BeforeCall { rank: 0, number: 1 });
    let found = explore_all(&faulty, 100, |world| world.run_each(|comm| comm.barrier()));
    assert_eq!(found.unwrap_err().incomplete, Some(Incomplete::FatalError));

    // No explored run gives rank 0 an error, but its probe would fail if it came later.
    let probes_one_that_fails = |comm: Comm| match comm.rank() {
        0 => comm.try_probe(Some(1), Some(0)).map(drop),
        _ => comm.try_probe(Some(0), Some(0)).and(Err(Error::other("rank 1 gives up"))),
    };
    let found = explore_all(&World::cpu(2), 100, |world| world.run_each(probes_one_that_fails));
    assert_eq!(found.unwrap_err().incomplete, Some(Incomplete::FatalError));
}

#[test]
fn a_test_that_depends_on_earlier_runs_is_incomplete() {
    let mut ranks = [4, 3].into_iter().cycle();
    let fickle = |world: &World| {
        let size = ranks.next().unwrap();
        world.run(|comm| collect(comm.split(usize::from(comm.rank() >= size), 0)?))
    };
    let found = explore_all(&World::cpu(4), 100, fickle).unwrap_err();
    assert_eq!(found.incomplete, Some(Incomplete::Unrepeatable));
}
