//! In a seeded world one rank runs at a time, and the seed decides every choice.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ruccl_inprocess::testing::explore;
use ruccl_inprocess::{Communicator, Error, ErrorKind, ReduceOp, Result, World};

/// A server that assumes that no worker gets two updates in before another's first. Returns the
/// order in which they came.
fn parameter_server(world: &World) -> Result<Vec<usize>> {
    let heard = world.run(|comm| {
        if comm.rank() > 0 {
            return (0..2u8)
                .try_for_each(|round| comm.send(&[round], 0, 0).map(drop))
                .map(|()| vec![]);
        }
        let mut heard = Vec::new();
        for _ in 0..6 {
            heard.push(comm.recv_any(&mut [0u8], 0)?.0);
        }
        match heard[..] {
            [3, 3, ..] => Err(Error::other(format!("an update was overwritten in {heard:?}"))),
            _ => Ok(heard),
        }
    });
    Ok(heard?.remove(0))
}

#[test]
fn an_order_dependent_bug_is_found_within_100_seeds_and_replays_100_times_of_100() {
    let world = World::cpu(4);
    let found = explore(&world, 0..100, parameter_server).unwrap_err();
    let seed = found.seed.unwrap();
    assert!(seed > 0, "some schedules hide it");
    assert!(found.to_string().starts_with(&format!("failed in a world `.with_seed({seed})`")));
    for _ in 0..100 {
        assert_eq!(parameter_server(&world.clone().with_seed(seed)).as_ref(), Err(&found.error));
    }
}

#[test]
fn a_panic_is_reported_with_its_seed_and_a_sound_program_passes() {
    let world = World::cpu(2);
    let found = explore(&world, 5.., |world| world.run::<()>(|_| panic!("boom"))).unwrap_err();
    assert_eq!(found.to_string(), "failed in a world `.with_seed(5)`: panicked: boom");
    assert_eq!(explore(&world, 0..20, |world| world.run(|comm| comm.barrier())), Ok(()));
}

/// The different things that `observe` sees under many seeds, each of which must repeat itself.
fn outcomes<T: Eq + std::hash::Hash + std::fmt::Debug>(
    ranks: usize,
    observe: impl Fn(&World) -> T,
) -> HashSet<T> {
    let twice = |seed| {
        let world = World::cpu(ranks).with_seed(seed);
        let outcome = observe(&world);
        assert_eq!(observe(&world), outcome, "seed {seed}");
        outcome
    };
    (0..100).map(twice).collect()
}

#[test]
fn ranks_leave_a_barrier_in_every_order() {
    let orders = outcomes(3, |world| {
        let order = Mutex::new(Vec::new());
        world.run(|comm| comm.barrier().map(|_| order.lock().unwrap().push(comm.rank()))).unwrap();
        order.into_inner().unwrap()
    });
    assert_eq!(orders.len(), 6);
}

#[test]
fn a_receive_from_any_may_take_a_sender_that_came_later() {
    let senders = outcomes(3, |world| {
        let heard = world.run(|comm| {
            let rank = comm.rank();
            // The barriers make rank 1 post first, and both post before rank 0 looks.
            let post = |turn| (rank == turn).then(|| comm.nonblocking().send([0u8], 0, 0));
            let _first = post(1);
            comm.barrier()?;
            let _second = post(2);
            comm.barrier()?;
            (0..if rank == 0 { 2 } else { 0 })
                .map(|_| Ok(comm.recv_any(&mut [0u8], 0)?.0))
                .collect()
        });
        heard.map(|mut heard: Vec<Vec<usize>>| heard.remove(0)).unwrap()
    });
    assert_eq!(senders, HashSet::from([vec![1, 2], vec![2, 1]]));
}

#[test]
fn the_seed_decides_when_a_test_first_succeeds_and_it_then_stays_true() {
    let polls = outcomes(1, |world| {
        world
            .run(|comm| {
                let request = comm.nonblocking().all_reduce(vec![1u8; 1 << 18], ReduceOp::Sum);
                let polls = (0..).take_while(|_| !request.test()).count();
                assert!((0..8).all(|_| request.test()));
                request.finish().map(|_| polls)
            })
            .unwrap()
    });
    assert!([0, 1, 2, 3].iter().all(|&count| polls.contains(&vec![count])), "{polls:?}");
}

#[test]
fn only_one_rank_runs_at_a_time() {
    let running = AtomicUsize::new(0);
    let result = World::cpu(20).with_seed(1).run(|comm| {
        for _ in 0..10 {
            assert_eq!(running.fetch_add(1, Ordering::SeqCst), 0);
            thread::yield_now();
            running.fetch_sub(1, Ordering::SeqCst);
            comm.all_reduce(&mut [1u8; 5000], ReduceOp::Sum)?;
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn a_deadlock_is_reported_under_every_seed() {
    let errors = outcomes(3, |world| {
        let error = world.run(|comm| comm.send(&[0u8], (comm.rank() + 1) % 3, 0)).unwrap_err();
        (error.kind(), error.ranks().to_vec())
    });
    assert_eq!(errors, HashSet::from([(ErrorKind::Deadlock, vec![0, 1, 2])]));
}

#[test]
fn threads_that_cannot_be_scheduled_are_refused() {
    let world = World::cpu(2).with_seed(0);
    assert_eq!(world.handles().unwrap_err().kind(), ErrorKind::Unsupported);
    let error = world.run(|comm| {
        let fork = comm.fork();
        let thread = thread::spawn(move || fork.barrier());
        comm.barrier().and(thread.join().unwrap())
    });
    let error = error.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("fork"));
}
