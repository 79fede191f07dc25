//! Wildcards, cancelling, waiting for any, futures, spawned threads, and errors that nobody takes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ruccl_mpi::{Comm, Communicator, Error, ErrorKind, MpiWorld, ReduceOp, Request, Result};

use crate::failures::{LONG, fails};
use crate::launch::{in_job, run, run_to_fatal_error};

#[test]
fn messages_can_be_probed_cancelled_and_awaited() {
    in_job(3, || {
        run(wildcards_take_each_senders_messages_in_order);
        run(a_sparse_exchange_ends_with_a_barrier);
        run(a_cancelled_message_is_seen_by_no_peer);
        run(a_send_is_either_cancelled_or_received);
        run_to_fatal_error(a_receive_can_be_cancelled_after_its_peer_has_returned);
        run(wait_any_gives_the_request_that_has_ended);
        run(a_future_is_woken_once);
        run_to_fatal_error(a_time_limit_reaches_a_test);
        run_to_fatal_error(a_time_limit_reaches_a_future);
        run_to_fatal_error(a_time_limit_reaches_a_loop_of_probes);
    });
}

fn wildcards_take_each_senders_messages_in_order(comm: Comm) -> Result<()> {
    let sent = [(9, LONG), (1, 2), (u32::MAX, 0), (1, 3), (4, 1)];
    if comm.rank() > 0 {
        let send = |(tag, len)| comm.nonblocking().send(vec![comm.rank() as u32; len], 0, tag);
        let sends = sent.map(send);
        comm.barrier()?;
        sends.into_iter().try_for_each(|send| send.finish().map(drop))?;
        let too_long = comm.send(&[0u32; 2], 0, 0);
        fails(too_long, ErrorKind::Mismatch, &[0, comm.rank()]);
        return Ok(());
    }
    comm.barrier()?;
    assert_eq!(comm.try_probe(None, Some(5))?, None);
    assert_eq!(comm.try_probe(Some(2), Some(1))?.map(|it| it.len), Some(2));
    fails(comm.try_probe(Some(3), None), ErrorKind::OutOfBounds, &[0]);
    let mut seen = [vec![], vec![]];
    for _ in 0..2 * sent.len() {
        let sender = seen.iter().position(|it| it.len() == sent.len()).map(|done| 2 - done);
        let (probed, mut buffer) = (comm.probe(sender, None)?, vec![7u32; LONG]);
        let status = comm.recv_up_to(&mut buffer, sender, None)?;
        let (filled, rest) = buffer.split_at(status.len);
        assert_eq!(status, probed);
        assert!(filled.iter().all(|&it| it == status.sender as u32));
        assert!(rest.iter().all(|&it| it == 7));
        seen[status.sender - 1].push((status.tag, status.len));
    }
    assert_eq!(seen, [sent; 2]);
    for sender in [1, 2] {
        fails(comm.recv_up_to(&mut [0u32], Some(sender), None), ErrorKind::Mismatch, &[0, sender]);
    }
    Ok(())
}

fn a_sparse_exchange_ends_with_a_barrier(comm: Comm) -> Result<()> {
    let sends = Vec::from_iter((0..comm.rank()).map(|to| comm.nonblocking().send([1u8], to, 0)));
    let (mut barrier, mut received) = (None::<Request<'_, ()>>, 0);
    while !barrier.as_ref().is_some_and(Request::test) {
        if let Some(status) = comm.try_probe(None, None)? {
            received += comm.recv_vec::<u8>(status.sender, status.tag)?.len();
        }
        if barrier.is_none() && sends.iter().all(Request::test) {
            barrier = Some(comm.nonblocking().barrier());
        }
    }
    assert_eq!(received, 2 - comm.rank());
    Ok(())
}

fn a_cancelled_message_is_seen_by_no_peer(comm: Comm) -> Result<()> {
    let (to, from) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    let send = comm.nonblocking().send(vec![1u8; LONG], to, 0);
    let receive = comm.nonblocking().recv([5u8], from, 1);
    let barrier = comm.nonblocking().barrier();
    assert!(send.cancel() && receive.cancel() && !barrier.cancel());
    let failed = receive.wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::Cancelled, [5]));
    comm.barrier()?;
    assert_eq!(comm.try_probe(None, None)?, None);

    let receive = comm.nonblocking().recv([0u8], from, 1);
    comm.barrier()?;
    let send = comm.nonblocking().send([2u8], to, 1);
    assert!(!send.cancel());
    comm.barrier()?;
    assert!(!receive.cancel());
    assert_eq!(receive.finish()?, [2]);
    Ok(())
}

fn a_send_is_either_cancelled_or_received(comm: Comm) -> Result<()> {
    let mut delivered = Vec::new();
    if comm.rank() == 0 {
        for value in 1..200u8 {
            let send = comm.nonblocking().send([value], 1, 0);
            if !send.cancel() {
                delivered.extend(send.finish()?);
            }
        }
        comm.send(&[0u8], 1, 0)?;
    } else if comm.rank() == 1 {
        let receive = || comm.nonblocking().recv([0u8], 0, 0).finish();
        while let [value @ 1..=u8::MAX] = receive()? {
            delivered.push(value);
        }
    }
    let all = comm.all_gather_vec(&delivered)?;
    assert_eq!(all[0], all[1]);
    Ok(())
}

fn a_receive_can_be_cancelled_after_its_peer_has_returned(comm: Comm) -> Result<()> {
    let side = comm.split(0, 0)?;
    if comm.rank() < 2 {
        let stop = comm.nonblocking().recv([0u8], 2, 0);
        let send = comm.nonblocking().send([0u8], 2, 0);
        fails(side.recv(&mut [0u8], 2, 0), ErrorKind::RankLost, &[2]);
        assert_eq!(comm.try_probe(Some(2), None)?, None);
        let other = 1 - comm.rank();
        let receives = [stop, comm.nonblocking().recv([0u8], other, 0)];
        while !(receives[0].test() && send.test()) {}
        comm.send(&[0u8], other, 0)?;
        assert_eq!(Request::wait_any(&receives)?, 1);
        assert!(receives[0].cancel() && send.cancel());
        let hopeless =
            comm.group(&[0, 1])?.barrier().map(|_| comm.nonblocking().recv([0u8], 2, 0))?;
        fails(await_once(hopeless, || Ok(())), ErrorKind::RankLost, &[2]);
    }
    Ok(())
}

fn wait_any_gives_the_request_that_has_ended(comm: Comm) -> Result<()> {
    if comm.rank() > 0 {
        comm.recv(&mut [0u8], 0, 0)?;
        return comm.send(&[comm.rank() as u8], 0, 0).map(drop);
    }
    let mut requests = Vec::from([1, 2].map(|from| comm.nonblocking().recv([0u8], from, 0)));
    for peer in [2, 1] {
        comm.send(&[0u8], peer, 0)?;
        let index = Request::wait_any(&requests)?;
        assert_eq!(requests.remove(index).finish()?, [peer as u8]);
    }
    Ok(())
}

struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
        panic!("a waker's panic harms no call");
    }
}

/// Polls `request` and, unless it has ended, runs `release` and polls again after the first wake.
pub(crate) fn await_once<B>(
    request: Request<'_, B>,
    release: impl FnOnce() -> Result<()>,
) -> Result<B> {
    let (sender, woken) = channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let (mut future, mut context) = (pin!(request.into_future()), Context::from_waker(&waker));
    if let Poll::Ready(result) = future.as_mut().poll(&mut context) {
        return Ok(result?.0);
    }
    release()?;
    woken.recv().unwrap();
    let Poll::Ready(result) = future.poll(&mut context) else { panic!("it was woken too soon") };
    Ok(result?.0)
}

fn a_future_is_woken_once(comm: Comm) -> Result<()> {
    let sum = || comm.nonblocking().all_reduce([1u8], ReduceOp::Sum);
    let total = match comm.rank() {
        0 => await_once(sum(), || comm.send(&[0u8], 1, 0).map(drop))?,
        1 => comm.recv(&mut [0u8], 0, 0).and_then(|_| sum().finish())?,
        _ => sum().finish()?,
    };
    assert_eq!(total, [3]);
    // The call of a dropped future is finished before its rank leaves.
    let last = comm.nonblocking().all_reduce(vec![1u8; 10 * LONG], ReduceOp::Sum);
    if comm.rank() == 0 {
        drop(last.into_future());
        return Ok(());
    }
    assert_eq!(last.finish()?[0], 3);
    Ok(())
}

fn a_time_limit_reaches_a_test(comm: Comm) -> Result<()> {
    let side = comm.split(0, 0)?;
    side.barrier()?;
    if comm.rank() == 0 {
        let request =
            comm.with_time_limit(Duration::from_millis(20)).nonblocking().recv([0u8], 1, 0);
        while !request.test() {}
        fails(request.finish(), ErrorKind::TimedOut, &[1]);
    }
    side.barrier().map(drop)
}

fn a_time_limit_reaches_a_loop_of_probes(comm: Comm) -> Result<()> {
    let limited = comm.group(&[comm.rank()])?.with_time_limit(Duration::from_millis(20));
    let error = std::iter::repeat_with(|| limited.try_probe(Some(0), None)).find_map(Result::err);
    assert_eq!(error.unwrap().kind(), ErrorKind::TimedOut);
    Ok(())
}

fn a_time_limit_reaches_a_future(comm: Comm) -> Result<()> {
    let side = comm.split(0, 0)?;
    side.barrier()?;
    if comm.rank() == 0 {
        let request = comm.with_time_limit(Duration::from_millis(50)).nonblocking().barrier();
        fails(await_once(request, || Ok(())), ErrorKind::TimedOut, &[1, 2]);
    }
    side.barrier().map(drop)
}

#[test]
fn no_error_of_a_dropped_request_or_a_spawned_thread_is_lost() {
    let world = MpiWorld::cpu;
    let mismatch =
        |comm: &Comm| comm.nonblocking().all_reduce(vec![0u8; comm.rank()], ReduceOp::Sum);
    in_job(2, || {
        let report = fails(
            world().run(|comm| {
                mismatch(&comm);
                Ok(())
            }),
            ErrorKind::Mismatch,
            &[1],
        );
        assert!(report.starts_with("a dropped request failed: ranks disagree"), "{report}");
        let later = world().run(|comm| {
            mismatch(&comm).wait().unwrap_err();
            mismatch(&comm);
            Ok(())
        });
        fails(later, ErrorKind::Mismatch, &[1]);

        // A rank that panics with a receive posted does not wait for it.
        let unwound = std::panic::catch_unwind(|| {
            run(|comm| {
                let _never_sent = (comm.rank() == 0).then(|| comm.nonblocking().recv([0u8], 1, 0));
                assert!(comm.rank() == 1, "on purpose");
                let kind = comm.barrier().unwrap_err().kind();
                comm.shrink().map(|_| kind)
            })
        });
        let rank = run(|comm| Ok(comm.rank()));
        assert_eq!(unwound.ok(), (rank == 1).then_some(ErrorKind::RankLost));

        let failing = |comm: &Comm| comm.spawn(|_| Err::<(), _>(Error::other("no disk")));
        assert_eq!(run(|comm| Ok(failing(&comm).join())), Err(Error::other("no disk")));
        let unjoined = fails(
            world().run(|comm| {
                failing(&comm);
                Ok(())
            }),
            ErrorKind::Other,
            &[],
        );
        assert!(unjoined.contains(file!()) && unjoined.ends_with("no disk"), "{unjoined}");

        // A rank that has returned is there for as long as its threads are.
        run(|comm| match comm.rank() {
            0 => {
                comm.spawn(|comm| comm.recv(&mut [0u8], 1, 0));
                Ok(())
            }
            _ => comm.send(&[0u8], 0, 0).map(drop),
        });

        let panicked = world().run(|comm| {
            if comm.rank() == 0 {
                comm.spawn::<()>(|_| panic!("on purpose"));
                return Ok(());
            }
            let error = comm.barrier().unwrap_err();
            assert_eq!(comm.shrink()?.members(), [1]);
            Err(error)
        });
        assert!(fails(panicked, ErrorKind::RankLost, &[0]).contains("panicked: on purpose"));

        run_to_fatal_error(|comm| {
            let (release, released) = channel::<()>();
            let stuck =
                comm.with_time_limit(Duration::from_millis(1)).spawn(move |_| Ok(released.recv()));
            fails(stuck.join(), ErrorKind::TimedOut, &[comm.rank()]);
            drop(release);
            Ok(())
        });
    });
}
