//! The life of one call after its members have all arrived.

use ruccl_core::Result;
use ruccl_core::backend::{Outcome, catch_panic};
use ruccl_core::engine::Fence;

use crate::executor::{Bound, Job, WorkQueue};
use crate::settings::Settings;
use crate::sync::{AtomicU64, AtomicUsize, Ordering, Padded, UnsafeCell};

/// What every member takes away from a meeting that has succeeded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Success {
    pub(crate) outcome: Outcome,
    /// If a device took the job, what each member must exit its engine with.
    pub(crate) launched: Option<Fence>,
}

impl From<Bound> for Success {
    fn from(Bound { stats, launched }: Bound) -> Self {
        let mut outcome = Outcome::default();
        outcome.stats = stats;
        Self { outcome, launched }
    }
}

/// How far a leader took its meeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Open,
    Done,
}

/// The place where calls are bound and run. It can be used again for a higher `number`.
///
/// The leader alone writes the contents, before it raises the stage. Others only read them, and only
/// after they have seen that.
#[derive(Debug)]
pub(crate) struct Meeting {
    /// `2 * number - 1` when that meeting is open, and `2 * number` when it is done.
    stage: Padded<AtomicU64>,
    unfinished: Padded<AtomicUsize>,
    contents: UnsafeCell<Contents>,
}

#[derive(Debug)]
struct Contents {
    /// The only part that every meeting rewrites.
    result: Padded<Result<Success>>,
    job: Job,
    queue: WorkQueue,
}

// SAFETY: the stage orders every access to the contents, as the unsafe methods require.
unsafe impl Sync for Meeting {}

impl Meeting {
    /// The number to use with a meeting that is held only once.
    pub(crate) const ONCE: u64 = 1;

    pub(crate) fn new() -> Self {
        let contents = Contents {
            result: Padded(Ok(Success::default())),
            job: Job::default(),
            queue: WorkQueue::default(),
        };
        Self {
            stage: Padded::default(),
            unfinished: Padded::default(),
            contents: UnsafeCell::new(contents),
        }
    }

    /// Whether it is open or done.
    #[inline]
    pub(crate) fn is_led(&self, number: u64) -> bool {
        self.stage.load(Ordering::Acquire) >= 2 * number - 1
    }

    #[inline]
    pub(crate) fn is_done(&self, number: u64) -> bool {
        self.stage.load(Ordering::Acquire) >= 2 * number
    }

    /// Lets `bind` bind the job, and then runs it, or opens it to `homes` workers if it is large.
    /// It returns the last result too, which may hold a user's value and so must not be dropped here.
    ///
    /// # Safety
    ///
    /// The caller is the only leader of this number, and everyone has left the meeting before it.
    /// What `bind` binds stays lent until the meeting is done, and `bind` does not unwind.
    #[inline]
    pub(crate) unsafe fn lead(
        &self,
        number: u64,
        settings: &Settings,
        homes: usize,
        bind: impl FnOnce(&mut Job) -> Result<Success>,
    ) -> (Stage, Result<Success>) {
        let (stage, outdated) = self.contents.with_mut(|contents| {
            // SAFETY: nobody else looks at the contents before the stage is raised.
            let Contents { result: Padded(result), job, queue } = unsafe { &mut *contents };
            let outdated = std::mem::replace(result, bind(job));
            let items = if result.is_ok() { job.items() } else { 0 };
            if items > 1 && settings.is_worth_sharing(job.traffic()) {
                queue.reset(items, homes);
                self.unfinished.store(items, Ordering::Relaxed);
                return (Stage::Open, outdated);
            }
            if items > 0 {
                // SAFETY: the regions are lent, and this thread runs each item once.
                unsafe { job.run(0..items) };
            }
            (Stage::Done, outdated)
        });
        self.stage.store(2 * number - u64::from(stage == Stage::Open), Ordering::Release);
        (stage, outdated)
    }

    /// Makes it ready to be held [`ONCE`](Self::ONCE) again. The job keeps what it has worked out.
    pub(crate) fn reset(&mut self) {
        self.stage.store(0, Ordering::Relaxed);
    }

    /// Runs items until none is left to claim, starting at `home`. Returns whether this made the
    /// meeting done, in which case the caller must wake the members.
    ///
    /// # Safety
    ///
    /// The caller has seen that this number is led, and no later number can be led before it returns.
    #[inline]
    pub(crate) unsafe fn help(&self, number: u64, home: usize) -> bool {
        if self.is_done(number) {
            return false;
        }
        let mut claimed = 0;
        self.contents.with(|contents| {
            // SAFETY: the leader has finished writing. A claimed item keeps the meeting from being
            // done, so the regions are lent for as long as it is run.
            unsafe {
                let Contents { job, queue, .. } = &*contents;
                job.run(queue.claim(home).inspect(|_| claimed += 1));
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
    pub(crate) unsafe fn result(&self) -> Result<Success> {
        // SAFETY: the leader has finished writing.
        self.contents.with(|contents| unsafe { (*contents).result.0.clone() })
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // Any rank may drop it, while that rank has memory lent, and a fence is a device's code.
        if let Ok(success) = &mut self.result.0 {
            let _ = catch_panic(|| drop(success.launched.take()));
        }
    }
}
