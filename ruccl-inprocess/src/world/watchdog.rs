//! Watching a world in real time, for the waits that no call can see to be stuck.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ruccl_core::{Error, ErrorKind, Result};

use super::matching::Shared;
use super::supervision::activity::Sighting;
use super::waiting::Scheduler;

/// How often it looks.
pub(super) const PERIOD: Duration = Duration::from_millis(250);

/// However short a time limit is, a thread may take this long to be scheduled by the system.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Watchdog {
    limit: Option<Duration>,
    /// How long a stall lasts before it is reported. It doubles with each report, so that a job that
    /// often computes for long soon hears no more.
    patience: Duration,
    /// The world's last activity, and when that was first seen. The time is gone once it has been reported.
    activity: (Sighting, Option<Instant>),
    /// With a scheduler, the current turn and its rank, and since when no call has ended in that turn.
    turn: Option<((usize, usize), Instant)>,
}

pub(super) fn start_thread(body: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name("ruccl watchdog".into()).spawn(body).map(drop).map_err(|cause| {
        Error::new(ErrorKind::OutOfMemory, format!("cannot start a thread: {cause}"))
    })
}

impl Watchdog {
    /// For a world with this time `limit`, which reports a stall after `patience` at the latest.
    pub(super) fn new(limit: Option<Duration>, patience: Duration) -> Self {
        let limit = limit.map(|limit| limit.max(SHORTEST_LIMIT));
        // Waiters that are about to reach their limit give the better report.
        let patience = limit.map_or(patience, |limit| limit.min(patience) + SHORTEST_LIMIT);
        Self { limit, patience, activity: (Sighting::default(), Some(Instant::now())), turn: None }
    }

    /// Watches `shared` until every sender of `running` has been dropped.
    pub(super) fn watch(mut self, shared: &Weak<Shared>, running: &Receiver<()>) {
        while running.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout)
            && let Some(shared) = shared.upgrade()
        {
            self.look(&shared);
        }
    }

    /// Watches `shared` from a new thread, until it is dropped.
    pub(super) fn spawn(self, shared: &Arc<Shared>) -> Result<()> {
        // Loom's primitives work only on its own threads.
        if cfg!(ruccl_loom) {
            return Ok(());
        }
        let ((running, watched), weak) = (mpsc::channel(), Arc::downgrade(shared));
        shared.watchdog.get_or_init(|| running);
        start_thread(move || self.watch(&weak, &watched))
    }

    pub(super) fn look(&mut self, shared: &Shared) {
        let latest = shared.monitor.activity.look(shared.waiting.now());
        if latest != self.activity.0 {
            (self.activity, self.turn) = ((latest, Some(Instant::now())), None);
        }
        let scheduler = shared.waiting.scheduler.as_ref();
        if scheduler.is_none() {
            shared.monitor.fail_overdue();
        }
        let holder = scheduler.and_then(|scheduler| self.limit_turn(shared, scheduler));
        self.report_stall(shared, holder);
    }

    /// Gives up on a scheduled thread that blocks outside ruccl. It keeps its turn, and with that stops the
    /// simulated clock. Returns the rank of a coroutine that has kept its turn since the last look.
    fn limit_turn(&mut self, shared: &Shared, scheduler: &Scheduler) -> Option<usize> {
        let turn = scheduler.turn();
        let kept = self.turn.filter(|(last, _)| Some(*last) == turn);
        self.turn = kept.or(turn.map(|it| (it, Instant::now())));
        let ((_, rank), since) = kept?;
        if let Some(limit) = self.limit.filter(|&limit| since.elapsed() >= limit) {
            let world =
                if scheduler.has_coroutines() { "on coroutines" } else { "in a seeded world" };
            let problem = format!(
                "gave up on rank {rank} after {limit:?} outside ruccl; {world}, ranks must wait for each other only in ruccl's calls"
            );
            scheduler.give_up();
            shared.abort(&Error::new(ErrorKind::TimedOut, problem).with_ranks([rank]));
        }
        scheduler.has_coroutines().then_some(rank)
    }

    /// Says who waits for whom, and which rank is the `holder` of the only thread, once for each stall.
    fn report_stall(&mut self, shared: &Shared, holder: Option<usize>) {
        if self.activity.1.is_none_or(|since| since.elapsed() < self.patience) {
            return;
        }
        let holder = holder.map(|rank| {
            format!("\n  rank {rank} keeps the thread outside ruccl, so no other coroutine can run")
        });
        let lines = String::from_iter(holder.into_iter().chain(shared.monitor.describe_stall()));
        if !lines.is_empty() {
            let report =
                format!("ruccl: no rank has ended a call for {:?}{lines}\n", self.patience);
            // Not `eprint!`, whose output a test harness holds back until the test ends.
            let _ = std::io::stderr().write_all(report.as_bytes());
            (self.activity.1, self.patience) = (None, self.patience.saturating_mul(2));
        }
    }
}
