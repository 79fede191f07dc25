//! A member on its way through a call: waiting for its peers, helping, and taking the result.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Call, Entered, Message, Outcome, Pending};
use ruccl_core::{Error, ErrorKind, Result};

use super::group::Group;
use super::meeting::Meeting;
use super::monitor::LineId;
use super::wait::{Envelope, Target, Wait};
use crate::sync::{AtomicBool, Ordering, Padded, thread};

/// One line of control of a rank, across all of its clones and groups.
pub(super) struct Line {
    pub(super) id: LineId,
    /// Whether a thread is in a call. It only explains a mistake, so it need not be exact.
    busy: Padded<AtomicBool>,
}

impl Line {
    pub(super) fn new(id: LineId) -> Arc<Self> {
        Arc::new(Self { id, busy: Padded::default() })
    }
}

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) group: Arc<Group>,
    /// Its rank in the group.
    pub(super) member: usize,
    pub(super) line: Arc<Line>,
    pub(super) time_limit: Option<Duration>,
}

impl Caller {
    /// Its rank in the world.
    #[inline]
    pub(super) fn rank(&self) -> usize {
        self.group.members[self.member]
    }

    /// Runs `work` as this line's one call, or refuses `call` if the line is busy or its rank gone.
    #[inline]
    pub(super) fn alone<R>(
        &self,
        call: &dyn Display,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if self.line.busy.load(Ordering::Relaxed) || self.group.world.monitor.is_gone(self.rank()) {
            return Err(self.refuse(call));
        }
        self.occupy(work)
    }

    #[inline]
    fn occupy<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.line.busy.store(true, Ordering::Relaxed);
        let result = work();
        self.line.busy.store(false, Ordering::Relaxed);
        if let Err(error) = &result
            && error.kind().is_fatal()
        {
            self.group.world.monitor.tell(self.rank(), Some(error));
        }
        result
    }

    #[cold]
    fn refuse(&self, call: &dyn Display) -> Error {
        self.group.world.monitor.fate(self.rank()).unwrap_or_else(|| {
            let problem = "another thread is in a call of this rank; a second thread needs a handle from `fork`";
            self.blame(Error::new(ErrorKind::ConcurrentUse, problem), call)
        })
    }

    /// Names this rank and its call in an error that concerns it alone.
    pub(super) fn blame(&self, error: Error, call: &dyn Display) -> Error {
        error.context(format!("rank {}, {call}", self.rank())).with_ranks([self.rank()])
    }

    pub(super) fn describe_call(&self, call: &Call<'_>, number: u64) -> Arc<str> {
        format!("{call}, {}", self.group.occasion(number)).into()
    }

    pub(super) fn describe_message(&self, message: &Message) -> Arc<str> {
        if self.group.is_world {
            message.to_string()
        } else {
            format!("{message}, in {}", self.group)
        }
        .into()
    }

    /// Waits until `ready`, which depends on other members arriving, in a call of about `bytes`.
    /// If they cannot, the group is closed, and that must make it ready too.
    #[inline]
    pub(super) fn wait_for_peers(
        &self,
        bytes: usize,
        is_awaited: impl Fn(usize) -> bool,
        ready: impl Fn() -> bool,
        describe: impl FnOnce() -> (Target, Arc<str>),
    ) {
        let world = &self.group.world;
        if !world.patience.linger((self.rank(), &self.group.members), bytes, is_awaited, &ready) {
            let (target, doing) = describe();
            world.monitor.sleep(
                self.rank(),
                &ready,
                Some((self.wait(target, doing), self.time_limit)),
            );
        }
    }

    fn wait(&self, target: Target, doing: Arc<str>) -> Wait {
        Wait {
            group: Arc::clone(&self.group),
            member: self.member,
            line: self.line.id,
            target,
            doing,
        }
    }

    /// Waits until `ready`, which depends only on work that is under way.
    #[inline]
    fn wait_for_work(&self, bytes: usize, ready: impl Fn() -> bool) {
        let world = &self.group.world;
        if !ready()
            && !world.patience.linger((self.rank(), &self.group.members), bytes, |_| false, &ready)
        {
            world.monitor.sleep(self.rank(), &ready, None);
        }
    }

    /// Helps with a meeting that is sure to be led, waits until it is done, and takes its verdict.
    /// Those that wait for it are among the world's `ranks`.
    ///
    /// # Safety
    ///
    /// No later number of this meeting can be led before this returns.
    #[inline]
    pub(super) unsafe fn attend(
        &self,
        (meeting, number): (&Meeting, u64),
        ranks: &[usize],
        bytes: usize,
        entered: Option<&Entered>,
    ) -> Result<Outcome> {
        let world = &self.group.world;
        self.wait_for_work(bytes, || meeting.is_led(number));
        // SAFETY: it is led, and the caller's promise.
        if unsafe { meeting.help(number, world.patience.home(self.member)) } {
            world.monitor.wake(ranks.iter().copied());
        }
        self.wait_for_work(bytes, || meeting.is_done(number));
        // SAFETY: as above.
        let verdict = unsafe { meeting.verdict() }?;
        if let (Some(done), Some(entered)) = (&verdict.launched, entered) {
            entered.engine.exit(done).map_err(|error| {
                let error = self.blame(error, &"leaving a call");
                self.group.fail(&error);
                error
            })?;
        }
        Ok(verdict.outcome)
    }
}

/// A call on the board, or a message in a mailbox.
pub(super) struct Ticket {
    pub(super) caller: Caller,
    pub(super) meeting: Arc<Meeting>,
    pub(super) target: Target,
    pub(super) doing: Arc<str>,
    pub(super) bytes: usize,
    pub(super) entered: Option<Entered>,
    /// Whether it has been tested.
    pub(super) polled: bool,
}

impl Ticket {
    /// A ticket for a call that never got as far as its peers.
    pub(super) fn failed(caller: Caller, error: Error) -> Self {
        let meeting = Arc::new(Meeting::new());
        // SAFETY: nobody else knows of this meeting.
        unsafe { meeting.conclude(Err(error)) };
        let target = Target::Board(0, Arc::clone(&meeting));
        Self { caller, meeting, target, doing: "".into(), bytes: 0, entered: None, polled: false }
    }

    pub(super) fn finish(&self) -> Result<Outcome> {
        let Self { caller, meeting, bytes, .. } = self;
        if !meeting.is_led(Meeting::ONCE) {
            let describe = || (self.target.clone(), Arc::clone(&self.doing));
            caller.wait_for_peers(*bytes, |_| true, || meeting.is_led(Meeting::ONCE), describe);
        }
        let members = &caller.group.members;
        let ranks = match self.target {
            Target::Message(Envelope { peer: Some(peer), .. }, _) => {
                &[caller.rank(), members[peer]]
            }
            _ => &members[..],
        };
        // SAFETY: the meeting is held only once.
        unsafe { caller.attend((meeting, Meeting::ONCE), ranks, *bytes, self.entered.as_ref()) }
    }
}

impl Pending for Ticket {
    fn test(&mut self) -> bool {
        let monitor = &self.caller.group.world.monitor;
        // Its own arrival may have been the last that a deadlock among the others was lacking.
        let is_first = !std::mem::replace(&mut self.polled, true);
        if !self.meeting.is_led(Meeting::ONCE) && (is_first || monitor.has_departures()) {
            monitor.poll(&self.caller.wait(self.target.clone(), Arc::clone(&self.doing)));
        }
        self.meeting.is_done(Meeting::ONCE)
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        if thread::panicking() && !self.meeting.is_led(Meeting::ONCE) {
            // The peers may be waiting for a call that this rank will now never make.
            let rank = self.caller.rank();
            let report = format!("rank {rank} panicked\n  it left unfinished {}", self.doing);
            self.caller.group.fail(&Error::new(ErrorKind::RankLost, report).with_ranks([rank]));
        }
        self.caller.occupy(|| self.finish())
    }
}
