//! One rank's way through a program, checking each result as it comes.

use std::collections::HashMap;
use std::panic::resume_unwind;

use ruccl_inprocess::testing::FallibleDevice;
use ruccl_inprocess::{
    BufferMut, Collective, Communicator, Error, ErrorKind, JoinHandle, ReduceOp, Request, Result,
};

use super::data::Data;
use super::program::{Action, Leaving, Manner, Program, Step};

pub(super) type Comm = ruccl_inprocess::Comm<FallibleDevice>;

pub(super) const PLANTED_EXIT: &str = "a planted exit";

/// What an output holds before a call.
const BLANK: u32 = 0xb1a4c;

/// No step sends with this tag.
const UNUSED_TAG: u32 = 99;

/// A rank that polls counts as running, so one that may be left alone must block in the end.
const POLLS_IF_IN_DANGER: usize = 20;

/// A call's result, and what its output holds.
type Ended = (Result<()>, Vec<u32>);

/// A non-blocking call, whatever its buffers.
trait Started {
    fn test(&self) -> bool;
    fn finish(self: Box<Self>) -> Ended;
    fn drop_as_future(self: Box<Self>);
}

impl<B: Send + 'static> Started for (Request<'static, B>, fn(B) -> Vec<u32>) {
    fn test(&self) -> bool {
        self.0.test()
    }

    fn drop_as_future(self: Box<Self>) {
        drop(self.0.into_future());
    }

    fn finish(self: Box<Self>) -> Ended {
        match self.0.wait() {
            Ok((buffers, _)) => (Ok(()), self.1(buffers)),
            Err(failed) => (Err(failed.error), self.1(failed.buffers)),
        }
    }
}

impl Started for JoinHandle<Vec<u32>> {
    fn test(&self) -> bool {
        unreachable!("a thread is only joined")
    }

    fn drop_as_future(self: Box<Self>) {
        unreachable!("a thread is only joined")
    }

    fn finish(self: Box<Self>) -> Ended {
        self.join().map_or_else(|error| (Err(error), Vec::new()), |output| (Ok(()), output))
    }
}

fn alone(request: Request<'static, Vec<u32>>) -> Box<dyn Started> {
    Box::new((request, (|buffer| buffer) as fn(_) -> _))
}

fn paired(request: Request<'static, (Vec<u32>, Vec<u32>)>) -> Box<dyn Started> {
    Box::new((request, (|(_, output)| output) as fn(_) -> _))
}

/// One member's call, in terms that every manner can make.
#[derive(Clone)]
enum Op {
    Barrier,
    Collective(Collective),
    Uneven(Vec<usize>, Vec<usize>),
    Send(usize, u32),
    Recv(usize, u32),
}

/// Writes the match once, for both the blocking and the non-blocking methods.
macro_rules! call {
    ($on:expr, $op:expr, $input:expr, $output:expr, $alone:expr, $paired:expr) => {{
        let sum = ReduceOp::Sum;
        match *$op {
            Op::Collective(Collective::Broadcast { root }) => $alone($on.broadcast($output, root)),
            Op::Collective(Collective::AllReduce) => $alone($on.all_reduce($output, sum)),
            Op::Collective(Collective::Scan) => $paired($on.scan_into($input, $output, sum)),
            Op::Collective(Collective::Reduce { root }) => {
                $paired($on.reduce($input, $output, sum, root))
            }
            Op::Collective(Collective::Gather { root }) => {
                $paired($on.gather($input, $output, root))
            }
            Op::Collective(Collective::Scatter { root }) => {
                $paired($on.scatter($input, $output, root))
            }
            Op::Collective(Collective::AllGather) => $paired($on.all_gather($input, $output)),
            Op::Collective(Collective::AllToAll) => $paired($on.all_to_all($input, $output)),
            Op::Collective(_) => $paired($on.reduce_scatter($input, $output, sum)),
            Op::Uneven(ref send, ref recv) => {
                $paired($on.all_to_all_v($input, $output, send, recv))
            }
            Op::Send(to, tag) => $alone($on.send($output, to, tag)),
            Op::Recv(from, tag) => $alone($on.recv($output, from, tag)),
            Op::Barrier => unreachable!("a barrier has no buffers"),
        }
    }};
}

fn block<B>(comm: &Comm, op: &Op, input: &B, output: &mut B) -> Result<()>
where
    B: BufferMut<FallibleDevice, Element = u32>,
{
    match op {
        Op::Barrier => comm.barrier(),
        _ => call!(comm, op, input, output, Result::from, Result::from),
    }
    .map(drop)
}

fn start(comm: &Comm, op: &Op, input: Vec<u32>, output: Vec<u32>) -> Box<dyn Started> {
    let calls = comm.nonblocking();
    match op {
        Op::Barrier => Box::new((calls.barrier(), (|()| Vec::new()) as fn(_) -> _)),
        _ => call!(calls, op, input, output, alone, paired),
    }
}

/// What a call must come to, unless its communicator ends.
struct Expected {
    step: usize,
    /// Whether it is refused, in which case the output is as it was.
    is_refused: bool,
    output: Vec<u32>,
}

impl Expected {
    fn check(&self, (result, output): Ended) -> Result<()> {
        let step = self.step;
        match result {
            Err(error) if error.kind().is_fatal() => return Err(error),
            Err(error) => assert!(
                self.is_refused && error.kind() == ErrorKind::Mismatch,
                "step {step}: {error:?}"
            ),
            Ok(()) => assert!(!self.is_refused, "step {step} has a mistake, yet succeeded"),
        }
        assert!(output == self.output, "step {step} left a wrong output");
        Ok(())
    }
}

pub(super) struct Rank<'a> {
    program: &'a Program,
    groups: HashMap<usize, Comm>,
    /// Each with the step after which it is waited for.
    started: Vec<(usize, Box<dyn Started>, Expected)>,
    /// What the schedule decided, which a replay must repeat.
    choices: &'a mut Vec<usize>,
}

impl<'a> Rank<'a> {
    /// Makes the steps of `world`'s rank. Returns whether it stayed to the end.
    pub(super) fn run(
        program: &'a Program,
        world: &Comm,
        choices: &'a mut Vec<usize>,
    ) -> Result<bool> {
        let groups = HashMap::from([(0, world.clone())]);
        let mut rank = Self { program, groups, started: Vec::new(), choices };
        for (index, step) in program.steps.iter().enumerate() {
            match program
                .exit
                .filter(|exit| (exit.rank, exit.step) == (world.rank(), index))
                .map(|exit| exit.how)
            {
                None => {}
                Some(Leaving::Returns) => return Ok(false),
                Some(Leaving::Fails) => return Err(Error::other(PLANTED_EXIT)),
                // Unlike `panic!`, this prints nothing.
                Some(Leaving::Panics) => resume_unwind(Box::new(PLANTED_EXIT)),
                Some(Leaving::Aborts) => {
                    world.abort(PLANTED_EXIT);
                    return Ok(false);
                }
            }
            if let Some(comm) = rank.groups.get(&step.group).cloned() {
                rank.step(&comm, index, step)?;
            }
            rank.finish(index)?;
        }
        rank.finish(usize::MAX).map(|()| true)
    }

    fn finish(&mut self, step: usize) -> Result<()> {
        while let Some(at) = self.started.iter().position(|(due, ..)| *due <= step) {
            let (_, call, expected) = self.started.remove(at);
            expected.check(call.finish())?;
        }
        Ok(())
    }

    fn step(&mut self, comm: &Comm, index: usize, step: &Step) -> Result<()> {
        let (me, size) = (comm.rank(), comm.world_size());
        let (next, last) = ((me + 1) % size, (me + size - 1) % size);
        let blunders = step.blunderer == Some(me);
        let len = step.len + usize::from(blunders && !step.is_labelled);
        // Each manner makes its call from a line of its own.
        let needs_label = !self.program.is_relaxed
            && matches!(step.action, Action::Collective(_) | Action::UnevenAllToAll)
            && step.manners.iter().any(|&manner| manner != step.manners[0]);
        let comm = &if step.is_labelled || needs_label {
            comm.with_label(index + usize::from(blunders && step.is_labelled))
        } else {
            comm.clone()
        };
        let data = Data { step: index, size, len };
        let blank = |like: &[u32]| vec![BLANK; like.len()];
        let own_tag = 100 + index as u32;
        let (op, input, before, after) = match step.action {
            Action::Barrier => (Op::Barrier, vec![], vec![], vec![]),
            Action::Collective(collective) => {
                let (input, after) = (data.input(collective, me), data.output(collective, me));
                let in_place =
                    matches!(collective, Collective::Broadcast { .. } | Collective::AllReduce);
                let before = if in_place { input.clone() } else { blank(&after) };
                (Op::Collective(collective), input, before, after)
            }
            Action::UnevenAllToAll => {
                let sent: Vec<_> = (0..size).map(|to| data.parcel(me, to)).collect();
                let due: Vec<_> = (0..size).map(|from| data.parcel(from, me)).collect();
                let [send, recv] = [&sent, &due].map(|all| all.iter().map(Vec::len).collect());
                (Op::Uneven(send, recv), sent.concat(), blank(&due.concat()), due.concat())
            }
            Action::Message { from, to, tag } if me == from => {
                (Op::Send(to, tag), vec![], data.share(me, 0), data.share(me, 0))
            }
            Action::Message { from, to, tag } if me == to => {
                (Op::Recv(from, tag), vec![], vec![BLANK; len], data.share(from, 0))
            }
            Action::Message { .. } => return Ok(()),
            Action::FanIn { root } if me != root => {
                (Op::Send(root, own_tag), vec![], data.share(me, 0), data.share(me, 0))
            }
            Action::FanIn { .. } => return self.collect(comm, data, own_tag),
            Action::Shift => {
                let mut output = vec![BLANK; len];
                comm.send_recv(&data.share(me, 0), &mut output, next, last, 0)?;
                assert!(output == data.share(last, 0), "step {index} shifted wrongly");
                return Ok(());
            }
            Action::Aside { from, to } => {
                let sent = data.share(from, 0);
                let send = (me == from)
                    .then(|| sent.clone())
                    .map(|it| comm.spawn(move |comm| comm.send(&it, to, own_tag).map(|_| it)));
                let recv = (me == to).then(|| comm.spawn(move |comm| comm.recv_vec(from, own_tag)));
                for thread in send.into_iter().chain(recv) {
                    let expected =
                        Expected { step: index, is_refused: false, output: sent.clone() };
                    self.started.push((index + len % 4, Box::new(thread), expected));
                }
                return Ok(());
            }
            Action::Split(ref groups) => return self.split(comm, groups, false),
            Action::List(ref groups) => return self.split(comm, groups, true),
            Action::Standoff => return Err(comm.send(&[0u8], next, own_tag).unwrap_err()),
        };
        let is_refused = step.blunderer.is_some();
        let output = if is_refused { before.clone() } else { after };
        self.call(
            comm,
            (&op, step.manners[me]),
            input,
            before,
            Expected { step: index, is_refused, output },
        )
    }

    fn call(
        &mut self,
        comm: &Comm,
        how: (&Op, Manner),
        input: Vec<u32>,
        mut output: Vec<u32>,
        expected: Expected,
    ) -> Result<()> {
        let ended = match how {
            (&Op::Recv(from, tag), Manner::Resident) if !expected.is_refused => {
                (Ok(()), comm.recv_vec(from, tag)?)
            }
            (op, Manner::Spawned) => {
                let op = op.clone();
                comm.spawn(move |comm| Ok((block(&comm, &op, &input, &mut output), output)))
                    .join()?
            }
            (op @ Op::Recv(..), Manner::Dropped)
                if !(self.program.is_relaxed || expected.is_refused) =>
            {
                let call = start(comm, op, Vec::new(), output.clone());
                // It may or may not have its message by the time that it is dropped.
                (0..3).take_while(|_| !call.test()).for_each(|_| std::thread::yield_now());
                call.drop_as_future();
                (block(comm, op, &input, &mut output), output)
            }
            (op, Manner::Dropped) => {
                let call = start(comm, op, input, output);
                if !(self.program.is_relaxed || matches!(op, Op::Send(..) | Op::Recv(..))) {
                    call.drop_as_future();
                }
                return Ok(());
            }
            (op, Manner::BesideADecoy) => {
                let decoy = comm.nonblocking().recv_up_to(Vec::new(), None, Some(UNUSED_TAG));
                let mut requests = vec![decoy];
                let ended = match *op {
                    Op::Recv(from, tag) if !expected.is_refused => {
                        let len = if output.len() == 1 {
                            comm.probe(Some(from), Some(tag)).map(|it| it.len)
                        } else {
                            Ok(output.len())
                        };
                        requests.push(comm.nonblocking().recv_up_to(
                            vec![BLANK; len? + 2],
                            Some(from),
                            Some(tag),
                        ));
                        let ended = requests.remove(Request::wait_any(&requests)?).finish();
                        ended.map_or_else(
                            |it| (Err(it), output),
                            |(values, status)| (Ok(()), values[..status.len].to_vec()),
                        )
                    }
                    _ => (block(comm, op, &input, &mut output), output),
                };
                requests.iter().for_each(|request| _ = request.cancel());
                ended
            }
            (op, Manner::Blocking) => (block(comm, op, &input, &mut output), output),
            (op, Manner::Resident) => {
                let (input, mut output) = (comm.upload(&input)?, comm.upload(&output)?);
                (block(comm, op, &input, &mut output), output.download()?)
            }
            (op, Manner::Deferred(steps)) => {
                self.started.push((
                    expected.step + steps,
                    start(comm, op, input, output),
                    expected,
                ));
                return Ok(());
            }
            (op, Manner::Polled) => {
                let call = start(comm, op, input, output);
                let limit =
                    if self.program.hazards() > 0 { POLLS_IF_IN_DANGER } else { usize::MAX };
                let polls = (0..limit).take_while(|_| !call.test());
                self.choices.push(polls.inspect(|_| std::thread::yield_now()).count());
                call.finish()
            }
        };
        expected.check(ended)
    }

    fn collect(&mut self, comm: &Comm, data: Data, tag: u32) -> Result<()> {
        let mut heard = vec![comm.rank()];
        while heard.len() < data.size {
            let mut output = vec![BLANK; data.len];
            let (from, output) = match heard.len() % 2 {
                0 => comm.recv_any_vec(tag)?,
                _ => (comm.recv_any(&mut output, tag)?.0, output),
            };
            assert!(!heard.contains(&from) && output == data.share(from, 0), "step {}", data.step);
            heard.push(from);
        }
        self.choices.extend(heard);
        Ok(())
    }

    fn split(&mut self, comm: &Comm, groups: &[usize], is_listed: bool) -> Result<()> {
        let (rank, members) = (comm.members()[comm.rank()], &self.program.groups);
        let place =
            |&group: &usize| Some((group, members[group].iter().position(|&it| it == rank)?));
        let Some((group, key)) = groups.iter().find_map(place) else {
            return if is_listed { Ok(()) } else { comm.skip_split() };
        };
        let member = |rank| comm.members().iter().position(|it| it == rank);
        let list = Vec::from_iter(members[group].iter().filter_map(member));
        let joined = if is_listed { comm.group(&list) } else { comm.split(group, key) }?;
        assert_eq!((joined.members(), joined.rank()), (&members[group][..], key));
        self.groups.insert(group, joined);
        Ok(())
    }
}
