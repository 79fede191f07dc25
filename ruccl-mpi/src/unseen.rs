//! Errors that the program has not looked at, which fail its run.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ruccl_core::Error;

use crate::progress::lock;

/// Who alone knows of an error.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Witness {
    /// The spawned thread with this id.
    Thread(u64),
    DroppedRequest,
}

pub(crate) struct UnseenErrors {
    failures_seen: AtomicU64,
    /// The first error of each witness. None once the run has ended.
    errors: Mutex<Option<BTreeMap<Witness, Error>>>,
}

impl UnseenErrors {
    pub(crate) fn new() -> Self {
        Self { failures_seen: AtomicU64::new(0), errors: Mutex::new(Some(BTreeMap::new())) }
    }

    pub(crate) fn failures_seen(&self) -> u64 {
        self.failures_seen.load(Ordering::Relaxed)
    }

    /// The program has learnt of a failure, and may well drop the requests that it had started.
    pub(crate) fn count_seen_failure(&self) {
        self.failures_seen.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn add_dropped(&self, error: &Error) {
        self.add(
            Witness::DroppedRequest,
            error.without_source().context("a dropped request failed"),
        );
    }

    /// Keeps `error`, or prints it if there is no run left to fail.
    pub(crate) fn add(&self, witness: Witness, error: Error) {
        match &mut *lock(&self.errors) {
            Some(errors) => drop(errors.entry(witness).or_insert(error)),
            None => print_error(&error),
        }
    }

    pub(crate) fn remove(&self, witness: Witness) {
        if lock(&self.errors).as_mut().and_then(|errors| errors.remove(&witness)).is_some() {
            self.count_seen_failure();
        }
    }

    /// Ends the run, and returns the error that it fails with, if any.
    pub(crate) fn close(&self) -> Option<Error> {
        lock(&self.errors).take()?.into_values().next()
    }
}

/// Unlike `eprintln!`, this cannot panic, and no test harness captures it.
pub(crate) fn print_error(error: &dyn std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("ruccl-mpi: {error}\n").as_bytes());
}
