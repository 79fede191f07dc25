//! Detecting that no rank has finished a call for some time. Time limits and stall notices use
//! this.
//!
//! A finished call only increments a counter, and the background thread records the time when the
//! counter changes. When a wait looks too long to its own process, that process takes a
//! [survey](crate::survey). Each answer says when that rank last finished a call. The wait has
//! expired only if that was too long ago on every rank.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ruccl_core::backend::Site;

use crate::endpoint::Endpoint;
use crate::survey::{Activity, Wait};

/// How long a job is stalled before the first notice.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// How often a wait that has no future needs to [note itself](Watch::note_poll).
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What one process knows of the job's progress.
pub(crate) struct Watch {
    calls_ended: Arc<AtomicU64>,
    /// That count when it was last read, and when it was first seen to be so.
    counted: (u64, Instant),
    /// The latest time at which another rank is known to have ended a call, or left.
    heard: Instant,
    /// How many of the program's futures are pending.
    pub(crate) futures_awaited: usize,
    /// Whether the program has polled in vain since the background thread last looked.
    pub(crate) has_polled: bool,
    /// The loops of `try_probe`, and the joins.
    polls: HashMap<Site, Poll>,
    /// When this rank was first and last seen waiting, since it last ended a call.
    waiting: Option<Range<Instant>>,
    patience: Duration,
    /// Whether a stall has been reported since this rank last ended a call.
    is_reported: bool,
}

struct Poll {
    wait: Wait,
    since: Instant,
    described: Instant,
}

impl Watch {
    pub(crate) fn new(calls_ended: Arc<AtomicU64>, patience: Duration) -> Self {
        let now = Instant::now();
        Self {
            calls_ended,
            counted: (0, now),
            heard: now,
            futures_awaited: 0,
            has_polled: false,
            polls: HashMap::default(),
            waiting: None,
            patience,
            is_reported: false,
        }
    }

    /// Reads the counter and the clock, and returns the time.
    fn refresh(&mut self) -> Instant {
        let (count, now) = (self.calls_ended.load(Ordering::Relaxed), Instant::now());
        if count != self.counted.0 {
            (self.counted, self.waiting, self.is_reported) = ((count, now), None, false);
            self.polls.clear();
        }
        now
    }

    /// Notes that another rank ended a call, or left, this long ago.
    pub(crate) fn hear(&mut self, ago: Duration) {
        self.heard = Instant::now().checked_sub(ago).map_or(self.heard, |it| it.max(self.heard));
    }

    /// Notes that the call at `site` has found nothing. Returns when it first did so, since this rank
    /// last ended a call.
    pub(crate) fn note_poll(&mut self, site: Site, describe: impl Fn() -> Wait) -> Instant {
        let now = self.refresh();
        self.has_polled = true;
        let first = || Poll { wait: describe(), since: now, described: now };
        let poll = self.polls.entry(site).or_insert_with(first);
        if now - poll.described >= POLL_INTERVAL {
            (poll.wait, poll.described) = (describe(), now);
        }
        poll.since
    }

    pub(crate) fn end_poll(&mut self, site: Site) {
        self.polls.remove(site);
    }

    /// This process's part of an answer, and the waits that have no future to note them.
    pub(crate) fn activity(&mut self) -> (Activity, impl Iterator<Item = Wait>) {
        let (now, patience) = (self.refresh(), self.patience);
        let activity = Activity {
            quiet_for: now - self.counted.1,
            is_waiting: self.waiting.is_some(),
            is_reported: self.is_reported,
        };
        let recent = self.polls.values().filter(move |poll| now - poll.described < patience);
        (activity, recent.map(|poll| poll.wait.clone()))
    }

    /// Notes that some process has printed the notice of a stall.
    pub(crate) fn note_report(&mut self) {
        self.refresh();
        (self.is_reported, self.patience) = (true, self.patience.saturating_mul(2));
    }

    /// If this rank is waiting, returns since when. A loop that polls may pause between its polls.
    fn waiting_since(&mut self, is_blocked: bool) -> Option<Instant> {
        let now = self.refresh();
        self.waiting.take_if(|seen| now - seen.end > self.patience);
        let is_waiting = std::mem::take(&mut self.has_polled) || self.futures_awaited > 0;
        (is_waiting || is_blocked).then(|| {
            let seen = self.waiting.get_or_insert(now..now);
            seen.end = now;
            seen.start
        })
    }
}

impl Endpoint {
    /// Whether `limit` has passed, both `since` a wait began and since any rank last ended a call. If
    /// so, the [survey](Self::survey) says what the ranks are doing. It never waits for that survey.
    pub(crate) fn has_expired(&mut self, limit: Duration, since: Instant) -> bool {
        let now = self.watch.refresh();
        let start = since.max(self.watch.counted.1).max(self.watch.heard);
        if now.saturating_duration_since(start) < limit || self.survey().is_open(now) {
            return false;
        }
        let is_current = self.survey().was_taken_after(start + limit);
        if !is_current {
            self.ask();
        }
        is_current
    }

    /// The notice of a stall, if it is this process's turn to print one. The background thread calls
    /// this every few milliseconds, and `is_blocked` says whether a thread is waiting in a call.
    ///
    /// Each rank that waits finds the stall for itself, and leaves the notice to the lowest of them.
    pub(crate) fn look_for_stall(&mut self, is_blocked: bool) -> Option<String> {
        let since = self.watch.waiting_since(is_blocked || self.failure_heard().is_some())?;
        let patience = self.watch.patience;
        if self.departure(self.rank()).is_some() || !self.has_expired(patience, since) {
            return None;
        }
        self.watch.waiting = None;
        let (survey, failure) = (self.survey(), self.failure_heard());
        if survey.reporter() != Some(self.rank()) || !survey.has_waits() && failure.is_none() {
            return None;
        }
        let cause = failure.map(|it| format!("\n  after this failure: {it}")).unwrap_or_default();
        let notice = format!("no rank has ended a call for {patience:?}{}{cause}", survey.table());
        self.announce_report();
        Some(notice)
    }
}
