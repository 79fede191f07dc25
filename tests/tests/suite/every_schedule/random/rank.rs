//! Running one rank of a random program, and noting all that timing could have changed.

use std::collections::VecDeque;

use fastrand::Rng;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, JoinHandle, Request, Result, Status};

use super::super::{block_on, poll_once};
use super::program::{Action, Half, Program, Side, Step};

/// A count of failed polls is noted as at most this, which stands for all that a search leaves out.
const MANY: usize = 4;

/// What one rank saw.
pub(super) type Seen = Vec<usize>;

/// Runs the rank of `comm`. With `jitter`, it yields at random between its steps.
pub(super) fn run(comm: &Comm, program: &Program, mut jitter: Option<Rng>) -> Result<Seen> {
    let (mut seen, mut threads) = (Seen::new(), Vec::<JoinHandle<Seen>>::new());
    let mut sends = Started::new(comm, |comm, Half { peer, tag, .. }, value| {
        comm.nonblocking().send([value], peer.unwrap(), tag.unwrap())
    });
    let mut recvs =
        Started::new(comm, |comm, half, _| comm.nonblocking().recv_up_to([0], half.peer, half.tag));
    for (mut step, index) in program.steps[comm.rank()].iter().zip(0..) {
        let yields = jitter.as_mut().map_or(0, |rng| rng.usize(..4).saturating_sub(1));
        (0..yields).for_each(|_| std::thread::yield_now());
        if let Step::IfOdd(inner) = step {
            step = if seen.last().is_some_and(|last| last % 2 == 1) { inner } else { continue };
        }
        let value = 1000 * (comm.rank() as u32 + 1) + index;
        match *step {
            Step::Start(half @ Half { side: Side::Sends, .. }) => sends.start(half, value),
            Step::Start(half) => recvs.start(half, value),
            Step::Act(Side::Sends, action) => sends.act(action, &mut seen)?,
            Step::Act(Side::Recvs, action) => recvs.act(action, &mut seen)?,
            Step::Spawn(ref inner) => {
                let inner = inner.clone();
                threads.push(comm.spawn(move |comm| call(&comm, &inner, value)));
            }
            _ => seen.extend(call(comm, step, value)?),
        }
    }
    while sends.finish_a_firm_one(&mut seen)? || recvs.finish_a_firm_one(&mut seen)? {}
    for thread in threads {
        seen.extend(thread.join()?);
    }
    if program.ends_with_a_barrier {
        comm.barrier()?;
    }
    sends.withdraw_all(&mut seen)?;
    recvs.withdraw_all(&mut seen)?;
    // A loose message that was given back must still be received.
    for _ in 0..recvs.loose_drops {
        recvs.start(Half { side: Side::Recvs, peer: None, tag: Some(0), is_firm: false }, 0);
        recvs.withdraw_all(&mut seen)?;
    }
    Ok(seen)
}

/// Makes a step that leaves no request behind. A send sends `value`.
fn call(comm: &Comm, step: &Step, value: u32) -> Result<Seen> {
    let (sent, mut got) = ([value], [0u32]);
    let receive = |it: Status| comm.recv_vec::<u32>(it.sender, it.tag).map(|got| got[0] as usize);
    match *step {
        Step::Blocking(Half { side: Side::Sends, peer, tag, .. }) => {
            comm.send(&sent, peer.unwrap(), tag.unwrap())?;
        }
        Step::Blocking(Half { peer: Some(peer), tag: Some(tag), .. }) => {
            comm.recv(&mut got, peer, tag)?;
        }
        Step::Blocking(Half { peer, tag, .. }) => drop(comm.recv_up_to(&mut got, peer, tag)?),
        Step::Batch([first, _]) => {
            let (batch, peer, tag) = (comm.batch(), first.peer.unwrap(), first.tag.unwrap());
            match first.side {
                Side::Sends => batch.send(&sent, peer, tag).recv(&mut got, peer, tag).run()?,
                Side::Recvs => batch.recv(&mut got, peer, tag).send(&sent, peer, tag).run()?,
            };
        }
        Step::RecvVec(Half { peer: Some(peer), .. }) => got[0] = comm.recv_vec(peer, 1)?[0],
        Step::RecvVec(_) => got[0] = comm.recv_any_vec(1)?.1[0],
        Step::Probe(half) => return Ok(vec![receive(comm.probe(half.peer, half.tag)?)?]),
        Step::TryProbeUntilFound(half) => {
            for failures in 0.. {
                if let Some(status) = comm.try_probe(half.peer, half.tag)? {
                    return Ok(vec![receive(status)?, MANY.min(failures)]);
                }
                std::thread::yield_now();
            }
        }
        Step::TryProbe(half, tries) => {
            let code = |it: Status| 1 + it.sender + 10 * it.tag as usize;
            let probe = |_| Ok(comm.try_probe(half.peer, half.tag)?.map_or(0, code));
            return (0..tries).map(probe).collect();
        }
        Step::Barrier => drop(comm.barrier()?),
        Step::DropBarrier => drop(comm.nonblocking().barrier().into_future()),
        _ => unreachable!("{step:?} needs the state of its rank"),
    }
    Ok(Seen::from_iter((got != [0]).then_some(got[0] as usize)))
}

/// What a finished request gives back.
trait Payload {
    fn value(&self) -> usize;
}

impl Payload for [u32; 1] {
    fn value(&self) -> usize {
        self[0] as usize
    }
}

impl<S> Payload for ([u32; 1], S) {
    fn value(&self) -> usize {
        self.0.value()
    }
}

/// The requests of one side, oldest first.
struct Started<'a, B> {
    comm: &'a Comm,
    post: fn(&Comm, Half, u32) -> Request<'static, B>,
    requests: VecDeque<Request<'static, B>>,
    /// What each request posted.
    halves: VecDeque<(Half, u32)>,
    /// How many futures of loose messages have been dropped.
    loose_drops: usize,
}

impl<'a, B: Payload> Started<'a, B> {
    fn new(comm: &'a Comm, post: fn(&Comm, Half, u32) -> Request<'static, B>) -> Self {
        Self { comm, post, requests: VecDeque::new(), halves: VecDeque::new(), loose_drops: 0 }
    }

    fn start(&mut self, half: Half, value: u32) {
        self.requests.push_back((self.post)(self.comm, half, value));
        self.halves.push_back((half, value));
    }

    fn remove(&mut self, at: usize) -> (Request<'static, B>, (Half, u32)) {
        self.requests.remove(at).zip(self.halves.remove(at)).unwrap()
    }

    fn firm_ones(&self) -> VecDeque<usize> {
        (0..self.halves.len()).filter(|&at| self.halves[at].0.is_firm).collect()
    }

    fn act(&mut self, action: Action, seen: &mut Seen) -> Result<()> {
        let (Some(oldest), mut firm) = (self.requests.front(), self.firm_ones()) else {
            return Ok(());
        };
        let has_failed = |()| {
            std::thread::yield_now();
            true
        };
        match (action, firm.front().copied()) {
            (Action::Test(tries), _) => {
                seen.push((0..tries).take_while(|_| !oldest.test()).count())
            }
            (Action::TestInTurn, _) => {
                while let Some(at) = firm.pop_front() {
                    if self.requests[at].test() {
                        seen.push(at);
                    } else {
                        firm.push_back(at);
                        std::thread::yield_now();
                    }
                }
            }
            (Action::TestUntilDone, Some(at)) => {
                let failures = (0..).take_while(|_| !self.requests[at].test() && has_failed(()));
                let failures = failures.count();
                seen.push(if at % 2 == 0 { failures % 2 } else { failures.min(MANY) });
            }
            (Action::Await, Some(at)) => {
                seen.push(block_on(self.remove(at).0.into_future())?.0.value())
            }
            (Action::WaitAny, Some(_)) => {
                seen.push(Request::wait_any(self.requests.make_contiguous())?)
            }
            (Action::TestUntilDone | Action::Await | Action::WaitAny, None) => {}
            (Action::Cancel, _) => {
                let is_withdrawn = oldest.cancel();
                seen.push(is_withdrawn.into());
                if is_withdrawn {
                    let (_, (half, value)) = self.remove(0);
                    self.post_again(half, value);
                }
            }
            (Action::Drop(polls), _) => self.drop_oldest(polls, seen)?,
        }
        Ok(())
    }

    fn drop_oldest(&mut self, polls: usize, seen: &mut Seen) -> Result<()> {
        // The program cannot tell whether a dropped send was withdrawn, so it could not keep one firm.
        if let Half { side: Side::Sends, is_firm: true, .. } = self.halves[0].0 {
            return Ok(());
        }
        let (request, (half, value)) = self.remove(0);
        let mut future = request.into_future();
        if let Some(ended) = (0..polls).find_map(|_| poll_once(&mut future)) {
            seen.push(ended?.0.value());
        } else {
            drop(future);
            self.loose_drops += usize::from(!half.is_firm);
            self.post_again(half, value);
        }
        Ok(())
    }

    fn post_again(&mut self, half: Half, value: u32) {
        if half.is_firm {
            self.start(half, value + 100);
        }
    }

    /// Returns whether there was one.
    fn finish_a_firm_one(&mut self, seen: &mut Seen) -> Result<bool> {
        let Some(&at) = self.firm_ones().front() else { return Ok(false) };
        seen.push(self.remove(at).0.finish()?.value());
        Ok(true)
    }

    fn withdraw_all(&mut self, seen: &mut Seen) -> Result<()> {
        while !self.requests.is_empty() {
            let (request, _) = self.remove(0);
            request.cancel();
            match request.finish() {
                Err(error) if error.kind() == ErrorKind::Cancelled => seen.push(0),
                result => seen.push(result?.value()),
            }
        }
        Ok(())
    }
}
