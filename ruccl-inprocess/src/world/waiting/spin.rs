//! How long to stay awake for something before sleeping on it.
//!
//! Sleeping costs microseconds, and tens of them where the core goes idle. Spinning is useless if the
//! awaited rank needs this core. Yielding is the cheapest way to hand it over, but where another
//! program competes for the core, each yield gives that a whole time slice.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::Waiter;
use crate::machine::{Machine, current_cpu, move_to_core};
use crate::sync::{Padded, thread};

const SPINS_BETWEEN_LOOKS: usize = 64;
const SPIN_FOR: Duration = Duration::from_micros(20);

/// With more ranks than cores, a rank spins only for a group up to this size.
const LARGEST_SPINNING_GROUP: usize = 16;

/// While others want its core, a rank spins for about as long as a switch takes, and only this many
/// times between yields, so that theirs are not slow.
const SPIN_IN_TURN_FOR: Duration = Duration::from_micros(2);
const SPINS_IN_A_TURN: usize = 64;
/// Moving about this much takes as long as a spin, and counts as one.
const BYTES_A_SPIN: usize = 16 << 10;

/// A rank goes to its own core after this many waits that yield, and again each time that they have
/// grown by this factor.
const YIELDS_BEFORE_MOVING: usize = 8;

/// A yield that takes this long, and [`TURN`] more for each rank that shares the core, has lost the
/// core to someone who does not give it back. A rank yields for about as long in all.
const SLOW_YIELD: Duration = Duration::from_micros(700);
const TURN: Duration = Duration::from_micros(20);

/// When slow yields follow each other closely, the whole world stops yielding for a multiple of their
/// length. That doubles this many times, which bounds the share of its time that is lost in finding out.
const DOUBLINGS: u64 = 5;
const LONGEST_BACK_OFF: Duration = Duration::from_millis(250);

pub(super) struct SpinPolicy {
    /// Whether there are more ranks than cores.
    is_oversubscribed: bool,
    cores: usize,
    /// From this size on, a call keeps a core for too long for yielding to be of use.
    large_bytes: usize,
    slow_yield: Duration,
    /// Where each rank last waited. It is written only when it changes.
    cpus: Box<[AtomicUsize]>,
    turns: Box<[Padded<Turns>]>,
    /// The core of rank 0, so that the worlds of one machine do not all begin with the same.
    first_core: usize,
    start: Instant,
    back_off: Padded<BackOff>,
}

/// How one rank has shared its core. These only guide waiting, so they need not be exact.
#[derive(Default)]
struct Turns {
    /// Whether it has given up its core.
    is_away: AtomicBool,
    spins: AtomicUsize,
    yields: AtomicUsize,
}

#[derive(Default)]
struct BackOff {
    /// When the last slow yield ended, or the pause after it will, in microseconds from the start.
    until: AtomicU64,
    /// How many slow yields have followed each other closely.
    streak: AtomicU64,
}

/// Adds `more`, without the cost of doing so atomically, and returns the sum.
#[inline]
fn count(counter: &AtomicUsize, more: usize) -> usize {
    let sum = counter.load(Relaxed).saturating_add(more);
    counter.store(sum, Relaxed);
    sum
}

impl SpinPolicy {
    pub(super) fn new(ranks: usize, machine: Machine) -> Self {
        Self {
            is_oversubscribed: ranks > machine.cores,
            cores: machine.cores,
            large_bytes: machine.l3 / 2 / ranks,
            slow_yield: SLOW_YIELD + TURN * (ranks / machine.cores) as u32,
            cpus: (0..ranks).map(|_| AtomicUsize::new(usize::MAX)).collect(),
            turns: (0..ranks).map(|_| Padded::default()).collect(),
            first_core: current_cpu().unwrap_or(0),
            start: Instant::now(),
            back_off: Padded::default(),
        }
    }

    /// The part of a job that a member starts on: the same each time for the same core, whose cache
    /// may still hold it.
    #[inline]
    pub(super) fn home(&self, member: usize) -> usize {
        if self.is_oversubscribed { current_cpu().unwrap_or(member) } else { member }
    }

    /// Spins or yields for a while, and returns whether it became `ready`.
    #[inline]
    pub(super) fn stay_awake(
        &self,
        Waiter { rank, peers, bytes, .. }: Waiter<'_>,
        is_awaited: impl Fn(usize) -> bool,
        ready: &impl Fn() -> bool,
    ) -> bool {
        let shares_a_core = || self.shares_a_core(rank, peers, &is_awaited);
        if !self.is_oversubscribed {
            // Two ranks that yield to each other stay on one core. Waking moves one to an idle core.
            return spin_briefly(ready)
                || !shares_a_core() && (spin_until(ready, SPIN_FOR) || self.yield_until(ready));
        }
        let turns = &self.turns[rank];
        let is_running = |at: usize| !self.turns[peers[at]].is_away.load(Relaxed);
        let has_spun = peers.len() <= LARGEST_SPINNING_GROUP
            && !shares_a_core()
            && if peers.len() == self.cpus.len() {
                // Of the ranks on each core the last to arrive keeps it, and starts the next call without
                // a switch. Only in a call of the whole world is it sure that nobody else wants the core.
                spin_until(ready, SPIN_FOR)
            } else {
                (0..peers.len()).all(|at| !is_awaited(at) || is_running(at))
                    && count(&turns.spins, 1 + bytes / BYTES_A_SPIN) <= SPINS_IN_A_TURN
                    && spin_until(ready, SPIN_IN_TURN_FOR)
            };
        has_spun || bytes < self.large_bytes && self.away(rank, || self.take_turns(rank, ready))
    }

    #[inline]
    pub(super) fn expect(&self, waiter: Waiter<'_>, ready: &impl Fn() -> bool) -> bool {
        let is_running =
            |&peer: &usize| peer != waiter.rank && !self.turns[peer].is_away.load(Relaxed);
        waiter.peers.iter().any(is_running) && spin_briefly(ready)
    }

    /// Runs `wait`, in which `rank` gives up its core.
    #[inline]
    pub(super) fn away<R>(&self, rank: usize, wait: impl FnOnce() -> R) -> R {
        let turns = &self.turns[rank];
        turns.is_away.store(true, Relaxed);
        let result = wait();
        turns.is_away.store(false, Relaxed);
        turns.spins.store(0, Relaxed);
        result
    }

    /// Yields to the other ranks on this core. The system seldom moves threads that only yield, and may
    /// leave nearly all on one core, so they spread themselves out. Neighbours stay together, since
    /// they are the likeliest to exchange data.
    fn take_turns(&self, rank: usize, ready: &impl Fn() -> bool) -> bool {
        let yields = count(&self.turns[rank].yields, 1);
        if yields > 1 && YIELDS_BEFORE_MOVING.pow(yields.ilog(YIELDS_BEFORE_MOVING)) == yields {
            move_to_core(self.first_core + rank * self.cores / self.cpus.len());
        }
        self.yield_until(ready)
    }

    /// Whether an awaited rank was last seen on this thread's core.
    fn shares_a_core(
        &self,
        rank: usize,
        peers: &[usize],
        is_awaited: impl Fn(usize) -> bool,
    ) -> bool {
        let Some(cpu) = current_cpu() else { return self.is_oversubscribed };
        let is_here = |rank: usize| self.cpus[rank].load(Relaxed) == cpu;
        if !is_here(rank) {
            self.cpus[rank].store(cpu, Relaxed);
        }
        (0..peers.len())
            .any(|index| peers[index] != rank && is_here(peers[index]) && is_awaited(index))
    }

    fn yield_until(&self, ready: &impl Fn() -> bool) -> bool {
        let began = self.start.elapsed();
        let mut now = began;
        while now - began < self.slow_yield && micros(now) >= self.back_off.until.load(Relaxed) {
            thread::yield_now();
            let before = std::mem::replace(&mut now, self.start.elapsed());
            if now - before > self.slow_yield {
                self.back_off.note_slow_yield(micros(before), micros(now));
            }
            if ready() {
                return true;
            }
        }
        false
    }
}

impl BackOff {
    /// A program that is busy now and then costs less than sleeping would. One that takes the core again
    /// as soon as it is offered costs far more.
    #[cold]
    fn note_slow_yield(&self, began: u64, ended: u64) {
        let (last, lost) = (self.until.load(Relaxed), ended - began);
        let Some(calm) = began.checked_sub(last) else {
            // Another rank has noted the same loss.
            self.until.fetch_max(ended, Relaxed);
            return;
        };
        let follows = calm < lost && last > 0;
        let streak = if follows { DOUBLINGS.min(self.streak.load(Relaxed) + 1) } else { 0 };
        self.streak.store(streak, Relaxed);
        let pause = (lost * ((1 << streak) - 1)).min(micros(LONGEST_BACK_OFF));
        self.until.fetch_max(ended + pause, Relaxed);
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

#[inline]
fn spin_briefly(ready: &impl Fn() -> bool) -> bool {
    (0..SPINS_BETWEEN_LOOKS).any(|_| {
        spin_loop();
        ready()
    })
}

fn spin_until(ready: &impl Fn() -> bool, limit: Duration) -> bool {
    let began = Instant::now();
    while began.elapsed() < limit {
        if spin_briefly(ready) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause after each of some slow yields of a millisecond, when `calm` passes before the next.
    fn pauses(calm: u64) -> [u64; 7] {
        let back_off = BackOff::default();
        [(); 7].map(|()| {
            let began = back_off.until.load(Relaxed) + calm;
            // Two ranks lose the same time.
            (0..2).for_each(|_| back_off.note_slow_yield(began, began + 1000));
            (back_off.until.load(Relaxed) - began) / 1000 - 1
        })
    }

    #[test]
    fn only_slow_yields_in_a_row_stop_the_yielding() {
        assert_eq!(pauses(9000), [0; 7]);
        assert_eq!(pauses(10), [0, 1, 3, 7, 15, 31, 31]);
    }
}
