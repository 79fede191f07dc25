//! Messages, requests and threads.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use ruccl_core::{
    Comm, Communicator, Error, ErrorKind, InProcessDevice, ReduceOp, Request, Result, Status,
};

use super::{Program, expect, neighbours, values};

pub(super) fn all<D: InProcessDevice>() -> Vec<Program<D>> {
    vec![
        ("labels and names", labels),
        ("the order of messages", order),
        ("the order of messages with any tag", order_with_any_tag),
        ("any sender and any tag", wildcards),
        ("a shorter message", shorter),
        ("probe", probe),
        ("try_probe", try_probe),
        ("wait_any", wait_any),
        ("cancel", cancel),
        ("futures", futures),
        ("spawn", spawn),
    ]
}

fn unsupported(call: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the back end lacks {call}"))
}

fn needs_wildcards(comm: &impl Communicator) -> Result<()> {
    comm.backend().has_wildcards().then_some(()).ok_or_else(|| unsupported("wildcards"))
}

fn fields(status: Status) -> (usize, u32, usize) {
    (status.sender, status.tag, status.len)
}

fn finish_all<B>(requests: Vec<Request<'_, B>>) -> Result<Vec<B>> {
    requests.into_iter().map(Request::finish).collect()
}

fn labels<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), mut count, mut received) = (neighbours(comm), [1], vec![0; 2]);
    // A new group has no name, and a rank that gives it none matches any.
    let group = comm.split(0, 0)?;
    let named = if comm.rank() == 0 { group.with_name("ring") } else { group };
    let labelled = named.with_label("größe \"1\"\n");
    labelled.all_reduce(&mut count, ReduceOp::Sum)?;
    labelled.send_recv(&values(comm.rank(), 2), &mut received, next, previous, 0)?;
    expect((count, received), ([comm.world_size() as u32], values(previous, 2)))
}

/// Transports treat long and short messages differently, so the two alternate.
const LENGTHS: [usize; 5] = [9000, 1, 0, 3000, 2];

fn order<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), calls) = (neighbours(comm), comm.nonblocking());
    let other_tag = calls.send(values(comm.rank(), 4), next, 1);
    let sends = LENGTHS.map(|len| calls.send(values(comm.rank(), len), next, 0));
    let receives = LENGTHS.map(|len| calls.recv(vec![0; len], previous, 0));
    let received = finish_all(receives.into())?;
    let last = comm.recv_vec(previous, 1)?;
    finish_all(sends.into_iter().chain([other_tag]).collect())?;
    expect((received, last), (LENGTHS.map(|len| values(previous, len)).into(), values(previous, 4)))
}

fn order_with_any_tag<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    needs_wildcards(comm)?;
    let ((next, previous), calls) = (neighbours(comm), comm.nonblocking());
    let messages = Vec::from_iter([5, 3, 9, 3, 0].into_iter().zip(LENGTHS));
    let sends = messages.iter().map(|&(tag, len)| calls.send(values(comm.rank(), len), next, tag));
    let sends = sends.collect();
    let receives =
        messages.iter().map(|_| calls.recv_up_to(vec![0u32; 9000], Some(previous), None));
    let received = finish_all(receives.collect())?;
    finish_all(sends)?;
    expect(received.iter().map(|(_, status)| (status.tag, status.len)).collect(), messages)
}

fn wildcards<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    needs_wildcards(comm)?;
    let (ranks, tag) = (0..comm.world_size(), |sender: usize| u32::MAX - sender as u32);
    let send = |peer| comm.nonblocking().send(values(comm.rank(), 2), peer, tag(comm.rank()));
    let (sends, mut received) = (ranks.clone().map(send).collect(), Vec::new());
    for _ in ranks.clone() {
        let mut buffer = vec![0; 2];
        received.push((fields(comm.recv_up_to(&mut buffer, None, None)?), buffer));
    }
    finish_all(sends)?;
    received.sort_unstable();
    expect(received, ranks.map(|sender| ((sender, tag(sender), 2), values(sender, 2))).collect())
}

fn shorter<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    needs_wildcards(comm)?;
    let ((next, previous), mut buffer) = (neighbours(comm), comm.upload(&[0u32; 5])?);
    let send = comm.nonblocking().send(comm.upload(&values(comm.rank(), 3))?, next, 4);
    let status = comm.recv_up_to(&mut buffer, None, Some(4))?;
    send.finish()?;
    let expected = [values(previous, 3), vec![0; 2]].concat();
    expect((fields(status), buffer.download()?), ((previous, 4, 3), expected))
}

fn probe<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), mut received) = (neighbours(comm), vec![0; 7]);
    let send = comm.nonblocking().send(values(comm.rank(), 7), next, 2);
    let tag = (!comm.backend().has_wildcards()).then_some(2);
    let found = [comm.probe(None, tag)?, comm.probe(Some(previous), Some(2))?].map(fields);
    comm.recv(&mut received, previous, 2)?;
    send.finish()?;
    expect((found, received), ([(previous, 2, 7); 2], values(previous, 7)))
}

fn try_probe<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let (next, previous) = neighbours(comm);
    let before = comm.try_probe(None, Some(2))?;
    comm.barrier()?;
    let send = comm.nonblocking().send(values(comm.rank(), 7), next, 2);
    let found = loop {
        match comm.try_probe(None, Some(2))? {
            Some(status) => break status,
            None => thread::yield_now(),
        }
    };
    let other_tag = comm.try_probe(None, Some(3))?;
    let received = comm.recv_vec(previous, 2)?;
    send.finish()?;
    expect([before, other_tag], [None; 2])?;
    expect((fields(found), received), ((previous, 2, 7), values(previous, 7)))
}

fn wait_any<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), calls) = (neighbours(comm), comm.nonblocking());
    let receives = Vec::from([0, 1].map(|tag| calls.recv(vec![0; 1], previous, tag)));
    let send = calls.send(values(comm.rank(), 1), next, 1);
    let first = Request::wait_any(&receives)?;
    comm.barrier()?;
    finish_all(vec![send, calls.send(values(comm.rank(), 1), next, 0)])?;
    expect((first, finish_all(receives)?), (1, vec![values(previous, 1); 2]))
}

fn cancel<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), calls) = (neighbours(comm), comm.nonblocking());
    let early = vec![calls.recv(vec![0u32], previous, 0), calls.send(vec![0], next, 1)];
    let withdrawn = [early[0].cancel(), early[1].cancel()];
    comm.barrier()?;
    // Both tags carry a message afterwards, whose halves are the early ones if those remain.
    let own = values(comm.rank(), 1);
    let mut late = vec![calls.recv(vec![0], previous, 1), calls.send(own.clone(), next, 0)];
    late.extend(withdrawn[0].then(|| calls.recv(vec![0], previous, 0)));
    late.extend(withdrawn[1].then(|| calls.send(own.clone(), next, 1)));
    let late = finish_all(late)?;
    let early = early.into_iter().map(|it| it.wait().err().map(|it| (it.error.kind(), it.buffers)));
    let early: Vec<_> = early.collect();
    if withdrawn != [true; 2] {
        return Err(unsupported("cancel"));
    }
    expect(early, vec![Some((ErrorKind::Cancelled, vec![0])); 2])?;
    expect([&late[0], &late[2]], [&values(previous, 1); 2])
}

/// An executor that polls only when it has been woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), Box::pin(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

fn futures<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let ((next, previous), calls) = (neighbours(comm), comm.nonblocking());
    block_on(async {
        let send = calls.send(values(comm.rank(), 3), next, 0);
        let (received, _) = calls.recv(vec![0; 3], previous, 0).await?;
        send.await?;
        let (count, _) = calls.all_reduce(vec![1], ReduceOp::Sum).await?;
        expect((received, count), (values(previous, 3), vec![comm.world_size() as u32]))
    })
}

fn spawn<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let (next, previous) = neighbours(comm);
    let listener = comm.split(0, 0)?.spawn(move |group| {
        let mut count = [1];
        group.all_reduce(&mut count, ReduceOp::Sum).map(|_| count)
    });
    // The send waits for the next rank's second thread, as that rank's first is sending too.
    let receiver = comm.spawn(move |comm| comm.recv_vec(previous, 0));
    comm.send(&values(comm.rank(), 2), next, 0)?;
    let results = (listener.join()?, receiver.join()?);
    expect(results, ([comm.world_size() as u32], values(previous, 2)))
}
