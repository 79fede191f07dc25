//! The socket to the checker, which all the threads of a rank share.

use std::collections::BTreeMap;
use std::env;
use std::ffi::c_int;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use crate::handles::lock;
use crate::wire::{self, Frame, Request, Welcome, Wire, put_frame, read_frame};
use crate::{Result, mistake, process};

unsafe extern "C" {
    /// Ends the process without running `atexit` handlers, which might call MPI again.
    safe fn _exit(status: c_int) -> !;
}

static LINK: LazyLock<Link> = LazyLock::new(|| {
    Link::connect().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: this program cannot reach ruccl, its MPI: {error}");
        _exit(1)
    })
});

struct Link {
    welcome: Welcome,
    outbox: Mutex<Outbox>,
    inbox: Mutex<Inbox>,
    answered: Condvar,
    /// How many threads are waiting for answers.
    waiting: AtomicUsize,
}

struct Outbox {
    socket: UnixStream,
    /// Frames that have yet to be written.
    queued: Vec<u8>,
    questions: usize,
}

struct Inbox {
    /// None while a thread is reading from it.
    socket: Option<BufReader<UnixStream>>,
    /// What a thread has read for the others.
    answers: BTreeMap<usize, Vec<u8>>,
}

impl Link {
    fn connect() -> io::Result<Self> {
        let mut socket = inherited_socket().unwrap_or_else(start_own_checker)?;
        let executable = env::current_exe()?.to_string_lossy().into_owned();
        let mut hello = Vec::new();
        put_frame(&mut hello, 1, &Frame::Hello { executable, has_threads: process::has_threads() });
        socket.write_all(&hello)?;
        let mut reader = BufReader::new(socket.try_clone()?);
        Ok(Self {
            welcome: decode(&read_frame(&mut reader)?.1),
            outbox: Mutex::new(Outbox { socket, queued: Vec::new(), questions: 0 }),
            inbox: Mutex::new(Inbox { socket: Some(reader), answers: BTreeMap::new() }),
            answered: Condvar::new(),
            waiting: AtomicUsize::new(0),
        })
    }

    /// Waits for the answer to question `number`. One of the waiting threads reads for them all.
    fn answer(&self, number: usize) -> Vec<u8> {
        let mut inbox = lock(&self.inbox);
        loop {
            if let Some(answer) = inbox.answers.remove(&number) {
                return answer;
            }
            let Some(mut socket) = inbox.socket.take() else {
                inbox = self.answered.wait(inbox).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(inbox);
            // The checker has gone, and has said why.
            let (number, answer) = read_frame(&mut socket).unwrap_or_else(|_| _exit(1));
            inbox = lock(&self.inbox);
            inbox.socket = Some(socket);
            inbox.answers.insert(number, answer);
            if self.waiting.load(Ordering::SeqCst) > 1 {
                self.answered.notify_all();
            }
        }
    }

    /// Fails if so many `others` are waiting in calls, unless that is allowed.
    fn check_overlap(&self, others: usize) -> Result<()> {
        let problem = match (others, self.welcome.allows_threads, process::has_threads()) {
            (0, ..) | (_, true, _) => return Ok(()),
            (_, _, true) => "a seed or a search cannot schedule that",
            _ => "that needs MPI_THREAD_MULTIPLE",
        };
        Err(mistake(format!("another thread of this rank is in a call, and {problem}")))
    }
}

impl Outbox {
    fn flush(&mut self) {
        self.socket.write_all(&self.queued).unwrap_or_else(|_| _exit(1));
        self.queued.clear();
        self.queued.shrink_to(1 << 20);
    }
}

/// The socket that `ruccl` left open for this process. None if it is not a rank.
fn inherited_socket() -> Option<io::Result<UnixStream>> {
    let variable = env::var(wire::SOCKET_VARIABLE).ok()?;
    let mut fields = variable.split(':').map(|field| field.parse::<u64>().ok());
    let (descriptor, inode) = (c_int::try_from(fields.next()??).ok()?, fields.next()??);
    if fields.next().is_some_and(|parent| parent != Some(parent_id().into())) {
        return None;
    }
    // SAFETY: it is only looked at, and is not closed, until its inode shows it to be the socket.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    if !file.metadata().is_ok_and(|metadata| metadata.ino() == inode) {
        let problem =
            "a program between it and this one has closed its socket, or is the rank itself";
        return Some(Err(io::Error::other(problem)));
    }
    // Unlike the original, a clone is not passed on to children.
    Some(UnixStream::from(OwnedFd::from(ManuallyDrop::into_inner(file))).try_clone())
}

/// A program that no launcher started is a world of one rank, as in MPI.
fn start_own_checker() -> io::Result<UnixStream> {
    let (own, theirs) = UnixStream::pair()?;
    let ruccl = env::var_os(wire::PROGRAM_VARIABLE).unwrap_or_else(|| "ruccl".into());
    Command::new(ruccl).args(["mpi", "serve"]).stdin(OwnedFd::from(theirs)).spawn().map(|_| own)
}

fn decode<T: Wire>(mut answer: &[u8]) -> T {
    T::take(&mut answer).expect("the checker and the stand-in come from one version of ruccl")
}

/// What the checker has told this rank. The first use connects.
pub(crate) fn welcome() -> &'static Welcome {
    &LINK.welcome
}

/// Has `frame` go out with the next one that is sent.
pub(crate) fn queue(frame: &Frame) {
    put_frame(&mut lock(&LINK.outbox).queued, 0, frame);
}

/// Sends `frame` now.
pub(crate) fn send(frame: &Frame) {
    queue(frame);
    lock(&LINK.outbox).flush();
}

/// Sends a request whose answer the rank does not need.
pub(crate) fn tell(request: Request) -> Result<()> {
    if welcome().takes_turns {
        return ask(request);
    }
    LINK.check_overlap(LINK.waiting.load(Ordering::SeqCst))?;
    send(&Frame::Ask { request });
    Ok(())
}

/// Sends a request, and waits for its answer.
pub(crate) fn ask<T: Wire>(request: Request) -> Result<T> {
    LINK.check_overlap(LINK.waiting.fetch_add(1, Ordering::SeqCst))?;
    let number = {
        let outbox = &mut *lock(&LINK.outbox);
        outbox.questions += 1;
        put_frame(&mut outbox.queued, outbox.questions, &Frame::Ask { request });
        outbox.flush();
        outbox.questions
    };
    let answer = LINK.answer(number);
    LINK.waiting.fetch_sub(1, Ordering::SeqCst);
    Ok(decode(&answer))
}

/// Ends this process, and with it the job.
pub(crate) fn fail(report: String) -> ! {
    send(&Frame::Failed { report });
    _exit(1)
}

/// Values that are sent to the checker once, and named by a number afterwards.
pub(crate) struct Definitions<T>(Mutex<BTreeMap<T, usize>>);

impl<T: Ord + Clone> Definitions<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The number of `value`. If it is new, `define` makes the frame for it.
    pub(crate) fn number(&self, value: T, define: fn(T) -> Frame) -> usize {
        let mut known = lock(&self.0);
        let next = known.len();
        *known.entry(value).or_insert_with_key(|value| {
            queue(&define(value.clone()));
            next
        })
    }
}
