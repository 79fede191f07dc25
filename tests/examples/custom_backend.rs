//! A back end whose ranks only send each other bytes, checked by the conformance suite.
//!
//! The bytes go over channels, and sockets would do as well. `docs/backends.md` goes through it.
//!
//! ```text
//! cargo run --example custom_backend
//! ```

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ruccl_core::backend::{
    Backend, Call, Direction, Encode, Message, Operation, Outcome, Pending, Region, Shares, Site,
    Staging, Summary, judge,
};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{
    CollectiveStats, Comm, CpuDevice, ElementType, Error, ErrorKind, InProcessDevice, ReduceOp,
    Result,
};
use ruccl_inprocess::conformance::Suite;
use ruccl_plan::{Lengths, Part, Piece};

/// What a packet is for. Those from one rank on one topic are read in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Topic {
    Collective,
    Send(u32),
    Receive(u32),
    Abort,
}

/// The sender, the topic and the bytes.
type Packet = (usize, Topic, Vec<u8>);

/// A packet's sender, its topic, and how many like it came before.
type Ticket = (usize, Topic, u64);

/// One rank's end of the transport.
#[derive(Debug)]
struct Mailbox {
    incoming: Receiver<Packet>,
    unread: HashMap<Ticket, Vec<u8>>,
    arrived: HashMap<(usize, Topic), u64>,
    expected: HashMap<(usize, Topic), u64>,
    /// A fatal error of any rank, which ends every wait.
    failure: Option<Error>,
}

fn next(counts: &mut HashMap<(usize, Topic), u64>, from: usize, topic: Topic) -> Ticket {
    let count = counts.entry((from, topic)).or_default();
    *count += 1;
    (from, topic, *count - 1)
}

#[derive(Clone, Debug)]
struct Channels {
    rank: usize,
    members: Arc<[usize]>,
    outgoing: Arc<[Sender<Packet>]>,
    mailbox: Arc<Mutex<Mailbox>>,
    limit: Duration,
}

impl Channels {
    fn write(&self, to: usize, topic: Topic, bytes: Vec<u8>) {
        // A rank that has gone is noticed by whoever waits for it.
        let _ = self.outgoing[to].send((self.rank, topic, bytes));
    }

    fn expect(&self, from: usize, topic: Topic) -> Ticket {
        next(&mut self.mailbox.lock().unwrap().expected, from, topic)
    }

    /// Takes in what has come, and says whether `read` would return at once.
    fn is_ready(&self, ticket: Ticket) -> bool {
        let mailbox = &mut *self.mailbox.lock().unwrap();
        for (from, topic, bytes) in mailbox.incoming.try_iter() {
            if topic == Topic::Abort {
                mailbox.failure.get_or_insert(Error::decode(&mut &*bytes).unwrap_or_else(|it| it));
            }
            mailbox.unread.insert(next(&mut mailbox.arrived, from, topic), bytes);
        }
        mailbox.unread.contains_key(&ticket) || mailbox.failure.is_some()
    }

    fn read(&self, ticket @ (from, ..): Ticket) -> Result<Vec<u8>> {
        let start = Instant::now();
        while !self.is_ready(ticket) {
            if start.elapsed() > self.limit {
                let report = format!("rank {} waited {:?} for rank {from}", self.rank, self.limit);
                self.fail(&Error::new(ErrorKind::TimedOut, report).with_ranks([from]));
            }
            std::thread::yield_now();
        }
        let mailbox = &mut *self.mailbox.lock().unwrap();
        mailbox.unread.remove(&ticket).ok_or_else(|| mailbox.failure.clone().unwrap())
    }

    fn fail(&self, error: &Error) {
        self.members.iter().for_each(|&to| self.write(to, Topic::Abort, error.to_bytes()));
    }

    /// Every rank gets every rank's summary, so all reach the same verdict before any data moves.
    fn compare(&self, call: &Call<'_>) -> Result<Vec<Summary>> {
        let own = Summary::from(call).to_bytes();
        self.members.iter().for_each(|&to| self.write(to, Topic::Collective, own.clone()));
        let read = |&from| Summary::decode(&mut &*self.read(self.expect(from, Topic::Collective))?);
        let summaries = self.members.iter().map(read).collect::<Result<Vec<_>>>()?;
        judge(&summaries, &self.members, &"a collective").map(|()| summaries)
    }

    /// # Safety
    ///
    /// The ranks agree on the call, whose regions are lent and on the host.
    unsafe fn run_part(&self, call: &Call<'_>, part: &Part, lengths: Lengths<'_>) -> Result<()> {
        let (element, window) = (call.element, 1 << 16);
        let kernel = Kernel::new(element, call.form.op.unwrap_or(ReduceOp::Sum));
        let scratch_len = part.scratch_len(lengths, window);
        let mut scratch = vec![0u8; scratch_len * element.size()];
        let areas = [call.input, call.output, Region::host(scratch.as_mut_ptr(), scratch_len)];
        let region = |piece: &Piece| {
            let region = areas[piece.area as usize].slice(piece.range.clone(), element);
            region.expect("a part stays within the buffers of its call")
        };
        for round in part.rounds(lengths, window) {
            for (to, piece) in &round.sends {
                // SAFETY: the piece is lent, or is scratch.
                self.write(*to, Topic::Collective, unsafe { load(region(piece), element) });
            }
            for (from, piece) in &round.receives {
                let bytes = self.read(self.expect(*from, Topic::Collective))?;
                // SAFETY: a part writes only outputs and scratch, and the sender's type is this one.
                unsafe { store(&bytes, region(piece), element) };
            }
            for fold in &round.folds {
                let address = |piece| region(piece).address();
                let sources =
                    &Vec::from_iter(fold.sources.iter().map(|it| address(it).cast_const()));
                let destinations = &Vec::from_iter(fold.destinations.iter().map(address));
                let bytes = fold.sources[0].range.len() * element.size();
                let (weights, divisor) = fold.weights_and_divisor();
                let operands = Operands { sources, destinations, bytes, divisor };
                // SAFETY: a fold's pieces are equally long, and overlap only as the kernel allows.
                unsafe { kernel.run_weighted(&operands, weights) };
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `from` is host memory that is lent.
unsafe fn load(from: Region, element: ElementType) -> Vec<u8> {
    // SAFETY: it is lent, so it is valid for its length.
    unsafe { std::slice::from_raw_parts(from.address(), from.as_bytes(element).len()) }.to_vec()
}

/// # Safety
///
/// `to` is host memory that is lent for writing, and `bytes` holds elements of this type.
unsafe fn store(bytes: &[u8], to: Region, element: ElementType) {
    assert_eq!(bytes.len(), to.as_bytes(element).len());
    // SAFETY: it is lent for writing, and has this length.
    unsafe { to.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}

impl Backend for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn members(&self) -> &[usize] {
        &self.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let mut call = call.clone();
        // SAFETY: the loans last until this returns, and the regions are not used after `finish`.
        let staging = unsafe { Staging::of_call(&mut call) };
        let sent = Vec::from_iter(self.compare(&call)?.into_iter().map(|summary| summary.send));
        let collective = match call.form.operation {
            Operation::Standard(collective) => collective,
            Operation::Barrier => return Ok(CollectiveStats::default()),
            _ => return Err(unsupported(&call)),
        };
        let lengths = match &call.form.shares {
            Shares::Even => Lengths::Even(call.len),
            Shares::Counts(counts) => Lengths::Counts(counts),
            Shares::Pairwise { .. } => Lengths::Pairwise(&sent),
            _ => return Err(unsupported(&call)),
        };
        let part = Part::direct(collective, self.rank, &vec![0; self.members.len()])?;
        // SAFETY: the ranks agree, so none has a refusal, and the staging has the regions on the host.
        unsafe { self.run_part(&call, &part, lengths) }?;
        staging.finish(usize::MAX).inspect_err(|error| self.fail(error))?;
        Ok(part.stats(lengths, call.element.size()))
    }

    /// Each half writes its summary to the other now, and a send its data too.
    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        // SAFETY: the loans last until `wait` returns, and the staging is kept until then.
        let staging = unsafe { Staging::of_message(&mut message) };
        let (send, receive) = (Topic::Send(message.tag), Topic::Receive(message.tag));
        let (peer, [own, theirs]) = match (message.peer, message.direction) {
            (Some(peer), Direction::Send) if peer < self.members.len() => (peer, [send, receive]),
            (Some(peer), Direction::Recv) if peer < self.members.len() => (peer, [receive, send]),
            _ => return Box::new(Err(message.refusal.clone().unwrap_or(unsupported(&message)))),
        };
        let mut bytes = message.summary().to_bytes();
        if own == send && message.refusal.is_none() {
            // SAFETY: the region of a message without a refusal is lent.
            bytes.extend(unsafe { load(message.region, message.element) });
        }
        self.write(peer, own, bytes);
        Box::new(Half {
            ticket: self.expect(peer, theirs),
            backend: self.clone(),
            message,
            staging,
        })
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self { limit, ..self.clone() })
    }

    fn abort(&self, reason: &str, site: Site) {
        let report = format!("rank {} aborted at {site}: {reason}", self.rank);
        self.fail(&Error::new(ErrorKind::Aborted, report).with_ranks([self.rank]));
    }
}

fn unsupported(call: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("channels cannot run {call}"))
}

/// A send or a receive that waits to hear from its other half.
struct Half {
    backend: Channels,
    ticket: Ticket,
    message: Message,
    staging: Staging,
}

impl Pending for Half {
    fn test(&mut self, _: usize) -> bool {
        self.backend.is_ready(self.ticket)
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        let Self { backend, ticket: ticket @ (peer, ..), message, staging } = *self;
        let mut rest = &*backend.read(ticket)?;
        let (own, theirs) = (message.summary(), Summary::decode(&mut rest)?);
        if message.direction == Direction::Send {
            Message::judge_pair(&own, &theirs, [backend.rank, peer])?;
        } else {
            Message::judge_pair(&theirs, &own, [peer, backend.rank])?;
            // SAFETY: the halves agree, so the region is lent, and the bytes are of its type.
            unsafe { store(rest, message.region, message.element) };
            staging.finish(usize::MAX)?;
        }
        let mut outcome = Outcome::default();
        outcome.sender = peer;
        Ok(outcome)
    }
}

/// Runs `program` on a thread for each device, and returns each rank's result.
fn run<D: InProcessDevice, T: Send>(
    devices: Vec<D>,
    program: impl Fn(Comm<D>) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let (outgoing, incoming): (Vec<_>, Vec<_>) = devices.iter().map(|_| channel()).unzip();
    let (members, outgoing) = (Arc::from_iter(0..devices.len()), Arc::from(outgoing));
    let connect = |(rank, (device, incoming))| {
        let (unread, arrived, expected, failure) = Default::default();
        let mailbox =
            Arc::new(Mutex::new(Mailbox { incoming, unread, arrived, expected, failure }));
        let (members, outgoing) = (Arc::clone(&members), Arc::clone(&outgoing));
        let backend = Channels { rank, members, outgoing, mailbox, limit: Duration::from_secs(60) };
        Comm::new(device, Arc::new(backend))
    };
    let comms = devices.into_iter().zip(incoming).enumerate().map(connect);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(comms.map(|comm| scope.spawn(|| program(comm))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn main() -> Result<()> {
    let suite = Suite::new();
    for cases in run(vec![CpuDevice::default(); 3], |comm| suite.check_communicator(&comm)) {
        println!("{} cases passed", cases?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ruccl_core::Communicator;

    use super::*;

    #[test]
    fn it_conforms() -> Result<()> {
        main()
    }

    #[test]
    fn mistakes_and_what_it_leaves_out_are_errors() {
        let kinds = run(vec![CpuDevice::default(); 2], |comm| {
            let errors = [
                comm.all_reduce(&mut vec![1u8; comm.rank()], ReduceOp::Sum).err(),
                comm.split(0, 0).err(),
                comm.shrink().err(),
                comm.nonblocking().barrier().finish().err(),
                comm.with_time_limit(Duration::ZERO).recv(&mut [0u8], 1 - comm.rank(), 0).err(),
            ];
            Ok(errors.map(|error| error.map(|it| it.kind())))
        });
        use ErrorKind::{Mismatch, TimedOut, Unsupported};
        assert_eq!(
            kinds[0],
            Ok([Mismatch, Unsupported, Unsupported, Unsupported, TimedOut].map(Some))
        );
    }
}
