//! Running one rank at a time, in an order that a seed decides.
//!
//! Only the holder of the baton runs. Time is simulated: a turn takes a microsecond, and when no
//! rank can run, the clock jumps to the first moment at which one can. Delays and time limits
//! therefore keep their order, replay exactly, and take no real time.

use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, MutexGuard};

const TURN: Duration = Duration::from_micros(1);

/// One pass in this many also sits out some turns. Fair turns alone would almost never let one rank
/// fall far behind the others.
const STALL_ODDS: usize = 6;
/// A stall lasts up to two to the power of this many turns.
const STALL_SCALE: usize = 9;

/// Its lock is taken last, after any other.
pub(in crate::world) struct Baton {
    race: Mutex<Race>,
    bells: Box<[Condvar]>,
}

struct Race {
    holder: Option<usize>,
    /// None for a rank whose program has ended.
    runners: Vec<Option<Runner>>,
    now: Duration,
    dice: Dice,
}

#[derive(Clone, Copy, Default)]
struct Runner {
    /// When it may next run.
    from: Duration,
    /// Whether it waits for others, and so should look again as soon as any has done something.
    is_blocked: bool,
}

impl Baton {
    pub(super) fn new(seed: u64, ranks: usize) -> Self {
        let runners = vec![Some(Runner::default()); ranks];
        let mut race = Race { holder: None, runners, now: Duration::ZERO, dice: Dice(seed) };
        race.choose_holder();
        Self { race: Mutex::new(race), bells: (0..ranks).map(|_| Condvar::default()).collect() }
    }

    /// Waits for the first turn of `rank`.
    pub(in crate::world) fn take(&self, rank: usize) {
        self.await_turn(self.race.lock(), rank);
    }

    /// Lets any rank run, and waits for the next turn.
    pub(super) fn pass(&self, rank: usize) {
        let stalls = self.pick(STALL_ODDS) == 0;
        let turns = if stalls { 2 << self.pick(STALL_SCALE) } else { 0 };
        self.rest(rank, TURN * turns);
    }

    /// Gives up every turn for `duration`.
    pub(super) fn rest(&self, rank: usize, duration: Duration) {
        let mut race = self.race.lock();
        race.now = race.now.saturating_add(TURN);
        race.stir();
        let runner = Runner { from: race.now.saturating_add(duration), is_blocked: false };
        self.step_aside(race, rank, runner);
    }

    /// Gives up every turn until another rank has done something, or for at most `limit`. There is
    /// `news` if this rank has done anything in this turn but look at what it waits for.
    pub(in crate::world) fn block(&self, rank: usize, limit: Option<Duration>, news: bool) {
        let mut race = self.race.lock();
        if news {
            race.stir();
        }
        let from = limit.map_or(Duration::MAX, |limit| race.now.saturating_add(limit));
        self.step_aside(race, rank, Runner { from, is_blocked: true });
    }

    /// Takes `rank` out of the race.
    pub(in crate::world) fn retire(&self, rank: usize) {
        let mut race = self.race.lock();
        race.runners[rank] = None;
        race.stir();
        // A thread that the rank has left behind may be waiting for a turn.
        self.bells[rank].notify_all();
        self.hand_on(&mut race, rank);
    }

    /// One of `0..choices`, of which there is at least one.
    pub(super) fn pick(&self, choices: usize) -> usize {
        self.race.lock().dice.roll(choices)
    }

    pub(in crate::world) fn pick_among(
        &self,
        choices: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        let choices: Vec<usize> = choices.collect();
        choices.get(self.pick(choices.len().max(1))).copied()
    }

    fn step_aside(&self, mut race: MutexGuard<'_, Race>, rank: usize, runner: Runner) {
        if race.holder == Some(rank) {
            race.runners[rank] = Some(runner);
        }
        self.hand_on(&mut race, rank);
        self.await_turn(race, rank);
    }

    fn hand_on(&self, race: &mut Race, rank: usize) {
        if race.holder == Some(rank)
            && let Some(next) = race.choose_holder().filter(|&next| next != rank)
        {
            self.bells[next].notify_all();
        }
    }

    fn await_turn(&self, mut race: MutexGuard<'_, Race>, rank: usize) {
        while race.holder != Some(rank) && race.runners[rank].is_some() {
            race = self.bells[rank].wait(race, None);
        }
    }
}

impl Race {
    /// Makes the blocked ranks look again.
    fn stir(&mut self) {
        let blocked = self.runners.iter_mut().flatten().filter(|runner| runner.is_blocked);
        blocked.for_each(|runner| runner.from = Duration::ZERO);
    }

    fn earliest(&self) -> Option<Duration> {
        self.runners.iter().flatten().map(|runner| runner.from).min()
    }

    fn choose_holder(&mut self) -> Option<usize> {
        if self.earliest() == Some(Duration::MAX) {
            // All are blocked, yet the monitor has hope: in a thread that is not in the race.
            self.stir();
        }
        self.holder = None;
        self.now = self.now.max(self.earliest()?);
        let Self { runners, now, dice, .. } = self;
        let ready =
            || (0..runners.len()).filter(|&rank| runners[rank].is_some_and(|it| it.from <= *now));
        self.holder = ready().nth(dice.roll(ready().count()));
        self.holder
    }
}

/// SplitMix64. A seed must mean the same schedule on every platform, whatever a dependency does.
struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |bits: u64, shift: u32, by: u64| (bits ^ (bits >> shift)).wrapping_mul(by);
        let bits = mix(mix(self.0, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
        (mix(bits, 31, 1) % sides as u64) as usize
    }
}

/// Measures simulated time if there is a baton, and otherwise real time.
pub(in crate::world) enum Stopwatch<'a> {
    Real(Instant),
    Simulated(&'a Baton, Duration),
}

impl<'a> Stopwatch<'a> {
    pub(in crate::world) fn start(baton: Option<&'a Baton>) -> Self {
        match baton {
            None => Self::Real(Instant::now()),
            Some(baton) => Self::Simulated(baton, baton.race.lock().now),
        }
    }

    pub(in crate::world) fn elapsed(&self) -> Duration {
        match *self {
            Self::Real(start) => start.elapsed(),
            Self::Simulated(baton, start) => baton.race.lock().now - start,
        }
    }
}
