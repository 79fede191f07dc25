//! A rank's threads, as far as ruccl can see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::sync::plain::Mutex;
use crate::world::waiting::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The one that a rank starts with.
    First,
    /// Whichever thread uses a handle from `fork`.
    Fork,
    Spawned,
}

/// One thread of a rank, across all of its handles' clones and groups.
#[repr(align(128))]
pub(super) struct RankThread {
    pub(super) id: ThreadId,
    pub(super) origin: Origin,
    /// The system's thread that last acted as this one, or 0.
    user: AtomicUsize,
    /// How many times that has changed.
    handovers: AtomicUsize,
    has_ended: AtomicBool,
    /// Whether it is waiting for a peer. This only explains a mistake, so it need not be exact.
    pub(super) is_busy: AtomicBool,
    /// While it does nothing but try probes in vain: how many calls its rank had made, and since when.
    pub(super) probing: Mutex<Option<(usize, Duration)>>,
}

/// A number that no other live thread of the system has.
#[inline]
fn system_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl RankThread {
    pub(super) fn new(id: ThreadId, origin: Origin) -> Arc<Self> {
        let (user, handovers, has_ended, is_busy, probing) = Default::default();
        Arc::new(Self { id, origin, user, handovers, has_ended, is_busy, probing })
    }

    /// Whether the calling thread is the one that last acted as this.
    #[inline]
    pub(super) fn is_current(&self) -> bool {
        self.user.load(Ordering::Relaxed) == system_thread()
    }

    /// Notes that the calling thread acts as this one.
    pub(super) fn adopt(&self) {
        self.user.store(system_thread(), Ordering::Relaxed);
        self.handovers.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether two of the system's threads have used its handles. A fork is often set up by one and
    /// then moved to another, which does not count.
    pub(super) fn is_shared(&self) -> bool {
        self.handovers.load(Ordering::Relaxed) > if self.origin == Origin::Fork { 2 } else { 1 }
    }

    pub(super) fn end(&self) {
        self.user.store(0, Ordering::Relaxed);
        self.has_ended.store(true, Ordering::Release);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }
}
