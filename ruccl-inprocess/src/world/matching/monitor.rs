//! Sleeping, waking, and keeping track of which ranks can still act.

use std::time::{Duration, Instant};

use ruccl_core::{Error, ErrorKind};

use super::diagnosis::{Fate, Finding, GRACE, Rank, Roll};
use super::report;
use super::tools::{Baton, Stopwatch};
use super::wait::Wait;
use crate::sync::{AtomicBool, Condvar, Mutex, Ordering, Padded, fence, thread};

/// Tells a rank's lines of control apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LineId(u64);

/// How a rank's program ended.
pub(super) enum Ending {
    Returned,
    Failed(String),
    Panicked(String),
}

/// Where a rank's ending stands among the others'.
#[derive(Clone, Copy, Debug)]
pub(super) struct Departure {
    pub(super) origin: Origin,
    pub(super) order: u64,
}

/// Whether a failure is news, from the most telling to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Own,
    /// The rank had been given an error, which its own may wrap.
    Unclear,
    /// It only passes on the error that it was given.
    Echo,
}

pub(super) struct Monitor {
    roll: Padded<Mutex<Roll>>,
    beds: Box<[Padded<Bed>]>,
    has_departures: AtomicBool,
    /// Whether [`end`](Self::end) will be called for every rank.
    supervised: bool,
    /// In a seeded world, sleeping is giving this to another rank.
    pub(super) baton: Option<Baton>,
}

#[derive(Default)]
struct Bed {
    /// Raised by a sleeper, and lowered by whoever undertakes to wake it.
    occupied: AtomicBool,
    alarm: Condvar,
    gone: AtomicBool,
}

impl Monitor {
    pub(super) fn new(ranks: usize, supervised: bool, baton: Option<Baton>) -> Self {
        Self {
            roll: Padded(Mutex::new(Roll::new(ranks))),
            beds: (0..ranks).map(|_| Padded::default()).collect(),
            has_departures: AtomicBool::new(false),
            supervised,
            baton,
        }
    }

    /// Sleeps until `ready`. With a `wait`, the rank counts as blocked meanwhile, and the wait is
    /// failed if it can never end or passes the time limit.
    pub(super) fn sleep(
        &self,
        rank: usize,
        ready: &dyn Fn() -> bool,
        wait: Option<(Wait, Option<Duration>)>,
    ) {
        let bed = &self.beds[rank];
        let start = Stopwatch::start(self.baton.as_ref());
        let mut has_acted = true;
        let mut roll = self.roll.lock();
        let ticket = roll.next_serial();
        if let Some((wait, _)) = &wait {
            roll.ranks[rank].sleepers.push((ticket, wait.clone()));
        }
        loop {
            // A store would do, but loom cannot order one against a waker's swap.
            bed.occupied.swap(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if ready() {
                break;
            }
            let mut nap = None;
            if let Some((wait, limit)) = &wait {
                let mut finding = roll.examine(wait);
                let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
                if let (Some(limit), Some(Duration::ZERO)) = (limit, left) {
                    finding = finding.or(|| Some((wait.clone(), report::time_out(wait, *limit)?)));
                }
                let left = left.filter(|left| !left.is_zero());
                nap = match finding {
                    Finding::Nothing => left,
                    Finding::TooEarly(_) => Some(left.map_or(GRACE, |left| left.min(GRACE))),
                    Finding::Failures(_) => {
                        self.act_on(&roll, finding);
                        has_acted = true;
                        continue;
                    }
                };
            }
            roll = match &self.baton {
                None => bed.alarm.wait(roll, nap),
                Some(baton) => {
                    drop(roll);
                    baton.block(rank, nap, std::mem::take(&mut has_acted));
                    self.roll.lock()
                }
            };
        }
        roll.ranks[rank].sleepers.retain(|(sleeper, _)| *sleeper != ticket);
    }

    /// Fails a wait that is only being polled, if it can never end.
    pub(super) fn poll(&self, wait: &Wait) {
        let mut roll = self.roll.lock();
        if let finding @ Finding::Failures(_) = roll.examine(wait) {
            self.act_on(&roll, finding);
        }
    }

    /// Fails what has been found, and what is found behind it. The roll is locked, so no sleeper is
    /// between its check and its sleep.
    fn act_on(&self, roll: &Roll, mut finding: Finding) {
        while let Finding::Failures(failures) = finding {
            for (wait, error) in failures {
                wait.fail(&error);
                wait.group.members.iter().for_each(|&rank| self.beds[rank].alarm.notify_all());
            }
            finding = roll.examine_all(None);
        }
        if let Finding::TooEarly(ranks) = finding {
            ranks.into_iter().for_each(|rank| self.beds[rank].alarm.notify_all());
        }
    }

    /// Makes sleepers among `ranks` look again at what the caller has changed.
    #[inline]
    pub(super) fn wake(&self, ranks: impl IntoIterator<Item = usize>) {
        self.wake_at_most(ranks, usize::MAX);
    }

    #[inline]
    pub(super) fn wake_at_most(&self, ranks: impl IntoIterator<Item = usize>, count: usize) {
        fence(Ordering::SeqCst);
        let beds = ranks.into_iter().map(|rank| &self.beds[rank]);
        let claimed = beds.filter(|bed| {
            bed.occupied.load(Ordering::Relaxed) && bed.occupied.swap(false, Ordering::Relaxed)
        });
        for bed in claimed.take(count) {
            // The sleeper holds the lock from raising its flag until it is asleep.
            drop(self.roll.lock());
            bed.alarm.notify_all();
        }
    }

    pub(super) fn begin_line(&self, rank: usize) -> LineId {
        let mut roll = self.roll.lock();
        let line = LineId(roll.next_serial());
        roll.ranks[rank].lines.push(line);
        line
    }

    /// Notes that every handle of a line has been dropped.
    pub(super) fn end_line(&self, rank: usize, line: LineId) {
        let mut roll = self.roll.lock();
        let Rank { lines, fate, told, .. } = &mut roll.ranks[rank];
        lines.retain(|&other| other != line);
        if lines.is_empty() && fate.is_none() {
            *fate = Some(match (self.supervised, thread::panicking()) {
                (true, _) => Fate::Leaving(Instant::now()),
                (false, true) => {
                    told.clone().map_or_else(|| Fate::crashed(rank, "panicked"), Fate::Echoed)
                }
                (false, false) => Fate::Left("dropped its handle"),
            });
        }
        self.review(&mut roll, rank);
    }

    /// Notes that a rank's program has ended, whatever has become of its handles.
    pub(super) fn end(&self, rank: usize, ending: Ending) -> Departure {
        let mut roll = self.roll.lock();
        let order = roll.next_serial();
        let Rank { fate, told, .. } = &mut roll.ranks[rank];
        let origin = match (&ending, &*told) {
            (Ending::Failed(text) | Ending::Panicked(text), Some(told))
                if text.contains(&told.to_string()) =>
            {
                Origin::Echo
            }
            (Ending::Failed(_), Some(_)) => Origin::Unclear,
            // An assertion that fails after an error is news, where unwrapping the error is not.
            _ => Origin::Own,
        };
        let ended = match (told.clone().filter(|_| origin == Origin::Echo), ending) {
            (Some(error), _) => Fate::Echoed(error),
            (None, Ending::Returned) => Fate::Left("returned"),
            (None, Ending::Failed(error)) => Fate::crashed(rank, &format!("failed: {error}")),
            (None, Ending::Panicked(message)) => {
                Fate::crashed(rank, &format!("panicked: {message}"))
            }
        };
        if !matches!(fate, Some(Fate::Crashed(_))) {
            *fate = Some(ended);
        }
        self.review(&mut roll, rank);
        if let Some(baton) = &self.baton {
            baton.retire(rank);
        }
        Departure { origin, order }
    }

    /// Makes a rank gone while its program still runs, and however that ends.
    pub(super) fn crash(&self, rank: usize, cause: Error) {
        let mut roll = self.roll.lock();
        roll.ranks[rank].fate.get_or_insert(Fate::Crashed(cause));
        self.review(&mut roll, rank);
    }

    /// Looks at every sleeper again, after `rank` has lost a line or ended.
    fn review(&self, roll: &mut Roll, rank: usize) {
        if roll.ranks[rank].fate.is_some() {
            roll.note_departure(rank);
            self.beds[rank].gone.store(true, Ordering::Release);
            self.has_departures.store(true, Ordering::Release);
        }
        // A shrink may have been waiting for just this.
        roll.shrinking().for_each(|rank| self.beds[rank].alarm.notify_all());
        self.act_on(roll, roll.examine_all(None));
    }

    #[inline]
    pub(super) fn is_gone(&self, rank: usize) -> bool {
        self.beds[rank].gone.load(Ordering::Acquire)
    }

    pub(super) fn has_departures(&self) -> bool {
        self.has_departures.load(Ordering::Acquire)
    }

    /// If `rank` is gone, the error for a call that one of its handles makes all the same.
    pub(super) fn fate(&self, rank: usize) -> Option<Error> {
        self.roll.lock().ranks[rank].fate.as_ref().map(|fate| match fate {
            Fate::Crashed(error) | Fate::Echoed(error) => error.clone(),
            Fate::Leaving(_) | Fate::Left(_) => {
                let problem = format!("rank {rank} has returned, so its handles cannot be used");
                Error::new(ErrorKind::RankLost, problem).with_ranks([rank])
            }
        })
    }

    /// The fatal error that a rank was last given, unless it has recovered.
    pub(super) fn told(&self, rank: usize) -> Option<Error> {
        self.roll.lock().ranks[rank].told.clone()
    }

    /// Notes the fatal error that a rank was last given, or that it has recovered.
    pub(super) fn tell(&self, rank: usize, error: Option<&Error>) {
        self.roll.lock().ranks[rank].told = error.cloned();
    }
}
