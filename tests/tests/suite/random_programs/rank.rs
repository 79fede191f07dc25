//! One rank's way through a program, checking each result as it comes.

use std::collections::HashMap;
use std::panic::resume_unwind;

use ruccl_inprocess::testing::FallibleDevice;
use ruccl_inprocess::{
    BufferMut, Collective, Communicator, Error, ErrorKind, ReduceOp, Request, Result,
};

use super::data::Data;
use super::program::{Action, Leaving, Manner, Program, Step};

pub(super) type Comm = ruccl_inprocess::Comm<FallibleDevice>;

pub(super) const PLANTED_EXIT: &str = "a planted exit";

/// What an output holds before a call.
const BLANK: u32 = 0xb1a4c;

/// A rank that polls counts as running, so one that may be left alone must block in the end.
const POLLS_IF_IN_DANGER: usize = 20;

/// A call's result, and what its output holds.
type Landed = (Result<()>, Vec<u32>);

/// A non-blocking call, whatever its buffers.
trait Flight {
    fn test(&self) -> bool;
    fn land(self: Box<Self>) -> Landed;
}

impl<B: Send + 'static> Flight for (Request<'static, B>, fn(B) -> Vec<u32>) {
    fn test(&self) -> bool {
        self.0.test()
    }

    fn land(self: Box<Self>) -> Landed {
        match self.0.wait() {
            Ok((buffers, _)) => (Ok(()), self.1(buffers)),
            Err(failed) => (Err(failed.error), self.1(failed.buffers)),
        }
    }
}

fn alone(request: Request<'static, Vec<u32>>) -> Box<dyn Flight> {
    Box::new((request, (|buffer| buffer) as fn(_) -> _))
}

fn paired(request: Request<'static, (Vec<u32>, Vec<u32>)>) -> Box<dyn Flight> {
    Box::new((request, (|(_, output)| output) as fn(_) -> _))
}

/// One member's call, in terms that every manner can make.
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

fn start(comm: &Comm, op: &Op, input: Vec<u32>, output: Vec<u32>) -> Box<dyn Flight> {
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
    fn check(&self, (result, output): Landed) -> Result<()> {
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
    flights: Vec<(usize, Box<dyn Flight>, Expected)>,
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
        let mut rank = Self { program, groups, flights: Vec::new(), choices };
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
            rank.land(index)?;
        }
        rank.land(usize::MAX).map(|()| true)
    }

    fn land(&mut self, step: usize) -> Result<()> {
        while let Some(at) = self.flights.iter().position(|(due, ..)| *due <= step) {
            let (_, flight, expected) = self.flights.remove(at);
            expected.check(flight.land())?;
        }
        Ok(())
    }

    fn step(&mut self, comm: &Comm, index: usize, step: &Step) -> Result<()> {
        let (me, size) = (comm.rank(), comm.world_size());
        let (next, last) = ((me + 1) % size, (me + size - 1) % size);
        let len = step.len + usize::from(step.blunderer == Some(me));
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
            Action::Split(ref groups) => return self.split(comm, groups),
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
        let landed = match how {
            (&Op::Recv(from, tag), Manner::Resident) if !expected.is_refused => {
                (Ok(()), comm.recv_vec(from, tag)?)
            }
            (op, Manner::Blocking) => (block(comm, op, &input, &mut output), output),
            (op, Manner::Resident) => {
                let (input, mut output) = (comm.upload(&input)?, comm.upload(&output)?);
                (block(comm, op, &input, &mut output), output.download()?)
            }
            (op, Manner::Deferred(steps)) => {
                self.flights.push((
                    expected.step + steps,
                    start(comm, op, input, output),
                    expected,
                ));
                return Ok(());
            }
            (op, Manner::Polled) => {
                let flight = start(comm, op, input, output);
                let limit =
                    if self.program.hazards() > 0 { POLLS_IF_IN_DANGER } else { usize::MAX };
                let polls = (0..limit).take_while(|_| !flight.test());
                self.choices.push(polls.inspect(|_| std::thread::yield_now()).count());
                flight.land()
            }
        };
        expected.check(landed)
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

    fn split(&mut self, comm: &Comm, groups: &[usize]) -> Result<()> {
        let (rank, members) = (comm.members()[comm.rank()], &self.program.groups);
        let place =
            |&group: &usize| Some((group, members[group].iter().position(|&it| it == rank)?));
        let Some((group, key)) = groups.iter().find_map(place) else { return comm.skip_split() };
        let joined = comm.split(group, key)?;
        assert_eq!((joined.members(), joined.rank()), (&members[group][..], key));
        self.groups.insert(group, joined);
        Ok(())
    }
}
