//! Errors that the program has not looked at, which fail its run.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ruccl_core::Error;

use crate::progress::lock;

/// One is enough to fail the run, but the program may yet come to see some.
const DROPPED_KEPT: usize = 8;

#[derive(Default)]
pub(crate) struct UnseenErrors {
    failures_seen: AtomicU64,
    state: Mutex<State>,
}

/// No error here has a source, whose destructor would be a user's.
#[derive(Default)]
struct State {
    last_seen: Option<Error>,
    of_dropped_requests: Vec<Error>,
    /// With the id of the thread.
    of_threads: Vec<(u64, Error)>,
    has_run_ended: bool,
}

impl UnseenErrors {
    pub(crate) fn failures_seen(&self) -> u64 {
        self.failures_seen.load(Ordering::Relaxed)
    }

    /// The program has learnt of `error`, and may well drop the requests that it had started.
    pub(crate) fn mark_seen(&self, error: &Error) {
        self.failures_seen.fetch_add(1, Ordering::Relaxed);
        let mut state = lock(&self.state);
        state.of_dropped_requests.retain(|unseen| unseen != error);
        state.last_seen = Some(error.without_source());
    }

    pub(crate) fn add_dropped(&self, error: &Error) {
        let mut state = lock(&self.state);
        // Every call on a group that has ended fails with the same error, which is news only once.
        if error.kind().is_fatal() && state.last_seen.as_ref() == Some(error) {
            return;
        }
        if state.has_run_ended {
            print_error(&of_dropped_request(error.without_source()));
        } else if state.of_dropped_requests.len() < DROPPED_KEPT {
            state.of_dropped_requests.push(error.without_source());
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
        of_thread.or_else(|| state.of_dropped_requests.first().cloned().map(of_dropped_request))
    }
}

fn of_dropped_request(error: Error) -> Error {
    error.context("a dropped request failed")
}

/// Unlike `eprintln!`, this cannot panic, and no test harness captures it.
pub(crate) fn print_error(error: &dyn std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("ruccl-mpi: {error}\n").as_bytes());
}
