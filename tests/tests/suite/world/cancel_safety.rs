//! No message is lost or taken twice, whoever drops a future, cancels, or receives on another thread.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{
    Buffer, Comm, Communicator, CpuDevice, ErrorKind, Loan, Request, RequestFuture, Result, World,
};

use super::{always_passes, certain_error, report};

/// The future of `request`, after one poll that finds it unfinished.
fn polled<B>(request: Request<'_, B>) -> RequestFuture<'_, B> {
    let mut future = request.into_future();
    assert!(Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}

/// Rank 0 runs `start`, then rank 1 sends `messages` with their tags, and then rank 0 runs `finish`.
fn around_sends<S>(
    messages: &[(u32, Vec<u32>)],
    start: impl Fn(&Comm) -> S + Sync,
    finish: impl Fn(&Comm, S) -> Result<()> + Sync,
) -> impl Fn(Comm) -> Result<()> + Sync {
    move |comm| {
        let started = (comm.rank() == 0).then(|| start(&comm));
        comm.barrier()?;
        let own = messages.iter().filter(|_| comm.rank() == 1);
        let sends =
            Vec::from_iter(own.map(|(tag, it)| comm.nonblocking().send(it.clone(), 0, *tag)));
        comm.barrier()?;
        started.map(|started| finish(&comm, started)).transpose()?;
        sends.into_iter().try_for_each(|send| send.finish().map(drop))
    }
}

#[test]
fn the_next_receive_gets_the_message_of_a_dropped_future_at_any_size() {
    for len in [0, 1, 1 << 20] {
        let messages = [(0, vec![1; len]), (0, vec![2; len])];
        let start = |comm: &Comm| polled(comm.nonblocking().recv(vec![0u32; len], 1, 0));
        let program = around_sends(&messages, start, |comm, future| {
            drop(future);
            // It can be given back again.
            drop(comm.nonblocking().recv(vec![0u32; len], 1, 0).into_future());
            let mut first = vec![0u32; len];
            comm.recv(&mut first, 1, 0)?;
            assert!([first, comm.recv_vec(1, 0)?] == [vec![1; len], vec![2; len]]);
            Ok(())
        });
        World::cpu(2).run(&program).unwrap();
        World::cpu(2).with_seed(1).run(&program).unwrap();
    }
}

#[test]
fn messages_that_are_given_back_keep_their_order_tags_and_lengths() {
    let messages = [(5, vec![0]), (1, vec![1, 1]), (2, vec![2]), (3, vec![3])];
    let start = |comm: &Comm| {
        let recv = |tag| polled(comm.nonblocking().recv_up_to(vec![0u32; 4], None, Some(tag)));
        [recv(2), recv(1)]
    };
    let finish = |comm: &Comm, futures| {
        drop(futures);
        for (tag, values) in &messages {
            let mut buffer = [9u32; 4];
            let status = comm.recv_up_to(&mut buffer, None, None)?;
            assert_eq!((status.sender, status.tag, &buffer[..status.len]), (1, *tag, &values[..]));
        }
        Ok(())
    };
    always_passes(World::cpu(2), around_sends(&messages, start, finish));
}

#[test]
fn a_receive_that_is_already_waiting_gets_it() {
    let start = |comm: &Comm| {
        let recv = || comm.nonblocking().recv([0u32], 1, 0);
        (polled(recv()), recv())
    };
    let finish = |_: &Comm, (future, waiting): (_, Request<'static, [u32; 1]>)| {
        drop(future);
        assert_eq!(waiting.finish()?, [7]);
        Ok(())
    };
    always_passes(World::cpu(2), around_sends(&[(0, vec![7])], start, finish));
}

#[test]
fn labels_scopes_and_device_buffers_lose_nothing() {
    let result = World::cpu(1).with_fallible_devices().run(|comm| {
        let comm = comm.with_label("weights");
        let send = comm.nonblocking().send([3usize, 4], 0, 0);
        let mut on_device = comm.upload(&[0usize; 2])?;
        comm.scope(|scope| {
            drop(scope.recv(&mut on_device, 0, 0).into_future());
            Ok(())
        })?;
        send.finish()?;
        comm.recv_vec::<usize>(0, 0)
    });
    assert_eq!(result, Ok(vec![vec![3, 4]]));
}

#[test]
fn a_message_that_is_given_back_and_never_received_fails_the_run() {
    let start = |comm: &Comm| polled(comm.nonblocking().recv([0u32], 1, 0));
    let messages = [(0, vec![7])];
    let program = around_sends(&messages, start, |_, future| {
        drop(future);
        Ok(())
    });
    assert_snapshot!(report(&certain_error(World::cpu(2), |comm| program(comm.split(0, 0)?))), @"
    Mismatch [0, 1]
    rank 0 never received a message from rank 1
      rank 0: message of a dropped recv(1 x u32, to 0, tag 0) at SITE
    ");
}

#[test]
fn a_receive_that_keeps_timing_out_gets_every_message_in_order() {
    const MESSAGES: u32 = 1500;
    let received = World::cpu(2).run(|comm| {
        if comm.rank() == 1 {
            return (0..MESSAGES)
                .try_for_each(|it| comm.send(&it, 0, 0).map(drop))
                .map(|()| Vec::new());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            let mut received = Vec::new();
            while received.len() < MESSAGES as usize {
                let recv = || comm.nonblocking().recv(0u32, 1, 0).into_future();
                // This one loses its `select!` whether or not it has its message.
                let loser = recv();
                tokio::task::yield_now().await;
                drop(loser);
                if let Ok(result) = tokio::time::timeout(Duration::from_millis(1), recv()).await {
                    received.push(result?.0);
                }
            }
            Ok(received)
        })
    });
    assert!(received.unwrap()[0].iter().copied().eq(0..MESSAGES));
}

#[test]
fn two_threads_that_receive_vectors_each_get_a_whole_message() {
    always_passes(World::cpu(2), |comm| {
        if comm.rank() == 1 {
            return comm.batch().send(&[1u8], 0, 0).send(&[2u8, 2], 0, 0).run().map(drop);
        }
        let other = comm.spawn(|comm| comm.recv_vec::<u8>(1, 0));
        let mut both = [comm.recv_vec(1, 0)?, other.join()?];
        both.sort();
        assert_eq!(both, [&[1][..], &[2, 2]]);
        Ok(())
    });
}

#[test]
fn a_sender_cannot_cancel_a_message_that_a_receive_of_a_vector_has_found() {
    let program = |comm: Comm| {
        let send = (comm.rank() > 0).then(|| comm.nonblocking().send(vec![1u8; comm.rank()], 0, 0));
        let is_cancelled = comm.rank() == 1 && send.as_ref().is_some_and(Request::cancel);
        let first = (comm.rank() == 0).then(|| comm.recv_any_vec::<u8>(0)).transpose()?;
        let cancelled = comm.all_gather_vec(&[is_cancelled])?[1][0];
        if let Some((sender, values)) = first {
            assert!(values.len() == sender && (sender == 2 || !cancelled));
            (!cancelled).then(|| comm.recv_any_vec::<u8>(0)).transpose()?;
        }
        send.filter(|_| !is_cancelled).map(Request::finish).transpose().map(drop)
    };
    (0..300).for_each(|seed| drop(World::cpu(3).with_seed(seed).run(program).unwrap()));
}

#[test]
fn dropped_futures_share_one_thread() {
    /// Notes the thread that drops it.
    struct Witness([u8; 1]);
    static THREADS: Mutex<Option<HashSet<thread::ThreadId>>> = Mutex::new(None);
    impl Drop for Witness {
        fn drop(&mut self) {
            THREADS.lock().unwrap().get_or_insert_default().insert(thread::current().id());
        }
    }
    impl Buffer<CpuDevice> for Witness {
        type Element = u8;

        fn lend<'a>(&'a self, _: &'a CpuDevice) -> Result<Loan<'a, u8>> {
            Ok(Loan::host(&self.0))
        }
    }
    let sums = World::cpu(2).run(|comm| {
        let (calls, mut sum) = (comm.with_label("sum"), [0u8]);
        if comm.rank() == 0 {
            let start = || calls.nonblocking().all_reduce_into(Witness([1]), [0], Sum);
            (0..500).for_each(|_| drop(start().into_future()));
            return comm.send(&[0u8], 1, 0).map(|_| sum);
        }
        comm.recv(&mut [0u8], 0, 0)?;
        (0..500).try_for_each(|_| calls.all_reduce_into(&[2u8], &mut sum, Sum).map(drop))?;
        Ok(sum)
    });
    assert_eq!(sums.unwrap()[1], [3]);
    assert_eq!(THREADS.lock().unwrap().take().unwrap().len(), 1);
}

#[test]
fn labels_tell_the_crossed_messages_of_a_batch_apart() {
    // With two stages, the next rank and the previous one are the same.
    let exchange = |comm: Comm, gradient_first: bool| {
        let (peer, mut activation, mut gradient) = (1 - comm.rank(), [0f32], [0f32]);
        let mut outputs = [("activation", &mut activation), ("gradient", &mut gradient)];
        outputs.rotate_left(usize::from(gradient_first));
        let batch = comm.batch().send(&[1f32], peer, 0).labelled("gradient");
        let batch = batch.send(&[2f32], peer, 0).labelled("activation");
        outputs
            .into_iter()
            .fold(batch, |batch, (label, output)| batch.recv(output, peer, 0).labelled(label))
            .run()?;
        Ok((gradient[0], activation[0]))
    };
    assert_eq!(World::cpu(2).run(|comm| exchange(comm, true)), Ok(vec![(1.0, 2.0); 2]));
    let error = World::cpu(2).run(|comm| exchange(comm, false)).unwrap_err();
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("on the label"));
}
