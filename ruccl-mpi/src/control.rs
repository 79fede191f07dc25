//! The state that a running call shares with its handle: cancelling, its time limit, and whether a
//! wait would block.

use std::sync::{Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::mailbox::Entry;
use crate::progress::lock;
use crate::schedule::TaskId;

/// How far a call is from being withdrawn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// A non-blocking send or receive that has not been matched.
    Unmatched,
    /// The same, which the program wants to withdraw.
    Cancelling,
    Withdrawn,
    /// It will run to its end.
    Committed,
}

/// What the program is doing about a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attention {
    None,
    /// It has tested the call, and may well do so again.
    Tested,
    Testing,
    /// It awaits the call, or waits for any of several, and may yet cancel it.
    Watching,
    Waiting,
    /// It has dropped the request, and that waits.
    Dropping,
}

impl Attention {
    /// Whether a thread waits for this call alone, until it ends.
    pub(crate) fn is_blocked(self) -> bool {
        matches!(self, Self::Waiting | Self::Dropping)
    }
}

/// Whether a wait for a call would end at once, and why.
///
/// A message whose peers have left fails only when it is waited for, since it may yet be cancelled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    Pending,
    PeersReturned,
    PeerFailed,
    Ended,
}

/// Shared by a call's future and its handle.
pub(crate) struct Control {
    /// None for a call that only its own thread polls.
    pub(crate) task: Option<TaskId>,
    pub(crate) limit: Option<Duration>,
    state: Mutex<State>,
    /// The offer that a non-blocking receive has taken, in case it must give the message back.
    pub(crate) taken: OnceLock<Entry>,
}

struct State {
    stage: Stage,
    attention: Attention,
    /// When the time limit began to count, if it is running.
    since: Option<Instant>,
    readiness: Readiness,
    waker: Option<Waker>,
}

impl Control {
    /// For a call that this thread waits for from the start.
    #[inline]
    pub(crate) fn blocking(limit: Option<Duration>) -> Self {
        Self::new(None, limit, Stage::Committed, Attention::Waiting)
    }

    pub(crate) fn of_task(task: TaskId, limit: Option<Duration>, stage: Stage) -> Self {
        Self::new(Some(task), limit, stage, Attention::None)
    }

    #[inline]
    fn new(
        task: Option<TaskId>,
        limit: Option<Duration>,
        stage: Stage,
        attention: Attention,
    ) -> Self {
        let since = limit.filter(|_| attention.is_blocked()).map(|_| Instant::now());
        let state = State { stage, attention, since, readiness: Readiness::Pending, waker: None };
        Self { task, limit, state: Mutex::new(state), taken: OnceLock::new() }
    }

    /// The time, if the call has a limit. Otherwise it is not worth reading.
    #[inline]
    pub(crate) fn now(&self) -> Option<Instant> {
        self.limit.map(|_| Instant::now())
    }

    /// The time limit counts from `since`.
    #[inline]
    pub(crate) fn attend(&self, attention: Attention, since: Option<Instant>) {
        let mut state = lock(&self.state);
        (state.attention, state.since) = (attention, since);
    }

    pub(crate) fn attention(&self) -> Attention {
        lock(&self.state).attention
    }

    /// The time limit and when it began to count, if it is running.
    #[inline]
    pub(crate) fn running_limit(&self) -> Option<(Duration, Instant)> {
        Some((self.limit?, lock(&self.state).since?))
    }

    pub(crate) fn may_yet_be_cancelled(&self) -> bool {
        let state = lock(&self.state);
        matches!(state.stage, Stage::Unmatched | Stage::Cancelling) && !state.attention.is_blocked()
    }

    pub(crate) fn stage(&self) -> Stage {
        lock(&self.state).stage
    }

    pub(crate) fn set_stage(&self, stage: Stage) {
        lock(&self.state).stage = stage;
    }

    pub(crate) fn ask_to_cancel(&self) {
        let stage = &mut lock(&self.state).stage;
        if *stage == Stage::Unmatched {
            *stage = Stage::Cancelling;
        }
    }

    pub(crate) fn readiness(&self) -> Readiness {
        lock(&self.state).readiness
    }

    /// Returns the waker of whoever awaits the call.
    #[must_use]
    pub(crate) fn become_ready(&self, readiness: Readiness) -> Option<Waker> {
        let mut state = lock(&self.state);
        state.readiness = readiness;
        state.waker.take()
    }

    #[must_use]
    pub(crate) fn take_waker(&self) -> Option<Waker> {
        lock(&self.state).waker.take()
    }

    /// Whether the call is ready. If not, `waker` is kept until it is.
    pub(crate) fn poll(&self, waker: &Waker) -> bool {
        // Cloning and dropping a waker run the executor's code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        if state.readiness == Readiness::Pending {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        state.readiness != Readiness::Pending
    }
}
