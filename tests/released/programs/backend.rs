//! A third party's back end, over one mutex for each group.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Loans, Message, Operation, Outcome, Pending, Region, Seat,
    Shares, Summary, agree, judge,
};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{
    Collective, CollectiveAlgorithm, CollectiveStats, Comm, Communicator, CpuDevice, ElementType,
    Error, ErrorKind, ReduceOp, Result,
};
use ruccl_inprocess::conformance::Suite;

use crate::failure;

#[derive(Debug)]
struct Group {
    members: Vec<usize>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// Each rank's collectives so far, with a copy of each one's input.
    calls: HashMap<usize, Vec<(Call<'static>, Vec<u8>)>>,
    messages: Vec<Posted>,
    /// By the number of the split, and the color.
    subgroups: HashMap<(usize, usize), Arc<Group>>,
    /// Once this is set, nothing touches a region.
    ended: Option<Error>,
}

#[derive(Debug)]
struct Posted {
    rank: usize,
    message: Message,
    result: Option<Result<Outcome>>,
}

#[derive(Clone, Debug)]
struct Connection {
    group: Arc<Group>,
    rank: usize,
    limit: Duration,
}

/// A started call, by its position in the group's state.
enum Started {
    Collective(Connection, usize),
    Message(Connection, usize),
}

impl Group {
    fn new(members: Vec<usize>) -> Arc<Self> {
        Arc::new(Self { members, state: Mutex::default(), changed: Condvar::new() })
    }
}

impl State {
    /// Every rank's call of this number, once all have made it.
    fn round(&self, number: usize, ranks: usize) -> Option<Vec<&(Call<'static>, Vec<u8>)>> {
        (0..ranks).map(|rank| self.calls.get(&rank)?.get(number)).collect()
    }

    fn match_messages(&mut self, members: &[usize]) {
        for to in 0..self.messages.len() {
            let recv = &self.messages[to];
            let is_its_send = |send: &Posted| {
                send.result.is_none()
                    && send.message.direction == Direction::Send
                    && (send.message.peer, send.message.tag) == (Some(recv.rank), recv.message.tag)
                    && recv.message.peer.is_none_or(|peer| peer == send.rank)
            };
            let open = self.messages.iter().position(is_its_send).filter(|_| recv.result.is_none());
            let Some(from) = open else { continue };
            let send = &self.messages[from];
            let mut outcome = Outcome::default();
            outcome.sender = send.rank;
            outcome.len = send.message.summary().aspects[1].parse().unwrap();
            match recv.message.direction {
                Direction::Send => {}
                Direction::Probe => self.messages[to].result = Some(Ok(outcome)),
                Direction::Recv => {
                    let ranks = [members[send.rank], members[recv.rank]];
                    let result = deliver(&send.message, &recv.message, ranks).map(|()| outcome);
                    self.messages[from].result = Some(result.clone());
                    self.messages[to].result = Some(result);
                }
            }
        }
    }
}

fn deliver(send: &Message, recv: &Message, ranks: [usize; 2]) -> Result<()> {
    let checked = Message::check_pair(send, recv, ranks);
    let [sent, expected] = [send, recv].map(|half| over_the_wire(half.summary()));
    assert_eq!(brief(&checked), brief(&Message::judge_pair(&sent, &expected, ranks)));
    checked?;
    assert_eq!(sent.aspects[0].parse::<ElementType>()?, recv.element);
    // SAFETY: both halves are pending, so their regions are lent.
    unsafe { write(recv.to_call().output, recv.element, &read(send.region, send.element)) };
    Ok(())
}

/// A summary as another process would rebuild it, from the fields that it knows.
fn over_the_wire(summary: Summary) -> Summary {
    let Summary { text, aspects, send, recv, refusal, .. } = summary;
    let mut copy = Summary::default();
    (copy.text, copy.aspects, copy.send, copy.recv) = (text, aspects, send, recv);
    copy.refusal =
        refusal.map(|it| Error::new(it.kind(), it.to_string()).with_ranks(it.ranks().to_vec()));
    copy
}

fn brief(result: &Result<()>) -> Option<(ErrorKind, &[usize])> {
    result.as_ref().err().map(|error| (error.kind(), error.ranks()))
}

/// # Safety
///
/// The region is lent.
unsafe fn read(region: Region, element: ElementType) -> Vec<u8> {
    assert!(!region.on_device());
    // SAFETY: a lent host region holds that many initialised bytes.
    unsafe { std::slice::from_raw_parts(region.address(), region.len() * element.size()) }.to_vec()
}

/// # Safety
///
/// The region is lent for writing, and `bytes` are valid elements.
unsafe fn write(region: Region, element: ElementType, bytes: &[u8]) {
    assert_eq!(bytes.len(), region.len() * element.size());
    // SAFETY: the region has just that length, and `bytes` is a copy.
    unsafe { region.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}

fn unsupported() -> Error {
    Error::new(ErrorKind::Unsupported, "this back end is small")
}

/// The bytes of the output of `rank`.
fn output_of(
    rank: usize,
    round: &[&(Call<'static>, Vec<u8>)],
    summary: &Summary,
) -> Result<Vec<u8>> {
    let Form { operation, op, .. } = &round[rank].0.form;
    let collective = match operation {
        Operation::Barrier | Operation::Split => return Ok(Vec::new()),
        Operation::Standard(collective) => *collective,
        Operation::Custom(_) | _ => return Err(unsupported()),
    };
    let element: ElementType = summary.aspects[1].parse()?;
    let len: usize = summary.aspects[4].parse().unwrap();
    let senders = match collective {
        Collective::Broadcast { root } | Collective::Scatter { root } => root..root + 1,
        Collective::Reduce { root } | Collective::Gather { root } if root != rank => {
            return Ok(Vec::new());
        }
        Collective::Scan => 0..rank + 1,
        _ => 0..round.len(),
    };
    let share_of = |sender: usize| -> &[u8] {
        let (call, input) = round[sender];
        let counts = match &call.form.shares {
            _ if collective.input_shares(sender, round.len()) == 1 => return input,
            Shares::Even => vec![len; round.len()],
            Shares::Counts(counts) | Shares::Pairwise { send: counts, recv: _ } => counts.to_vec(),
            other => panic!("a released call has {other:?}"),
        };
        let start: usize = counts[..rank].iter().sum();
        &input[start * element.size()..][..counts[rank] * element.size()]
    };
    let shares: Vec<&[u8]> = senders.map(share_of).collect();
    let Some(op) = *op else { return Ok(shares.concat()) };
    let mut output = vec![0; shares[0].len()];
    let sources: Vec<*const u8> = shares.iter().map(|share| share.as_ptr()).collect();
    let operands = Operands {
        sources: &sources,
        destinations: &[output.as_mut_ptr()],
        bytes: output.len(),
        divisor: if op == ReduceOp::Mean { sources.len() } else { 1 },
    };
    // SAFETY: the calls agree, so every share is as long as the output, which is a new vector.
    unsafe { Kernel::new(element, op).run(&operands) };
    Ok(output)
}

impl Connection {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.group.state.lock().unwrap());
        self.group.changed.notify_all();
        result
    }

    fn deposit(&self, call: Call<'static>, input: Vec<u8>) -> usize {
        self.change(|state| {
            let calls = state.calls.entry(self.rank).or_default();
            calls.push((call, input));
            calls.len() - 1
        })
    }

    fn wait_until(&self, is_ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let state = self.group.state.lock().unwrap();
        let goes_on = |state: &mut State| state.ended.is_none() && !is_ready(state);
        let (mut state, _) =
            self.group.changed.wait_timeout_while(state, self.limit, goes_on).unwrap();
        if is_ready(&state) {
            return Ok(state);
        }
        self.group.changed.notify_all();
        Err(state.ended.get_or_insert(Error::new(ErrorKind::TimedOut, "too slow")).clone())
    }

    fn finish_collective(&self, number: usize) -> Result<Outcome> {
        let (members, ranks) = (self.members(), self.members().len());
        let state = self.wait_until(|state| state.round(number, ranks).is_some())?;
        let round = state.round(number, ranks).unwrap();
        let summaries: Vec<_> = round.iter().map(|it| over_the_wire((&it.0).into())).collect();
        let judged = judge(&summaries, members, &format_args!("call {number}"));
        assert_eq!(brief(&judged), brief(&agree(|rank| &round[rank].0, members, number)));
        judged?;

        let output = output_of(self.rank, &round, &summaries[self.rank])?;
        let call = &round[self.rank].0;
        // SAFETY: this rank's call is pending, and the bytes are made of its peers' elements.
        unsafe { write(call.output, call.element, &output) };
        let mut outcome = Outcome::default();
        outcome.stats.algorithm = CollectiveAlgorithm::Native;
        (outcome.stats.steps, outcome.stats.transferred_bytes) = (1, output.len());
        Ok(outcome)
    }
}

impl Pending for Started {
    fn test(&mut self) -> bool {
        let (Self::Collective(connection, _) | Self::Message(connection, _)) = &*self;
        connection.change(|state| match *self {
            _ if state.ended.is_some() => true,
            Self::Collective(_, number) => {
                state.round(number, connection.members().len()).is_some()
            }
            Self::Message(_, index) => state.messages[index].result.is_some(),
        })
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        match *self {
            Self::Collective(connection, number) => connection.finish_collective(number),
            Self::Message(connection, index) => {
                let state =
                    connection.wait_until(|state| state.messages[index].result.is_some())?;
                state.messages[index].result.clone().unwrap()
            }
        }
    }
}

impl Backend for Connection {
    fn rank(&self) -> usize {
        self.rank
    }

    fn members(&self) -> &[usize] {
        &self.group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the loans last until `run` returns, which is after the wait.
        let Outcome { stats, .. } = unsafe { self.start(call.clone().into_owned()) }.wait()?;
        Ok(stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        let Call { input, element, refusal, entered, .. } = &call;
        assert!(entered.is_none() && call.form.site.line() > 0 && !call.form.method.is_empty());
        // SAFETY: the regions of a call that is not refused are lent.
        let input = if refusal.is_none() { unsafe { read(*input, *element) } } else { Vec::new() };
        Box::new(Started::Collective(self.clone(), self.deposit(call, input)))
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        if message.peer.is_some_and(|peer| peer >= self.members().len()) {
            return Box::new(Err::<Outcome, _>(message.refusal.unwrap()));
        }
        self.change(|state| {
            state.messages.push(Posted { rank: self.rank, message, result: None });
            if state.ended.is_none() {
                state.match_messages(self.members());
            }
            Box::new(Started::Message(self.clone(), state.messages.len() - 1))
        })
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: &'static Location<'static>,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let mut form = Form::new("split", Operation::Split);
        form.site = site;
        let wish = color.map_or(vec![], |color| vec![color as u8, key as u8]);
        let number = self.deposit(Call::new(form), wish);
        self.finish_collective(number)?;
        let Some(color) = color else { return Ok(None) };
        self.change(|state| {
            let round = state.round(number, self.members().len()).unwrap();
            let mut ranks: Vec<usize> = (0..round.len()).collect();
            ranks.retain(|&rank| round[rank].1.first() == Some(&(color as u8)));
            ranks.sort_by_key(|&rank| round[rank].1[1]);
            let members = ranks.iter().map(|&rank| self.members()[rank]).collect();
            let group = state.subgroups.entry((number, color)).or_insert(Group::new(members));
            let rank = ranks.iter().position(|&rank| rank == self.rank).unwrap();
            Ok(Some(Arc::new(Self { group: group.clone(), rank, limit: self.limit }) as _))
        })
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self { limit, ..self.clone() })
    }

    fn abort(&self, reason: &str, site: &'static Location<'static>) {
        let error = Error::new(ErrorKind::Aborted, reason).context(site);
        self.change(|state| state.ended = Some(error.with_ranks([self.members()[self.rank]])));
    }

    fn shrink(&self, _: &'static Location<'static>) -> Result<Arc<dyn Backend>> {
        Err(unsupported())
    }
}

fn run<T: Send>(ranks: usize, program: impl Fn(Comm) -> Result<T> + Sync) -> Vec<T> {
    let (group, program) = (Group::new((0..ranks).collect()), &program);
    std::thread::scope(|scope| {
        let start = |rank| {
            let backend =
                Connection { group: group.clone(), rank, limit: Duration::from_secs(120) };
            scope.spawn(move || program(Comm::new(CpuDevice::default(), Arc::new(backend))))
        };
        let threads: Vec<_> = (0..ranks).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
    })
}

#[test]
fn runs_every_call() {
    run(3, |comm| crate::world::every_collective(&comm));
    run(3, |comm| crate::world::every_message(&comm));
    run(3, |comm| crate::world::requests(&comm));
    run(4, |comm| crate::world::groups(&comm));
}

#[test]
fn passes_the_conformance_suite() {
    let cases = run(3, |comm| Suite::new().with_sample(20).check_communicator(&comm));
    assert!(cases[0] > 100);
}

#[test]
fn reports_mistakes_and_stays_usable() {
    run(3, |comm| crate::world::mistakes(&comm));
}

#[test]
fn its_own_answers_reach_the_program() {
    run(2, |comm| {
        let stats = comm.all_reduce(&mut [1u16; 3], ReduceOp::Sum)?;
        assert_eq!((stats.algorithm, stats.transferred_bytes), (CollectiveAlgorithm::Native, 6));
        assert_eq!(failure(comm.shrink()).0, ErrorKind::Unsupported);
        let custom = comm.custom(&[1], &mut [0], "mine", ReduceOp::Sum);
        assert_eq!(failure(custom).0, ErrorKind::Unsupported);
        match comm.rank() {
            0 => assert_eq!(failure(comm.barrier()), (ErrorKind::Aborted, vec![1])),
            _ => comm.abort("enough"),
        }
        Ok(())
    });
}

#[test]
fn calls_can_be_made_by_hand_for_any_back_end() {
    let program = |comm: Comm| {
        let (rank, ranks, device) = (comm.rank(), comm.world_size(), comm.device());
        let (mut values, mut received) = ([rank as i32 + 1; 2], [0]);
        let mut call = Call::new(Form::new("mine", Collective::AllReduce).op(ReduceOp::Product));
        let mut loans = Loans::default();
        loans.in_place(&mut call, Seat { rank, ranks, device }, &mut values);
        assert_eq!((call.len, call.in_place, call.shape()), (2, true, &[][..]));
        // SAFETY: `loans` made the call for this rank, and outlives it.
        unsafe { comm.backend().run(&call) }?;
        loans.settle()?;

        let mut loans = Loans::default();
        let send = loans.send(Seat { rank, ranks, device }, &values, 1 - rank, 4).slice(1..2);
        let recv = loans.recv(Seat { rank, ranks, device }, &mut received, None, 4);
        // SAFETY: `loans` made the messages for this rank, and outlives the waits.
        let pending = [send, recv].map(|message| unsafe { comm.backend().post(message) });
        let [sent, outcome] = pending.map(|pending| pending.wait());
        assert_eq!(sent.and(outcome)?.sender, 1 - rank);
        loans.settle()?;
        Ok(received[0])
    };
    assert_eq!(run(2, program), [2i32; 2]);
    assert_eq!(ruccl_inprocess::World::cpu(2).run(program).unwrap(), [2; 2]);
}
