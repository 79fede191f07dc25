//! `explore_all` runs a program once for each way in which timing can change it.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use ruccl_inprocess::testing::{Coverage, Fault, explore_all};
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, ReduceOp, Request, Result, World};

/// What rank 0 returns under each schedule.
fn outcomes<T: Ord + Send>(
    ranks: usize,
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> (BTreeSet<T>, Coverage) {
    let mut seen = BTreeSet::new();
    let test = |world: &World| Ok(seen.insert(world.run(&program)?.swap_remove(0)));
    let coverage = explore_all(&World::cpu(ranks), 1000, test).unwrap();
    (seen, coverage)
}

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
    let cut_short = explore_all(&World::cpu(6), 7, |world| world.run(collect)).unwrap();
    assert_eq!(cut_short.to_string(), "only some schedules, in 7 runs");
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
fn a_loop_of_tests_is_tried_both_ways_and_ends() {
    let (gave_up, coverage) = outcomes(2, |comm| {
        let request = comm.nonblocking().barrier();
        let gave_up = comm.rank() == 0 && !(0..10).any(|_| request.test());
        while !request.test() {}
        request.finish().map(|()| gave_up)
    });
    assert_eq!((Vec::from_iter(gave_up), coverage.complete), (vec![false, true], true));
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
fn coverage_is_not_complete_where_failures_or_outside_state_play_a_part() {
    let faulty = World::cpu(2).with_fault(Fault::BeforeCall { rank: 0, number: 1 });
    assert!(
        !explore_all(&faulty, 100, |world| world.run_each(|comm| comm.barrier())).unwrap().complete
    );
    let mut ranks = [4, 3].into_iter().cycle();
    let fickle = |world: &World| {
        let size = ranks.next().unwrap();
        world.run(|comm| collect(comm.split(usize::from(comm.rank() >= size), 0)?))
    };
    assert!(!explore_all(&World::cpu(4), 100, fickle).unwrap().complete);
}

type Peer = Option<usize>;

#[derive(Clone, Debug)]
enum Step {
    Send(usize, u32),
    StartSend(usize, u32),
    Recv(Peer, Option<u32>),
    StartRecv(Peer, Option<u32>),
    /// Receives what a probe finds.
    Probe(Peer),
    TryProbe(Peer),
    /// These two take the oldest request.
    Test,
    Cancel,
    WaitAny,
    /// Sends on a thread of its own.
    Spawn(usize, u32),
    /// Makes the step only if the last thing that the rank saw was odd.
    IfOdd(Box<Step>),
}

/// A few messages, each with both of its halves, among polls and cancels. It may well deadlock.
fn random_program(seed: u64) -> Vec<Vec<Step>> {
    let rng = &mut Rng::with_seed(seed);
    let ranks = rng.usize(2..=4);
    let mut steps = vec![Vec::new(); ranks];
    for _ in 0..rng.usize(2..=4) {
        let (to, tag) = (rng.usize(..ranks).min(rng.usize(..ranks)), rng.u32(..4) / 3);
        let from = (to + rng.usize(1..ranks)) % ranks;
        let (peer, wanted) = ((rng.u8(..3) == 0).then_some(from), rng.bool().then_some(tag));
        let sends = [
            Step::Send(to, tag),
            Step::StartSend(to, tag),
            Step::StartSend(to, tag),
            Step::Spawn(to, tag),
        ];
        let recvs = [
            Step::Recv(peer, wanted),
            Step::StartRecv(peer, wanted),
            Step::StartRecv(peer, wanted),
            Step::Probe(peer),
        ];
        steps[from].extend(rng.choice(sends));
        steps[to].extend(rng.choice(recvs));
        let extra =
            rng.choice([Step::Test, Step::Cancel, Step::WaitAny, Step::TryProbe(peer)]).unwrap();
        let extra = if rng.u8(..4) == 0 { Step::IfOdd(Box::new(extra)) } else { extra };
        steps[[from, to][rng.usize(..2)]].extend(rng.bool().then_some(extra));
    }
    steps
}

/// Makes `steps`, and returns all that timing could have changed.
fn observe(comm: Comm, steps: &[Step]) -> Result<Vec<usize>> {
    let (mut seen, mut sends, mut recvs, mut threads) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let alone = comm.split(comm.rank(), 0)?;
    for (index, mut step) in steps.iter().enumerate() {
        if let Step::IfOdd(inner) = step {
            step = if seen.last().is_some_and(|last| last % 2 == 1) { inner } else { continue };
        }
        // A call between two polls keeps them from counting as a loop.
        alone.barrier()?;
        let (value, mut got) = ([(comm.rank() * 16 + index) as u8], [0u8]);
        match *step {
            Step::Send(to, tag) => drop(comm.send(&value, to, tag)?),
            Step::StartSend(to, tag) => sends.push(comm.nonblocking().send(value, to, tag)),
            Step::Spawn(to, tag) => {
                threads.push(comm.spawn(move |comm| comm.send(&value, to, tag)))
            }
            Step::Recv(peer, tag) => {
                seen.push(comm.recv_up_to(&mut got, peer, tag).map(|_| got[0].into())?)
            }
            Step::StartRecv(peer, tag) => recvs.push(comm.nonblocking().recv_up_to(got, peer, tag)),
            Step::Probe(peer) => {
                let status = comm.probe(peer, None)?;
                seen.push(comm.recv_vec::<u8>(status.sender, status.tag)?[0].into());
            }
            Step::TryProbe(peer) => {
                seen.push(comm.try_probe(peer, None)?.map_or(0, |it| it.sender + 1))
            }
            Step::Test => seen.extend(
                recvs
                    .first()
                    .map(Request::test)
                    .or(sends.first().map(Request::test))
                    .map(usize::from),
            ),
            Step::Cancel => seen.extend(
                recvs
                    .first()
                    .map(Request::cancel)
                    .or(sends.first().map(Request::cancel))
                    .map(usize::from),
            ),
            Step::WaitAny if recvs.is_empty() => seen.extend(Request::wait_any(&sends).ok()),
            _ => seen.extend(Request::wait_any(&recvs).ok()),
        }
    }
    // Whatever is unmatched once all have got here is withdrawn.
    comm.barrier()?;
    sends.iter().for_each(|send| seen.push(send.cancel().into()));
    for recv in recvs {
        recv.cancel();
        seen.push(recv.finish().map_or(usize::MAX, |(value, _)| value[0].into()));
    }
    threads.into_iter().try_for_each(|thread| thread.join().map(drop))?;
    comm.barrier().map(|_| seen)
}

fn compare_with_seeds(programs: Range<u64>, seeds: u64) {
    let mut varied = 0;
    for number in programs.clone() {
        let steps = random_program(number);
        let outcome =
            |world: &World| world.run(|comm| observe(comm.clone(), &steps[comm.rank()])).ok();
        let (world, mut explored) = (World::cpu(steps.len()), BTreeSet::new());
        let coverage =
            explore_all(&world, 20_000, |world| Ok(explored.insert(outcome(world)))).unwrap();
        assert!(coverage.complete || explored.contains(&None), "program {number}: {coverage}");
        for seed in 0..seeds {
            let found = outcome(&world.clone().with_seed(seed));
            assert!(
                explored.contains(&found),
                "program {number}, seed {seed}: {found:?} of {steps:?} is not in {explored:?}"
            );
        }
        varied += usize::from(explored.len() > 2);
    }
    assert!(varied > programs.count() / 4, "only {varied} programs had many outcomes");
}

#[test]
fn it_finds_every_outcome_that_a_seed_finds_in_random_programs() {
    compare_with_seeds(0..40, 40);
}

#[test]
#[ignore = "takes a minute"]
fn it_finds_every_outcome_that_a_seed_finds_in_many_random_programs() {
    compare_with_seeds(40..400, 60);
}
