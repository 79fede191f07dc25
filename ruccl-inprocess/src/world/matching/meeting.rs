//! The life of one call after its members have all arrived.

use ruccl_core::Result;
use ruccl_core::backend::Outcome;
use ruccl_core::engine::Fence;

use crate::executor::{Bound, Job, ShareOut};
use crate::settings::Settings;
use crate::sync::{AtomicU64, AtomicUsize, Ordering, Padded, UnsafeCell};

/// What every member of a meeting takes away.
#[derive(Clone, Debug, Default)]
pub(super) struct Verdict {
    pub(super) outcome: Outcome,
    /// If a device took the job, what each member must exit its engine with.
    pub(super) launched: Option<Fence>,
}

impl From<Bound> for Verdict {
    fn from(Bound { stats, launched }: Bound) -> Self {
        let mut outcome = Outcome::default();
        outcome.stats = stats;
        Self { outcome, launched }
    }
}

/// How far a leader took its meeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Led {
    Open,
    Done,
}

/// The place where calls are bound and run. It can be used again for a higher `number`.
///
/// The leader alone writes the contents, before it raises the stage. Others only read them, and only
/// after they have seen that.
#[derive(Debug)]
pub(super) struct Meeting {
    /// `2 * number - 1` when that meeting is open, and `2 * number` when it is done.
    stage: Padded<AtomicU64>,
    unfinished: Padded<AtomicUsize>,
    contents: UnsafeCell<Contents>,
}

#[derive(Debug)]
struct Contents {
    /// The only part that every meeting rewrites.
    verdict: Padded<Result<Verdict>>,
    job: Job,
    share_out: ShareOut,
}

// SAFETY: the stage orders every access to the contents, as the unsafe methods require.
unsafe impl Sync for Meeting {}

impl Meeting {
    /// The number to use with a meeting that is held only once.
    pub(super) const ONCE: u64 = 1;

    pub(super) fn new() -> Self {
        let contents = Contents {
            verdict: Padded(Ok(Verdict::default())),
            job: Job::default(),
            share_out: ShareOut::default(),
        };
        Self {
            stage: Padded::default(),
            unfinished: Padded::default(),
            contents: UnsafeCell::new(contents),
        }
    }

    /// Whether it is open or done.
    #[inline]
    pub(super) fn is_led(&self, number: u64) -> bool {
        self.stage.load(Ordering::Acquire) >= 2 * number - 1
    }

    #[inline]
    pub(super) fn is_done(&self, number: u64) -> bool {
        self.stage.load(Ordering::Acquire) >= 2 * number
    }

    /// Lets `bind` bind the job, and then runs it, or opens it to `homes` workers if it is large.
    ///
    /// # Safety
    ///
    /// The caller is the only leader of this number, and everyone has left the meeting before it.
    /// What `bind` binds stays lent until the meeting is done, and `bind` does not unwind.
    #[inline]
    pub(super) unsafe fn lead(
        &self,
        number: u64,
        settings: &Settings,
        homes: usize,
        bind: impl FnOnce(&mut Job) -> Result<Verdict>,
    ) -> Led {
        let led = self.contents.with_mut(|contents| {
            // SAFETY: nobody else looks at the contents before the stage is raised.
            let Contents { verdict: Padded(verdict), job, share_out } = unsafe { &mut *contents };
            *verdict = bind(job);
            let items = if verdict.is_ok() { job.items() } else { 0 };
            // Less than this is done before a second core has heard of it.
            let worth_sharing =
                settings.window_bytes.is_some() || job.traffic() > 2 * settings.machine.l1;
            if items > 1 && worth_sharing {
                share_out.reset(items, homes);
                self.unfinished.store(items, Ordering::Relaxed);
                return Led::Open;
            }
            if items > 0 {
                // SAFETY: the regions are lent, and this thread runs each item once.
                unsafe { job.run(0..items) };
            }
            Led::Done
        });
        self.stage.store(2 * number - u64::from(led == Led::Open), Ordering::Release);
        led
    }

    /// Ends a meeting that is held once, with no work.
    ///
    /// # Safety
    ///
    /// The caller is its only leader.
    pub(super) unsafe fn conclude(&self, verdict: Result<Verdict>) {
        // SAFETY: nobody else looks at the contents before the stage is raised.
        self.contents.with_mut(|contents| unsafe { (*contents).verdict.0 = verdict });
        self.stage.store(2 * Self::ONCE, Ordering::Release);
    }

    /// Runs items until none is left to claim, starting at `home`. Returns whether this made the
    /// meeting done, in which case the caller must wake the members.
    ///
    /// # Safety
    ///
    /// The caller has seen that this number is led, and no later number can be led before it returns.
    #[inline]
    pub(super) unsafe fn help(&self, number: u64, home: usize) -> bool {
        if self.is_done(number) {
            return false;
        }
        let mut claimed = 0;
        self.contents.with(|contents| {
            // SAFETY: the leader has finished writing. A claimed item keeps the meeting from being
            // done, so the regions are lent for as long as it is run.
            unsafe {
                let Contents { job, share_out, .. } = &*contents;
                job.run(share_out.claim(home).inspect(|_| claimed += 1));
            }
        });
        let finished =
            claimed > 0 && self.unfinished.fetch_sub(claimed, Ordering::AcqRel) == claimed;
        if finished {
            self.stage.store(2 * number, Ordering::Release);
        }
        finished
    }

    /// # Safety
    ///
    /// As for [`help`](Self::help).
    #[inline]
    pub(super) unsafe fn verdict(&self) -> Result<Verdict> {
        // SAFETY: the leader has finished writing.
        self.contents.with(|contents| unsafe { (*contents).verdict.0.clone() })
    }
}
