//! Running one thread at a time, in an order that a seed decides, or for as long as each can.
//!
//! Time is simulated: a turn takes a microsecond, and when no thread can run, the clock jumps to the
//! first moment at which one can. Delays and time limits therefore keep their order, replay exactly,
//! and take no real time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::ThreadId;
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
pub(crate) struct Scheduler(Mutex<State>);

struct State {
    running: Option<ThreadId>,
    threads: BTreeMap<ThreadId, Thread>,
    of_rank: Vec<Vec<ThreadId>>,
    runnable: Vec<ThreadId>,
    timers: BTreeSet<(Duration, ThreadId)>,
    now: Duration,
    random: SplitMix64,
    /// How many turns have begun.
    turns: usize,
    /// With an arbiter, a thread keeps its turn until it blocks.
    arbiter: Option<Arc<dyn Arbiter>>,
}

#[derive(Default)]
struct Thread {
    turn: Arc<Condvar>,
    is_blocked: bool,
    /// Whether it was woken before it blocked.
    is_woken: bool,
    spared_yields: usize,
    timer: Option<Duration>,
}

impl Scheduler {
    /// A scheduler for the first thread of each rank.
    pub(crate) fn new(seed: u64, ranks: usize) -> Self {
        let threads = || (0..ranks).map(ThreadId);
        let mut state = State {
            running: None,
            threads: threads().map(|id| (id, Thread::default())).collect(),
            of_rank: threads().map(|id| vec![id]).collect(),
            runnable: threads().collect(),
            timers: BTreeSet::new(),
            now: Duration::ZERO,
            random: SplitMix64::new(seed),
            turns: 0,
            arbiter: None,
        };
        // No thread is waiting yet.
        state.choose_next();
        Self(Mutex::new(state))
    }

    pub(crate) fn set_arbiter(&self, arbiter: Arc<dyn Arbiter>) {
        self.0.lock().arbiter = Some(arbiter);
    }

    pub(crate) fn has_arbiter(&self) -> bool {
        self.0.lock().arbiter.is_some()
    }

    pub(crate) fn can_any_run(&self) -> bool {
        !self.0.lock().runnable.is_empty()
    }

    /// Lets `duration` pass.
    pub(crate) fn advance(&self, duration: Duration) {
        let mut state = self.0.lock();
        state.now = state.now.saturating_add(duration);
    }

    /// The number of the turn, and the rank that has it, if other threads are waiting for theirs.
    pub(crate) fn turn(&self) -> Option<(usize, usize)> {
        let state = self.0.lock();
        let running = state.running.filter(|_| state.threads.len() > 1)?;
        Some((state.turns, state.of_rank.iter().position(|threads| threads.contains(&running))?))
    }

    /// Lets every thread run freely from now on.
    pub(crate) fn give_up(&self) {
        let mut state = self.0.lock();
        let (arbiter, threads) = (state.arbiter.take(), std::mem::take(&mut state.threads));
        drop(state);
        arbiter.inspect(|arbiter| arbiter.give_up());
        threads.into_values().for_each(|thread| thread.turn.notify_all());
    }

    /// Adds a thread that the running one is about to start.
    pub(crate) fn add(&self, rank: usize, id: ThreadId) {
        let mut state = self.0.lock();
        state.threads.insert(id, Thread::default());
        state.of_rank[rank].push(id);
        state.runnable.push(id);
    }

    pub(super) fn now(&self) -> Duration {
        self.0.lock().now
    }

    /// One of `0..choices`, of which there is at least one.
    pub(crate) fn pick(&self, choices: usize) -> usize {
        self.0.lock().random.below(choices)
    }

    /// Waits for the first turn of `id`.
    pub(crate) fn enter(&self, id: ThreadId) {
        await_turn(self.0.lock(), id);
    }

    /// Forgets `id`, whose program has ended.
    pub(crate) fn exit(&self, rank: usize, id: ThreadId) {
        let mut state = self.0.lock();
        // A thread that was left behind with a clone of its handle may be waiting for a turn.
        state.threads.remove(&id).inspect(|thread| thread.turn.notify_all());
        state.of_rank[rank].retain(|&other| other != id);
        if state.threads.is_empty()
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
        let mut state = self.0.lock();
        let stalls = state.random.below(STALL_ODDS) == 0;
        let turns = if stalls { 2 << state.random.below(STALL_SCALE) } else { 0 };
        let spared = state.threads.get_mut(&id).filter(|thread| thread.spared_yields > 0);
        let is_spared = spared.map(|thread| thread.spared_yields -= 1).is_some();
        state.now = state.now.saturating_add(TURN);
        if stalls || !is_spared {
            self.suspend(state, id, Some(TURN * turns));
        }
    }

    /// Gives up every turn for `duration`.
    pub(crate) fn pause(&self, id: ThreadId, duration: Duration) {
        let mut state = self.0.lock();
        state.now = state.now.saturating_add(TURN);
        self.suspend(state, id, Some(duration.min(LONGEST_PAUSE)));
    }

    /// Gives up every turn until its rank is woken, or for at most `limit`. Returns false, at once,
    /// for a thread that takes no turns.
    pub(super) fn block(&self, id: ThreadId, limit: Option<Duration>) -> bool {
        let mut state = self.0.lock();
        let Some(thread) = state.threads.get_mut(&id) else { return false };
        if !std::mem::take(&mut thread.is_woken) {
            (thread.is_blocked, thread.spared_yields) = (true, YIELDS_SPARED);
            self.suspend(state, id, limit);
        }
        true
    }

    pub(super) fn wake(&self, rank: usize) {
        let mut state = self.0.lock();
        for index in 0..state.of_rank[rank].len() {
            let id = state.of_rank[rank][index];
            match state.threads.get_mut(&id) {
                Some(thread) if !thread.is_blocked => thread.is_woken = true,
                _ => state.make_runnable(id),
            }
        }
        if state.running.is_none() {
            state.choose_next().inspect(|turn| turn.notify_all());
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
            state.threads.entry(id).and_modify(|thread| thread.timer = timer);
            state.timers.extend(timer.map(|time| (time, id)));
            self.hand_on(state, id);
            state = self.0.lock();
        }
        await_turn(state, id);
    }

    /// Ends the turn of `id`, which is running.
    fn hand_on<'a>(&'a self, mut state: MutexGuard<'a, State>, id: ThreadId) {
        while state.runnable.is_empty()
            && let Some(arbiter) = state.arbiter.clone()
        {
            drop(state);
            let has_acted = arbiter.decide();
            drop(arbiter);
            state = self.0.lock();
            if !has_acted {
                break;
            }
        }
        let next = state.choose_next().filter(|_| state.running != Some(id));
        // A thread that was woken under the lock would go back to sleep on that.
        drop(state);
        next.inspect(|turn| turn.notify_all());
    }
}

fn await_turn(mut state: MutexGuard<'_, State>, id: ThreadId) {
    while state.running != Some(id)
        && let Some(turn) = state.threads.get(&id).map(|thread| Arc::clone(&thread.turn))
    {
        state = turn.wait(state, None);
    }
}

impl State {
    fn make_runnable(&mut self, id: ThreadId) {
        let Some(thread) = self.threads.get_mut(&id) else { return };
        thread.is_blocked = false;
        thread.timer.take().map(|time| self.timers.remove(&(time, id)));
        self.runnable.push(id);
    }

    /// Gives a thread the turn, if any can run, and returns what the caller must notify.
    fn choose_next(&mut self) -> Option<Arc<Condvar>> {
        (self.running, self.turns) = (None, self.turns + 1);
        loop {
            while let Some(&(time, id)) = self.timers.first()
                && (time <= self.now || self.runnable.is_empty())
            {
                self.now = self.now.max(time);
                self.timers.pop_first();
                self.make_runnable(id);
            }
            if self.runnable.is_empty() {
                return None;
            }
            let id = self.runnable.swap_remove(self.random.below(self.runnable.len()));
            if let Some(next) = self.threads.get(&id) {
                self.running = Some(id);
                return Some(Arc::clone(&next.turn));
            }
        }
    }
}
