//! Work that members share without a leader.

use crate::sync::{AtomicU64, Ordering, UnsafeCell, fence};

/// One of the equal pieces that the bytes of a call or message are cut into.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Stripe {
    /// `2 * number - 1` once a member has taken it in the meeting with that number, and `2 * number` once it
    /// is done. Numbers rise, so nothing has to be reset.
    stage: AtomicU64,
    /// Stands for its bytes, which loom cannot see.
    bytes: UnsafeCell<()>,
}

// SAFETY: the cell holds nothing.
unsafe impl Sync for Stripe {}

/// The stripes of one meeting. Any member may take any, so none waits for a member that is not running.
/// All must stay until they [are done](Self::are_done), and then no later one begins without them.
#[derive(Clone, Copy)]
pub(crate) struct Stripes<'a> {
    pub(crate) all: &'a [Stripe],
    pub(crate) number: u64,
}

impl Stripes<'_> {
    #[inline]
    pub(crate) fn is_taken(self, stripe: usize) -> bool {
        self.all[stripe].stage.load(Ordering::Relaxed) >= 2 * self.number - 1
    }

    #[inline]
    pub(crate) fn are_done(self) -> bool {
        let is_done = |it: &Stripe| it.stage.load(Ordering::Acquire) == 2 * self.number;
        self.all.iter().all(|it| is_done(it) && it.bytes.with(|_| true))
    }

    /// Does `stripe` with `work`, unless it has been taken. Returns whether all are done after that, in which
    /// case the caller must wake the members.
    #[inline]
    pub(crate) fn run(self, stripe: usize, work: impl FnOnce()) -> bool {
        let (Stripe { stage, bytes }, taken) = (&self.all[stripe], 2 * self.number - 1);
        let take = |now| (now < taken).then_some(taken);
        if stage.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_err() {
            return false;
        }
        bytes.with_mut(|_| work());
        stage.store(taken + 1, Ordering::Release);
        // Of two that finish together, at least one sees the other.
        fence(Ordering::SeqCst);
        self.are_done()
    }
}
