//! Errors that the program has not looked at, which fail its run.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ruccl_core::Error;

use crate::progress::lock;

/// How many errors of each sort are kept. One fails the run, but the program may yet see some.
const KEPT: usize = 8;

#[derive(Default)]
pub(crate) struct UnseenErrors {
    fatal_errors_seen: AtomicU64,
    state: Mutex<State>,
}

/// No error here has a source, whose destructor would be a user's.
#[derive(Default)]
struct State {
    /// The latest that the program has been given.
    seen: VecDeque<Error>,
    /// Each with what the program did in place of looking.
    of_requests: Vec<(Error, &'static str)>,
    /// With the id of the thread.
    of_threads: Vec<(u64, Error)>,
    has_run_ended: bool,
}

impl UnseenErrors {
    /// Once this has changed, the program may drop the requests that it had started.
    pub(crate) fn fatal_errors_seen(&self) -> u64 {
        self.fatal_errors_seen.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_seen(&self, error: &Error) {
        let mut state = lock(&self.state);
        if error.kind().is_fatal() {
            self.fatal_errors_seen.fetch_add(1, Ordering::Relaxed);
            state.of_requests.retain(|(unseen, _)| unseen != error);
        }
        state.seen.truncate(KEPT - 1);
        state.seen.push_front(error.without_source());
    }

    /// Whether `report` passes on an error that the program was given lately.
    pub(crate) fn is_passed_on_by(&self, report: &str) -> bool {
        lock(&self.state).seen.iter().any(|error| report.contains(&error.to_string()))
    }

    /// Adds an error of a request. `context` says why nobody has seen it.
    pub(crate) fn add_of_request(&self, error: &Error, context: &'static str) {
        let mut state = lock(&self.state);
        // Every call on a group that has ended fails with the same error, which is news only once.
        if error.kind().is_fatal() && state.seen.contains(error) {
            return;
        }
        if state.has_run_ended {
            print_error(&error.without_source().context(context));
        } else if state.of_requests.len() < KEPT {
            state.of_requests.push((error.without_source(), context));
        }
    }

    pub(crate) fn add_of_thread(&self, id: u64, error: &Error) {
        match &mut *lock(&self.state) {
            State { has_run_ended: true, .. } => print_error(error),
            state => state.of_threads.push((id, error.without_source())),
        }
    }

    pub(crate) fn mark_joined(&self, id: u64) {
        lock(&self.state).of_threads.retain(|(thread, _)| *thread != id);
    }

    /// Ends the run, and returns the error that it fails with, if any.
    pub(crate) fn close(&self) -> Option<Error> {
        let mut state = lock(&self.state);
        state.has_run_ended = true;
        let of_thread = state.of_threads.first().map(|(_, error)| error.clone());
        let of_request = state.of_requests.first();
        of_thread.or_else(|| of_request.map(|(error, context)| error.clone().context(context)))
    }
}

/// Unlike `eprintln!`, this cannot panic, and no test harness captures it.
pub(crate) fn print_error(error: &dyn std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("ruccl-mpi: {error}\n").as_bytes());
}
