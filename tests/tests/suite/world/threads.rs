//! Ranks with more than one thread.

use std::sync::Barrier;
use std::thread;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Request, Result, World};

use super::{always_passes, certain_error, dawdle, panic_message, report, shared_error};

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
      hint: every rank here receives, and only a thread from `spawn` or `fork` could send meanwhile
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

#[test]
fn a_request_that_outlives_its_fork_hides_no_deadlock() {
    let error = shared_error(2, |comm| {
        let fork = comm.fork();
        let _request = thread::spawn(move || fork.nonblocking().barrier()).join().unwrap();
        comm.recv(&mut [0u8], 1 - comm.rank(), 0)
    });
    assert_eq!(error.kind(), ErrorKind::Deadlock);
}

#[test]
fn a_clone_on_a_second_thread_is_named_as_the_mistake() {
    let error = shared_error(2, |comm| {
        let twin = comm.split(0, 0)?;
        match comm.rank() {
            0 => thread::spawn(move || twin.barrier()).join().unwrap(),
            _ => comm.barrier(),
        }
    });
    let hint = "hint: a second thread used a handle or request of rank 0, and ruccl takes the two for one; \
                start it with `spawn`, or give it a handle from `fork`";
    assert!(report(&error).ends_with(hint), "{error}");
}

#[test]
fn a_listener_beside_a_worker_is_no_deadlock() {
    always_passes(World::cpu(3).with_strict_checks(), |comm| {
        // A handle that the thread captures is its own too.
        let (side, next) = (comm.split(0, 0)?, (comm.rank() + 1) % 3);
        let captured = side.clone();
        let listener = comm.spawn(move |_| {
            (0..2).map(|_| captured.recv_any_vec::<u8>(0)).collect::<Result<Vec<_>>>()
        });
        for round in 0..2u8 {
            comm.barrier()?;
            side.send(&[round], next, 0)?;
        }
        let last = (next + 1) % 3;
        assert_eq!(listener.join()?, [(last, vec![0]), (last, vec![1])]);
        Ok(())
    });
}

#[test]
fn joining_a_thread_that_is_stuck_is_a_deadlock() {
    let error = certain_error(World::cpu(2), |comm| {
        comm.spawn(|comm| comm.recv(&mut [0u8], 1 - comm.rank(), 0)).join()
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
    assert!(report(&error).contains("rank 0: waiting for rank 1 in recv"), "{error}");
}

#[test]
fn the_panic_of_a_thread_is_a_lost_rank_and_resumes_joined_or_not() {
    for joins in [true, false] {
        let told = std::sync::Mutex::new(None);
        let run = || {
            World::cpu(2).run(|comm| {
                if comm.rank() == 1 {
                    let waiter = comm.spawn(|comm| comm.recv(&mut [0u8], 0, 0));
                    return waiter
                        .join()
                        .map(drop)
                        .inspect_err(|it| *told.lock().unwrap() = Some(it.clone()));
                }
                let thread = comm.spawn::<()>(|_| panic!("out of data"));
                if joins { thread.join() } else { Ok(()) }
            })
        };
        assert_eq!(panic_message(run), "out of data");
        let told = report(&told.into_inner().unwrap().unwrap());
        assert!(told.starts_with("RankLost [0]\nrank 0 panicked: out of data"), "{told}");
    }
}

#[test]
fn a_rank_waits_for_a_thread_that_it_never_joined_and_fails_with_its_error() {
    let error = certain_error(World::cpu(2), |comm| {
        comm.spawn(|comm| {
            comm.barrier()?;
            if comm.rank() == 1 { Err(Error::other("no disk")) } else { Ok(()) }
        });
        Ok(())
    });
    assert_eq!(error.to_string(), "rank 1 never joined a thread that failed: no disk");
}

#[test]
fn the_error_of_a_thread_is_not_taken_for_a_deadlock() {
    let error = certain_error(World::cpu(2), |comm| {
        let saver = comm.split(0, 0)?.spawn(|side| match side.rank() {
            0 => Err(Error::other("no disk")),
            _ => side.barrier(),
        });
        if comm.rank() == 0 {
            comm.barrier()?;
        }
        saver.join()
    });
    assert!(
        report(&error).starts_with("RankLost [0]\nrank 0 failed on a thread: no disk"),
        "{error}"
    );
}

#[test]
fn a_seed_schedules_spawned_threads() {
    let order = |seed| {
        let orders = World::cpu(1).with_seed(seed).run(|comm| {
            let senders = [1u8, 2].map(|value| comm.spawn(move |comm| comm.send(&[value], 0, 0)));
            let first = comm.recv_vec::<u8>(0, 0)?;
            comm.recv_vec::<u8>(0, 0)?;
            senders.into_iter().try_for_each(|sender| sender.join().map(drop))?;
            Ok(first[0])
        });
        orders.unwrap()[0]
    };
    let orders = Vec::from_iter((0..30).map(order));
    assert!(orders.contains(&1) && orders.contains(&2));
    assert!((0..30).map(order).eq(orders));
}

#[test]
fn a_rank_may_drop_its_handle_and_then_join() {
    always_passes(World::cpu(2), |comm| {
        let thread =
            comm.split(0, 0)?.spawn(|comm| (0..9).try_for_each(|_| comm.barrier().map(drop)));
        comm.barrier()?;
        drop(comm);
        thread.join()
    });
}

#[test]
fn a_request_that_one_thread_waits_for_does_not_block_another() {
    let program = |comm: Comm| {
        if comm.rank() == 1 {
            comm.recv(&mut 0u8, 0, 1)?;
            return comm.send(&7u8, 0, 0).map(drop);
        }
        let (requests, fork) = ([comm.nonblocking().recv(0u8, 1, 0)], comm.fork());
        thread::scope(|scope| {
            let requests = &requests;
            scope.spawn(move || {
                dawdle();
                assert!(!requests[0].test());
                fork.send(&0u8, 1, 1).unwrap();
            });
            Request::wait_any(requests)
        })?;
        let [request] = requests;
        request.finish().map(|value| assert_eq!(value, 7))
    };
    World::cpu(2).run(program).unwrap();
}

#[test]
fn a_group_that_a_spawned_thread_made_outlives_the_first_handle() {
    for drops_first in [true, false] {
        let make = |comm: Comm| {
            let thread = comm.spawn(|comm| comm.split(0, 0).inspect(|it| drop(it.barrier())));
            let kept = (!drops_first).then_some(comm);
            thread.join().inspect(|_| drop(kept))
        };
        always_passes(World::cpu(2), |comm| make(comm)?.barrier().map(drop));
        // The rank is still one thread, so its deadlocks are found.
        let error = certain_error(World::cpu(2), |comm| {
            let group = make(comm)?;
            group.recv(&mut [0u8], 1 - group.rank(), 0)
        });
        assert_eq!(error.kind(), ErrorKind::Deadlock);
    }
}

#[test]
fn a_deadlock_is_found_while_the_first_thread_joins_and_another_has_left_it_a_group() {
    let result = World::cpu(2).run(|comm| {
        let maker = comm.split(0, 0)?.spawn(|comm| (dawdle(), comm.split(0, 0)).1);
        let stuck = comm.spawn(|comm| comm.recv(&mut [0u8], 1 - comm.rank(), 0));
        drop(comm);
        stuck.join().and(maker.join()).map(drop)
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Deadlock);
}
