//! How long to stay awake for something before sleeping on it.
//!
//! Sleeping costs microseconds, and tens of them where the core goes idle. Spinning is useless if the
//! awaited rank needs this core. Yielding is the cheapest way to hand it over, but where another
//! program competes for the core, each yield gives that a whole time slice.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

use super::Waiter;
use crate::machine::{Machine, current_cpu};
use crate::sync::{AtomicU64, AtomicUsize, Ordering, Padded, thread};

const SPINS_BETWEEN_LOOKS: usize = 64;
const SPIN_FOR: Duration = Duration::from_micros(20);

/// With more ranks than cores, a rank spins only in a world up to this size.
const LARGEST_SPINNING_WORLD: usize = 16;

/// A yield that takes this long, and [`TURN`] more for each rank that shares the core, has lost the
/// core to someone who does not give it back. A rank yields for about as long in all.
const SLOW_YIELD: Duration = Duration::from_micros(700);
const TURN: Duration = Duration::from_micros(20);

/// After a slow yield the whole world stops yielding for this many times as long, which bounds the
/// share of its time that is lost in finding out.
const BACK_OFF: u32 = 32;
const LONGEST_BACK_OFF: Duration = Duration::from_millis(250);

pub(super) struct SpinPolicy {
    /// Whether there are more ranks than cores.
    is_oversubscribed: bool,
    /// From this size on, a call keeps a core for too long for yielding to be of use.
    large_bytes: usize,
    slow_yield: Duration,
    /// Where each rank last waited. It is written only when it changes.
    cpus: Box<[AtomicUsize]>,
    start: Instant,
    /// In microseconds from `start`.
    no_yield_before: Padded<AtomicU64>,
}

impl SpinPolicy {
    pub(super) fn new(ranks: usize, machine: Machine) -> Self {
        Self {
            is_oversubscribed: ranks > machine.cores,
            large_bytes: machine.l3 / 2 / ranks,
            slow_yield: SLOW_YIELD + TURN * (ranks / machine.cores) as u32,
            cpus: (0..ranks).map(|_| AtomicUsize::new(usize::MAX)).collect(),
            start: Instant::now(),
            no_yield_before: Padded::default(),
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
                || !shares_a_core() && (spin_until(ready) || self.yield_until(ready));
        }
        // Of the ranks on each core the last to arrive keeps it, and starts the next call without a
        // switch. Only in a call of the whole world is it sure that nobody else wants the core.
        let may_spin = peers.len() == self.cpus.len() && peers.len() <= LARGEST_SPINNING_WORLD;
        may_spin && !shares_a_core() && spin_until(ready)
            || bytes < self.large_bytes && self.yield_until(ready)
    }

    /// Whether an awaited rank was last seen on this thread's core.
    fn shares_a_core(
        &self,
        rank: usize,
        peers: &[usize],
        is_awaited: impl Fn(usize) -> bool,
    ) -> bool {
        let Some(cpu) = current_cpu() else { return self.is_oversubscribed };
        let is_here = |rank: usize| self.cpus[rank].load(Ordering::Relaxed) == cpu;
        if !is_here(rank) {
            self.cpus[rank].store(cpu, Ordering::Relaxed);
        }
        (0..peers.len())
            .any(|index| peers[index] != rank && is_here(peers[index]) && is_awaited(index))
    }

    fn yield_until(&self, ready: &impl Fn() -> bool) -> bool {
        let micros = |time: Duration| time.as_micros() as u64;
        let began = self.start.elapsed();
        let mut now = began;
        while now - began < self.slow_yield
            && micros(now) >= self.no_yield_before.load(Ordering::Relaxed)
        {
            thread::yield_now();
            let before = std::mem::replace(&mut now, self.start.elapsed());
            if now - before > self.slow_yield {
                let until = now + ((now - before) * BACK_OFF).min(LONGEST_BACK_OFF);
                self.no_yield_before.fetch_max(micros(until), Ordering::Relaxed);
            }
            if ready() {
                return true;
            }
        }
        false
    }
}

#[inline]
fn spin_briefly(ready: &impl Fn() -> bool) -> bool {
    (0..SPINS_BETWEEN_LOOKS).any(|_| {
        spin_loop();
        ready()
    })
}

fn spin_until(ready: &impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while began.elapsed() < SPIN_FOR {
        if spin_briefly(ready) {
            return true;
        }
    }
    false
}
