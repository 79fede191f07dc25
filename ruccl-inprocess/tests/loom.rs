//! The real rendezvous, in every interleaving that loom can reach within two preemptions.
//! `.ci/loom` runs these.
//!
//! Loom reports a rank that is never woken, and a slot or meeting that is used without the ordering
//! that protects it. It does not watch the ranks' own buffers, so the tests check their values.

#![cfg(ruccl_loom)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use loom::thread::{Builder, JoinHandle};
use ruccl_inprocess::ErrorKind::{Aborted, Cancelled, Deadlock, Mismatch, RankLost};
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Request, Result, World};

fn spawn(body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    // Loom's own stacks are too small to build a plan on.
    Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

fn explore(world: World, program: fn(Comm)) {
    explore_within(2, world, program);
}

/// Runs `program` on every rank. `LOOM_MAX_PREEMPTIONS` raises the bound, for a deeper search.
fn explore_within(preemptions: usize, world: World, program: fn(Comm)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(move || {
        let world = world.clone();
        spawn(move || {
            let mut handles = world.handles().unwrap();
            let last = handles.pop().unwrap();
            handles.into_iter().for_each(|comm| drop(spawn(move || program(comm))));
            program(last);
        });
    });
}

/// Under loom, the smallest group that counts its arrivals.
fn large_group() -> World {
    World::cpu(3)
}

/// Two ranks that share out every element as an item of its own.
fn sharing_pair() -> World {
    World::cpu(2).with_window_bytes(1)
}

fn add_up(comm: &Comm, value: u8) -> Result<()> {
    let mut values = [value; 2];
    comm.all_reduce(&mut values, Sum)?;
    assert_eq!(values, [value * comm.world_size() as u8; 2]);
    Ok(())
}

fn add_up_later(comm: &Comm, value: u8, meanwhile: impl FnOnce()) {
    let request = comm.nonblocking().all_reduce([value; 2], Sum);
    meanwhile();
    assert_eq!(request.wait().unwrap().0, [value * comm.world_size() as u8; 2]);
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, ranks: &[usize]) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
}

#[test]
fn inline_calls_reuse_their_slots() {
    explore(World::cpu(2), |comm| (1..=3).for_each(|value| add_up(&comm, value).unwrap()));
}

/// More bytes than a slot of a seat or a channel holds.
const LONG: usize = 5000;

fn add_up_long(comm: &Comm, value: u8) -> Result<()> {
    let mut values = vec![value; LONG];
    let result = comm.all_reduce(&mut values, Sum);
    assert!(values == vec![if result.is_ok() { 2 * value } else { value }; LONG]);
    result.map(drop)
}

#[test]
fn a_call_shares_its_stripes() {
    explore(World::cpu(2), |comm| add_up_long(&comm, 1).unwrap());
}

/// Two preemptions take a quarter of an hour, so `.ci/deep` tries those.
#[test]
fn calls_reuse_their_stripes() {
    explore_within(1, World::cpu(2), |comm| {
        (1..=2).for_each(|value| add_up_long(&comm, value).unwrap())
    });
}

#[test]
fn a_led_call_shares_its_windows() {
    explore(sharing_pair(), |comm| add_up(&comm, 1).unwrap());
}

/// Two preemptions take minutes, so `.ci/deep` tries those.
#[test]
fn led_calls_reuse_their_meeting() {
    explore_within(1, sharing_pair(), |comm| {
        (1..=2).for_each(|value| add_up(&comm, value).unwrap())
    });
}

#[test]
fn a_large_group_counts_its_arrivals() {
    explore(large_group(), |comm| (1..=2).for_each(|value| add_up(&comm, value).unwrap()));
}

#[test]
fn ranks_agree_on_whether_calls_from_different_lines_need_a_leader() {
    explore(World::cpu(2).with_relaxed_checks(), |comm| {
        for _ in 0..2 {
            let mut values = [1u8; 2];
            if comm.rank() == 0 {
                comm.all_reduce(&mut values, Sum).unwrap();
                assert_eq!(values, [2; 2]);
            } else {
                add_up(&comm, 1).unwrap();
            }
        }
    });
}

#[test]
fn an_inline_call_works_after_a_mismatch() {
    explore(World::cpu(2), |comm| {
        assert_fails(comm.broadcast(&mut [0u8], comm.rank()), Mismatch, &[1]);
        add_up(&comm, 1).unwrap();
    });
}

fn rank_0_does_not_block(comm: Comm) {
    if comm.rank() == 0 {
        add_up_later(&comm, 1, || add_up(&comm, 2).unwrap());
    } else {
        (1..=2).for_each(|value| add_up(&comm, value).unwrap());
    }
}

#[test]
fn blocking_meets_non_blocking() {
    explore(World::cpu(2).with_relaxed_checks(), rank_0_does_not_block);
}

#[test]
fn blocking_meets_non_blocking_in_a_large_group() {
    explore(large_group().with_relaxed_checks(), rank_0_does_not_block);
}

#[test]
fn the_progress_thread_shares_work_with_the_waiters() {
    explore(sharing_pair(), |comm| add_up_later(&comm, 1, || ()));
}

#[test]
fn a_batch_completes_against_separate_calls() {
    explore(sharing_pair(), |comm| {
        let mut values = [0u8; 2];
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            comm.batch().recv(&mut values, 1, 1).send(&[3u8, 4], 1, 0).run().unwrap();
        } else {
            comm.recv(&mut values, 0, 0).and_then(|_| comm.send(&values, 0, 1)).unwrap();
        }
        assert_eq!(values, [3, 4]);
    });
}

/// Under loom a rank retracts an offer as soon as it finds it unanswered, so retracting races with the
/// other end's offering, taking and retracting.
#[test]
fn a_channel_reuses_its_slots() {
    explore(World::cpu(2), |comm| {
        for value in 1..=3u8 {
            let mut got = [0];
            match comm.rank() {
                0 => drop(comm.send(&[value], 1, 0).unwrap()),
                _ => assert_eq!(comm.recv(&mut got, 0, 0).map(|_| got).unwrap(), [value]),
            }
        }
    });
}

#[test]
fn a_channel_reuses_its_stripes() {
    explore(World::cpu(2), |comm| {
        for value in 1..=2u8 {
            let mut buffer = vec![if comm.rank() == 0 { value } else { 0 }; LONG];
            match comm.rank() {
                0 => comm.send(&buffer, 1, 0).unwrap(),
                _ => comm.recv(&mut buffer, 0, 0).unwrap(),
            };
            assert!(buffer == vec![value; LONG]);
            buffer.fill(9);
        }
    });
}

#[test]
fn halves_that_differ_in_a_channel_both_hear_of_it() {
    explore(World::cpu(2), |comm| {
        let result = match comm.rank() {
            0 => comm.send(&[1u8; 2], 1, 0),
            _ => comm.recv(&mut [0u8], 0, 0),
        };
        assert_fails(result, Mismatch, &[0, 1]);
    });
}

#[test]
fn a_send_in_a_channel_does_not_overtake_one_in_the_mailbox() {
    explore(World::cpu(2), |comm| {
        if comm.rank() == 0 {
            let first = comm.nonblocking().send([1u8], 1, 0);
            return comm.send(&[2u8], 1, 0).and(first.finish()).map(drop).unwrap();
        }
        let mut got = [0u8; 2];
        got.iter_mut().for_each(|value| drop(comm.recv(value, 0, 0).unwrap()));
        assert_eq!(got, [1, 2]);
    });
}

#[test]
fn a_batch_leaves_its_channels_in_order() {
    explore(World::cpu(2), |comm| {
        if comm.rank() == 0 {
            return drop(comm.batch().send(&[1u8], 1, 1).send(&[2u8], 1, 2).run().unwrap());
        }
        let tags = [(); 2].map(|()| comm.recv_up_to(&mut [0u8], Some(0), None).unwrap().tag);
        assert_eq!(tags, [1, 2]);
    });
}

/// The sender sleeps through the first match, and may leave the flag of the second raised.
#[test]
fn a_sleeper_is_woken_by_the_tag_that_it_waits_for() {
    explore(World::cpu(2), |comm| {
        if comm.rank() == 0 {
            let first = comm.nonblocking().send([1u8], 1, 1);
            comm.nonblocking().send([2u8], 1, 2).finish().and(first.finish()).unwrap();
            comm.nonblocking().send([3u8], 1, 3).finish().unwrap();
            return;
        }
        let take = |tag| comm.recv_up_to(&mut [0u8], Some(0), tag).unwrap().tag;
        assert_eq!([Some(1), Some(2), None].map(take), [1, 2, 3]);
    });
}

#[test]
fn a_receive_learns_the_length_from_any_sender() {
    explore(World::cpu(2), |comm| match comm.rank() {
        0 => assert_eq!(comm.recv_any_vec(0).unwrap(), (1, vec![7u8])),
        _ => drop(comm.send(&[7u8], 0, 0).unwrap()),
    });
}

#[test]
fn a_cancelled_receive_leaves_its_message_to_the_next() {
    explore(sharing_pair(), |comm| {
        if comm.rank() == 1 {
            return drop(comm.send(&[3u8, 4], 0, 0).unwrap());
        }
        let request = comm.nonblocking().recv([0u8; 2], 1, 0);
        let values = if request.cancel() {
            let failed = request.wait().unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers), (Cancelled, [0; 2]));
            comm.nonblocking().recv([0u8; 2], 1, 0).finish()
        } else {
            request.finish()
        };
        assert_eq!(values.unwrap(), [3, 4]);
    });
}

#[test]
fn waiting_for_any_ends_although_one_request_never_can() {
    explore(World::cpu(2), |comm| {
        if comm.rank() == 1 {
            return drop(comm.send(&[7u8], 0, 1).unwrap());
        }
        let requests = [0, 1].map(|tag| comm.nonblocking().recv([0u8], 1, tag));
        assert_eq!(Request::wait_any(&requests).unwrap(), 1);
        let [unsent, sent] = requests;
        assert_eq!(sent.finish().unwrap(), [7]);
        assert!(unsent.cancel());
    });
}

#[test]
fn listed_ranks_find_each_other() {
    explore(World::cpu(2), |comm| add_up(&comm.group(&[1, 0]).unwrap(), 1).unwrap());
}

#[test]
fn a_deadlock_is_found_by_whoever_sleeps_last() {
    explore(World::cpu(2), |comm| {
        assert_fails(comm.send(&[0u8], 1 - comm.rank(), 0), Deadlock, &[0, 1]);
    });
}

#[test]
fn a_deadlock_reaches_everyone_in_its_collective() {
    explore(large_group(), |comm| {
        let result = if comm.rank() == 1 { comm.recv(&mut [0u8], 0, 0) } else { comm.barrier() };
        assert_fails(result, Deadlock, &[0, 1]);
    });
}

/// Rank 0 has a second thread that aborts at any moment, which ends `call` one way or the other.
fn race_an_abort(comm: Comm, call: fn(&Comm) -> Result<()>) {
    if comm.rank() == 0 {
        let fork = comm.fork();
        spawn(move || fork.abort("enough"));
    }
    let never_sent = |()| comm.recv(&mut [0u8], 0, 9);
    assert_fails(call(&comm).and_then(never_sent), Aborted, &[0]);
}

/// Two preemptions take a minute, so `.ci/deep` tries those.
#[test]
fn an_abort_races_a_led_call() {
    explore_within(1, sharing_pair(), |comm| race_an_abort(comm, |comm| add_up(comm, 1)));
}

#[test]
fn an_abort_races_an_inline_call() {
    explore(World::cpu(2), |comm| race_an_abort(comm, |comm| add_up(comm, 1)));
}

/// Two preemptions take a minute, so `.ci/deep` tries those.
#[test]
fn an_abort_races_a_striped_call() {
    explore_within(1, World::cpu(2), |comm| race_an_abort(comm, |comm| add_up_long(comm, 1)));
}

#[test]
fn an_abort_races_a_striped_message() {
    explore(World::cpu(2), |comm| {
        race_an_abort(comm, |comm| {
            if comm.rank() == 0 {
                return comm.send(&vec![7u8; LONG], 1, 0).map(drop);
            }
            let mut values = vec![0u8; LONG];
            let result = comm.recv(&mut values, 0, 0);
            assert!(values == vec![if result.is_ok() { 7 } else { 0 }; LONG]);
            result.map(drop)
        });
    });
}

#[test]
fn an_abort_races_messages() {
    explore(World::cpu(2), |comm| {
        race_an_abort(comm, |comm| match comm.rank() {
            0 => comm.send(&[7u8], 1, 0).map(drop),
            _ => comm.recv_vec::<u8>(0, 0).map(|values| assert_eq!(values, [7])),
        });
    });
}

#[test]
fn an_abort_reaches_a_group_that_is_being_split_off() {
    explore(World::cpu(2), |comm| {
        let alone = comm.split(comm.rank(), 0).unwrap();
        if comm.rank() == 0 {
            comm.abort("enough");
        }
        // Both ranks shrink only after the abort.
        comm.shrink().or_else(|_| comm.shrink()).unwrap();
        assert_fails(alone.barrier(), Aborted, &[0]);
    });
}

#[test]
fn a_dropped_handle_is_noticed_and_the_rest_regroup() {
    explore(large_group(), |comm| {
        if comm.rank() != 1 {
            assert_fails(add_up(&comm, 1), RankLost, &[1]);
            assert_eq!(comm.shrink().unwrap().members(), [0, 2]);
        }
    });
}

/// Runs `body` as a destructor that a panic reaches. Loom's threads share one real thread, and a
/// panic that began while another held a lock would poison it. So the last rank calls this first.
fn while_unwinding(body: impl FnOnce()) {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }
    let unwind = || {
        let _guard = OnDrop(Some(body));
        resume_unwind(Box::new(()))
    };
    catch_unwind::<_, ()>(AssertUnwindSafe(unwind)).unwrap_err();
}

#[test]
fn a_panic_is_noticed() {
    explore(World::cpu(2), |comm| match comm.rank() {
        0 => assert_fails(add_up(&comm, 1), RankLost, &[1]),
        _ => while_unwinding(|| drop(comm)),
    });
}

#[test]
fn a_panic_takes_its_borrowed_buffer_back_untouched_or_finished() {
    explore(sharing_pair(), |comm| {
        let (mut values, mut result) = ([1u8; 2], Ok(()));
        if comm.rank() == 0 {
            result = comm.all_reduce(&mut values, Sum).map(drop);
        } else {
            while_unwinding(|| {
                result = comm.scope(|scope| {
                    scope.all_reduce(&mut values, Sum);
                    Ok(())
                });
            });
        }
        assert_eq!(values, if result.is_ok() { [2; 2] } else { [1; 2] });
    });
}
