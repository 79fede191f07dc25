//! Waiting for, testing, awaiting and cancelling a call that has been started.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ruccl_core::Result;
use ruccl_core::backend::{Dropped, Outcome, Pending, poll_any};

use crate::control::{Control, Stage};
use crate::group::Group;
use crate::progress::{Completion, Progress};
use crate::staging::Staging;

/// A call that is being advanced.
pub(crate) struct Started<T> {
    group: Arc<Group>,
    control: Arc<Control>,
    completion: Arc<Completion<Result<T>>>,
    first_tested: Option<Instant>,
    /// How many failures the rank had seen when it started the call.
    failures_seen: u64,
}

/// A call with buffers. Its future owns their staging, and gives it back.
pub(crate) type Staged = Started<(Outcome, Staging)>;

impl<T: Send + 'static> Started<T> {
    /// Starts the future that `call` makes. A fatal error of it ends the group.
    pub(crate) fn new<F: Future<Output = Result<T>> + Send + 'static>(
        group: &Arc<Group>,
        control: Control,
        call: impl FnOnce(Arc<Group>, Arc<Control>) -> F,
    ) -> Self {
        let (control, failures_seen) = (Arc::new(control), group.process.unseen.failures_seen());
        let (call, own) = (call(Arc::clone(group), Arc::clone(&control)), Arc::clone(group));
        let completion = group.progress().spawn(async move {
            call.await.inspect_err(|error| {
                if error.kind().is_fatal() {
                    own.end(error);
                }
            })
        });
        Self { group: Arc::clone(group), control, completion, first_tested: None, failures_seen }
    }

    fn progress(&self) -> &Progress {
        self.group.progress()
    }

    fn result(&self) -> Result<T> {
        self.control.set_awaited(Some(Instant::now()));
        self.progress().wait(&self.completion)
    }

    /// Waits for a result that the program will see.
    pub(crate) fn into_result(self) -> Result<T> {
        self.result().inspect_err(|_| self.group.process.unseen.count_seen_failure())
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
        let result = self.result().and_then(|(outcome, staging)| {
            staging.finish().map(|()| outcome).map_err(|error| {
                let rank = group.world_rank();
                let error =
                    error.context(format!("rank {rank}, storing a result")).with_ranks([rank]);
                group.end(&error);
                error
            })
        });
        let unseen = &group.process.unseen;
        match &result {
            Err(_) if self.control.stage() == Stage::Withdrawn => {}
            Err(_) if !loses_error => unseen.count_seen_failure(),
            Err(error) if unseen.failures_seen() == self.failures_seen => unseen.add_dropped(error),
            _ => {}
        }
        result
    }

    /// Makes a pass in which the time limit counts from the first such pass.
    fn look(&mut self) {
        self.control.set_awaited(Some(*self.first_tested.get_or_insert_with(Instant::now)));
        self.progress().pass();
    }
}

impl Pending for Staged {
    fn test(&mut self) -> bool {
        self.look();
        self.control.set_awaited(None);
        self.completion.is_filled()
    }

    /// The call stays awaited, so that its time limit or a lost peer wakes the task.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.look();
        self.completion.poll(waker)
    }

    /// For a send this takes a round trip, since only the receiver knows whether it has been matched.
    fn cancel(&mut self) -> bool {
        self.control.ask_to_cancel();
        self.control.set_awaited(Some(Instant::now()));
        self.progress()
            .drive(|| self.completion.is_filled() || self.control.stage() == Stage::Committed);
        self.control.set_awaited(None);
        self.control.stage() == Stage::Withdrawn
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.finish(false)
    }

    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        self.finish(dropped.loses_error)
    }

    fn as_any(&mut self) -> Option<&mut dyn Any> {
        Some(self)
    }
}

/// Waits until one of `pending` has ended, and returns its index. Time limits count from now.
pub(crate) fn wait_any(progress: &Progress, pending: &mut [&mut dyn Pending]) -> usize {
    let own = pending.iter_mut().map(|it| {
        it.as_any()?.downcast_ref::<Staged>().filter(|it| std::ptr::eq(it.progress(), progress))
    });
    let Some(calls) = own.collect::<Option<Vec<_>>>() else { return poll_any(pending) };
    let set_awaited = |since| calls.iter().for_each(|call| call.control.set_awaited(since));
    let ended = || calls.iter().position(|call| call.completion.is_filled());
    set_awaited(Some(Instant::now()));
    progress.drive(|| ended().is_some());
    set_awaited(None);
    ended().expect("one has just been seen to end")
}
