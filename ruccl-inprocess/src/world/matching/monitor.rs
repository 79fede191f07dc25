//! Keeping the roster, and failing the waits that diagnosis finds can never end.
//!
//! A wait can become hopeless only when a thread falls asleep or ends, or when a rank starts a
//! collective that it goes on to test. Each of those is checked under the roster's lock. Errors in
//! the roster have no source, and failures are announced after unlocking, so no user's code runs
//! under the lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::{Error, ErrorKind};

use super::history::History;
use super::roster::{GRACE, Roster, Sleeper};
use super::wait::Wait;
use crate::sync::{AtomicBool, Mutex, MutexGuard, Ordering, Padded, thread};
use crate::world::diagnosis::{self, Fate, Snapshot, Verdict};
use crate::world::waiting::{ThreadId, Waiting};

pub(crate) struct Monitor {
    pub(super) history: History,
    waiting: Arc<Waiting>,
    roster: Padded<Mutex<Roster>>,
    gone: Box<[AtomicBool]>,
    has_departures: AtomicBool,
    /// Whether [`end`](Self::end) will be called for every rank.
    is_supervised: bool,
}

/// A wait that is on the roster, until this is dropped.
pub(super) struct Registration<'a> {
    monitor: &'a Monitor,
    serial: usize,
    wait: Wait,
    since: Duration,
}

impl Monitor {
    pub(super) fn new(ranks: usize, waiting: Arc<Waiting>, is_supervised: bool) -> Self {
        Self {
            history: History::new(ranks),
            waiting,
            roster: Padded(Mutex::new(Roster::new(ranks))),
            gone: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            has_departures: AtomicBool::new(false),
            is_supervised,
        }
    }

    /// Counts `thread` as blocked in `wait`.
    pub(super) fn register(&self, thread: ThreadId, wait: Wait) -> Registration<'_> {
        let mut roster = self.roster.lock();
        let serial = roster.next_serial();
        roster.ranks[wait.rank].sleepers.push(Sleeper { serial, thread, wait: wait.clone() });
        Registration { monitor: self, serial, wait, since: self.waiting.now() }
    }

    /// Fails `wait` if it can never end, and all others that cannot. Returns whether it is stuck,
    /// but too early to say why.
    pub(super) fn examine(&self, wait: &Wait, is_registered: bool) -> bool {
        let mut roster = self.roster.lock();
        !roster.is_hopeful(wait) && self.diagnose(roster, Some(wait), is_registered)
    }

    /// Acts on the verdict until there is nothing more to fail. `asking` is the caller's own wait.
    fn diagnose(
        &self,
        roster: MutexGuard<'_, Roster>,
        asking: Option<&Wait>,
        is_registered: bool,
    ) -> bool {
        let (mut failed, mut too_early) = (Vec::new(), Vec::new());
        loop {
            let (snapshot, waits) =
                roster.snapshot(self.waiting.now(), asking.filter(|_| !is_registered));
            match diagnosis::diagnose(&snapshot) {
                Verdict::Healthy => break,
                Verdict::TooEarly(calls) => {
                    too_early.extend(calls.iter().flat_map(|&call| &snapshot.calls[call].waiters));
                    break;
                }
                Verdict::Fail(failures) => {
                    let noted = self.with_history(&snapshot, failures);
                    let is_news = |(call, error): &(usize, Error)| waits[*call].fail(error);
                    failed.extend(noted.filter(is_news).map(|(call, _)| waits[call].clone()));
                }
            }
        }
        drop(roster);
        failed.iter().for_each(|wait| wait.announce(&self.waiting));
        // A sleeper that asks sets its own alarm. Waking the others would have them wake it in turn.
        if !(is_registered && failed.is_empty()) {
            self.waiting.wake(&too_early);
        }
        !too_early.is_empty()
    }

    /// Ends each report with the last calls of the ranks that wait or are waited for.
    fn with_history(
        &self,
        snapshot: &Snapshot,
        failures: Vec<(usize, Error)>,
    ) -> impl Iterator<Item = (usize, Error)> {
        let mut noted = Vec::new();
        for alike in failures.chunk_by(|a, b| a.1 == b.1) {
            let calls = alike.iter().map(|&(call, _)| &snapshot.calls[call]);
            let ranks =
                calls.flat_map(|it| it.present.iter().map(|part| &part.0).chain(&it.absent));
            let ranks = BTreeSet::from_iter(ranks.copied());
            let error = self.history.annotate(alike[0].1.clone(), ranks.into_iter());
            noted.extend(alike.iter().map(|&(call, _)| (call, error.clone())));
        }
        noted.into_iter()
    }

    /// Fails `wait`, which has passed its `limit`, unless it is over all the same.
    fn time_out(&self, wait: &Wait, limit: Duration) {
        let roster = self.roster.lock();
        let (snapshot, waits) = roster.snapshot(self.waiting.now(), None);
        let Some(call) = waits.iter().position(|other| other.key() == wait.key()) else { return };
        let failure = (call, diagnosis::time_out(&snapshot.calls[call], limit));
        let is_news =
            self.with_history(&snapshot, vec![failure]).any(|(_, error)| wait.fail(&error));
        drop(roster);
        if is_news {
            wait.announce(&self.waiting);
        }
    }

    pub(super) fn begin_thread(&self, rank: usize) -> ThreadId {
        let mut roster = self.roster.lock();
        let thread = ThreadId(roster.next_serial());
        roster.ranks[rank].threads.insert(thread);
        thread
    }

    /// Notes that every handle of a thread has been dropped.
    pub(super) fn end_thread(&self, rank: usize, thread: ThreadId) {
        let mut roster = self.roster.lock();
        let state = &mut roster.ranks[rank];
        state.threads.remove(&thread);
        let is_last = state.threads.is_empty() && state.fate.is_none();
        let fate = is_last.then(|| match (self.is_supervised, thread::panicking(), &state.told) {
            (true, ..) => Fate::Leaving,
            (_, true, Some((told, _))) => Fate::Echoed(told.clone()),
            (_, true, None) => Fate::crashed(rank, "panicked"),
            (_, false, _) => Fate::DroppedItsHandle,
        });
        self.depart(roster, rank, fate);
    }

    /// Makes a rank gone, whatever has become of its handles. A crash is never overruled. Returns
    /// a number that orders it among the ranks' endings.
    pub(crate) fn end(&self, rank: usize, fate: Fate) -> usize {
        let mut roster = self.roster.lock();
        let order = roster.next_serial();
        let has_crashed = matches!(roster.ranks[rank].fate, Some((Fate::Crashed(_), _)));
        self.depart(roster, rank, Some(fate).filter(|_| !has_crashed));
        order
    }

    /// Looks at every sleeper again, after `rank` has lost a thread or met its `fate`.
    fn depart(&self, mut roster: MutexGuard<'_, Roster>, rank: usize, fate: Option<Fate>) {
        if let Some(fate) = fate {
            roster.has_crashes |= fate.error().is_some();
            roster.ranks[rank].fate = Some((fate, self.waiting.now()));
            self.gone[rank].store(true, Ordering::Release);
            self.has_departures.store(true, Ordering::Release);
        }
        // A shrink may have lacked only this rank. One of its members is enough to find out.
        let mut seen = BTreeSet::new();
        let shrinks = roster.waits().filter(|wait| wait.is_shrink() && seen.insert(wait.key()));
        let shrinking: Vec<usize> = shrinks.map(|wait| wait.rank).collect();
        if roster.waits().any(|wait| wait.with_absent(|_, _| ()).is_some()) {
            self.diagnose(roster, None, false);
        } else {
            drop(roster);
        }
        self.waiting.wake(&shrinking);
    }

    #[inline]
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.gone[rank].load(Ordering::Acquire)
    }

    pub(super) fn has_departures(&self) -> bool {
        self.has_departures.load(Ordering::Acquire)
    }

    /// The error for a call that a rank makes although it is gone.
    pub(super) fn refusal(&self, rank: usize) -> Error {
        let fate = self.roster.lock().ranks[rank].fate.clone();
        fate.and_then(|(fate, _)| fate.error().cloned()).unwrap_or_else(|| {
            let problem = format!("rank {rank} has returned, so its handles cannot be used");
            Error::new(ErrorKind::RankLost, problem).with_ranks([rank])
        })
    }

    /// The fatal error that a rank was last given, unless it has recovered, and whether it has made
    /// no call since.
    pub(crate) fn told(&self, rank: usize) -> Option<(Error, bool)> {
        let told = self.roster.lock().ranks[rank].told.clone();
        told.map(|(error, calls)| (error, calls == self.history.count(rank)))
    }

    pub(super) fn note_recovery(&self, rank: usize) {
        self.roster.lock().ranks[rank].told = None;
    }

    /// Notes that a rank is being given the fatal `error`.
    #[cold]
    pub(super) fn tell(&self, rank: usize, error: &Error) {
        let told = (error.without_source(), self.history.count(rank));
        self.roster.lock().ranks[rank].told = Some(told);
    }
}

impl Registration<'_> {
    /// Fails the wait if it can never end or has passed `limit`, and returns when to look again.
    pub(super) fn check(&self, limit: Option<Duration>) -> Option<Duration> {
        let Self { monitor, wait, since, .. } = self;
        let grace = monitor.examine(wait, true).then_some(GRACE);
        let left = limit.map(|limit| limit.saturating_sub(monitor.waiting.now() - *since));
        if let Some(limit) = limit.filter(|_| left == Some(Duration::ZERO)) {
            monitor.time_out(wait, limit);
            return grace;
        }
        left.into_iter().chain(grace).min()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let sleepers = &mut self.monitor.roster.lock().ranks[self.wait.rank].sleepers;
        sleepers.retain(|sleeper| sleeper.serial != self.serial);
    }
}
