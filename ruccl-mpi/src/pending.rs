//! Waiting for, testing, awaiting and cancelling a call that has been started.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ruccl_core::backend::{Brief, Dropped, Message, Outcome, Pending, Returned, Staging, poll_any};
use ruccl_core::{Error, ErrorKind, Result};

use crate::control::{Attention, Control, Readiness, Stage};
use crate::group::Group;
use crate::messages;
use crate::progress::{Completion, Progress};

/// A call that is being advanced.
pub(crate) struct Started {
    group: Arc<Group>,
    control: Arc<Control>,
    completion: Arc<Completion<Result<Finished>>>,
    brief: Brief,
    first_tested: Option<Instant>,
    is_awaited: bool,
    /// How many fatal errors the rank had seen when it started the call.
    fatal_errors_seen: u64,
}

/// What the future of a call that has succeeded gives.
pub(crate) struct Finished {
    pub(crate) outcome: Outcome,
    /// It has yet to store the result.
    pub(crate) staging: Staging,
    /// The call, if it is a receive that may have to give its message back. Its region is on the host.
    pub(crate) receive: Option<Box<Message>>,
}

impl Started {
    /// Starts the future that `call` makes. A fatal error of it ends the group.
    pub(crate) fn new<F: Future<Output = Result<Finished>> + Send + 'static>(
        group: &Arc<Group>,
        (limit, stage): (Option<Duration>, Stage),
        brief: Brief,
        call: impl FnOnce(Arc<Group>, Arc<Control>) -> F + Send + 'static,
    ) -> Self {
        let task = group.progress().next_task();
        let control = Arc::new(Control::of_task(task, limit, stage));
        let fatal_errors_seen = group.process.unseen.fatal_errors_seen();
        let own = (Arc::clone(group), Arc::clone(&control));
        let completion = group.progress().spawn(task, || async move {
            let (group, control) = own;
            let result = call(Arc::clone(&group), Arc::clone(&control)).await;
            group.conclude(&result);
            group.progress().wake_later(control.become_ready(Readiness::Ended));
            result
        });
        let group = Arc::clone(group);
        let (first_tested, is_awaited) = (None, false);
        Self { group, control, completion, brief, first_tested, is_awaited, fatal_errors_seen }
    }

    fn progress(&self) -> &Progress {
        self.group.progress()
    }

    /// Sends its first packets now, and leaves the rest to the background thread.
    pub(crate) fn in_background(self) -> Box<dyn Pending> {
        self.progress().pass();
        self.progress().unpark_background();
        Box::new(self)
    }

    fn has_ended(&self) -> bool {
        self.control.readiness() == Readiness::Ended
    }

    /// Has the next pass poll the call, which then acts on what the program has asked of it.
    fn wake(&self) {
        if let Some(task) = self.control.task.filter(|_| !self.has_ended()) {
            self.progress().endpoint().schedule.wake(task);
        }
    }

    /// Notes what the program is doing about the call. Its time limit counts from `since`.
    fn watch(&self, attention: Attention, since: Option<Instant>) {
        self.control.attend(attention, since);
        if since.is_some() {
            self.wake();
        }
    }

    /// Makes a pass in which the time limit counts from the first such pass.
    fn look(&mut self, attention: Attention) {
        self.first_tested = self.first_tested.or_else(|| self.control.now());
        self.watch(attention, self.first_tested);
        self.progress().pass();
    }

    fn set_awaited(&mut self, is_awaited: bool) {
        if std::mem::replace(&mut self.is_awaited, is_awaited) != is_awaited {
            let count = &mut self.progress().endpoint().watch.futures_awaited;
            *count = if is_awaited { *count + 1 } else { *count - 1 };
        }
    }

    fn result(&mut self, attention: Attention) -> Result<Finished> {
        self.set_awaited(false);
        self.watch(attention, self.control.now());
        // A message whose peers have left has been waiting to see whether it is cancelled.
        if self.control.stage() != Stage::Committed {
            self.wake();
        }
        self.progress().wait(&self.completion)
    }

    /// Waits for it, and stores its result.
    fn finish(mut self, dropped: Dropped) -> Result<Outcome> {
        let attention = if dropped.loses_error { Attention::Dropping } else { Attention::Waiting };
        let result = self.result(attention).and_then(|Finished { outcome, staging, .. }| {
            store(&self.group, staging, outcome.len).map(|()| outcome)
        });
        let process = &self.group.process;
        let is_excused = || process.unseen.fatal_errors_seen() != self.fatal_errors_seen;
        match &result {
            Err(_) if self.control.stage() == Stage::Withdrawn => {}
            Err(error) if !dropped.loses_error => self.group.deliver(error),
            Err(error) if !is_excused() => {
                process.unseen.add_of_request(error, "a dropped request failed");
            }
            Ok(_) if dropped.loses_result && !is_excused() => self.report_lost_result(),
            _ => {}
        }
        result
    }

    fn report_lost_result(&self) {
        let (process, call) = (&self.group.process, &self.brief);
        if process.is_relaxed || std::thread::panicking() {
            return;
        }
        let problem = format!(
            "rank {}, {call} owns its buffer; lend it with `&mut` in a scope, or take it back with \
             `wait`",
            process.rank
        );
        let error = Error::new(ErrorKind::InvalidArgument, problem).with_ranks([process.rank]);
        process.unseen.add_of_request(&error, "a request was dropped with its result");
    }

    /// Puts back in the mailbox what a receive has `finished` with. Returns whether it did.
    fn return_message(&self, Finished { outcome, receive, .. }: &Finished) -> bool {
        let (Some(receive), Some(&entry)) = (receive, self.control.taken.get()) else {
            return false;
        };
        // SAFETY: the receive has succeeded. Its region is still lent, or belongs to its staging.
        let Ok(data) = (unsafe { Returned::new(receive, self.group.rank, outcome) }) else {
            return false;
        };
        let mut endpoint = self.progress().endpoint();
        // Once the rank has left, no receive can come.
        if endpoint.departure(self.group.world_rank()).is_some() {
            let ranks = [entry.from, self.group.world_rank()];
            self.group.process.report_lost_message(ranks, data.send());
        } else if let Some(task) = endpoint.mailbox.give_back(entry, data) {
            endpoint.schedule.wake(task);
        }
        true
    }
}

/// Takes `len` elements of a result to the device, if that is where they belong.
#[inline]
pub(crate) fn store(group: &Group, staging: Staging, len: usize) -> Result<()> {
    staging.finish(len).map_err(|error| {
        let rank = group.world_rank();
        let error = error.context(format!("rank {rank}, storing a result")).with_ranks([rank]);
        group.end(&error);
        error
    })
}

impl Pending for Started {
    fn test(&mut self, _: usize) -> bool {
        self.look(Attention::Testing);
        self.control.attend(Attention::Tested, None);
        let is_ready = self.control.readiness() != Readiness::Pending;
        if !is_ready {
            self.progress().endpoint().watch.has_polled = true;
        }
        is_ready
    }

    /// The call stays watched, so that its time limit wakes the task.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.look(Attention::Watching);
        let is_ready = self.control.poll(waker);
        self.set_awaited(!is_ready);
        is_ready
    }

    /// For a send this takes a round trip, since only the receiver knows whether it has been matched.
    fn cancel(&mut self) -> bool {
        // Dropping a future starts with this, and nobody awaits the call from then on.
        self.set_awaited(false);
        let control = &self.control;
        drop(control.take_waker());
        control.ask_to_cancel();
        if control.stage() == Stage::Cancelling {
            control.attend(Attention::Watching, control.now());
            self.wake();
            let is_decided = || self.has_ended() || control.stage() == Stage::Committed;
            self.progress().drive(|| is_decided().then_some(()));
        }
        control.attend(Attention::None, None);
        control.stage() == Stage::Withdrawn
    }

    fn has_succeeded(&mut self) -> bool {
        self.completion.holds(Result::is_ok)
    }

    /// It waits for long data, which the sender's background thread sends whatever its rank is doing.
    fn give_back(&mut self) -> bool {
        let mut result = self.result(Attention::Dropping);
        let is_given_back = result.as_ref().is_ok_and(|finished| self.return_message(finished));
        if is_given_back {
            result = Err(messages::withdraw(&self.control));
        }
        self.completion.fill(result);
        is_given_back
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.finish(Dropped::default())
    }

    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        // Its peers may be waiting for a call that the rank will not get to make.
        if std::thread::panicking() && !self.has_ended() {
            let rank = self.group.world_rank();
            let report = format!("rank {rank} panicked, and left a call unfinished");
            let error = Error::new(ErrorKind::RankLost, report).with_ranks([rank]);
            self.group.end(&error);
            self.group.deliver(&error);
        }
        self.finish(dropped)
    }

    fn as_any(&mut self) -> Option<&mut dyn Any> {
        Some(self)
    }
}

/// Waits until one of `pending` has ended, and returns its index. Time limits count from now.
///
/// A message whose peers have returned counts only if all are like it.
pub(crate) fn wait_any(progress: &Progress, pending: &mut [&mut dyn Pending]) -> usize {
    let own = pending.iter_mut().map(|it| {
        it.as_any()?.downcast_ref::<Started>().filter(|it| std::ptr::eq(it.progress(), progress))
    });
    let Some(calls) = own.collect::<Option<Vec<_>>>() else { return poll_any(pending) };
    let states = || calls.iter().map(|call| call.control.readiness());
    let choose = || {
        let ended = states().position(|it| matches!(it, Readiness::Ended | Readiness::PeerFailed));
        ended.or_else(|| states().all(|it| it == Readiness::PeersReturned).then_some(0))
    };
    choose().unwrap_or_else(|| {
        calls.iter().for_each(|call| call.watch(Attention::Watching, call.control.now()));
        let index = progress.drive(choose);
        calls.iter().for_each(|call| call.control.attend(Attention::None, None));
        index
    })
}
