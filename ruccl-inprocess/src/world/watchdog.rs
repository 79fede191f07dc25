//! Watching a world in real time, for the waits that no call can see to be stuck.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ruccl_core::{Error, ErrorKind, Result};

use super::matching::Shared;
use super::supervision::activity::Sighting;

/// How often it looks.
const PERIOD: Duration = Duration::from_millis(250);

/// However short a time limit is, a thread may take this long to be scheduled by the system.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Watchdog {
    limit: Option<Duration>,
    /// How long a stall lasts before it is reported. It doubles with each report, so that a job that
    /// often computes for long soon hears no more.
    patience: Duration,
    /// The world's last activity, and when that was first seen. The time is gone once it has been reported.
    activity: (Sighting, Option<Instant>),
    /// In a seeded world, the current turn and its rank, and when they were first seen.
    turn: Option<((usize, usize), Instant)>,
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
            match shared.waiting.scheduler {
                Some(_) => self.limit_turn(&shared),
                None => shared.monitor.fail_overdue(),
            }
            self.report_stall(&shared);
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
        let thread = thread::Builder::new().name("ruccl watchdog".into());
        thread.spawn(move || self.watch(&weak, &watched)).map(drop).map_err(|cause| {
            Error::new(ErrorKind::OutOfMemory, format!("cannot start a thread: {cause}"))
        })
    }

    /// Gives up on a scheduled thread that blocks outside ruccl. It keeps its turn, and with that stops the
    /// simulated clock.
    fn limit_turn(&mut self, shared: &Shared) {
        let Some((scheduler, limit)) = shared.waiting.scheduler.as_ref().zip(self.limit) else {
            return;
        };
        let (turn, last) = (scheduler.turn(), self.turn);
        self.turn =
            last.filter(|(last, _)| Some(*last) == turn).or(turn.map(|it| (it, Instant::now())));
        if let Some(((_, rank), _)) = self.turn.filter(|(_, since)| since.elapsed() >= limit) {
            let problem = format!(
                "gave up on rank {rank} after {limit:?} outside ruccl; in a seeded world, ranks must wait for each other only in ruccl's calls"
            );
            scheduler.give_up();
            shared.abort(&Error::new(ErrorKind::TimedOut, problem).with_ranks([rank]));
        }
    }

    /// Says who waits for whom, once for each stall.
    fn report_stall(&mut self, shared: &Shared) {
        let latest = shared.monitor.activity.look(shared.waiting.now());
        if latest != self.activity.0 {
            self.activity = (latest, Some(Instant::now()));
        }
        let is_stalled = self.activity.1.is_some_and(|since| since.elapsed() >= self.patience);
        if let Some(table) = is_stalled.then(|| shared.monitor.describe_stall()).flatten() {
            let report =
                format!("ruccl: no rank has ended a call for {:?}{table}\n", self.patience);
            // Not `eprint!`, whose output a test harness holds back until the test ends.
            let _ = std::io::stderr().write_all(report.as_bytes());
            (self.activity.1, self.patience) = (None, self.patience.saturating_mul(2));
        }
    }
}
