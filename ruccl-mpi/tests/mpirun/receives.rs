//! No message is lost to a dropped future, another thread or a cancel.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ruccl_mpi::{Comm, Communicator, ErrorKind, ReduceOp, Result};

use crate::failures::{LONG, fails};
use crate::launch::{in_job, run};

#[test]
fn a_dropped_receive_future_loses_no_message() {
    in_job(2, || {
        run(the_next_receive_gets_it_in_order_at_any_size);
        run(a_receive_that_is_already_posted_gets_it);
        run(it_is_still_checked_against_the_next_receive);
        run(a_loop_that_drops_futures_gets_every_message);
    });
}

fn the_next_receive_gets_it_in_order_at_any_size(comm: Comm) -> Result<()> {
    for len in [0, 3, LONG] {
        if comm.rank() == 0 {
            let sends = [1, 2, 3].map(|tag| comm.nonblocking().send(vec![tag; len], 1, tag));
            comm.barrier()?;
            sends.into_iter().try_for_each(|send| send.finish().map(drop))?;
            continue;
        }
        let exact = comm.nonblocking().recv(vec![0u32; len], 0, 1).into_future();
        let longer = comm.nonblocking().recv_up_to(vec![0u32; len + 5], None, None).into_future();
        comm.barrier()?;
        drop((longer, exact));
        assert_eq!(comm.probe(None, None).map(|it| (it.tag, it.len))?, (1, len));
        assert!(comm.recv_vec::<u32>(0, 1)? == vec![1; len]);
        for tag in [2, 3] {
            let mut buffer = vec![0; len];
            assert_eq!(comm.recv_up_to(&mut buffer, None, None)?.tag, tag);
            assert!(buffer == vec![tag; len]);
        }
    }
    Ok(())
}

fn a_receive_that_is_already_posted_gets_it(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        return comm.send(&[7u8], 1, 0).and_then(|_| comm.barrier()).map(drop);
    }
    let [first, second] = [(); 2].map(|()| comm.nonblocking().recv([0u8], 0, 0));
    comm.barrier()?;
    drop(first.into_future());
    assert_eq!(second.finish()?, [7]);
    Ok(())
}

fn it_is_still_checked_against_the_next_receive(comm: Comm) -> Result<()> {
    if comm.rank() == 0 {
        return comm.send(&[7u8], 1, 0).and_then(|_| comm.barrier()).map(drop);
    }
    let future = comm.nonblocking().recv([0u8], 0, 0).into_future();
    comm.barrier()?;
    drop(future);
    fails(comm.recv(&mut [false], 0, 0), ErrorKind::Mismatch, &[0, 1]);
    Ok(())
}

fn a_loop_that_drops_futures_gets_every_message(comm: Comm) -> Result<()> {
    let len = |number: u32| if number.is_multiple_of(10) { 20_000 } else { 1 };
    for number in 0..300 {
        if comm.rank() == 0 {
            comm.send(&vec![number; len(number)], 1, 0)?;
            continue;
        }
        let poll_once = || {
            let future = comm.nonblocking().recv(vec![0u32; len(number)], 0, 0).into_future();
            std::thread::yield_now();
            pin!(future).poll(&mut Context::from_waker(Waker::noop()))
        };
        let received = loop {
            drop(comm.nonblocking().recv(vec![0u32; len(number)], 0, 0).into_future());
            if let Poll::Ready(result) = poll_once() {
                break result?.0;
            }
        };
        assert!(received == vec![number; len(number)]);
    }
    Ok(())
}

#[test]
fn recv_vec_keeps_the_message_that_it_has_probed() {
    in_job(3, || {
        run(two_threads_each_take_one_of_two_messages);
        run(a_sender_cannot_cancel_it);
    });
}

fn two_threads_each_take_one_of_two_messages(comm: Comm) -> Result<()> {
    for _ in 0..50 {
        if comm.rank() == 0 {
            comm.batch().send(&[1u8], 1, 0).send(&[2u8, 2], 1, 0).run()?;
        } else if comm.rank() == 1 {
            let other = comm.spawn(|comm| comm.recv_vec::<u8>(0, 0));
            let mut both = [comm.recv_vec(0, 0)?, other.join()?];
            both.sort();
            assert_eq!(both, [vec![1], vec![2, 2]]);
        }
    }
    Ok(())
}

fn a_sender_cannot_cancel_it(comm: Comm) -> Result<()> {
    for _ in 0..50 {
        let mut delivered = 0;
        match comm.rank() {
            0 => {
                while comm.recv_any_vec::<u8>(0)?.0 == 1 {
                    delivered += 1;
                }
            }
            1 => {
                let send = comm.nonblocking().send([1u8], 0, 0);
                if !send.cancel() {
                    delivered = send.finish()?[0];
                }
                comm.send(&[0u8], 2, 0)?;
            }
            _ => drop(comm.recv(&mut [0u8], 1, 0).and_then(|_| comm.send(&[2u8, 2], 0, 0))?),
        }
        let counts = comm.all_gather_vec(&[delivered])?;
        assert_eq!(counts[0], counts[1]);
    }
    Ok(())
}

#[test]
fn calls_that_the_program_has_let_go_of_hold_no_thread_and_no_finished_buffer() {
    in_job(2, || {
        run(dropped_futures_share_one_thread);
        run(a_scope_frees_finished_sends);
    });
}

fn dropped_futures_share_one_thread(comm: Comm) -> Result<()> {
    let threads = || std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
    let sum = || comm.nonblocking().all_reduce([1u8], ReduceOp::Sum);
    if comm.rank() == 0 {
        let before = threads();
        (0..500).for_each(|_| drop(sum().into_future()));
        assert!(threads() <= before + 1);
        return comm.send(&[0u8], 1, 0).map(drop);
    }
    comm.recv(&mut [0u8], 0, 0)?;
    (0..500).try_for_each(|_| sum().finish().map(|total| assert_eq!(total, [2])))
}

fn a_scope_frees_finished_sends(comm: Comm) -> Result<()> {
    let data = Arc::new(vec![1u8; 10]);
    comm.scope(|calls| {
        for _ in 0..200 {
            match comm.rank() {
                0 => drop(calls.send(Arc::clone(&data), 1, 0)),
                _ => drop(comm.recv(&mut [0u8; 10], 0, 0)?),
            }
            comm.barrier()?;
        }
        assert!(Arc::strong_count(&data) < 20);
        Ok(())
    })
}
