//! What the program has asked of a call that is under way.

use std::sync::Mutex;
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

/// Shared by a call's future and its handle.
pub(crate) struct Control {
    limit: Option<Duration>,
    /// Set only while the program waits for the call, or tests it.
    awaited_since: Mutex<Option<Instant>>,
    stage: Mutex<Stage>,
}

impl Control {
    pub(crate) fn new(limit: Option<Duration>, stage: Stage) -> Self {
        Self { limit, awaited_since: Mutex::new(None), stage: Mutex::new(stage) }
    }

    pub(crate) fn set_awaited(&self, since: Option<Instant>) {
        *lock(&self.awaited_since) = since;
    }

    /// The time limit, if the program has waited for that long.
    pub(crate) fn expired_limit(&self) -> Option<Duration> {
        let has_passed = |limit| lock(&self.awaited_since).is_some_and(|it| it.elapsed() >= limit);
        self.limit.filter(|&limit| has_passed(limit))
    }

    /// Whether nothing depends on the call yet, so that a peer's departure is no failure.
    pub(crate) fn may_yet_be_cancelled(&self) -> bool {
        self.stage() == Stage::Unmatched && lock(&self.awaited_since).is_none()
    }

    pub(crate) fn stage(&self) -> Stage {
        *lock(&self.stage)
    }

    pub(crate) fn set_stage(&self, stage: Stage) {
        *lock(&self.stage) = stage;
    }

    pub(crate) fn ask_to_cancel(&self) {
        let mut stage = lock(&self.stage);
        if *stage == Stage::Unmatched {
            *stage = Stage::Cancelling;
        }
    }
}
