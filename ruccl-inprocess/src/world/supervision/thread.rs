//! A rank's threads, as far as ruccl can see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use ruccl_core::backend::Brief;

use crate::sync::plain::Mutex;
use crate::world::rendezvous::group::CallId;
use crate::world::rendezvous::thread_order::Clock;
use crate::world::waiting::{ThreadId, identity};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The one that a rank starts with.
    First,
    /// Whichever thread uses a handle from `fork`.
    Fork,
    Spawned,
}

/// One thread of a rank, across all of its handles' clones and groups.
#[repr(align(128))]
pub(crate) struct RankThread {
    pub(crate) id: ThreadId,
    pub(crate) origin: Origin,
    /// The [`identity`] of the thread or coroutine that last acted as this one, or 0.
    user: AtomicUsize,
    /// How many times that has changed.
    handovers: AtomicUsize,
    has_ended: AtomicBool,
    /// Whether it is waiting for a peer. This only explains a mistake, so it need not be exact.
    pub(crate) is_busy: AtomicBool,
    pub(crate) probing: Mutex<Option<Probing>>,
    pub(crate) clock: Mutex<Clock>,
    /// The last collective that it started, while their order is checked.
    pub(crate) last_start: Mutex<Option<CallId>>,
}

/// A run of `try_probe`s. It lasts until its rank makes another call.
#[derive(Clone)]
pub(crate) struct Probing {
    /// How many calls the rank had made.
    pub(crate) calls: usize,
    pub(crate) since: Duration,
    pub(crate) latest: Brief,
}

impl RankThread {
    pub(crate) fn new(id: ThreadId, origin: Origin) -> Arc<Self> {
        let (user, handovers, has_ended, is_busy, probing, clock, last_start) = Default::default();
        Arc::new(Self {
            id,
            origin,
            user,
            handovers,
            has_ended,
            is_busy,
            probing,
            clock,
            last_start,
        })
    }

    /// Whether the calling thread is the one that last acted as this.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.user.load(Ordering::Relaxed) == identity()
    }

    /// Notes that the calling thread acts as this one.
    pub(crate) fn adopt(&self) {
        self.user.store(identity(), Ordering::Relaxed);
        self.handovers.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether two of the system's threads have used its handles. A fork is often set up by one and
    /// then moved to another, which does not count.
    pub(crate) fn is_shared(&self) -> bool {
        self.handovers.load(Ordering::Relaxed) > if self.origin == Origin::Fork { 2 } else { 1 }
    }

    pub(crate) fn end(&self) {
        // Only the first thread can be revived, and its user is still the same then.
        if self.origin != Origin::First {
            self.user.store(0, Ordering::Relaxed);
        }
        self.has_ended.store(true, Ordering::Release);
    }

    pub(crate) fn revive(&self) {
        self.has_ended.store(false, Ordering::Release);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }
}
