//! Watching a world in real time, for the waits that no call can see to be stuck.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ruccl_core::backend::RankList;
use ruccl_core::{Error, ErrorKind, Result};

use super::matching::Shared;
use super::supervision::activity::Sighting;
use super::waiting::Scheduler;
use crate::machine::processor_time;

/// How often it looks.
pub(super) const PERIOD: Duration = Duration::from_millis(250);

/// However short a time limit is, a thread may take this long to be scheduled by the system.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);

/// A process is idle while it uses less than one part in this many of a core.
const IDLE_SHARE: u32 = 100;

pub(super) struct Watchdog {
    limit: Option<Duration>,
    /// How long a stall lasts before it is reported. It doubles with each report, so that a job that
    /// often computes for long soon hears no more.
    patience: Duration,
    /// The world's last activity, and when that was first seen. The time is gone once it has been reported.
    activity: (Sighting, Option<Instant>),
    /// With a scheduler, the current turn and its rank, and since when no call has ended in that turn.
    turn: Option<((usize, usize), Instant)>,
    /// How long the process must be idle before ranks outside ruccl count as blocked.
    idle_limit: Duration,
    /// The idle time since a call last ended. It is gone once it has been reported.
    idle: Option<IdleTime>,
    /// The idle time since a rank may have been locked out.
    idle_with_lock: IdleTime,
}

/// How long the process has hardly used the processor.
///
/// The time is counted in the watchdog's looks, so a pause in a debugger adds nothing.
#[derive(Default)]
struct IdleTime {
    /// The process's processor time when it became idle.
    used_before: Option<Duration>,
    length: Duration,
}

impl IdleTime {
    /// Counts one more look, or starts again if the process has been busy. Returns whether `limit` is reached.
    fn reaches(&mut self, limit: Duration) -> bool {
        let Some(used) = processor_time() else { return false };
        match self.used_before {
            Some(before) if used.saturating_sub(before) <= limit / IDLE_SHARE => {
                self.length += PERIOD;
            }
            _ => *self = Self { used_before: Some(used), length: Duration::ZERO },
        }
        self.length >= limit
    }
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
        Self {
            limit,
            // Waiters that are about to reach their limit give the better report.
            patience: limit.map_or(patience, |limit| limit.min(patience) + SHORTEST_LIMIT),
            activity: (Sighting::default(), Some(Instant::now())),
            turn: None,
            idle_limit: patience,
            idle: Some(IdleTime::default()),
            idle_with_lock: IdleTime::default(),
        }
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
            (self.idle, self.idle_with_lock) = (Some(IdleTime::default()), IdleTime::default());
        }
        let scheduler = shared.waiting.scheduler.as_ref();
        if scheduler.is_none() {
            shared.monitor.fail_overdue();
        }
        let holder = scheduler.and_then(|scheduler| self.limit_turn(shared, scheduler));
        self.report_stall(shared, holder);
        self.report_idle(shared);
        self.limit_lock(shared);
    }

    /// Gives up on ranks that seem to be blocked on a lock which another holds during a call.
    ///
    /// ruccl cannot see who waits for that lock. A rank that is only slow uses the processor, on its own
    /// thread or on a pool's. So the whole process must have been idle. A time limit replaces this rule.
    fn limit_lock(&mut self, shared: &Shared) {
        let (limit, ranks) = (self.idle_limit, shared.monitor.roster().locked_out());
        if self.limit.is_some() || ranks.is_empty() {
            self.idle_with_lock = IdleTime::default();
            return;
        }
        if !self.idle_with_lock.reaches(limit) {
            return;
        }
        self.idle_with_lock = IdleTime::default();
        let (blocked, lines) = (RankList(&ranks), shared.monitor.describe_stall());
        let problem =
            format!("gave up on {blocked} after {limit:?} in which the process was idle{lines}");
        give_up(shared, &Error::new(ErrorKind::TimedOut, problem).with_ranks(ranks));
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
            let problem = problem + &shared.monitor.roster().locks.hints();
            give_up(shared, &Error::new(ErrorKind::TimedOut, problem).with_ranks([rank]));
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
        let lines = holder.unwrap_or_default() + &shared.monitor.describe_stall();
        if !lines.is_empty() {
            print_notice(self.patience, &lines);
            (self.activity.1, self.patience) = (None, self.patience.saturating_mul(2));
        }
    }

    /// Reports a stall in which every rank is outside ruccl, and the process is idle.
    fn report_idle(&mut self, shared: &Shared) {
        // Outside `run`, a program may leave its handles unused for as long as it likes.
        let is_unreported = shared.monitor.is_supervised && self.activity.1.is_some();
        if is_unreported
            && self.idle.as_mut().is_some_and(|idle| idle.reaches(self.idle_limit))
            && shared.monitor.describe_stall().is_empty()
        {
            let lines = "\n  no rank is in a call, and the process is idle\n  \
                hint: ranks may block each other on something that they share, such as a lock or a tracked tensor";
            print_notice(self.idle_limit, lines);
            self.idle = None;
        }
    }
}

/// Prints the notice of a stall of this `length`, with the `lines` that describe it.
fn print_notice(length: Duration, lines: &str) {
    let notice = format!("ruccl: no rank has ended a call for {length:?}{lines}\n");
    // Not `eprint!`, whose output a test harness holds back until the test ends.
    let _ = std::io::stderr().write_all(notice.as_bytes());
}

/// Ends every wait with `error`. Threads that took turns then run freely.
fn give_up(shared: &Shared, error: &Error) {
    if let Some(scheduler) = &shared.waiting.scheduler {
        scheduler.give_up();
    }
    shared.abort(error);
}
