//! Running one thread at a time: in an order that a seed decides, or each for as long as it can.
//!
//! The threads are the system's or coroutines. That changes only how one waits for its turn, so a seed
//! gives the same schedule on both.
//!
//! Time is simulated: a turn takes a microsecond, and when no thread can run, the clock jumps to the
//! first moment at which one can. Delays and time limits therefore keep their order, replay exactly,
//! and take no real time.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr};

use ruccl_core::backend::ThreadBody;
use smallvec::{SmallVec, smallvec};

use super::per_thread::PerThread;
use super::{ThreadId, coroutines};
use crate::random::SplitMix64;
use crate::sync::{Condvar, Mutex, MutexGuard};

const TURN: Duration = Duration::from_micros(1);

/// One yield in this many also skips some turns. Fair turns alone would almost never let one rank
/// fall far behind the others.
const STALL_ODDS: usize = 6;
/// A stall lasts up to two to the power of this many turns.
const STALL_SCALE: usize = 9;

/// A thread that has been blocked gets its turn back by chance. Its yields on the way out of that call and
/// into the next would only draw again, with nothing done in between, so they are left out unless they stall.
const YIELDS_SPARED: usize = 2;

/// Without a seed, a waiter lets the others run and stays runnable only if they are this few. In a longer
/// round, its stack would leave the cache.
const LONGEST_ROUND: usize = 64;

/// Without a seed, a thread that is woken runs next, since it shares data with its waker. Only this many
/// do so in a row, so that no thread starves.
const LONGEST_STREAK: usize = 512;

/// A longer pause is cut to this, so that the clock cannot overflow.
const LONGEST_PAUSE: Duration = Duration::from_secs(1 << 40);

/// Makes the choices that timing would otherwise make.
pub(crate) trait Arbiter: Send + Sync {
    /// Called whenever no thread can run. Returns false if it can do nothing about that.
    fn decide(&self) -> bool;

    /// Called last, when every thread has ended.
    fn conclude(&self);

    /// Called in place of [`conclude`](Self::conclude) if the threads are let run freely.
    fn give_up(&self);
}

/// A thread that was never added, such as a fork's, takes no turns. No other lock is taken under this one.
pub(crate) struct Scheduler {
    state: Mutex<State>,
    /// Without a seed, threads queue for their turns.
    is_seeded: bool,
    /// If the threads are coroutines, what their host sleeps on while none can run.
    host: Option<Arc<Condvar>>,
}

struct State {
    running: Option<ThreadId>,
    threads: PerThread<Thread>,
    of_rank: Vec<SmallVec<[ThreadId; 2]>>,
    runnable: VecDeque<ThreadId>,
    timers: BTreeSet<(Duration, ThreadId)>,
    now: Duration,
    random: SplitMix64,
    /// Without a seed, how long a turn takes. A round of all the ranks then takes about a microsecond.
    tick: Option<Duration>,
    /// How many runnable threads have jumped the queue, and how many have in all since one that had not ran.
    jumpers: usize,
    streak: usize,
    /// How many turns have begun.
    turns: usize,
    /// With an arbiter, a thread keeps its turn until it blocks.
    arbiter: Option<Arc<dyn Arbiter>>,
}

struct Thread {
    /// What its system thread sleeps on.
    turn: Arc<Condvar>,
    is_blocked: bool,
    /// Whether it was woken before it blocked.
    is_woken: bool,
    spared_yields: usize,
    timer: Option<Duration>,
}

impl Scheduler {
    /// A scheduler for the first thread of each rank.
    pub(crate) fn new(seed: Option<u64>, ranks: usize, has_coroutines: bool) -> Self {
        let (threads, host) = (|| (0..ranks).map(ThreadId), has_coroutines.then(Arc::default));
        let mut state = State {
            running: None,
            threads: PerThread::new(threads().map(|_| Thread::new(host.as_ref()))),
            of_rank: threads().map(|id| smallvec![id]).collect(),
            runnable: threads().collect(),
            timers: BTreeSet::new(),
            now: Duration::ZERO,
            random: SplitMix64::new(seed.unwrap_or(0)),
            tick: seed.is_none().then(|| (TURN / ranks as u32).max(Duration::from_nanos(1))),
            jumpers: 0,
            streak: 0,
            turns: 0,
            arbiter: None,
        };
        // No thread is waiting yet.
        state.choose_next();
        Self { state: Mutex::new(state), is_seeded: seed.is_some(), host }
    }

    #[inline]
    pub(crate) fn is_seeded(&self) -> bool {
        self.is_seeded
    }

    pub(crate) fn has_coroutines(&self) -> bool {
        self.host.is_some()
    }

    /// Whether the threads are coroutines, and the caller is not the one that is `id`. It then takes no turns.
    #[inline]
    pub(crate) fn is_foreign(&self, id: ThreadId) -> bool {
        self.has_coroutines() && coroutines::current(self.address()) != Some(id)
    }

    #[inline]
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Runs `body` as the first thread of each of `ranks`, on coroutines, until every thread has ended.
    #[cfg(feature = "coroutines")]
    pub(crate) fn host(
        &self,
        stacks: &mut coroutines::Stacks,
        (ranks, body): (usize, &dyn Fn(usize)),
    ) -> io::Result<()> {
        let host = self.host.as_ref().expect("its threads are coroutines");
        coroutines::run(self.address(), stacks, (ranks, body), || {
            let mut state = self.state.lock();
            loop {
                match state.running {
                    Some(id) => break id,
                    None => state = host.wait(state, None),
                }
            }
        })
    }

    /// Makes `body` the coroutine of `id`, which has just been [added](Self::add).
    pub(crate) fn spawn(&self, id: ThreadId, body: ThreadBody) -> io::Result<()> {
        coroutines::spawn(self.address(), id, body)
    }

    pub(crate) fn set_arbiter(&self, arbiter: Arc<dyn Arbiter>) {
        self.state.lock().arbiter = Some(arbiter);
    }

    pub(crate) fn has_arbiter(&self) -> bool {
        self.state.lock().arbiter.is_some()
    }

    pub(crate) fn can_any_run(&self) -> bool {
        !self.state.lock().runnable.is_empty()
    }

    /// Lets `duration` pass.
    pub(crate) fn advance(&self, duration: Duration) {
        let mut state = self.state.lock();
        state.now = state.now.saturating_add(duration);
    }

    /// The number of the turn, and the rank that has it, if other threads are waiting for theirs.
    pub(crate) fn turn(&self) -> Option<(usize, usize)> {
        let state = self.state.lock();
        let running = state.running.filter(|_| state.threads.len() > 1)?;
        Some((state.turns, state.of_rank.iter().position(|threads| threads.contains(&running))?))
    }

    /// Wakes every thread, and drops the arbiter. The system's threads run freely from now on.
    pub(crate) fn give_up(&self) {
        let mut state = self.state.lock();
        let (arbiter, ranks) = (state.arbiter.take(), state.of_rank.len());
        let freed = (!self.has_coroutines()).then(|| state.threads.drain());
        drop(state);
        arbiter.inspect(|arbiter| arbiter.give_up());
        match freed {
            Some(threads) => threads.for_each(|thread| thread.turn.notify_all()),
            None => (0..ranks).for_each(|rank| self.wake(rank)),
        }
    }

    /// Adds a thread that the running one is about to start.
    pub(crate) fn add(&self, rank: usize, id: ThreadId) {
        let mut state = self.state.lock();
        state.threads.insert(id, Thread::new(self.host.as_ref()));
        state.of_rank[rank].push(id);
        state.runnable.push_back(id);
    }

    pub(super) fn now(&self) -> Duration {
        self.state.lock().now
    }

    /// One of `0..choices`, of which there is at least one.
    pub(crate) fn pick(&self, choices: usize) -> usize {
        self.state.lock().random.below(choices)
    }

    /// Waits for the first turn of `id`.
    pub(crate) fn enter(&self, id: ThreadId) {
        await_turn(self.state.lock(), id);
    }

    /// Forgets `id`, whose program has ended.
    pub(crate) fn exit(&self, rank: usize, id: ThreadId) {
        let mut state = self.state.lock();
        // A thread that was left behind with a clone of its handle may be waiting for a turn.
        let ended = state.threads.remove(id).filter(|_| !self.has_coroutines());
        ended.inspect(|thread| thread.turn.notify_all());
        state.of_rank[rank].retain(|other| *other != id);
        if state.threads.len() == 0
            && let Some(arbiter) = state.arbiter.take()
        {
            drop(state);
            arbiter.conclude();
        } else if state.running == Some(id) {
            self.hand_on(state, id);
        }
    }

    /// Lets any thread run, and waits for the next turn.
    pub(crate) fn yield_now(&self, id: ThreadId) {
        if !self.is_seeded || self.is_foreign(id) {
            return self.pause(id, Duration::ZERO);
        }
        let mut state = self.state.lock();
        let stalls = state.random.below(STALL_ODDS) == 0;
        let turns = if stalls { 2 << state.random.below(STALL_SCALE) } else { 0 };
        let spared = state.threads.get_mut(id).filter(|thread| thread.spared_yields > 0);
        let is_spared = spared.map(|thread| thread.spared_yields -= 1).is_some();
        state.now = state.now.saturating_add(TURN);
        if stalls || !is_spared {
            self.suspend(state, id, Some(TURN * turns));
        }
    }

    /// Gives up every turn for `duration`.
    pub(crate) fn pause(&self, id: ThreadId, duration: Duration) {
        if !self.is_foreign(id) {
            let mut state = self.state.lock();
            state.now = state.now.saturating_add(TURN);
            self.suspend(state, id, Some(duration.min(LONGEST_PAUSE)));
        }
    }

    /// Without a seed, gives each thread that can run one turn, and returns whether it did. That ends
    /// most waits, and costs far less than blocking.
    #[inline]
    pub(super) fn pass(&self, id: ThreadId) -> bool {
        if self.is_seeded || self.is_foreign(id) {
            return false;
        }
        let mut state = self.state.lock();
        if !(1..=LONGEST_ROUND).contains(&state.runnable.len()) || state.running != Some(id) {
            return false;
        }
        state.runnable.push_back(id);
        let next = state.choose_next();
        drop(state);
        coroutines::switch(next);
        true
    }

    /// Gives up every turn until its rank is woken, or for at most `limit`. Returns false, at once,
    /// for a thread that takes no turns.
    pub(super) fn block(&self, id: ThreadId, limit: Option<Duration>) -> bool {
        let mut state = self.state.lock();
        let Some(thread) = state.threads.get_mut(id).filter(|_| !self.is_foreign(id)) else {
            return false;
        };
        if !std::mem::take(&mut thread.is_woken) {
            (thread.is_blocked, thread.spared_yields) = (true, YIELDS_SPARED);
            self.suspend(state, id, limit);
        }
        true
    }

    pub(super) fn wake(&self, rank: usize) {
        let mut state = self.state.lock();
        for index in 0..state.of_rank[rank].len() {
            let id = state.of_rank[rank][index];
            match state.threads.get_mut(id) {
                Some(thread) if !thread.is_blocked => thread.is_woken = true,
                Some(_) => {
                    state.make_runnable(id);
                    state.jump_queue();
                }
                None => {}
            }
        }
        if state.running.is_none() {
            let next = state.choose_next().and_then(|id| state.turn_of(id));
            next.inspect(|turn| turn.notify_all());
        }
    }

    fn suspend<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        id: ThreadId,
        limit: Option<Duration>,
    ) {
        if state.running == Some(id) {
            let timer = limit.and_then(|limit| state.now.checked_add(limit));
            if let Some(thread) = state.threads.get_mut(id) {
                thread.timer = timer;
            }
            state.timers.extend(timer.map(|time| (time, id)));
            match self.hand_on(state, id) {
                next if next == Some(id) => return,
                next if self.has_coroutines() => return coroutines::switch(next),
                _ => state = self.state.lock(),
            }
        }
        await_turn(state, id);
    }

    /// Ends the turn of `id`, which is running, and returns the thread that has the next.
    fn hand_on<'a>(&'a self, mut state: MutexGuard<'a, State>, id: ThreadId) -> Option<ThreadId> {
        while state.runnable.is_empty()
            && let Some(arbiter) = state.arbiter.clone()
        {
            drop(state);
            let has_acted = arbiter.decide();
            drop(arbiter);
            state = self.state.lock();
            if !has_acted {
                break;
            }
        }
        let next = state.choose_next();
        let sleeper = next.filter(|&next| next != id && !self.has_coroutines());
        let turn = sleeper.and_then(|next| state.turn_of(next));
        // A thread that was woken under the lock would go back to sleep on that.
        drop(state);
        turn.inspect(|turn| turn.notify_all());
        next
    }
}

fn await_turn(mut state: MutexGuard<'_, State>, id: ThreadId) {
    while state.running != Some(id)
        && let Some(turn) = state.turn_of(id)
    {
        state = turn.wait(state, None);
    }
}

impl Thread {
    fn new(host: Option<&Arc<Condvar>>) -> Self {
        let turn = host.cloned().unwrap_or_default();
        Self { turn, is_blocked: false, is_woken: false, spared_yields: 0, timer: None }
    }
}

impl State {
    fn turn_of(&mut self, id: ThreadId) -> Option<Arc<Condvar>> {
        self.threads.get_mut(id).map(|thread| Arc::clone(&thread.turn))
    }

    fn make_runnable(&mut self, id: ThreadId) {
        let Some(thread) = self.threads.get_mut(id) else { return };
        thread.is_blocked = false;
        thread.timer.take().map(|time| self.timers.remove(&(time, id)));
        self.runnable.push_back(id);
    }

    /// Moves the last runnable thread to the front, if it may go there.
    fn jump_queue(&mut self) {
        if self.tick.is_some() && self.streak < LONGEST_STREAK {
            self.runnable.rotate_right(1);
            (self.jumpers, self.streak) = (self.jumpers + 1, self.streak + 1);
        }
    }

    /// Gives a thread the turn, if any can run. The caller must wake it, or switch to it.
    #[inline]
    fn choose_next(&mut self) -> Option<ThreadId> {
        (self.running, self.turns) = (None, self.turns + 1);
        self.now = self.now.saturating_add(self.tick.unwrap_or_default());
        while self.running.is_none() {
            if !self.timers.is_empty() {
                self.ring_timers();
            }
            let id = match self.runnable.len() {
                count if count == 0 || self.tick.is_some() => self.runnable.pop_front(),
                count => self.runnable.swap_remove_back(self.random.below(count)),
            }?;
            match self.jumpers.checked_sub(1) {
                Some(rest) => self.jumpers = rest,
                None => self.streak = 0,
            }
            self.running = self.threads.get_mut(id).map(|_| id);
        }
        self.running
    }

    /// Ends the pauses that are over. If no thread can run, the clock first jumps to the earliest.
    fn ring_timers(&mut self) {
        while let Some(&(time, id)) = self.timers.first()
            && (time <= self.now || self.runnable.is_empty())
        {
            self.now = self.now.max(time);
            self.timers.pop_first();
            if let Some(thread) = self.threads.get_mut(id) {
                thread.timer = None;
            }
            self.make_runnable(id);
        }
    }
}
