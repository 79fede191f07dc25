//! Waiting for, testing, awaiting and cancelling a call that has been started.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ruccl_core::backend::{Dropped, Outcome, Pending, Staging, poll_any};
use ruccl_core::{Error, ErrorKind, Result};

use crate::control::{Attention, Control, Readiness, Stage};
use crate::group::Group;
use crate::progress::{Completion, Progress};

/// A call that is being advanced.
pub(crate) struct Started<T> {
    group: Arc<Group>,
    control: Arc<Control>,
    completion: Arc<Completion<Result<T>>>,
    first_tested: Option<Instant>,
    /// How many failures the rank had seen when it started the call.
    failures_seen: u64,
}

/// A call with buffers. Its future owns their staging, and gives it back with the length to store.
pub(crate) type Staged = Started<(Outcome, Staging)>;

impl<T: Send + 'static> Started<T> {
    /// Starts the future that `call` makes. A fatal error of it ends the group.
    pub(crate) fn new<F: Future<Output = Result<T>> + Send + 'static>(
        group: &Arc<Group>,
        control: Control,
        call: impl FnOnce(Arc<Group>, Arc<Control>) -> F + Send + 'static,
    ) -> Self {
        let (control, failures_seen) = (Arc::new(control), group.process.unseen.failures_seen());
        group.process.count_call();
        let own = (Arc::clone(group), Arc::clone(&control));
        let completion = group.progress().spawn(|| async move {
            let (group, control) = own;
            let result = call(Arc::clone(&group), Arc::clone(&control)).await;
            if let Some(error) = result.as_ref().err().filter(|error| error.kind().is_fatal()) {
                group.end(error);
            }
            group.progress().wake_later(control.become_ready(Readiness::Ended));
            result
        });
        Self { group: Arc::clone(group), control, completion, first_tested: None, failures_seen }
    }

    fn progress(&self) -> &Progress {
        self.group.progress()
    }

    fn result(&self) -> Result<T> {
        self.control.attend(Attention::Waiting, self.control.now());
        self.progress().wait(&self.completion)
    }
}

impl Staged {
    /// Sends its first packets now, and leaves the rest to the background thread.
    pub(crate) fn in_background(self) -> Box<dyn Pending> {
        self.progress().pass();
        self.progress().unpark_background();
        Box::new(self)
    }

    /// Waits for it, and stores its result.
    pub(crate) fn finish(self, loses_error: bool) -> Result<Outcome> {
        let group = &self.group;
        let result = self
            .result()
            .and_then(|(outcome, staging)| store(group, staging, outcome.len).map(|()| outcome));
        let unseen = &group.process.unseen;
        match &result {
            Err(_) if self.control.stage() == Stage::Withdrawn => {}
            Err(error) if !loses_error => unseen.mark_seen(error),
            Err(error) if unseen.failures_seen() == self.failures_seen => unseen.add_dropped(error),
            _ => {}
        }
        result
    }

    /// Makes a pass in which the time limit counts from the first such pass.
    fn watch(&mut self) {
        self.first_tested = self.first_tested.or_else(|| self.control.now());
        self.control.attend(Attention::Watching, self.first_tested);
        self.progress().pass();
    }

    fn has_ended(&self) -> bool {
        self.control.readiness() == Readiness::Ended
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

impl Pending for Staged {
    fn test(&mut self) -> bool {
        self.watch();
        self.control.attend(Attention::None, None);
        self.control.readiness() != Readiness::Pending
    }

    /// The call stays watched, so that its time limit wakes the task.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.watch();
        self.control.poll(waker)
    }

    /// For a send this takes a round trip, since only the receiver knows whether it has been matched.
    fn cancel(&mut self) -> bool {
        let control = &self.control;
        control.ask_to_cancel();
        if control.stage() == Stage::Cancelling {
            control.attend(Attention::Watching, control.now());
            let is_decided = || self.has_ended() || control.stage() == Stage::Committed;
            self.progress().drive(|| is_decided().then_some(()));
            control.attend(Attention::None, None);
        }
        control.stage() == Stage::Withdrawn
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.finish(false)
    }

    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        // Its peers may be waiting for a call that the rank will not get to make.
        if std::thread::panicking() && !self.has_ended() {
            let rank = self.group.world_rank();
            let report = format!("rank {rank} panicked, and left a call unfinished");
            let error = Error::new(ErrorKind::RankLost, report).with_ranks([rank]);
            self.group.process.unseen.mark_seen(&error);
            self.group.end(&error);
        }
        self.finish(dropped.loses_error)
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
        it.as_any()?.downcast_ref::<Staged>().filter(|it| std::ptr::eq(it.progress(), progress))
    });
    let Some(calls) = own.collect::<Option<Vec<_>>>() else { return poll_any(pending) };
    let attend = |attention| {
        calls.iter().for_each(|call| call.control.attend(attention, call.control.now()))
    };
    let states = || calls.iter().map(|call| call.control.readiness());
    let choose = || {
        let ended = states().position(|it| matches!(it, Readiness::Ended | Readiness::PeerFailed));
        ended.or_else(|| states().all(|it| it == Readiness::PeersReturned).then_some(0))
    };
    attend(Attention::Watching);
    let index = choose().unwrap_or_else(|| progress.drive(choose));
    attend(Attention::None);
    index
}
