//! Every rank's threads, what each sleeps in, and how the rank ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ruccl_core::{Error, ErrorKind};

use super::dependents::Dependents;
use super::locks::Locks;
use super::thread::{Origin, RankThread};
use super::wait::{CallKey, Target, Wait};
use crate::world::diagnosis::{Fate, OpenCall, Snapshot, Status};
use crate::world::waiting::ThreadId;

/// How long peers wait to hear how a rank ends that seems to be on its way out, because it has
/// dropped its handles or a request. It refines the reason for a failure, and never decides one.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Roster {
    pub(crate) ranks: Vec<Rank>,
    /// How many times a rank has ended with an error.
    pub(crate) crashes: usize,
    /// The requests that are being tested or awaited, by serial number.
    pub(crate) polled: BTreeMap<usize, Wait>,
    /// The ranks that were let out of a deadlock, to see how they end.
    pub(crate) freed: BTreeMap<usize, Freed>,
    pub(crate) locks: Locks,
    /// When to look next for waits that lack a rank that has long been gone.
    pub(crate) next_overdue: Duration,
    /// Whether any rank has been let out of a deadlock. Such a rank withdraws its call, so `dependents` may
    /// then miss waits that need it.
    pub(crate) has_freed_any: bool,
    dependents: Dependents,
    serial: usize,
    search: Search,
}

pub(crate) struct Rank {
    /// The thread that it started with, which is among `threads` while it has handles.
    pub(crate) first: Arc<RankThread>,
    /// How many sets of handles keep that thread there: its own, and those that spawned threads left.
    pub(crate) first_holders: usize,
    /// Whether its program has ended, so that it only waits for its spawned threads.
    pub(crate) has_returned: bool,
    pub(crate) threads: BTreeMap<ThreadId, Arc<RankThread>>,
    /// Those of them that were spawned, which are few however many forks it holds.
    pub(crate) spawned: BTreeSet<ThreadId>,
    pub(crate) sleepers: Vec<Sleeper>,
    /// Present once it is gone, with the time at which it went.
    pub(crate) fate: Option<(Fate, Duration)>,
    /// The fatal error that it was last given, and how many calls it had made by then.
    pub(crate) told: Option<(Error, usize)>,
    /// The errors of its threads that have ended and have not been joined.
    pub(crate) thread_errors: BTreeMap<ThreadId, Error>,
    /// Its own `abort`, until it has shrunk a group.
    pub(crate) abort: Option<Error>,
    /// The errors that its last `shrink` recovered from. Old requests and groups may still repeat them.
    pub(crate) recovered: Vec<Error>,
    /// The number of the group that its last `shrink` made. An error of that or a later group is news.
    pub(crate) survivors: usize,
    /// Whether the others have shrunk a group without it.
    pub(crate) is_left_out: bool,
}

/// A thread that waits for any of several things has one for each, with one serial number.
pub(crate) struct Sleeper {
    pub(crate) serial: usize,
    pub(crate) thread: ThreadId,
    pub(crate) wait: Wait,
}

/// A deadlock that stands unless the rank that was let out of it ends with an error of its own.
pub(crate) struct Freed {
    pub(crate) deadlock: Error,
    pub(crate) waits: Vec<Wait>,
    pub(crate) since: Duration,
}

impl Rank {
    fn new(rank: usize) -> Self {
        let first = RankThread::new(ThreadId(rank), Origin::First);
        Self {
            threads: [(first.id, Arc::clone(&first))].into(),
            first,
            first_holders: 1,
            has_returned: false,
            spawned: BTreeSet::new(),
            sleepers: Vec::new(),
            fate: None,
            told: None,
            thread_errors: BTreeMap::new(),
            abort: None,
            recovered: Vec::new(),
            survivors: 0,
            is_left_out: false,
        }
    }

    pub(crate) fn has_crashed(&self) -> bool {
        self.fate.as_ref().is_some_and(|(fate, _)| fate.error().is_some())
    }

    fn sleeps(&self, thread: ThreadId) -> bool {
        self.sleepers.iter().any(|sleeper| sleeper.thread == thread)
    }

    fn is_asleep(&self) -> bool {
        self.threads.keys().all(|&thread| self.sleeps(thread))
    }
}

impl Roster {
    pub(crate) fn new(ranks: usize) -> Self {
        Self {
            ranks: (0..ranks).map(Rank::new).collect(),
            crashes: 0,
            polled: BTreeMap::new(),
            freed: BTreeMap::new(),
            locks: Locks::default(),
            next_overdue: Duration::ZERO,
            // Lower numbers name the ranks' first threads.
            serial: ranks,
            has_freed_any: false,
            dependents: Dependents::new(ranks),
            search: Search { number: 0, unvisited: Vec::new(), reached: vec![0; ranks] },
        }
    }

    pub(crate) fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn add_sleeper(&mut self, sleeper: Sleeper) {
        self.dependents.note_sleeper(sleeper.wait.rank);
        self.ranks[sleeper.wait.rank].sleepers.push(sleeper);
    }

    pub(crate) fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.ranks.iter().flat_map(|rank| &rank.sleepers).map(|sleeper| &sleeper.wait)
    }

    /// The ranks that have been gone for the grace period.
    pub(crate) fn long_gone(&self, now: Duration) -> Vec<usize> {
        let since = |rank: &Rank| rank.fate.as_ref().map(|(_, since)| *since);
        let is_long_gone = |&rank: &usize| {
            since(&self.ranks[rank]).is_some_and(|it| now.saturating_sub(it) >= GRACE)
        };
        (0..self.ranks.len()).filter(is_long_gone).collect()
    }

    /// The ranks that may be blocked for ever on another's lock: those with a thread that is outside ruccl
    /// and holds no lock itself.
    pub(crate) fn locked_out(&self) -> Vec<usize> {
        if self.locks.have_time_limits() {
            return Vec::new();
        }
        let is_outside = |&rank: &usize| {
            let state = &self.ranks[rank];
            let is_free = |&thread| !state.sleeps(thread) && !self.locks.is_holder(rank, thread);
            state.fate.is_none() && state.threads.keys().any(is_free)
        };
        (0..self.ranks.len()).filter(is_outside).collect()
    }

    /// A fatal error or an abort from which the world has not recovered, with its rank.
    pub(crate) fn unrecovered(&self) -> Option<(usize, &Error)> {
        let ranks = || self.ranks.iter().enumerate().filter(|(_, state)| !state.is_left_out);
        let is_of_left_out = |error: &Error| {
            let is_left_out = |&rank: &usize| self.ranks.get(rank).is_some_and(|it| it.is_left_out);
            error.kind() == ErrorKind::RankLost && error.ranks().iter().all(is_left_out)
        };
        let abort = ranks().find_map(|(rank, state)| Some((rank, state.abort.as_ref()?)));
        abort.or_else(|| {
            ranks().find_map(|(rank, state)| {
                let (error, _) = state.told.as_ref()?;
                (!state.recovered.contains(error) && !is_of_left_out(error))
                    .then_some((rank, error))
            })
        })
    }

    /// Brings the index of who waits for whom up to date, once a rank has gone.
    pub(crate) fn note_departure(&mut self) {
        let Self { ranks, dependents, .. } = self;
        while let Some(rank) = dependents.pop_recent() {
            for any in ranks[rank].sleepers.chunk_by(|a, b| a.serial == b.serial) {
                any.iter().for_each(|sleeper| dependents.enter(&sleeper.wait, any.len() == 1));
            }
        }
        dependents.of_any.retain(|&rank| ranks[rank].sleepers.iter().any(|it| it.wait.is_broad()));
    }

    /// One rank of each shrink that had a sleeper at the last departure.
    pub(crate) fn shrinking(&self) -> Vec<usize> {
        let sleepers = self.dependents.of_any.iter().flat_map(|&rank| &self.ranks[rank].sleepers);
        let mut seen = BTreeSet::new();
        let shrinks = sleepers.filter(|it| it.wait.is_shrink() && seen.insert(it.wait.key()));
        shrinks.map(|it| it.wait.rank).collect()
    }

    /// The ranks whose waits may have become hopeless because `rank` has lost a thread, or has gone. Any other
    /// wait leads to a running rank if theirs do.
    pub(crate) fn suspects(&self, rank: usize) -> Vec<usize> {
        match self.ranks[rank].fate {
            _ if self.has_freed_any => (0..self.ranks.len()).collect(),
            Some(_) => self.dependents.of(rank).into_iter().collect(),
            None => Vec::from_iter(self.ranks[rank].is_asleep().then_some(rank)),
        }
    }

    /// Whether every wait of `suspects` [is hopeful](Self::is_hopeful).
    pub(crate) fn are_hopeful(&mut self, suspects: &[usize]) -> bool {
        let Self { ranks, crashes, search, .. } = self;
        let mut sleepers = suspects.iter().flat_map(|&rank| &ranks[rank].sleepers);
        sleepers.all(|it| search.is_hopeful(ranks, *crashes, &it.wait))
    }

    /// Like [`snapshot`](Self::snapshot), with only the calls in which `suspects` lack a rank that has crashed,
    /// and the fates of only the ranks that those lack. There is none if there are no such calls.
    pub(crate) fn snapshot_of_crashes(
        &self,
        suspects: &[usize],
    ) -> Option<(Snapshot, Vec<Vec<&Wait>>)> {
        let waits_of = |rank: usize| self.ranks[rank].sleepers.iter().map(|it| &it.wait);
        let (mut keys, mut waiters) = (BTreeSet::new(), BTreeSet::new());
        for wait in suspects.iter().flat_map(|&rank| waits_of(rank)) {
            if !keys.contains(&wait.key()) && lacks_crashed(&self.ranks, self.crashes, wait) {
                keys.insert(wait.key());
                match wait.target {
                    Target::Mailbox(_) => _ = waiters.insert(wait.rank),
                    _ => waiters.extend(wait.group.members.iter().copied()),
                }
            }
        }
        keys.first()?;
        let waits = waiters.into_iter().flat_map(waits_of).filter(|it| keys.contains(&it.key()));
        let (calls, waits) = self.open_calls(waits);
        let mut ranks = vec![Status::Running; self.ranks.len()];
        for &rank in calls.iter().flat_map(|call| &call.absent) {
            if let Some((fate, _)) = &self.ranks[rank].fate {
                ranks[rank] = Status::Gone(fate.clone());
            }
        }
        Some((Snapshot { ranks, calls, ..Snapshot::default() }, waits))
    }

    /// Whether `wait` plainly may still end: it lacks no crashed rank, and leads to a running one.
    /// Nearly every wait does, which spares it a snapshot.
    pub(crate) fn is_hopeful(&mut self, wait: &Wait) -> bool {
        self.search.is_hopeful(&self.ranks, self.crashes, wait)
    }

    /// The calls that `waits` are for, unless they are over, and the waits for each.
    fn open_calls<'a>(
        &self,
        waits: impl Iterator<Item = &'a Wait>,
    ) -> (Vec<OpenCall>, Vec<Vec<&'a Wait>>) {
        // Some keys are addresses, so their order must play no part.
        let (mut places, mut by_call) = (BTreeMap::new(), Vec::<Vec<&Wait>>::new());
        for wait in waits {
            let place = *places.entry(wait.key()).or_insert(by_call.len());
            by_call.resize_with(places.len(), Vec::new);
            by_call[place].push(wait);
        }
        let is_gone = |rank: usize| self.ranks[rank].fate.is_some();
        let open = by_call.into_iter().filter_map(|it| Some((Wait::open_call(&it, is_gone)?, it)));
        let mut open = Vec::from_iter(open);
        // Which of a rank's threads fell asleep first is a matter of timing.
        open.sort_by_key(|(call, _)| (call.present[0].0, call.present[0].1.site.line()));
        open.into_iter().unzip()
    }

    /// The sleepers' waits and the `tested` ones as plain data, with the waits for each call in it.
    pub(crate) fn snapshot<'a>(
        &'a self,
        now: Duration,
        tested: impl Iterator<Item = &'a Wait>,
    ) -> (Snapshot, Vec<Vec<&'a Wait>>) {
        let (mut calls, waits) = self.open_calls(self.waits().chain(tested));
        let index: BTreeMap<CallKey, usize> = waits.iter().map(|it| it[0].key()).zip(0..).collect();
        let call_of = |sleeper: &Sleeper| {
            index.get(&sleeper.wait.key()).copied().filter(|_| !sleeper.wait.is_over())
        };
        let mut is_needed = vec![false; calls.len()];
        for any in
            self.ranks.iter().flat_map(|rank| rank.sleepers.chunk_by(|a, b| a.serial == b.serial))
        {
            let open = Vec::from_iter(any.iter().filter_map(call_of));
            for (at, &call) in open.iter().enumerate() {
                is_needed[call] |= any.len() == 1;
                calls[call].alternatives.push(open[(at + 1) % open.len()]);
                // Its thread is about to wake, and may give up on this call.
                calls[call].has_stragglers |= open.len() < any.len();
            }
        }
        calls.iter_mut().zip(is_needed).filter(|it| it.1).for_each(|it| it.0.alternatives.clear());

        let status = |rank: &Rank| match &rank.fate {
            Some((Fate::Leaving, since)) if now - *since >= GRACE => {
                Status::Gone(Fate::DroppedItsHandle)
            }
            Some((fate, _)) => Status::Gone(fate.clone()),
            None if rank.is_asleep() && rank.sleepers.iter().all(|it| call_of(it).is_some()) => {
                Status::Blocked
            }
            None => Status::Running,
        };
        let ranks = || self.ranks.iter().enumerate();
        let snapshot = Snapshot {
            ranks: self.ranks.iter().map(status).collect(),
            calls,
            long_gone: Vec::new(),
            sharing_handles: ranks()
                .filter(|it| it.1.threads.values().any(|it| it.is_shared()))
                .map(|it| it.0)
                .collect(),
            thread_errors: ranks()
                .filter_map(|(rank, it)| Some((rank, it.thread_errors.values().next()?.bare())))
                .collect(),
        };
        (snapshot, waits)
    }
}

/// What is kept between searches for a running rank, so that falling asleep allocates nothing.
struct Search {
    number: usize,
    unvisited: Vec<usize>,
    /// For each rank, the number of the last search that reached it.
    reached: Vec<usize>,
}

impl Search {
    fn is_hopeful(&mut self, ranks: &[Rank], crashes: usize, wait: &Wait) -> bool {
        // Following one absent rank of each wait nearly always succeeds, and does not scan large groups.
        !lacks_crashed(ranks, crashes, wait)
            && [1, usize::MAX].into_iter().any(|breadth| self.finds_running(ranks, wait, breadth))
    }

    /// Whether `wait` leads to a running rank, by way of up to `breadth` sleeping ranks from each wait.
    fn finds_running(&mut self, ranks: &[Rank], wait: &Wait, breadth: usize) -> bool {
        self.number += 1;
        let Self { number, unvisited, reached } = self;
        let mut leads_to_running = |wait: &Wait, unvisited: &mut Vec<usize>| {
            let hint = &wait.group.hints.absent;
            let visit = wait.with_absent(|peers, is_absent| {
                let start = hint.load(Ordering::Relaxed) % peers.len();
                let mut absent =
                    (start..peers.len()).chain(0..start).filter(|&at| is_absent(at)).peekable();
                let lacks_none = absent.peek().is_none();
                let is_new = |&at: &usize| {
                    ranks[peers[at]].fate.is_none()
                        && std::mem::replace(&mut reached[peers[at]], *number) != *number
                };
                lacks_none
                    || absent.filter(is_new).take(breadth).any(|at| {
                        if at != start {
                            hint.store(at, Ordering::Relaxed);
                        }
                        unvisited.push(peers[at]);
                        !ranks[peers[at]].is_asleep()
                    })
            });
            visit.unwrap_or(true)
        };
        unvisited.clear();
        let mut is_found = leads_to_running(wait, unvisited);
        while !is_found && let Some(rank) = unvisited.pop() {
            is_found = ranks[rank].sleepers.iter().any(|it| leads_to_running(&it.wait, unvisited));
        }
        is_found
    }
}

/// Whether `wait` needs a rank that has crashed. `crashes` is the number of crashes so far.
fn lacks_crashed(ranks: &[Rank], crashes: usize, wait: &Wait) -> bool {
    let spared = &wait.group.hints.crashes_spared;
    if spared.load(Ordering::Relaxed) == crashes || wait.outlasts_losses() {
        return false;
    }
    let lacks = wait.with_absent(|peers, is_absent| {
        let mut crashed = (0..peers.len()).filter(|&at| ranks[peers[at]].has_crashed()).peekable();
        if crashed.peek().is_none() && peers.len() == wait.group.members.len() {
            spared.store(crashes, Ordering::Relaxed);
        }
        crashed.any(is_absent)
    });
    lacks == Some(true)
}
