//! Ranks that panic, fail, return early or drop their handles.

use std::sync::{Barrier, Mutex};
use std::thread;

use insta::assert_snapshot;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Result, World};

use super::{own_error, panic_message, report, the_same};

/// What `ranks` were told by a barrier that `absent` ended before, and what `run` made of it.
fn told_when<T>(
    (absent, ranks): (usize, usize),
    end: impl Fn() -> Result<()> + Sync,
    run: impl FnOnce(&dyn Fn() -> Result<Vec<()>>) -> T,
) -> (String, T) {
    let told = Mutex::new(Vec::new());
    let outcome = run(&|| {
        World::cpu(ranks).run(|comm| {
            if comm.rank() == absent {
                return end();
            }
            comm.barrier().map(drop).inspect_err(|error| told.lock().unwrap().push(error.clone()))
        })
    });
    let told = told.into_inner().unwrap();
    assert_eq!(told.len(), ranks - 1);
    (report(&the_same(told)), outcome)
}

const PLACES: [(usize, usize); 4] = [(0, 3), (1, 3), (2, 3), (11, 20)];

#[test]
fn peers_hear_of_a_panic_and_it_resumes_in_the_caller() {
    for place @ (rank, _) in PLACES {
        let (told, message) = told_when(place, || panic!("out of data"), |run| panic_message(run));
        let expected = format!(
            "RankLost [{rank}]
rank {rank} panicked: out of data
  awaited in barrier() at SITE, call 1 of the world"
        );
        assert_eq!((told, &*message), (expected, "out of data"));
    }
}

#[test]
fn peers_hear_of_an_error_and_the_caller_gets_the_original() {
    for place @ (rank, _) in PLACES {
        let (told, result) = told_when(place, || Err(Error::other("no disk")), |run| run());
        let expected = format!(
            "RankLost [{rank}]
rank {rank} failed: no disk
  awaited in barrier() at SITE, call 1 of the world"
        );
        assert_eq!((told, result), (expected, Err(own_error(rank, "no disk"))));
    }
}

#[test]
fn peers_and_the_caller_hear_of_an_early_return() {
    for place @ (rank, _) in PLACES {
        let (told, result) = told_when(place, || Ok(()), |run| run());
        assert!(told.starts_with(&format!("RankLost [{rank}]\nrank {rank} never arrived\n")));
        assert!(told.contains(&format!("\n  rank {rank}: returned")), "{told}");
        assert_eq!(report(&result.unwrap_err()), told);
    }
}

#[test]
fn an_extra_call_lists_the_ranks_ahead_and_the_ranks_behind() {
    let errors = (0..10).map(|_| {
        let result = World::cpu(32).run(|comm| {
            let calls = if matches!(comm.rank(), 12 | 13) { 3 } else { 2 };
            (0..calls).try_for_each(|_| comm.barrier().map(drop))
        });
        result.unwrap_err()
    });
    let error = the_same(errors);
    assert!(error.ranks().iter().copied().eq((0..12).chain(14..32)));
    assert_snapshot!(report(&error).split_once('\n').unwrap().1, @"
    ranks 0-11, 14-31 never arrived
      ranks 0-11, 14-31: returned
      ranks 12-13: waiting for ranks 0-11, 14-31 in barrier() at SITE, call 3 of the world
    ");
}

#[test]
fn nobody_waits_for_a_slow_rank_to_hear_of_a_crash() {
    let heard = Barrier::new(2);
    let results = World::cpu(3).run_each(|comm| match comm.rank() {
        0 => Err(Error::other("no disk")),
        1 => comm.barrier().inspect_err(|_| _ = heard.wait()),
        _ => {
            heard.wait();
            comm.barrier()
        }
    });
    let error = the_same(results.unwrap().into_iter().skip(1).map(Result::unwrap_err));
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[0][..]));
}

#[test]
fn the_first_cause_reaches_ranks_that_share_no_group_with_it() {
    let results = World::cpu(3).run_each(|comm| {
        let rank = comm.rank();
        let (front, back) = (comm.split(rank / 2, 0)?, comm.split(rank.min(1), 0)?);
        match rank {
            0 => Err(Error::other("no disk")),
            1 => front.recv(&mut [0u8], 0, 4),
            _ => back.barrier(),
        }
    });
    let error = the_same(results.unwrap().into_iter().skip(1).map(Result::unwrap_err));
    assert_snapshot!(report(&error), @"
    RankLost [0]
    rank 0 failed: no disk
      awaited by rank 1 in recv(1 x u8, from 0, tag 4) at SITE, in the group of ranks 0-1
    ");
}

#[test]
fn a_rank_that_nobody_waits_for_may_leave() {
    let results = World::cpu(3).run_each(|comm| match comm.rank() {
        0 => Err(Error::other("no disk")),
        1 => comm.send(&[5u8], 2, 0).map(|_| 0),
        _ => comm.recv_any(&mut [0u8], 0).map(|(sender, _)| sender),
    });
    assert_eq!(results.unwrap()[1..], [Ok(0), Ok(1)]);
}

#[test]
fn a_receive_from_any_rank_fails_once_all_have_left() {
    let result = World::cpu(3).run(|comm| match comm.rank() {
        0 => comm.recv_any(&mut [0u8], 0).map(drop),
        _ => Ok(()),
    });
    assert_snapshot!(report(&result.unwrap_err()), @"
    RankLost [1, 2]
    ranks 1-2 never arrived
      rank 0: waiting for any of ranks 1-2 in recv(1 x u8, from any, tag 0) at SITE
      ranks 1-2: returned
    ");
}

fn two_handles() -> [Comm; 2] {
    World::cpu(2).handles().unwrap().try_into().unwrap()
}

#[test]
fn a_rank_is_gone_once_its_last_handle_is_dropped() {
    let [first, second] = two_handles();
    let clone = second.clone();
    drop(second);
    let peer = thread::spawn(move || clone.barrier());
    first.barrier().unwrap();
    peer.join().unwrap().unwrap();
    assert_snapshot!(report(&first.barrier().unwrap_err()), @"
    RankLost [1]
    rank 1 never arrived
      rank 0: waiting for rank 1 in barrier() at SITE, call 2 of the world
      rank 1: dropped its handle
    ");
}

#[test]
fn a_handle_that_is_dropped_by_a_panic_says_so() {
    let [first, second] = two_handles();
    let peer = thread::spawn(move || assert_eq!(second.rank(), 0));
    assert_snapshot!(report(&first.barrier().unwrap_err()), @"
    RankLost [1]
    rank 1 panicked
      awaited in barrier() at SITE, call 1 of the world
    ");
    peer.join().unwrap_err();
}

#[test]
fn a_rank_that_drops_its_handle_and_runs_on_does_not_hang_its_peers() {
    let heard = Barrier::new(2);
    let result = World::cpu(2).run(|comm| {
        let result = if comm.rank() == 0 { comm.barrier().map(drop) } else { Ok(()) };
        drop(comm);
        heard.wait();
        result
    });
    assert!(report(&result.unwrap_err()).ends_with("rank 1: dropped its handle"));
}

#[test]
fn a_rank_is_gone_when_it_returns_whatever_becomes_of_its_handle() {
    let result = World::cpu(2).run(|comm| match comm.rank() {
        0 => comm.barrier().map(|_| None),
        _ => Ok(Some(comm)),
    });
    assert!(report(&result.unwrap_err()).ends_with("rank 1: returned"));

    let escaped = World::cpu(1).run(Ok).unwrap().remove(0);
    assert_snapshot!(report(&escaped.barrier().unwrap_err()), @"
    RankLost [0]
    rank 0 has returned, so its handles cannot be used
    ");
}
