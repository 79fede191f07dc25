//! Failures that a rank's program has not looked at, which fail the run.

use std::sync::atomic::{AtomicUsize, Ordering};

use ruccl_core::{Error, ErrorKind};

use super::monitor::Monitor;
use crate::sync::Padded;
use crate::sync::plain::Mutex;
use crate::world::waiting::ThreadId;

/// A rank keeps this many. One is enough to fail the run, but it may yet come to see some.
const ERRORS_KEPT: usize = 8;

pub(crate) struct Unseen(Box<[Padded<Rank>]>);

#[derive(Default)]
struct Rank {
    fatal_errors_seen: AtomicUsize,
    /// How many of its non-blocking collectives and receives have yet to be waited for.
    open_requests: AtomicUsize,
    /// The last error that it was given that was not fatal.
    last_refusal: Mutex<Option<Error>>,
    /// Each with what the rank did in place of looking.
    errors: Mutex<Vec<(Error, String)>>,
    /// The messages of its threads' panics, until those are joined.
    panics: Mutex<Vec<(ThreadId, String)>>,
}

impl Unseen {
    pub(crate) fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Padded::default()).collect())
    }

    /// How many fatal errors `rank` has been given. A request that is dropped after this has changed is
    /// dropped because of a failure that the rank knows of.
    #[inline]
    pub(crate) fn fatal_errors_seen(&self, rank: usize) -> usize {
        self.0[rank].fatal_errors_seen.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn open_requests(&self, rank: usize) -> &AtomicUsize {
        &self.0[rank].open_requests
    }

    /// The last error that `rank` was given that was not fatal.
    pub(crate) fn last_refusal(&self, rank: usize) -> Option<Error> {
        self.0[rank].last_refusal.lock().clone()
    }

    #[cold]
    pub(crate) fn note_seen(&self, rank: usize, error: &Error) {
        if error.kind().is_fatal() {
            self.0[rank].fatal_errors_seen.fetch_add(1, Ordering::Relaxed);
        } else {
            *self.0[rank].last_refusal.lock() = Some(error.bare());
        }
        self.0[rank].errors.lock().retain(|(unseen, _)| unseen != error);
    }

    /// Notes that `rank` will not see `error`, because it did `what`.
    #[cold]
    pub(crate) fn note(&self, monitor: &Monitor, rank: usize, error: &Error, what: &str) {
        if is_on_record(monitor, error)
            || monitor.told(rank).is_some_and(|(told, _)| told == *error)
        {
            return;
        }
        let what = format!("rank {rank} {what}");
        if !monitor.is_supervised {
            return eprintln!("ruccl: {what}: {error}");
        }
        let mut errors = self.0[rank].errors.lock();
        if errors.len() < ERRORS_KEPT {
            errors.push((error.without_source(), what));
        }
    }

    pub(crate) fn note_panic(&self, rank: usize, thread: ThreadId, message: &str) {
        self.0[rank].panics.lock().push((thread, message.to_owned()));
    }

    pub(crate) fn note_joined(&self, rank: usize, thread: ThreadId) {
        self.0[rank].panics.lock().retain(|(other, _)| *other != thread);
    }

    /// The message of a thread of `rank` that panicked, and that it never joined.
    pub(crate) fn panic(&self, rank: usize) -> Option<String> {
        self.0[rank].panics.lock().first().map(|(_, message)| message.clone())
    }

    /// The first error that `rank`, whose program has returned, never saw.
    pub(crate) fn error(&self, monitor: &Monitor, rank: usize) -> Option<Error> {
        let of_threads = std::mem::take(&mut monitor.roster().ranks[rank].thread_errors);
        let what = format!("rank {rank} never joined a thread that failed");
        let news = of_threads.into_values().filter(|error| !is_on_record(monitor, error));
        let blame =
            |error: Error| if error.ranks().is_empty() { error.with_ranks([rank]) } else { error };
        let news = Vec::from_iter(news.map(|error| (blame(error), what.clone())));
        self.0[rank].errors.lock().extend(news);
        self.0[rank].errors.lock().first().map(|(error, what)| error.clone().context(what))
    }
}

/// Whether `error` comes from an abort or a crash, which are the doing of the rank at fault.
fn is_on_record(monitor: &Monitor, error: &Error) -> bool {
    let has_crashed =
        |&rank: &usize| monitor.roster().ranks.get(rank).is_some_and(|it| it.has_crashed());
    match error.kind() {
        ErrorKind::Aborted => true,
        ErrorKind::RankLost => error.ranks().iter().any(has_crashed),
        _ => false,
    }
}
