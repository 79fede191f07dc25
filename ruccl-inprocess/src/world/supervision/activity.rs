//! When a rank of the world last ended a call. Time limits count from there.
//!
//! Reading a clock would slow every small call. So a call only raises a flag, and whoever needs the
//! time looks at that flag several times within a limit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::sync::Padded;
use crate::sync::plain::Mutex;
use crate::world::waiting::Waiting;

/// A waiter looks this many times within its limit, so it gives up late by at most that share of it.
const LOOKS_PER_LIMIT: u32 = 8;

#[derive(Default)]
pub(crate) struct Activity {
    /// Whether a call has ended since the last look.
    is_new: Padded<AtomicBool>,
    last: Mutex<Sighting>,
}

/// The last time that a call was seen to have ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Sighting {
    time: Duration,
    /// Tells two sightings apart when a simulated clock has not moved between them.
    number: u64,
}

impl Activity {
    /// Notes that a call has succeeded.
    #[inline]
    pub(crate) fn note(&self, waiting: &Waiting) {
        if !self.is_new.load(Ordering::Relaxed) {
            self.raise(waiting);
        }
    }

    #[cold]
    fn raise(&self, waiting: &Waiting) {
        self.is_new.store(true, Ordering::Relaxed);
        // A seeded world can afford to read its clock, which makes time limits exact.
        if waiting.is_seeded() {
            self.look(waiting.now());
        }
    }

    /// The latest sighting, as of `now`.
    pub(crate) fn look(&self, now: Duration) -> Sighting {
        let mut last = self.last.lock();
        if self.is_new.load(Ordering::Relaxed) {
            self.is_new.store(false, Ordering::Relaxed);
            *last = Sighting { time: now, number: last.number + 1 };
        }
        *last
    }

    /// How long a wait that began at `since` may go before it looks again. None if it has passed its `limit`.
    pub(crate) fn next_look(
        &self,
        waiting: &Waiting,
        since: Duration,
        limit: Duration,
    ) -> Option<Duration> {
        let now = waiting.now();
        let left = limit.saturating_sub(now.saturating_sub(since.max(self.look(now).time)));
        let step = if waiting.is_seeded() { left } else { limit / LOOKS_PER_LIMIT };
        (!left.is_zero()).then_some(left.min(step))
    }
}
