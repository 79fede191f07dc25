//! What the program has asked of a call that is under way, and whether it would have to wait.

use std::sync::{Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::progress::lock;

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
    /// It tests the call, awaits it, or waits for any of several, and may yet cancel it.
    Watching,
    Waiting,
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
    limit: Option<Duration>,
    state: Mutex<State>,
    /// A call asks once, however many waits it is made of.
    pub(crate) question: OnceLock<Question>,
}

/// What a call that has run out of time has asked the other processes.
pub(crate) struct Question {
    pub(crate) number: u64,
    pub(crate) asked: Instant,
    pub(crate) limit: Duration,
}

struct State {
    stage: Stage,
    attention: Attention,
    /// When the time limit, if there is one, began to count.
    since: Option<Instant>,
    readiness: Readiness,
    waker: Option<Waker>,
}

impl Control {
    #[inline]
    pub(crate) fn new(limit: Option<Duration>, stage: Stage, attention: Attention) -> Self {
        let (readiness, since) = (Readiness::Pending, limit.map(|_| Instant::now()));
        let state = Mutex::new(State { stage, attention, since, readiness, waker: None });
        Self { limit, state, question: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn has_limit(&self) -> bool {
        self.limit.is_some()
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

    pub(crate) fn is_attended(&self) -> bool {
        lock(&self.state).attention != Attention::None
    }

    /// The time limit, if the program has attended to the call for that long.
    #[inline]
    pub(crate) fn expired_limit(&self) -> Option<Duration> {
        self.limit.filter(|&limit| {
            let State { attention, since, .. } = *lock(&self.state);
            attention != Attention::None && since.is_some_and(|since| since.elapsed() >= limit)
        })
    }

    pub(crate) fn may_yet_be_cancelled(&self) -> bool {
        let state = lock(&self.state);
        matches!(state.stage, Stage::Unmatched | Stage::Cancelling)
            && state.attention != Attention::Waiting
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
