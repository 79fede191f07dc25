//! The one way to wait: spin, yield, and then sleep, hand over to the scheduler, or wake a task.
//!
//! A waiter passes a condition, and whoever makes that true wakes its rank. A sleeper raises its
//! rank's flag, issues a fence and tests the condition again; a waker changes the condition, issues
//! a fence and reads the flag. One of the two must see the other.

#[cfg_attr(not(feature = "coroutines"), path = "no_coroutines.rs")]
mod coroutines;
mod per_thread;
mod scheduler;
mod spin;
mod tasks;

use std::sync::Arc;
use std::sync::atomic::AtomicBool as PlainBool;
use std::task::Waker;
use std::time::{Duration, Instant};

#[cfg(feature = "coroutines")]
pub(super) use self::coroutines::Stacks;
pub(super) use self::coroutines::{identity, is_unwinding};
pub(super) use self::scheduler::{Arbiter, Scheduler};
use self::spin::SpinPolicy;
pub(super) use self::tasks::Event;
use self::tasks::{Tasks, Timer};
use crate::machine::Machine;
use crate::sync::{AtomicU64, Condvar, Mutex, Ordering, Padded, fence};

/// Names one thread of one rank. A rank's first thread has the rank's own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ThreadId(pub(super) usize);

/// Kinds of event, as bits, so that a rank with many messages under way sleeps through those that it is not
/// waiting for. Kinds may share a bit, which only wakes it in vain.
#[derive(Clone, Copy)]
pub(super) struct Topics(u64);

impl Topics {
    pub(super) const ALL: Self = Self(u64::MAX);

    /// The topic of messages with this tag. A prime keeps round numbers apart.
    #[inline]
    pub(super) fn of_tag(tag: u32) -> Self {
        Self(1 << (tag % 61))
    }
}

/// Who waits, and what decides whether spinning is worthwhile.
#[derive(Clone, Copy)]
pub(super) struct Waiter<'a> {
    pub(super) rank: usize,
    pub(super) thread: ThreadId,
    /// The ranks that it may be waiting for.
    pub(super) peers: &'a [usize],
    /// About how much memory it is waiting to have moved.
    pub(super) bytes: usize,
    /// What can end the wait.
    pub(super) topics: Topics,
}

pub(super) struct Waiting {
    spin: SpinPolicy,
    signals: Box<[Padded<Signal>]>,
    /// Present if threads run one at a time.
    pub(super) scheduler: Option<Scheduler>,
    start: Instant,
    timer: Timer,
    /// Whether any task has waited.
    has_tasks: PlainBool,
}

/// What the threads of one rank sleep on.
#[derive(Default)]
struct Signal {
    /// A sleeper raises the flags of its [`Topics`], and whoever undertakes to wake the rank lowers them all.
    flags: AtomicU64,
    state: Mutex<Wakes>,
    woken: Condvar,
    tasks: Tasks,
}

#[derive(Default)]
struct Wakes {
    count: u64,
    /// Whether a thread waits on the condition variable. Notifying it is a system call even if none does.
    is_wanted: bool,
}

impl Waiting {
    pub(super) fn new(ranks: usize, machine: Machine, scheduler: Option<Scheduler>) -> Self {
        let signals = (0..ranks).map(|_| Padded::default()).collect();
        Self {
            spin: SpinPolicy::new(ranks, machine),
            signals,
            scheduler,
            start: Instant::now(),
            timer: Timer::default(),
            has_tasks: false.into(),
        }
    }

    /// The time since the world started, which is simulated if there is a scheduler.
    pub(super) fn now(&self) -> Duration {
        self.scheduler.as_ref().map_or_else(|| self.start.elapsed(), Scheduler::now)
    }

    /// Whether a seed or an arbiter decides the order of the threads.
    #[inline]
    pub(super) fn is_seeded(&self) -> bool {
        self.scheduler.as_ref().is_some_and(Scheduler::is_seeded)
    }

    /// The part of a shared job on which `member` should start.
    #[inline]
    pub(super) fn home(&self, member: usize) -> usize {
        self.spin.home(member)
    }

    /// Returns once `ready`. `is_awaited` picks out by index the peers that are still needed.
    /// If it comes to sleeping, `prepare` is called once. What that returns is called before each
    /// sleep, and may limit its length.
    #[inline]
    pub(super) fn until<F: FnMut() -> Option<Duration>>(
        &self,
        waiter: Waiter<'_>,
        is_awaited: impl Fn(usize) -> bool,
        ready: impl Fn() -> bool,
        prepare: impl FnOnce() -> F,
    ) {
        if !self.stay_awake(waiter, is_awaited, &ready) {
            self.spin.away(waiter.rank, || self.sleep_until(waiter, &ready, &mut prepare()));
        }
    }

    /// The first part of [`until`](Self::until), which is short, and needs no waking. Returns whether
    /// it became `ready`.
    #[inline]
    pub(super) fn stay_awake(
        &self,
        waiter: Waiter<'_>,
        is_awaited: impl Fn(usize) -> bool,
        ready: &impl Fn() -> bool,
    ) -> bool {
        ready()
            || match &self.scheduler {
                Some(scheduler) => scheduler.pass(waiter.thread) && ready(),
                None => self.may_spin() && self.spin.stay_awake(waiter, is_awaited, ready),
            }
    }

    /// Whether it becomes `ready` within a moment. There is no wait unless a peer is running.
    #[inline]
    pub(super) fn expect(&self, waiter: Waiter<'_>, ready: impl Fn() -> bool) -> bool {
        ready() || self.may_spin() && self.spin.expect(waiter, &ready)
    }

    #[inline]
    fn may_spin(&self) -> bool {
        self.scheduler.is_none() && !cfg!(ruccl_loom)
    }

    fn sleep_until(
        &self,
        Waiter { rank, thread, topics, .. }: Waiter<'_>,
        ready: &dyn Fn() -> bool,
        before_sleep: &mut dyn FnMut() -> Option<Duration>,
    ) {
        let signal = &self.signals[rank];
        loop {
            let wakes = signal.state.lock().count;
            signal.flags.fetch_or(topics.0, Ordering::AcqRel);
            fence(Ordering::SeqCst);
            if ready() {
                return;
            }
            let limit = before_sleep();
            if !self.scheduler.as_ref().is_some_and(|scheduler| scheduler.block(thread, limit)) {
                let mut now = signal.state.lock();
                if now.count == wakes {
                    now.is_wanted = true;
                    drop(signal.woken.wait(now, limit));
                }
            }
            // Looking first spares the next waker a flag that nobody is behind.
            if ready() {
                return;
            }
        }
    }

    /// Wakes `waker` when `event`, which is one of `rank`, has happened, or at the second of `alarms`,
    /// which replaces the first. The caller must look at the event again afterwards.
    pub(super) fn watch(
        &self,
        rank: usize,
        event: Arc<dyn Event>,
        waker: &Waker,
        alarms: [Option<Duration>; 2],
    ) {
        let waker = Arc::new(waker.clone());
        let [old, new] = alarms.map(|alarm| self.start.checked_add(alarm?));
        old.inspect(|&old| self.timer.remove(old, &*event));
        new.inspect(|&new| self.timer.insert(new, Arc::clone(&event), &waker));
        self.has_tasks.store(true, Ordering::Relaxed);
        let tasks = &self.signals[rank].tasks;
        tasks.insert(Arc::clone(&event), &waker);
        fence(Ordering::SeqCst);
        // Whoever began it may have looked for its task too early.
        if event.has_begun() {
            tasks.note_begun(&*event);
        }
    }

    pub(super) fn unwatch(&self, rank: usize, event: &dyn Event, deadline: Option<Duration>) {
        deadline
            .and_then(|it| self.start.checked_add(it))
            .inspect(|&it| self.timer.remove(it, event));
        self.signals[rank].tasks.remove(event);
    }

    /// Makes every task of `ranks` look again, whatever it waits for.
    pub(super) fn wake_every_task_of(&self, ranks: impl Iterator<Item = usize>) {
        fence(Ordering::SeqCst);
        if self.has_tasks.load(Ordering::Relaxed) {
            ranks.for_each(|rank| self.signals[rank].tasks.wake_all());
        }
    }

    /// Tells the tasks that wait for `events`, each of some rank, that those have begun. It follows a
    /// [`wake`](Self::wake), whose fence it relies on.
    #[inline]
    pub(super) fn wake_tasks_of<'a>(&self, events: impl Iterator<Item = (usize, &'a dyn Event)>) {
        if self.has_tasks.load(Ordering::Relaxed) {
            events.for_each(|(rank, event)| self.signals[rank].tasks.note_begun(event));
        }
    }

    /// Makes the sleepers among `ranks` look again at what the caller has changed.
    #[inline]
    pub(super) fn wake(&self, ranks: &[usize]) {
        self.wake_some(ranks, Topics::ALL, usize::MAX);
    }

    /// Like [`wake`](Self::wake), for at most `count` of the ranks that wait for any of `topics`.
    #[inline]
    pub(super) fn wake_some(&self, ranks: &[usize], topics: Topics, count: usize) {
        fence(Ordering::SeqCst);
        let claimed = ranks.iter().filter(|&&rank| {
            let flags = &self.signals[rank].flags;
            flags.load(Ordering::Relaxed) & topics.0 != 0 && flags.swap(0, Ordering::AcqRel) != 0
        });
        claimed.take(count).for_each(|&rank| self.notify(rank));
        if self.has_tasks.load(Ordering::Relaxed) {
            ranks.iter().for_each(|&rank| self.signals[rank].tasks.wake_finished());
        }
    }

    fn notify(&self, rank: usize) {
        let signal = &self.signals[rank];
        let mut state = signal.state.lock();
        state.count += 1;
        let is_wanted = std::mem::take(&mut state.is_wanted);
        drop(state);
        if is_wanted {
            signal.woken.notify_all();
        }
        if let Some(scheduler) = &self.scheduler {
            scheduler.wake(rank);
        }
    }
}
