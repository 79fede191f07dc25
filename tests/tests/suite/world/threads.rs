//! Ranks with more than one thread.

use std::sync::Barrier;
use std::thread;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{dawdle, report, shared_error};

#[test]
fn a_rank_with_a_running_fork_is_not_stuck() {
    let received = World::cpu(2).run(|comm| {
        let (peer, fork) = (1 - comm.rank(), comm.fork());
        let sender = thread::spawn(move || {
            dawdle();
            fork.send(&[peer as u8], peer, 0)
        });
        let received = comm.recv_vec::<u8>(peer, 0);
        sender.join().unwrap().and(received)
    });
    assert_eq!(received.unwrap(), [[0], [1]]);
}

#[test]
fn a_deadlock_is_found_once_every_fork_waits_or_is_dropped() {
    let error = shared_error(2, |comm| {
        let (peer, waiting, idle) = (1 - comm.rank(), comm.fork(), comm.fork());
        thread::scope(|scope| {
            scope.spawn(move || waiting.recv(&mut [0u8], peer, 1).unwrap_err());
            scope.spawn(move || {
                dawdle();
                drop(idle);
            });
            comm.recv(&mut [0u8], peer, 0)
        })
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
    assert_eq!(error.to_string().matches("waiting for").count(), 4, "{error}");
}

#[test]
fn a_second_thread_without_a_fork_is_hinted_at() {
    let found = Barrier::new(2);
    let error = shared_error(1, |comm| {
        thread::scope(|scope| {
            scope.spawn(|| {
                found.wait();
                comm.send(&[1u8], 0, 0)
            });
            comm.recv(&mut [0u8], 0, 0).inspect_err(|_| _ = found.wait())
        })
    });
    assert_snapshot!(report(&error), @"
    Deadlock [0]
    deadlock in the cycle 0 -> 0
      rank 0: waiting for rank 0 in recv(1 x u8, from 0, tag 0) at SITE
      hint: nobody sends; if another thread of a rank is meant to, give it a handle from `fork`
    ");
}

/// Two threads of rank 0 call `barrier` at once. One is refused, and rank 1 then meets the other.
fn collide(second_handle: fn(&Comm) -> Comm) -> String {
    let [first, peer] = World::cpu(2).handles().unwrap().try_into().unwrap();
    let (results, finished) = std::sync::mpsc::channel();
    for handle in [second_handle(&first), first] {
        let results = results.clone();
        thread::spawn(move || results.send(handle.barrier()));
    }
    let refusal = finished.recv().unwrap().unwrap_err();
    peer.barrier().unwrap();
    finished.recv().unwrap().unwrap();
    report(&refusal)
}

#[test]
fn two_threads_in_collectives_of_one_group_are_refused() {
    assert_snapshot!(collide(Comm::fork), @"
    ConcurrentUse [0]
    rank 0, barrier() at SITE: another thread of this rank is in a collective of the same group, so their order is undefined; give each thread a group of its own with `split`
    ");
    assert!(collide(Comm::clone).starts_with("ConcurrentUse [0]"));
}

#[test]
fn forks_run_collectives_at_once_in_groups_of_their_own() {
    fn count(comm: &Comm, step: u32) -> Result<u32> {
        (0..200).try_fold(0, |total, _| {
            let mut sum = [step];
            comm.all_reduce(&mut sum, Sum).map(|_| total + sum[0])
        })
    }
    let totals = World::cpu(3).run(|comm| {
        let side = comm.split(0, 0)?.fork();
        let other = thread::spawn(move || count(&side, 2));
        Ok([count(&comm, 1)?, other.join().unwrap()?])
    });
    assert_eq!(totals.unwrap(), [[600, 1200]; 3]);
}
