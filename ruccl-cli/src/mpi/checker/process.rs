//! A rank's process: starting it, reading its frames, and interpreting its exit status.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::fmt::Write as _;
use std::io::{self, BufReader, IsTerminal, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ruccl_inprocess::Error;
use ruccl_mpi_sys::wire::{self, Frame, Request, STACK_MARK, Signature, Wire};

use super::output::Output;
use super::stack::Stack;
use super::{Job, Kind, Program, lock};
use crate::mpi::system;

/// How many of a rank's last calls a report on its failure shows.
const CALLS_SHOWN: usize = 4;

const NO_BODY: &str = "ended before the body of `on_ranks` had run\n  \
    hint: each rank runs the test again, and must come to the same call, on the test's own thread";

pub(super) struct Process {
    pub(super) rank: usize,
    job: &'static Job,
    /// None if it started by itself.
    child: Option<(u32, Output)>,
    socket: UnixStream,
    /// It stays locked until a frame has been taken note of.
    reader: Mutex<BufReader<UnixStream>>,
    /// Whether it may call from several threads at once. None if it ended without a call.
    hello: OnceLock<Option<bool>>,
    state: Mutex<State>,
    changed: Condvar,
}

/// What the process has told, and how it ended.
#[derive(Default)]
struct State {
    /// None before its first call.
    executable: Option<Arc<Path>>,
    stacks: Vec<&'static Stack>,
    signatures: Vec<Arc<Signature>>,
    last_calls: VecDeque<(String, usize)>,
    /// Its latest panic, unless that has been caught.
    panic: Option<String>,
    is_unwinding: bool,
    /// The report on a call that failed in the process itself.
    refusal: Option<String>,
    is_finalized: bool,
    /// The number of the `MPI_Finalize` in which it waits for the other ranks.
    held: Option<usize>,
    is_released: bool,
    status: Option<ExitStatus>,
}

impl Process {
    pub(super) fn start(job: &'static Job, rank: usize) -> io::Result<Arc<Self>> {
        let (socket, theirs) = UnixStream::pair()?;
        let theirs = fs::File::from(OwnedFd::from(theirs));
        let mut child = command(job, rank, &theirs)?.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            thread::Builder::new().spawn(move || system::forward_terminal(&mut input))?;
        }
        let output = Output::start(job, rank, &mut child)?;
        let process = Self::new(job, rank, Some((child.id(), output)), socket)?;
        let reaped = Arc::clone(&process);
        thread::Builder::new().spawn(move || reaped.reap(child))?;
        Ok(process)
    }

    /// The process at the other end of `socket`, as rank 0.
    pub(super) fn attach(job: &'static Job, socket: UnixStream) -> io::Result<Arc<Self>> {
        Self::new(job, 0, None, socket)
    }

    fn new(
        job: &'static Job,
        rank: usize,
        child: Option<(u32, Output)>,
        socket: UnixStream,
    ) -> io::Result<Arc<Self>> {
        let reader = Mutex::new(BufReader::new(socket.try_clone()?));
        let (hello, state, changed) = Default::default();
        Ok(Arc::new(Self { rank, job, child, socket, reader, hello, state, changed }))
    }

    /// Waits for its first call, and returns whether it may call from several threads at once. None if it
    /// ends without one.
    pub(super) fn hello(&self) -> Option<bool> {
        *self.hello.get_or_init(|| match self.next_frame(&mut lock(&self.reader))? {
            (_, Frame::Hello { has_threads, .. }) => Some(has_threads),
            _ => None,
        })
    }

    /// The next request, with the number of its answer. None once the process has ended.
    pub(super) fn next_request(&self) -> Option<(usize, Request)> {
        loop {
            let frame = self.next_frame(&mut lock(&self.reader))?;
            if let (number, Frame::Ask { request }) = frame {
                // What it printed before this call then comes before anything that the call leads to.
                self.child.iter().for_each(|(_, output)| output.pass_on());
                return Some((number, request));
            }
        }
    }

    /// Takes note of all the frames that are left. Nobody else gets one, and so sees no gap.
    fn drain(&self) {
        let reader = &mut lock(&self.reader);
        while self.next_frame(reader).is_some() {}
    }

    fn next_frame(&self, reader: &mut BufReader<UnixStream>) -> Option<(usize, Frame)> {
        let Ok((number, bytes)) = wire::read_frame(reader) else {
            if self.child.is_none() {
                // Its status is its own parent's to judge.
                self.update(|state| state.status = Some(ExitStatus::default()));
            }
            return None;
        };
        let garbled =
            || Frame::Failed { report: format!("rank {} wrote to ruccl's socket", self.rank) };
        let frame = Frame::take(&mut &bytes[..]).unwrap_or_else(garbled);
        self.take_note(&frame);
        Some((number, frame))
    }

    fn take_note(&self, frame: &Frame) {
        let (state, symbols) = (&mut *lock(&self.state), &self.job.symbols);
        match frame {
            Frame::Hello { executable, .. } => {
                state.executable = Some(Path::new(executable).into())
            }
            Frame::Stack { addresses } => {
                state
                    .stacks
                    .extend(state.executable.as_ref().map(|it| symbols.stack(it, addresses)));
            }
            Frame::Signature { signature } => state.signatures.push(Arc::new(signature.clone())),
            // The `mpi` crate panics in turn if a request is dropped while the program's panic unwinds.
            Frame::Panicked { file, .. }
                if state.panic.is_some() && symbols.is_plumbing(file.as_ref()) => {}
            Frame::Panicked { report, .. } => state.panic = Some(report.clone()),
            Frame::Unwinding => state.is_unwinding = true,
            Frame::Recovered => (state.panic, state.is_unwinding) = (None, false),
            Frame::Failed { report } => state.refusal = Some(state.with_lines(report)),
            Frame::Ask { request: Request::Finalize { .. } } => state.is_finalized = true,
            Frame::Ask { request } => {
                let Some(call) = request.call() else { return };
                if state.last_calls.len() == CALLS_SHOWN {
                    state.last_calls.pop_front();
                }
                state.last_calls.push_back(([&*call.name, &call.arguments].concat(), call.stack));
            }
        }
    }

    pub(super) fn stack(&self, number: usize) -> &'static Stack {
        lock(&self.state).stacks[number]
    }

    pub(super) fn signature(&self, number: usize) -> Arc<Signature> {
        Arc::clone(&lock(&self.state).signatures[number])
    }

    /// `report` with lines in place of the marks of its stacks.
    pub(super) fn with_lines(&self, report: &str) -> String {
        lock(&self.state).with_lines(report)
    }

    /// Answers the frame with this `number`, unless that is 0.
    pub(super) fn answer(&self, number: usize, answer: &impl Wire) {
        if number != 0 {
            let mut bytes = Vec::new();
            wire::put_frame(&mut bytes, number, answer);
            // If the process has ended, `reap` says so.
            let _ = (&self.socket).write_all(&bytes);
        }
    }

    /// Keeps it in its `MPI_Finalize` until it is released, or for the time limit.
    pub(super) fn hold(self: Arc<Self>, number: usize) {
        let limit = self.job.settings.checks.time_limit().unwrap_or(Duration::MAX);
        lock(&self.state).held = Some(number);
        thread::spawn(move || {
            let is_held = |state: &mut State| !(state.is_released || state.is_unwinding);
            drop(self.changed.wait_timeout_while(lock(&self.state), limit, is_held));
            self.release();
            // It may yet tell of panics, and must not fill the socket.
            self.drain();
        });
    }

    /// Lets it return from `MPI_Finalize`.
    pub(super) fn release(&self) {
        self.update(|state| {
            state.is_released = true;
            self.answer(state.held.take().unwrap_or(0), &());
        });
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    pub(super) fn is_finalized(&self) -> bool {
        lock(&self.state).is_finalized
    }

    pub(super) fn is_unwinding(&self) -> bool {
        lock(&self.state).is_unwinding
    }

    fn reap(&self, mut child: Child) {
        let status = child.wait().expect("nothing else waits for the child");
        // A child of the process may still have the socket open.
        let _ = self.socket.shutdown(Shutdown::Read);
        // After a success, the proxy needs the frames that are left.
        if !status.success() {
            self.drain();
        }
        self.child.iter().for_each(|(_, output)| output.finish());
        self.update(|state| state.status = Some(status));
        self.wait_for_success();
    }

    /// Waits for it to end, and returns whether it ended well. A failure with a report ends the job.
    pub(super) fn wait_for_success(&self) -> bool {
        let state = self.changed.wait_while(lock(&self.state), |state| state.status.is_none());
        let status = state.unwrap_or_else(PoisonError::into_inner).status;
        if let Some(report) = self.own_failure() {
            self.job.fail(&Error::other(report));
        }
        status.is_some_and(|status| status.success())
    }

    /// Waits for it to end, at most until `deadline`.
    pub(super) fn wait_until(&self, deadline: Instant) {
        let left = deadline.saturating_duration_since(Instant::now());
        drop(
            self.changed
                .wait_timeout_while(lock(&self.state), left, |state| state.status.is_none()),
        );
    }

    /// Kills it, and waits until its output has been passed on or the `deadline` has come.
    pub(super) fn stop(&self, deadline: Instant) {
        if let Some((id, _)) = self.child.as_ref().filter(|_| lock(&self.state).status.is_none()) {
            // It may have left the guardian's group.
            system::kill(*id as c_int);
            self.wait_until(deadline);
        }
    }

    /// Tests often keep their `Universe` in a static. One that has run to its end need not finalize.
    fn has_finished_test(&self) -> bool {
        let verdict = match self.job.kind {
            Kind::Program => return false,
            Kind::WholeTest => return true,
            Kind::TestBody => "returned",
            Kind::ListedTest => "ok. 1 passed",
        };
        self.child.as_ref().is_some_and(|(_, output)| output.has_test_result(verdict))
    }

    /// The report on how it has failed by itself, if it has.
    pub(super) fn own_failure(&self) -> Option<String> {
        let (state, kind) = (&*lock(&self.state), self.job.kind);
        if state.refusal.is_some() && state.panic.as_ref().is_none_or(|_| !state.is_unwinding) {
            return state.refusal.clone();
        }
        let is_initialized = state.executable.is_some();
        let how = match (state.status.map(|it| (it.code(), it.signal())), &state.panic) {
            (None, panic) => panic.clone().filter(|_| state.is_unwinding)?,
            (Some((Some(0), _)), _) if state.is_finalized || self.has_finished_test() => {
                return None;
            }
            (Some((Some(0), _)), _) if is_initialized => "ended without MPI_Finalize".to_owned(),
            (Some((Some(0), _)), _) if kind == Kind::TestBody => NO_BODY.to_owned(),
            (Some((Some(0), _)), _) => return None,
            // The test harness has said why.
            (Some((Some(_), _)), _)
                if kind.is_conditional() && self.rank == 0 && !is_initialized =>
            {
                return None;
            }
            (Some((_, None | Some(libc::SIGABRT))), Some(panic)) => panic.clone(),
            (Some((_, Some(signal))), _) => {
                format!("crashed with {}", ExitStatus::from_raw(signal))
            }
            (Some((code, None)), None) => format!("ended with a failure, status {}", code?),
        };
        let mut report = format!("rank {} {how}", self.rank);
        for (index, (call, stack)) in state.last_calls.iter().enumerate() {
            let heading = if index == 0 { "\n  its last calls:" } else { "" };
            let _ = write!(report, "{heading}\n    {call} {}", state.stacks[*stack]);
        }
        Some(report)
    }
}

impl State {
    fn with_lines(&self, report: &str) -> String {
        let pieces = report.split(STACK_MARK).enumerate().map(|(index, piece)| {
            let stack = piece.parse().ok().and_then(|number: usize| self.stacks.get(number));
            stack.filter(|_| index % 2 == 1).map_or(piece.to_owned(), ToString::to_string)
        });
        pieces.collect()
    }
}

/// The command for `rank`, which inherits `socket`.
fn command(job: &Job, rank: usize, socket: &fs::File) -> io::Result<Command> {
    let (Program { words, variables, folder }, ranks) = (&job.programs[rank], job.programs.len());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables.iter().cloned());
    folder.iter().for_each(|folder| _ = command.current_dir(folder));

    let mut address = format!("{}:{}", socket.as_raw_fd(), socket.metadata()?.ino());
    if job.kind == Kind::Program {
        // Programs look at these to tell whether a launcher has started them.
        for name in ["OMPI_COMM_WORLD_", "OMPI_COMM_WORLD_LOCAL_", "PMI_"] {
            command.env(format!("{name}RANK"), rank.to_string());
            command.env(format!("{name}SIZE"), ranks.to_string());
        }
    } else {
        // A program that a test starts is not that test's rank.
        address += &format!(":{}", std::process::id());
    }
    command.env(wire::SOCKET_VARIABLE, address);
    system::pass_on(&mut command, socket.as_raw_fd());

    // As under `mpirun`, only rank 0 has input. It is not in the terminal's group, and so cannot read that.
    command.stdin(match rank {
        0 if io::stdin().is_terminal() => Stdio::piped(),
        0 => Stdio::inherit(),
        _ => Stdio::null(),
    });
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(job.guardian.group());
    Ok(command)
}
