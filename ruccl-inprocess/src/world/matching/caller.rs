//! A member on its way through a call: waiting for its peers, helping, and taking the result.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Brief, Entered, Outcome, catch_panic};
use ruccl_core::{Error, ErrorKind, Result};

use super::shared::Shared;
use crate::executor::exit_engine;
use crate::sync::{self, Mutex, Ordering};
use crate::world::rendezvous::group::Group;
use crate::world::rendezvous::meeting::{Meeting, Success};
use crate::world::rendezvous::posting::{Posting, Resolution};
use crate::world::supervision::thread::RankThread;
use crate::world::supervision::wait::{Target, Wait};
use crate::world::waiting::{Event, Topics, Waiter};

pub(super) struct Caller {
    pub(super) shared: Arc<Shared>,
    pub(super) group: Arc<Group>,
    /// Its rank in the group.
    pub(super) member: usize,
    /// Its rank in the world.
    pub(super) rank: usize,
    /// The thread that its handle belongs to.
    pub(super) owner: Arc<RankThread>,
    pub(super) time_limit: Option<Duration>,
    /// Meetings that it has led for postings of this group, to be used again.
    pub(super) meetings: Mutex<Vec<sync::Arc<Meeting>>>,
}

impl Caller {
    /// The same thread, as `member` of `group`.
    pub(super) fn in_group(&self, group: Arc<Group>, member: usize) -> Self {
        Self { group, member, ..self.on_thread(Arc::clone(&self.owner)) }
    }

    /// The same member, for the thread `owner`.
    pub(super) fn on_thread(&self, owner: Arc<RankThread>) -> Self {
        let (shared, group) = (Arc::clone(&self.shared), Arc::clone(&self.group));
        Self { shared, group, owner, meetings: Mutex::default(), ..*self }
    }

    /// The thread of its rank that is calling.
    #[inline]
    pub(super) fn thread(&self) -> Cow<'_, Arc<RankThread>> {
        match self.owner.is_current() {
            true => Cow::Borrowed(&self.owner),
            false => Cow::Owned(self.shared.monitor.identify(self.rank, &self.owner)),
        }
    }

    /// Records `call`, unless it is refused.
    #[inline]
    pub(super) fn admit<C: Display + Into<Brief>>(&self, call: C) -> Result<()> {
        self.check_admission(&call)?;
        self.shared.monitor.history.record(self.rank, call, || ());
        Ok(())
    }

    /// Refuses `call` if its rank is gone or its thread is in another.
    #[inline]
    pub(super) fn check_admission(&self, call: &dyn Display) -> Result<()> {
        if self.is_admitted() { Ok(()) } else { self.check_unusual(call) }
    }

    /// Whether a call needs no further check, as on the handle's own thread.
    #[inline]
    pub(super) fn is_admitted(&self) -> bool {
        let (monitor, owner) = (&self.shared.monitor, &self.owner);
        let is_usual = owner.is_current()
            && !owner.is_busy.load(Ordering::Relaxed)
            && !monitor.is_gone(self.rank);
        monitor.resume(self.rank);
        is_usual
    }

    #[cold]
    fn check_unusual(&self, call: &dyn Display) -> Result<()> {
        let thread = self.thread();
        if self.shared.monitor.is_gone(self.rank) {
            return Err(self.shared.monitor.refusal(self.rank));
        }
        if thread.is_busy.load(Ordering::Relaxed) {
            let problem = "another thread is in a call of this rank; start a second thread with `spawn`, or give it a handle from `fork`";
            return Err(self.blame(Error::new(ErrorKind::ConcurrentUse, problem), call));
        }
        Ok(())
    }

    /// Hands the rank the `result` of a call.
    #[inline]
    pub(super) fn deliver<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.note_delivery(error))
    }

    #[cold]
    fn note_delivery(&self, error: &Error) {
        self.shared.unseen.note_seen(self.rank, error);
        if error.kind().is_fatal() {
            self.shared.monitor.tell(self.rank, self.group.name.id, error);
        }
    }

    /// [`deliver`](Self::deliver), for a call whose success restarts the world's time limits.
    #[inline]
    pub(super) fn conclude<T>(&self, result: Result<T>) -> Result<T> {
        self.note_conclusion(&result);
        result
    }

    #[inline]
    pub(super) fn note_conclusion<T>(&self, result: &Result<T>) {
        match result {
            Ok(_) => self.shared.note_activity(),
            Err(error) => self.note_delivery(error),
        }
    }

    /// Names this rank and its call in an error that concerns it alone.
    #[cold]
    pub(super) fn blame(&self, error: Error, call: &dyn Display) -> Error {
        error.context(format!("rank {}, {call}", self.rank)).with_ranks([self.rank])
    }

    /// Wakes the tasks that await `postings`, which have been resolved. Their ranks have just been woken.
    #[inline]
    pub(super) fn wake_tasks<'a>(&self, postings: impl Iterator<Item = &'a Posting>) {
        let events = postings.map(|it| (self.group.members[it.member], it as &dyn Event));
        self.shared.waiting.wake_tasks_of(events);
    }

    pub(super) fn close_group(&self, cause: &Error) {
        self.group.close(&self.shared.waiting, cause);
    }

    pub(super) fn wait(&self, target: Target, call: Brief) -> Wait {
        Wait { group: Arc::clone(&self.group), rank: self.rank, call, target, is_dropped: false }
    }

    #[inline]
    fn waiter(&self, thread: &RankThread, bytes: usize) -> Waiter<'_> {
        Waiter {
            rank: self.rank,
            thread: thread.id,
            peers: &self.group.members,
            bytes,
            topics: Topics::ALL,
        }
    }

    /// Waits until `ready`, which depends only on work that is under way.
    #[inline]
    pub(super) fn wait_for_work(&self, bytes: usize, ready: impl Fn() -> bool) {
        if !ready() {
            self.shared.waiting.until(
                self.waiter(&self.thread(), bytes),
                |_| false,
                ready,
                || || None,
            );
        }
    }

    /// Waits until `ready`, which depends on the members that `is_awaited`, in a call of about
    /// `bytes`. If they cannot come, one of the waits that `describe` returns is failed,
    /// which must make it ready.
    #[inline]
    pub(super) fn wait_for_peers<W: AsRef<[Wait]>>(
        &self,
        bytes: usize,
        is_awaited: impl Fn(usize) -> bool,
        ready: impl Fn() -> bool,
        describe: impl FnOnce() -> W,
    ) {
        self.wait_among((&self.group.members, Topics::ALL), bytes, is_awaited, ready, describe);
    }

    /// Like [`wait_for_peers`](Self::wait_for_peers), where only these `peers` and `topics` matter.
    #[inline]
    fn wait_among<W: AsRef<[Wait]>>(
        &self,
        (peers, topics): (&[usize], Topics),
        bytes: usize,
        is_awaited: impl Fn(usize) -> bool,
        ready: impl Fn() -> bool,
        describe: impl FnOnce() -> W,
    ) {
        let Shared { waiting, monitor, .. } = &*self.shared;
        let thread = self.thread();
        thread.is_busy.store(true, Ordering::Relaxed);
        let waiter = Waiter { peers, topics, ..self.waiter(&thread, bytes) };
        waiting.until(waiter, is_awaited, ready, || {
            let registration = monitor.register(thread.id, describe());
            move || registration.check(self.time_limit)
        });
        thread.is_busy.store(false, Ordering::Relaxed);
    }

    /// Waits for `peer`, a rank of the world, for as long as it can without sleeping, and returns whether
    /// it became `ready`. The caller is the handle's own thread.
    #[inline]
    pub(super) fn stay_awake_for(
        &self,
        peer: usize,
        bytes: usize,
        ready: impl Fn() -> bool,
    ) -> bool {
        let waiter = Waiter { peers: &[peer], ..self.waiter(&self.owner, bytes) };
        self.owner.is_busy.store(true, Ordering::Relaxed);
        let is_ready = self.shared.waiting.stay_awake(waiter, |_| true, &ready);
        self.owner.is_busy.store(false, Ordering::Relaxed);
        is_ready
    }

    /// Whether `peers`, which are ranks of the world, make it `ready` within a moment.
    #[inline]
    pub(super) fn expect_of(&self, peers: &[usize], ready: impl Fn() -> bool) -> bool {
        self.shared.waiting.expect(Waiter { peers, ..self.waiter(&self.owner, 0) }, ready)
    }

    /// Runs items of a meeting until none is left to claim.
    ///
    /// # Safety
    ///
    /// As for [`Meeting::help`].
    #[inline]
    pub(super) unsafe fn help(&self, meeting: &Meeting, number: u64) {
        let waiting = &self.shared.waiting;
        // SAFETY: this function's contract is that one's.
        if unsafe { meeting.help(number, waiting.home(self.member)) } {
            waiting.wake(&self.group.members);
        }
    }

    /// Helps with a meeting that is sure to be led, waits until it is done, and takes its result.
    ///
    /// # Safety
    ///
    /// No later number of this meeting can be led before this returns.
    #[inline]
    pub(super) unsafe fn attend(
        &self,
        meeting: &Meeting,
        number: u64,
        bytes: usize,
    ) -> Result<Success> {
        self.wait_for_work(bytes, || meeting.is_led(number));
        // SAFETY: this number is led, and no later one can be before this function returns.
        unsafe { self.help(meeting, number) };
        self.wait_for_work(bytes, || meeting.is_done(number));
        // SAFETY: this number is done, and no later one can be led before this function returns.
        unsafe { meeting.result() }
    }

    /// Waits until `posting` has ended, in what `describe` returns, and helps with its work.
    pub(super) fn finish(
        &self,
        posting: &Posting,
        describe: impl FnOnce() -> Wait,
    ) -> Result<Outcome> {
        let ((bytes, entered), is_resolved) = (posting.load(), || posting.resolution().is_some());
        if !is_resolved() {
            let peers = posting.peers(&self.group.members);
            self.wait_among(
                (peers, posting.topics()),
                bytes,
                |_| true,
                is_resolved,
                || [describe()],
            );
        }
        self.leave(self.complete(posting)?, entered)
    }

    /// Helps with the work of `posting`, which has been resolved, until it has ended.
    pub(super) fn complete(&self, posting: &Posting) -> Result<Success> {
        match posting.resolution().expect("it has been waited for") {
            Resolution::Ended(result) => result.clone(),
            // SAFETY: the posting holds the meeting, so it is not reused.
            Resolution::Open(meeting) => unsafe {
                self.attend(meeting, Meeting::ONCE, posting.load().0)
            },
        }
    }

    /// Exits the engine that this member `entered`, if a device took the job.
    #[inline]
    pub(super) fn leave(&self, success: Success, entered: Option<&Entered>) -> Result<Outcome> {
        if let Some(done) = success.launched {
            let exited = entered.map_or(Ok(()), |entered| exit_engine(entered, &done));
            // This may be the last reference, and the fence's destructor is the device's code.
            let _ = catch_panic(|| drop(done));
            let exited = exited.map_err(|error| self.blame(error, &"leaving a call"));
            exited.inspect_err(|error| self.close_group(error))?;
        }
        Ok(success.outcome)
    }
}
