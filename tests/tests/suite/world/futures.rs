//! Requests as futures.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, World};

use super::{always_passes, dawdle, two_handles};

struct Unpark(Thread, AtomicUsize);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, Ordering::SeqCst);
        self.0.unpark();
    }
}

/// The output of `future`, and how often it was woken.
pub(super) fn block_on<F: IntoFuture>(future: F) -> (F::Output, usize) {
    let wakes = Arc::new(Unpark(thread::current(), AtomicUsize::new(0)));
    let (waker, mut future) = (Waker::from(Arc::clone(&wakes)), pin!(future.into_future()));
    loop {
        let seen = wakes.1.load(Ordering::SeqCst);
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (output, seen);
        }
        while wakes.1.load(Ordering::SeqCst) == seen {
            thread::park();
        }
    }
}

#[test]
fn a_task_is_woken_once_when_its_call_ends() {
    for len in [1, 1 << 18] {
        let [first, second] = two_handles();
        thread::scope(|scope| {
            scope.spawn(|| {
                dawdle();
                second.all_reduce(&mut vec![2u32; len], Sum).unwrap();
            });
            let (result, wakes) = block_on(first.nonblocking().all_reduce(vec![1u32; len], Sum));
            assert!(result.unwrap().0 == vec![3; len] && wakes <= 1, "{wakes}");
        });
    }
}

#[test]
fn awaiting_works_in_seeded_worlds_and_scopes() {
    always_passes(World::cpu(3).with_strict_checks(), |comm| {
        let mut sum = [1u8];
        comm.scope(|scope| Ok(block_on(scope.all_reduce(&mut sum, Sum)).0.map(drop)?))?;
        assert_eq!(sum, [3]);
        Ok(())
    });
}

#[test]
fn mismatches_lost_ranks_and_time_limits_reach_a_task() {
    let kind_when = |peer: fn(Comm), await_it: fn(&Comm) -> Error| {
        let [first, second] = two_handles();
        let kept = second.clone();
        let peer = thread::spawn(move || (dawdle(), peer(second), drop(kept)));
        let kind = await_it(&first).kind();
        drop(first);
        peer.join().map(|_| kind).unwrap()
    };
    let barrier = |comm: &Comm| block_on(comm.nonblocking().barrier()).0.unwrap_err().error;
    let recv = |comm: &Comm| {
        block_on(comm.nonblocking().recv_up_to([0u8], None, None)).0.unwrap_err().error
    };
    assert_eq!(kind_when(|comm| drop(comm.broadcast(&mut [0u8], 0)), barrier), ErrorKind::Mismatch);
    assert_eq!(kind_when(drop, barrier), ErrorKind::RankLost);
    assert_eq!(kind_when(drop, recv), ErrorKind::RankLost);
    assert_eq!(kind_when(|comm| comm.abort("enough"), recv), ErrorKind::Aborted);

    let [first, _second] = two_handles();
    assert_eq!(recv(&first.with_time_limit(Duration::from_millis(20))).kind(), ErrorKind::TimedOut);
}

#[test]
fn dropping_a_future_withdraws_a_message_and_finishes_a_collective_in_the_background() {
    always_passes(World::cpu(2).with_strict_checks(), |comm| {
        let (calls, mut sum) = (comm.nonblocking(), [2u8]);
        if comm.rank() == 0 {
            drop(calls.send([1u8], 1, 0).into_future());
            drop(comm.with_label("sum").nonblocking().all_reduce([1u8], Sum).into_future());
            return comm.send(&[2u8], 1, 1).and_then(|_| comm.send(&[3u8], 1, 0)).map(drop);
        }
        assert_eq!([comm.recv_vec::<u8>(0, 1)?, comm.recv_vec(0, 0)?], [[2], [3]]);
        comm.with_label("sum").all_reduce(&mut sum, Sum)?;
        assert_eq!(sum, [3]);
        Ok(())
    });
}

#[test]
fn a_mismatch_in_the_background_fails_the_run() {
    let result = World::cpu(2).run(|comm| {
        drop(comm.nonblocking().all_reduce(vec![0u8; comm.rank()], Sum).into_future());
        Ok(())
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_waker_that_panics_or_calls_back_does_not_harm_the_rank_that_wakes_it() {
    struct Unruly(Comm);
    impl Wake for Unruly {
        fn wake(self: Arc<Self>) {
            self.0.try_probe(None, None).unwrap();
            panic!("a waker panicked");
        }
    }
    let [first, second] = two_handles();
    let mut future = pin!(first.nonblocking().recv([0u8], 1, 0).into_future());
    let waker = Waker::from(Arc::new(Unruly(first.clone())));
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    second.send(&[7u8], 0, 0).unwrap();
    assert_eq!(block_on(future).0.unwrap().0, [7]);
}

#[test]
fn a_call_in_the_background_does_not_keep_its_rank_running() {
    let [first, second] = two_handles();
    drop(first.nonblocking().barrier().into_future());
    drop(first);
    assert_eq!(second.recv(&mut 0u8, 0, 0).unwrap_err().kind(), ErrorKind::Deadlock);
}
