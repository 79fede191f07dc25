//! What all the groups of one running world share.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock, Weak};

use ruccl_core::backend::Backlog;
use ruccl_core::{Error, ErrorKind};

use super::progress::Progress;
use super::start_order::StartOrder;
use crate::planner::Planner;
use crate::settings::Settings;
use crate::sync::{Mutex, plain};
use crate::world::diagnosis::GroupRef;
use crate::world::rendezvous::group::{Group, Lineage};
use crate::world::rendezvous::thread_order::Clock;
use crate::world::supervision::monitor::Monitor;
use crate::world::supervision::thread::{Origin, RankThread};
use crate::world::supervision::unseen::Unseen;
use crate::world::waiting::{Scheduler, Waiting};

pub(crate) struct Shared {
    pub(super) settings: Arc<Settings>,
    pub(super) ranks: usize,
    pub(crate) waiting: Arc<Waiting>,
    pub(crate) monitor: Monitor,
    pub(crate) unseen: Unseen,
    pub(super) progress: Progress,
    /// One for each rank.
    pub(super) backlogs: Box<[Arc<Backlog>]>,
    pub(super) checks: Checks,
    /// Whether calls must pass the checks on their order.
    checks_order: AtomicBool,
    /// For each rank, what all of its threads know of the order of calls.
    pub(super) rank_clocks: Box<[plain::Mutex<Clock>]>,
    pub(super) start_order: plain::Mutex<StartOrder>,
    /// Dropping it ends the thread that watches a world of `handles`.
    pub(crate) watchdog: OnceLock<Sender<()>>,
    /// The world's own, from which those of its groups are made.
    planner: Planner,
    registry: Mutex<Registry>,
}

/// Which suspect programs a world fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Checks {
    Relaxed,
    #[default]
    Default,
    Strict,
}

/// How a world is run.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    /// Whether the monitor will be told how each rank ends.
    pub(crate) is_supervised: bool,
    pub(crate) checks: Checks,
    /// Whether receives are held back, so that a wait is diagnosed only on request.
    pub(crate) holds_receives: bool,
}

#[derive(Default)]
struct Registry {
    groups: Vec<Weak<Group>>,
    groups_made: usize,
    /// The groups to which a message has been given back, by number. Nothing else might keep them.
    kept: BTreeMap<usize, Arc<Group>>,
    aborts: usize,
    last_abort: Option<Error>,
}

impl Shared {
    pub(crate) fn new(
        settings: Settings,
        ranks: usize,
        scheduler: Option<Scheduler>,
        mode: Mode,
    ) -> Self {
        let waiting = Arc::new(Waiting::new(ranks, settings.machine, scheduler));
        let settings = Arc::new(settings);
        Self {
            planner: Planner::new(Arc::clone(&settings), &Vec::from_iter(0..ranks), ranks),
            settings,
            ranks,
            monitor: Monitor::new(
                ranks,
                Arc::clone(&waiting),
                mode.is_supervised,
                mode.holds_receives,
            ),
            unseen: Unseen::new(ranks),
            backlogs: (0..ranks).map(|_| Arc::default()).collect(),
            checks: mode.checks,
            checks_order: false.into(),
            rank_clocks: (0..ranks).map(|_| plain::Mutex::default()).collect(),
            start_order: plain::Mutex::default(),
            watchdog: OnceLock::new(),
            progress: Progress::new(Arc::clone(&waiting)),
            waiting,
            registry: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn checks_order(&self) -> bool {
        self.checks_order.load(Ordering::Relaxed)
    }

    /// A rank that meets the caller after this is sure to see it.
    pub(super) fn check_order_from_now(&self) {
        if !self.checks_order() {
            self.checks_order.store(true, Ordering::Relaxed);
        }
    }

    /// Notes that a call has succeeded.
    #[inline]
    pub(super) fn note_activity(&self) {
        self.monitor.activity.note(&self.waiting);
    }

    /// How many aborts there have been.
    pub(super) fn aborts(&self) -> usize {
        self.registry.lock().aborts
    }

    /// Makes a group. It is born closed if there has been an abort since there were `aborts`, when
    /// the call that makes it began.
    pub(super) fn new_group(
        &self,
        members: Arc<[usize]>,
        lineage: Option<&Arc<Lineage>>,
        aborts: usize,
    ) -> Arc<Group> {
        let planner = self.planner.for_group(&members);
        let registry = &mut *self.registry.lock();
        let group = Group::new(GroupRef { id: registry.groups_made, members }, planner, lineage);
        registry.groups_made += 1;
        // Pruning only when the list is about to grow keeps this constant on average.
        if registry.groups.len() == registry.groups.capacity() {
            registry.groups.retain(|group| group.strong_count() > 0);
            registry.groups.reserve(registry.groups.len());
        }
        registry.groups.push(Arc::downgrade(&group));
        if let Some(cause) = registry.last_abort.as_ref().filter(|_| registry.aborts != aborts) {
            group.gate.close(cause);
        }
        group
    }

    /// Keeps `group`, so that [`leftover`](Self::leftover) finds its messages after its handles are gone.
    pub(super) fn keep_while_unreceived(&self, group: &Arc<Group>) {
        let kept = &mut self.registry.lock().kept;
        if !kept.contains_key(&group.name.id) {
            kept.retain(|_, group| group.oldest_send().is_some());
            kept.insert(group.name.id, Arc::clone(group));
        }
    }

    /// Once all ranks have ended, the error for a message or a request that is left over, with its rank.
    pub(crate) fn leftover(&self) -> Option<(usize, Error)> {
        self.unreceived().or_else(|| self.forgotten())
    }

    fn forgotten(&self) -> Option<(usize, Error)> {
        let has_open = |&rank: &usize| self.unseen.open_requests(rank).load(Ordering::Relaxed) > 0;
        let rank = (0..self.ranks).find(has_open).filter(|_| self.checks != Checks::Relaxed)?;
        let problem = format!(
            "rank {rank} never took a result: it forgot the request of a collective or a receive"
        );
        let error = Error::new(ErrorKind::InvalidArgument, problem).with_ranks([rank]);
        Some((rank, self.monitor.history.annotate(error, [rank].into_iter())))
    }

    fn unreceived(&self) -> Option<(usize, Error)> {
        let groups = Vec::from_iter(self.registry.lock().groups.iter().filter_map(Weak::upgrade));
        let (group, send) = groups.iter().find_map(|it| Some((it, it.oldest_send()?)))?;
        let [from, to] = [send.member, send.receiver()].map(|member| group.members[member]);
        let rank = if send.returned_serial().is_some() { to } else { from };
        let report = format!(
            "rank {to} never received a message from rank {from}\n  rank {rank}: {}",
            send.brief()
        );
        Some((rank, Error::new(ErrorKind::Mismatch, report).with_ranks([from, to])))
    }

    /// Ends every wait in every group.
    pub(crate) fn abort(&self, error: &Error) {
        let mut registry = self.registry.lock();
        (registry.aborts, registry.last_abort) = (registry.aborts + 1, Some(error.clone()));
        let groups: Vec<_> = registry.groups.iter().filter_map(Weak::upgrade).collect();
        drop(registry);
        // All gates close before any rank wakes, so that none finds another group still open.
        let closed: Vec<_> = groups.iter().filter(|group| group.gate.close(error)).collect();
        let shrinks = groups.iter().filter_map(|group| group.lineage.shrink.lock().upgrade());
        for shrink in Vec::from_iter(shrinks) {
            if shrink.decide(|_| Err(error.clone())).1 {
                self.waiting.wake(&shrink.ranks);
            }
        }
        closed.into_iter().for_each(|group| group.drain(&self.waiting));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // There is no run that could fail.
        if !self.monitor.is_supervised
            && let Some((_, error)) = self.unreceived()
        {
            eprintln!("ruccl: {error}");
        }
    }
}

/// What the handles of one thread share. That of a first thread or a fork keeps it on the roster.
pub(super) struct Presence {
    shared: Arc<Shared>,
    rank: usize,
    thread: Arc<RankThread>,
    /// Whether it keeps the first thread of its rank on the roster.
    holds_first: AtomicBool,
}

impl Presence {
    pub(super) fn new(shared: &Arc<Shared>, rank: usize, thread: &Arc<RankThread>) -> Arc<Self> {
        let holds_first = (thread.origin == Origin::First).into();
        Arc::new(Self { shared: Arc::clone(shared), rank, thread: Arc::clone(thread), holds_first })
    }

    /// Makes the handles of a spawned thread, which is ending, count as those of the first thread.
    pub(super) fn hand_to_first(&self) {
        self.shared.monitor.hold_first(self.rank);
        self.holds_first.store(true, Ordering::Relaxed);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let Self { shared, rank, thread, holds_first } = self;
        if *holds_first.get_mut() {
            shared.monitor.release_first(*rank);
        } else if thread.origin == Origin::Fork {
            // A fork is joined by means that ruccl cannot see, so its drop stands for that.
            let known = thread.clock.lock().clone();
            shared.rank_clocks[*rank].lock().include(&known);
            shared.monitor.end_thread(*rank, thread.id);
        }
    }
}
