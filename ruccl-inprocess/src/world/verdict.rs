//! Deciding whose failure a run reports, and what else it must say.

use std::any::Any;
use std::panic::resume_unwind;

use ruccl_core::backend::table;

pub(super) type Panic = Box<dyn Any + Send>;

/// How one rank's program ended.
pub(super) struct Ended<T, E> {
    pub(super) result: Result<Result<T, E>, Panic>,
    /// None if it succeeded.
    pub(super) failure: Option<Failure>,
}

pub(super) struct Failure {
    pub(super) origin: Origin,
    /// What happened, as in `failed: the disk is full`.
    pub(super) text: String,
    /// Lower for a rank that ended earlier.
    pub(super) order: usize,
}

/// Where a rank's failure came from, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    /// The program's own error, or a panic that passes on no error.
    Own,
    /// The program's own error, just after a fatal one, which it may or may not stand for.
    Unclear,
    /// It passes on a mismatch or a refusal.
    Refusal,
    /// The rank returned `Ok`, and never looked at this error.
    Unseen,
    /// It adds something to the fatal error that it was given.
    Wrapped,
    /// It only passes on the fatal error that it was given.
    Echo,
}

/// The error that a run reports.
pub(super) struct Cause<E> {
    pub(super) error: E,
    pub(super) rank: usize,
    pub(super) origin: Origin,
    /// What happened, as [`Failure::text`] gives it.
    pub(super) text: String,
    /// Lines on the other ranks' failures that are not its consequences.
    pub(super) others: String,
}

/// Every value, or else the most telling failure: a cause before an echo, a panic before an error,
/// and then the earliest. A panic resumes here.
pub(super) fn first_cause<T, E>(mut ranks: Vec<Ended<T, E>>) -> Result<Vec<T>, Cause<E>> {
    let Some((rank, others)) = most_telling(&ranks, |_| true) else {
        return Ok(ranks.into_iter().filter_map(|ended| ended.result.ok()?.ok()).collect());
    };
    match ranks.swap_remove(rank) {
        Ended { result: Ok(Err(error)), failure: Some(Failure { origin, text, .. }) } => {
            Err(Cause { error, rank, origin, text, others })
        }
        ended => resume(ended, rank, &others),
    }
}

/// Every result, unless a rank panicked.
pub(super) fn each_result<T, E>(mut ranks: Vec<Ended<T, E>>) -> Vec<Result<T, E>> {
    match most_telling(&ranks, |ended| ended.result.is_err()) {
        Some((rank, others)) => resume(ranks.swap_remove(rank), rank, &others),
        None => ranks.into_iter().filter_map(|ended| ended.result.ok()).collect(),
    }
}

/// Of the ranks that have failed and are `eligible`, the one to report, and lines on the others.
fn most_telling<T, E>(
    ranks: &[Ended<T, E>],
    eligible: impl Fn(&Ended<T, E>) -> bool,
) -> Option<(usize, String)> {
    let failures = || {
        ranks
            .iter()
            .enumerate()
            .filter_map(|(rank, ended)| Some((rank, ended, ended.failure.as_ref()?)))
    };
    let (rank, _, first) = failures()
        .filter(|(_, ended, _)| eligible(ended))
        .min_by_key(|(_, ended, failure)| (failure.origin, ended.result.is_ok(), failure.order))?;
    let others = failures().filter(|(.., it)| it.origin < Origin::Wrapped && it.text != first.text);
    Some((rank, table(others.map(|(rank, _, it)| (rank, it.text.replace('\n', "\n  "))))))
}

/// Resumes the panic of `rank`, whose message cannot hold the `others`.
fn resume<T, E>(ended: Ended<T, E>, rank: usize, others: &str) -> ! {
    if !others.is_empty() {
        eprintln!("ruccl: rank {rank} panicked, and other ranks failed too{others}");
    }
    resume_unwind(ended.result.err().expect("a failure that is no error is a panic"))
}
