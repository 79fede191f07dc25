//! Keeping the roster, and failing the waits that diagnosis finds can never end.
//!
//! A wait can become hopeless only when a thread falls asleep or ends, or when a rank starts a
//! collective that it goes on to test. Each of those is checked under the roster's lock. Errors in
//! the roster have no source, and failures are announced after unlocking, so no user's code runs
//! under the lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool as PlainBool;
use std::time::Duration;

use ruccl_core::{Error, ErrorKind};

use super::activity::Activity;
use super::history::History;
use super::roster::{Freed, GRACE, Rank, Roster, Sleeper};
use super::thread::{Origin, RankThread};
use super::wait::Wait;
use crate::sync::{AtomicBool, Mutex, MutexGuard, Ordering, Padded, thread};
use crate::world::diagnosis::{self, Fate, Snapshot, Verdict};
use crate::world::waiting::{ThreadId, Waiting};

pub(crate) struct Monitor {
    pub(crate) history: History,
    pub(crate) activity: Activity,
    waiting: Arc<Waiting>,
    roster: Padded<Mutex<Roster>>,
    gone: Box<[AtomicBool]>,
    has_departures: AtomicBool,
    /// Whether any rank is among the roster's freed ones.
    has_freed: PlainBool,
    /// Whether [`end`](Self::end) will be called for every rank.
    pub(crate) is_supervised: bool,
    /// Whether matches are being held back, so that only [`review`](Self::review) may diagnose.
    is_deferred: bool,
}

/// Why the monitor looks at the waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prompt {
    /// The caller is falling asleep, and will look again after the grace period if it must.
    Sleep,
    /// A rank or a thread has ended, or a request is being tested.
    Change,
    /// A wait lacks a rank that has been gone for the grace period.
    Overdue,
}

/// What the monitor has yet to do when it unlocks the roster.
#[derive(Default)]
struct Actions {
    failed: Vec<Wait>,
    /// Sleepers that must look again, or set an alarm.
    to_wake: Vec<usize>,
}

impl Monitor {
    pub(crate) fn new(
        ranks: usize,
        waiting: Arc<Waiting>,
        is_supervised: bool,
        is_deferred: bool,
    ) -> Self {
        Self {
            history: History::new(ranks),
            activity: Activity::default(),
            waiting,
            roster: Padded(Mutex::new(Roster::new(ranks))),
            gone: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            has_departures: AtomicBool::new(false),
            has_freed: false.into(),
            is_supervised,
            is_deferred,
        }
    }

    pub(crate) fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock()
    }

    /// Counts `thread` as blocked until any one of `waits`, which are one rank's, is over.
    pub(crate) fn register<W: AsRef<[Wait]>>(
        &self,
        thread: ThreadId,
        waits: W,
    ) -> Registration<'_, W> {
        let mut roster = self.roster.lock();
        let serial = roster.next_serial();
        for wait in waits.as_ref() {
            roster.add_sleeper(Sleeper { serial, thread, wait: wait.clone() });
        }
        Registration { monitor: self, serial, waits, since: self.waiting.now() }
    }

    /// Fails `wait`, which is only being tested, if it can never end, and all others that cannot.
    pub(crate) fn examine_tested(&self, wait: &Wait) {
        let mut roster = self.roster.lock();
        if !self.is_deferred && !roster.is_hopeful(wait) {
            self.diagnose(roster, std::slice::from_ref(wait), Prompt::Change, Actions::default());
        }
    }

    /// Fails every sleeper's wait that can never end, and those of the `tested` ones.
    pub(crate) fn review(&self, tested: &[Wait]) {
        self.diagnose(self.roster.lock(), tested, Prompt::Change, Actions::default());
    }

    /// Fails the waits that lack a rank that has long been gone. A report usually waits for the other
    /// members to arrive, but those may be polling or outside ruccl, and never come.
    pub(crate) fn fail_overdue(&self) {
        if self.is_deferred || !self.has_departures() {
            return;
        }
        let (mut roster, now) = (self.roster.lock(), self.waiting.now());
        // In a seeded world, every poll comes here.
        if now < roster.next_overdue {
            return;
        }
        roster.next_overdue = now.saturating_add(GRACE / 8);
        let gone = roster.long_gone(now);
        let lacks_gone = |peers: &[usize], is_absent: &dyn Fn(usize) -> bool| {
            (0..peers.len()).any(|at| gone.binary_search(&peers[at]).is_ok() && is_absent(at))
        };
        let is_overdue = |wait: &&Wait| wait.with_absent(lacks_gone) == Some(true);
        // A message that is only being tested may yet be cancelled.
        let tested = roster.polled.values().filter(|wait| wait.is_collective()).filter(is_overdue);
        let tested = Vec::from_iter(tested.cloned());
        if !tested.is_empty() || roster.waits().any(|wait| is_overdue(&wait)) {
            self.diagnose(roster, &tested, Prompt::Overdue, Actions::default());
        }
    }

    /// Lines that say who waits for whom, and who holds a lock. There are none if no rank waits, has failed
    /// or holds a lock.
    pub(crate) fn describe_stall(&self) -> String {
        let roster = self.roster.lock();
        let (snapshot, _) = roster.snapshot(self.waiting.now(), roster.polled.values());
        let threads = roster.ranks.iter().enumerate().filter(|(_, state)| state.fate.is_none());
        let threads = threads.flat_map(|(rank, it)| it.threads.values().map(move |it| (rank, it)));
        let probes = threads.filter_map(|(rank, thread)| {
            let probing = thread.probing.lock().clone()?;
            (probing.calls == self.history.count(rank)).then_some((rank, probing.latest))
        });
        diagnosis::stall(&snapshot, &Vec::from_iter(probes)) + &roster.locks.hints()
    }

    /// Like [`diagnose`](Self::diagnose), when only the waits of `suspects` can have become hopeless. It looks at
    /// the whole world only if it must, since a crash that spreads comes here once for each rank.
    fn examine(
        &self,
        mut roster: MutexGuard<'_, Roster>,
        suspects: &[usize],
        prompt: Prompt,
    ) -> bool {
        let mut actions = Actions::default();
        if let Some((snapshot, waits)) = roster.snapshot_of_crashes(suspects)
            && let Some(Verdict::Fail(failures)) = diagnosis::certain_crashes(&snapshot)
        {
            self.fail((&snapshot, &waits), &failures, &mut actions);
        }
        if roster.are_hopeful(suspects) {
            self.act(roster, actions);
            return false;
        }
        self.diagnose(roster, &[], prompt, actions)
    }

    /// Fails calls of `snapshot`, each of which has its `waits`.
    fn fail(
        &self,
        (snapshot, waits): (&Snapshot, &[Vec<&Wait>]),
        failures: &[(usize, Error)],
        actions: &mut Actions,
    ) {
        for alike in failures.chunk_by(|a, b| a.1 == b.1) {
            let calls = Vec::from_iter(alike.iter().map(|(call, _)| *call));
            let error = self.with_history(snapshot, &calls, &alike[0].1);
            actions.fail(calls.iter().map(|&call| waits[call][0]), &error);
        }
    }

    /// Acts on the verdict until there is nothing more to fail. Returns whether a sleeper should look
    /// again after the grace period.
    fn diagnose(
        &self,
        mut roster: MutexGuard<'_, Roster>,
        tested: &[Wait],
        prompt: Prompt,
        mut actions: Actions,
    ) -> bool {
        let is_sleeper = prompt == Prompt::Sleep;
        let is_too_early = loop {
            let (mut snapshot, waits) = roster.snapshot(self.waiting.now(), tested.iter());
            if prompt == Prompt::Overdue {
                snapshot.long_gone = roster.long_gone(self.waiting.now());
            }
            match diagnosis::diagnose(&snapshot) {
                Verdict::Healthy => break false,
                // Were a sleeper to wake the others, they would wake it in turn.
                Verdict::TooEarly(_) if is_sleeper && actions.failed.is_empty() => break true,
                Verdict::TooEarly(calls) => {
                    actions
                        .to_wake
                        .extend(calls.iter().flat_map(|&call| &snapshot.calls[call].waiters));
                    break true;
                }
                Verdict::Fail(failures) => self.fail((&snapshot, &waits), &failures, &mut actions),
                Verdict::Free { ranks, calls, deadlock } => {
                    let deadlock = self.with_history(&snapshot, &calls, &deadlock);
                    let waits =
                        calls.iter().flat_map(|&call| &waits[call]).map(|&it| it.clone()).collect();
                    self.free(&mut roster, &ranks, (waits, deadlock), &mut actions);
                }
            }
        };
        self.act(roster, actions);
        is_too_early
    }

    /// Lets `ranks` out of a deadlock that they wait in because they dropped requests.
    fn free(
        &self,
        roster: &mut Roster,
        ranks: &[usize],
        (waits, deadlock): (Vec<Wait>, Error),
        actions: &mut Actions,
    ) {
        // A rank that has been given an error is known to be giving up, and why.
        let told = ranks.iter().find_map(|&rank| Some(roster.ranks[rank].told.clone()?.0));
        if told.is_some() || !self.is_supervised {
            return actions.fail(waits.iter(), &told.unwrap_or(deadlock));
        }
        for wait in waits.iter().filter(|wait| wait.is_dropped && ranks.contains(&wait.rank)) {
            wait.withdraw().inspect(|posting| posting.fail(deadlock.clone()));
            let freed =
                Freed { deadlock: deadlock.clone(), waits: Vec::new(), since: self.waiting.now() };
            roster.freed.entry(wait.rank).or_insert(freed).waits.extend(waits.iter().cloned());
        }
        roster.has_freed_any = true;
        self.has_freed.store(true, Ordering::Relaxed);
        actions.to_wake.extend(waits.iter().map(|wait| wait.rank));
    }

    /// Notes that `rank` goes on with its program. If it was let out of a deadlock, it was not on its
    /// way out after all, and the deadlock stands.
    #[inline]
    pub(crate) fn resume(&self, rank: usize) {
        if self.has_freed.load(Ordering::Relaxed) {
            self.uphold(|freed, _| freed == rank);
        }
    }

    #[cold]
    fn uphold(&self, is_due: impl Fn(usize, &Freed) -> bool) {
        let (mut roster, mut actions) = (self.roster.lock(), Actions::default());
        let (due, rest): (Vec<_>, _) =
            std::mem::take(&mut roster.freed).into_iter().partition(|it| is_due(it.0, &it.1));
        roster.freed.extend::<Vec<_>>(rest);
        self.has_freed.store(!roster.freed.is_empty(), Ordering::Relaxed);
        due.iter().for_each(|(_, freed)| actions.fail(freed.waits.iter(), &freed.deadlock));
        self.act(roster, actions);
    }

    fn act(&self, roster: MutexGuard<'_, Roster>, actions: Actions) {
        drop(roster);
        actions.failed.iter().for_each(|wait| wait.announce(&self.waiting));
        self.waiting.wake(&actions.to_wake);
    }

    /// Ends a report on `calls` with the past of the ranks that wait or are waited for.
    fn with_history(&self, snapshot: &Snapshot, calls: &[usize], error: &Error) -> Error {
        let calls = calls.iter().map(|&call| &snapshot.calls[call]);
        let ranks = calls.flat_map(|it| it.present.iter().map(|part| &part.0).chain(&it.absent));
        let ranks = BTreeSet::from_iter(ranks.chain(error.ranks()).copied());
        self.history.annotate(error.clone(), ranks.into_iter())
    }

    /// Fails `wait`, which has passed its `limit`, unless it is over all the same. It is on the roster,
    /// or else is `tested`.
    pub(crate) fn time_out(&self, wait: &Wait, limit: Duration, tested: Option<&Wait>) {
        let (roster, mut actions) = (self.roster.lock(), Actions::default());
        let (snapshot, waits) =
            roster.snapshot(self.waiting.now(), roster.polled.values().chain(tested));
        if let Some(call) = waits.iter().position(|waits| waits[0].key() == wait.key()) {
            let error =
                diagnosis::time_out(&snapshot, call, limit).with_notes(&roster.locks.hints());
            actions.fail([wait].into_iter(), &self.with_history(&snapshot, &[call], &error));
        }
        self.act(roster, actions);
    }

    pub(crate) fn begin_thread(&self, rank: usize, origin: Origin) -> Arc<RankThread> {
        let mut roster = self.roster.lock();
        let thread = RankThread::new(ThreadId(roster.next_serial()), origin);
        roster.ranks[rank].threads.insert(thread.id, Arc::clone(&thread));
        roster.ranks[rank].spawned.extend((origin == Origin::Spawned).then_some(thread.id));
        thread
    }

    /// Which of its rank's threads the caller is, when it uses a handle of `own` that it did not use
    /// last. A spawned thread is itself with any handle, and a handle that has outlived its thread is
    /// whoever uses it. Otherwise the handle decides.
    ///
    /// A rank on coroutines is lost if the caller is none of them, since its peers could not run while it waits.
    #[cold]
    pub(crate) fn identify(&self, rank: usize, own: &Arc<RankThread>) -> Arc<RankThread> {
        let is_loose = own.origin == Origin::Spawned || own.has_ended();
        let roster = self.roster.lock();
        let Rank { first, threads, spawned, .. } = &roster.ranks[rank];
        let known = match is_loose {
            // The first thread is off the roster while it has no handles, and may be put back.
            true => threads.values().chain([first]).find(|it| it.is_current()),
            false => spawned.iter().map(|id| &threads[id]).find(|it| it.is_current()),
        };
        if known.is_none() && !own.has_ended() {
            own.adopt();
        }
        let thread = Arc::clone(known.unwrap_or(own));
        drop(roster);
        let is_foreign = self.waiting.scheduler.as_ref().is_some_and(|it| it.is_foreign(thread.id));
        if is_foreign && !self.is_gone(rank) {
            let problem = format!(
                "a handle or request of rank {rank} was used outside its coroutines; start threads with `spawn`"
            );
            let error = Error::new(ErrorKind::Unsupported, problem).with_ranks([rank]);
            self.end(rank, Fate::Crashed(error));
        }
        thread
    }

    /// Keeps the first thread of `rank` on the roster until [`release_first`](Self::release_first), and
    /// puts it back there if it has dropped its own handles.
    pub(crate) fn hold_first(&self, rank: usize) {
        let state = &mut self.roster.lock().ranks[rank];
        state.first_holders += 1;
        if !state.has_returned && state.fate.is_none() {
            state.first.revive();
            state.threads.insert(state.first.id, Arc::clone(&state.first));
        }
    }

    pub(crate) fn release_first(&self, rank: usize) {
        let mut roster = self.roster.lock();
        roster.ranks[rank].first_holders -= 1;
        if roster.ranks[rank].first_holders == 0 {
            self.remove_thread(roster, rank, ThreadId(rank));
        }
    }

    /// Takes a thread off the roster.
    pub(crate) fn end_thread(&self, rank: usize, thread: ThreadId) {
        self.remove_thread(self.roster.lock(), rank, thread);
    }

    fn remove_thread(&self, mut roster: MutexGuard<'_, Roster>, rank: usize, thread: ThreadId) {
        let state = &mut roster.ranks[rank];
        let Some(thread) = state.threads.remove(&thread) else { return };
        state.spawned.remove(&thread.id);
        thread.end();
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
        // A deadlock that it was let out of stands, unless it ends with an error of its own.
        if !matches!(fate, Fate::Crashed(_)) {
            self.resume(rank);
        }
        let mut roster = self.roster.lock();
        let (order, freed) = (roster.next_serial(), roster.freed.remove(&rank));
        self.has_freed.store(!roster.freed.is_empty(), Ordering::Relaxed);
        let has_crashed = matches!(roster.ranks[rank].fate, Some((Fate::Crashed(_), _)));
        self.depart(roster, rank, Some(fate).filter(|_| !has_crashed));
        drop(freed);
        order
    }

    /// Looks again at the waits that depend on `rank`, which has lost a thread or met its `fate`.
    fn depart(&self, mut roster: MutexGuard<'_, Roster>, rank: usize, fate: Option<Fate>) {
        let is_gone = fate.is_some();
        if let Some(fate) = fate {
            roster.crashes += usize::from(fate.error().is_some());
            roster.ranks[rank].fate = Some((fate, self.waiting.now()));
            self.gone[rank].store(true, Ordering::Release);
            self.has_departures.store(true, Ordering::Release);
        }
        // A shrink may have lacked only this rank. One of its members is enough to find out.
        let mut shrinking = Vec::new();
        if roster.ranks[rank].fate.is_some() {
            roster.note_departure();
            shrinking = roster.shrinking();
        }
        let suspects = if self.is_deferred { Vec::new() } else { roster.suspects(rank) };
        self.examine(roster, &suspects, Prompt::Change);
        self.waiting.wake(&shrinking);
        if is_gone {
            self.waiting.wake_every_task_of(0..self.gone.len());
        }
    }

    #[inline]
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.gone[rank].load(Ordering::Acquire)
    }

    /// Whether a rank has ended with an error.
    pub(crate) fn has_crashes(&self) -> bool {
        self.roster.lock().crashes > 0
    }

    pub(crate) fn has_departures(&self) -> bool {
        self.has_departures.load(Ordering::Acquire)
    }

    /// The error for a call that a rank makes although it is gone.
    pub(crate) fn refusal(&self, rank: usize) -> Error {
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

    /// Notes the fatal error that a rank is being given in the group with this number.
    #[cold]
    pub(crate) fn tell(&self, rank: usize, group: usize, error: &Error) {
        let told = (error.without_source(), self.history.count(rank));
        let state = &mut self.roster.lock().ranks[rank];
        state.told = Some(told);
        if group >= state.survivors {
            state.recovered.clear();
        }
    }

    /// Notes that `rank` has shrunk a group, which had ended with `cause`, to the group `survivors`.
    pub(crate) fn note_recovery(&self, rank: usize, cause: &Error, survivors: usize) {
        let state = &mut self.roster.lock().ranks[rank];
        state.survivors = survivors;
        let told = state.told.take().map(|(error, _)| error);
        state.recovered =
            [told, state.abort.take(), Some(cause.bare())].into_iter().flatten().collect();
    }

    /// The error for a run in which every rank returned `Ok`, if the world had failed and did not recover.
    pub(crate) fn unrecovered(&self) -> Option<Error> {
        let roster = self.roster.lock();
        let (rank, error) = roster.unrecovered()?;
        Some(match roster.ranks[rank].abort {
            Some(_) => error.clone(),
            None => error.clone().context(format!(
                "rank {rank} returned `Ok` after a fatal error, with no `shrink` (if that is expected, use `run_each`)"
            )),
        })
    }

    /// The fate of a rank that panics. An assertion that fails after an error is news, where
    /// unwrapping the error is not.
    pub(crate) fn fate_of_panic(&self, rank: usize, message: &str) -> Fate {
        match self.told(rank).filter(|(told, _)| diagnosis::quotes(message, told)) {
            Some((told, _)) => Fate::Echoed(told),
            None => Fate::crashed(rank, &format!("panicked: {message}")),
        }
    }
}

impl Actions {
    fn fail<'a>(&mut self, waits: impl Iterator<Item = &'a Wait>, error: &Error) {
        self.failed.extend(waits.filter(|wait| wait.fail(error)).cloned());
    }
}

/// Waits that are on the roster, until this is dropped.
pub(crate) struct Registration<'a, W: AsRef<[Wait]>> {
    monitor: &'a Monitor,
    serial: usize,
    waits: W,
    since: Duration,
}

impl<W: AsRef<[Wait]>> Registration<'_, W> {
    /// Fails what can never end, and the first wait if it has passed `limit`. Returns when to look again.
    pub(crate) fn check(&self, limit: Option<Duration>) -> Option<Duration> {
        let (monitor, waits) = (self.monitor, self.waits.as_ref());
        let mut roster = monitor.roster.lock();
        let is_hopeful = monitor.is_deferred || waits.iter().all(|wait| roster.is_hopeful(wait));
        let (now, has_freed) = (monitor.waiting.now(), !roster.freed.is_empty());
        let is_too_early = if is_hopeful {
            drop(roster);
            false
        } else {
            monitor.examine(roster, &[waits[0].rank], Prompt::Sleep)
        };
        if has_freed {
            monitor.uphold(|_, freed| now.saturating_sub(freed.since) >= GRACE);
        }
        let grace = (is_too_early || has_freed).then_some(GRACE);
        let Some(limit) = limit else { return grace };
        let next_look = monitor.activity.next_look(&monitor.waiting, self.since, limit);
        if next_look.is_none() {
            monitor.time_out(&waits[0], limit, None);
        }
        next_look.into_iter().chain(grace).min()
    }
}

impl<W: AsRef<[Wait]>> Drop for Registration<'_, W> {
    fn drop(&mut self) {
        let sleepers = &mut self.monitor.roster.lock().ranks[self.waits.as_ref()[0].rank].sleepers;
        sleepers.retain(|sleeper| sleeper.serial != self.serial);
    }
}
