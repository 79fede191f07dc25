//! What the tools do at the beginning and the end of each call of one rank.

use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::Outcome;
use ruccl_core::{Error, Result};

use super::Hooks;
use super::explorer::{Explorer, RequestId};
use crate::testing::{Entry, Event, Fault};
use crate::world::diagnosis::Fate;
use crate::world::waiting::{Scheduler, ThreadId, is_unwinding};

#[derive(Clone)]
pub(super) struct RankHooks {
    pub(super) hooks: Arc<Hooks>,
    pub(super) rank: usize,
}

/// A call that has begun.
#[derive(Default)]
pub(super) struct Begun {
    /// Its index in the rank's log.
    place: Option<usize>,
    /// The error of a fault that strikes inside the call.
    pub(super) injected_error: Option<Error>,
    /// Its number in the explorer's model.
    pub(super) request: Option<RequestId>,
}

impl RankHooks {
    pub(super) fn explorer(&self) -> Option<&Explorer> {
        self.hooks.explorer.as_deref()
    }

    /// The scheduler, unless the explorer makes its choices.
    fn scheduler(&self) -> Option<&Scheduler> {
        self.hooks.shared.waiting.scheduler.as_ref().filter(|_| self.explorer().is_none())
    }

    /// The scheduler, if a seed makes its choices.
    pub(super) fn seeded(&self) -> Option<&Scheduler> {
        self.scheduler().filter(|scheduler| scheduler.is_seeded())
    }

    /// Lets the seed pick another thread. One that is unwinding keeps its turn, because other coroutines
    /// would see its panic as theirs.
    pub(super) fn yield_now(&self, thread: ThreadId) {
        self.seeded().filter(|_| !is_unwinding()).inspect(|scheduler| scheduler.yield_now(thread));
    }

    /// Lets others run before a poll that has failed `failures` times. The pauses grow, so that a loop
    /// reaches a long time limit without taking as long.
    pub(super) fn yield_to_poll(&self, thread: ThreadId, failures: usize) {
        self.scheduler().inspect(|scheduler| match Duration::from_micros(failures as u64 / 100) {
            Duration::ZERO => scheduler.yield_now(thread),
            pause => scheduler.pause(thread, pause),
        });
    }

    fn pause(&self, thread: ThreadId, duration: Duration) {
        match self.scheduler() {
            Some(scheduler) => scheduler.pause(thread, duration),
            // The explorer already tries every order that a delay could cause.
            None if self.explorer().is_some() => {}
            None => std::thread::sleep(duration),
        }
    }

    /// From now on this rank's calls are refused with `cause`.
    pub(super) fn crash(&self, cause: &Error) {
        let monitor = &self.hooks.shared.monitor;
        if !monitor.is_gone(self.rank) {
            monitor.end(self.rank, Fate::Crashed(cause.clone()));
        }
    }

    /// Counts a call, applies the faults that strike before it, and records `entry` of its number.
    pub(super) fn begin(&self, thread: ThreadId, entry: impl FnOnce(usize) -> Entry) -> Begun {
        self.yield_now(thread);
        let (number, faults) = self.hooks.injector.count(self.rank, Event::Call);
        let mut injected_error = None;
        for fault in faults {
            match fault {
                Fault::Delay { duration, .. } => self.pause(thread, duration),
                Fault::InsideCall { .. } => injected_error = Some(fault.error()),
                _ => self.crash(&fault.error()),
            }
        }
        let Hooks { log, observer, .. } = &*self.hooks;
        let entry = (log.is_some() || observer.is_some()).then(|| entry(number));
        observer.iter().zip(&entry).for_each(|(observer, entry)| observer.note(&entry.call));
        Begun {
            place: log.as_ref().zip(entry).map(|(log, entry)| log.begin(entry)),
            injected_error,
            ..Begun::default()
        }
    }

    /// Records how a call ended, and lets other ranks run before the caller gets the result.
    pub(super) fn end<T>(
        &self,
        thread: ThreadId,
        begun: Begun,
        result: Result<T>,
        outcome: impl Fn(&T) -> Option<Outcome>,
    ) -> Result<T> {
        let result = begun.injected_error.map_or(result, Err);
        if let (Some(log), Some(place)) = (&self.hooks.log, begun.place) {
            log.end(self.rank, place, result.as_ref().map(&outcome).map_err(Error::clone));
        }
        self.explorer().inspect(|explorer| {
            explorer.with_model(|model| {
                begun.request.inspect(|&request| model.finish(thread, request));
                result
                    .as_ref()
                    .err()
                    .filter(|it| it.kind().is_fatal())
                    .inspect(|_| model.note_failure());
            });
        });
        self.yield_now(thread);
        result
    }
}
