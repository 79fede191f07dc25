//! Deciding from a snapshot of a world whether its waits can ever end, and saying why not.
//!
//! A call is *stuck* if no running rank can be reached from it, by going from a call to the ranks
//! that it lacks and from a blocked rank to the calls that it waits in. A slow rank is running, so
//! no clock decides this.

mod graph;
mod hint;
mod report;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use ruccl_core::Error;

use self::graph::Graph;
pub(super) use self::report::{Occasion, quotes, stall, time_out};
pub(super) use self::snapshot::{Envelope, Fate, GroupRef, Kind, OpenCall, Snapshot, Status};

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// Every wait may yet end.
    Healthy,
    /// These calls are stuck, but the report waits to learn how a leaving rank ends.
    TooEarly(Vec<usize>),
    /// These calls must fail, each with its error. Others may then be able to go on.
    Fail(Vec<(usize, Error)>),
    /// These calls are in a deadlock, unless `ranks`, which wait because they dropped requests, are
    /// on their way out with errors of their own. They must be let go, to see how they end.
    Free { ranks: Vec<usize>, calls: Vec<usize>, deadlock: Error },
}

/// What must become of the calls of `snapshot`, which the verdict names by their index.
pub(super) fn diagnose(snapshot: &Snapshot) -> Verdict {
    let Snapshot { ranks, calls, .. } = snapshot;
    if let Some(verdict) = certain_crashes(snapshot) {
        return verdict;
    }
    let graph = Graph::new(snapshot);
    let stuck = graph.stuck_calls();
    let is_leaving = |&rank: &usize| ranks[rank] == Status::Gone(Fate::Leaving);
    if stuck.iter().any(|&call| calls[call].absent.iter().any(is_leaving)) {
        return Verdict::TooEarly(stuck);
    }
    // A join ends when the wait of the thread that it joins does.
    let others = Vec::from_iter(stuck.iter().copied().filter(|&call| !calls[call].is_join()));
    lost(snapshot, &others)
        .or_else(|| left_behind(snapshot, &others))
        // If a crashed rank might have served a receive from any, the rest is no deadlock.
        .or_else(|| crashes(snapshot, others.iter().copied()))
        .or_else(|| failed_threads(snapshot, &others))
        .or_else(|| deadlock(snapshot, &graph, &stuck))
        .or_else(|| overdue(snapshot))
        .unwrap_or(Verdict::Healthy)
}

/// The first part of [`diagnose`], which judges each call by the fates of the ranks that it lacks. Nobody waits
/// for slow peers to hear of a crash, unless another peer could serve instead.
pub(super) fn certain_crashes(snapshot: &Snapshot) -> Option<Verdict> {
    crashes(snapshot, (0..snapshot.calls.len()).filter(|&call| !snapshot.calls[call].needs_any()))
}

fn fail(failures: impl Iterator<Item = (usize, Error)>) -> Option<Verdict> {
    let failures: Vec<_> = failures.collect();
    (!failures.is_empty()).then_some(Verdict::Fail(failures))
}

fn fail_alike(calls: &[usize], error: impl FnOnce() -> Error) -> Option<Verdict> {
    let error = calls.first().map(|_| error())?;
    fail(calls.iter().map(|&call| (call, error.clone())))
}

/// Fails those of `calls` that lack a rank that has crashed. A first cause goes before an echo.
fn crashes(snapshot: &Snapshot, calls: impl Iterator<Item = usize>) -> Option<Verdict> {
    fail(calls.filter_map(|index| {
        let call = &snapshot.calls[index];
        let fates = || call.absent.iter().filter_map(|&rank| snapshot.fate(rank));
        let cause = fates().find_map(|fate| match fate {
            Fate::Crashed(cause) => Some(report::crash(cause, call)),
            _ => None,
        });
        Some((index, cause.or_else(|| fates().find_map(Fate::error).cloned())?))
    }))
}

/// Fails the stuck calls that need ranks that have left. Those behind them may yet be served.
fn lost(snapshot: &Snapshot, stuck: &[usize]) -> Option<Verdict> {
    let is_gone = |&rank: &usize| snapshot.fate(rank).is_some();
    let is_lost = |call: usize| match &snapshot.calls[call] {
        call if call.needs_any() => call.awaited().iter().all(is_gone),
        call => call.absent.iter().any(is_gone),
    };
    let mut lost = BTreeSet::from_iter(stuck.iter().copied().filter(|&call| is_lost(call)));
    // A waiter that has alternatives has lost nothing until it has lost them all.
    let is_spared = |call: usize, lost: &BTreeSet<_>| {
        snapshot.calls[call].alternatives.iter().any(|it| !lost.contains(it))
    };
    while let Some(&spared) = lost.iter().find(|&&call| is_spared(call, &lost)) {
        lost.remove(&spared);
    }
    let lost = Vec::from_iter(lost);
    // What a crashed rank's threads were left waiting for is no news.
    let crash = |&call: &usize| snapshot.fate(snapshot.calls[call].waiters[0])?.error();
    let crashes: Option<Vec<_>> = lost.iter().map(crash).collect();
    fail_alike(&lost, || crashes.map_or_else(|| report::lost(snapshot, &lost), |it| it[0].clone()))
}

/// Fails the calls that need a rank that has long been gone, although they also lack one that is running.
fn overdue(snapshot: &Snapshot) -> Option<Verdict> {
    let is_overdue = |call: &OpenCall| {
        !(call.needs_any() || call.has_stragglers)
            && call.absent.iter().any(|rank| snapshot.long_gone.binary_search(rank).is_ok())
    };
    let calls = (0..snapshot.calls.len()).filter(|&call| is_overdue(&snapshot.calls[call]));
    lost(snapshot, &Vec::from_iter(calls))
}

/// Fails the stuck calls that lack a rank with a failed thread, which might have made them.
fn failed_threads(snapshot: &Snapshot, stuck: &[usize]) -> Option<Verdict> {
    fail(stuck.iter().filter_map(|&index| {
        let call = &snapshot.calls[index];
        let (rank, error) =
            snapshot.thread_errors.iter().find(|it| call.awaited().contains(&it.0))?;
        let cause = Fate::crashed(*rank, &format!("failed on a thread: {error}"));
        Some((index, report::crash(cause.error()?, call)))
    }))
}

/// If a rank is shrinking, those that it waits for are not deadlocked: they have yet to hear of
/// the failure, because they wait in other groups.
fn left_behind(snapshot: &Snapshot, stuck: &[usize]) -> Option<Verdict> {
    let cause_of = |call: usize| match &snapshot.calls[call].kind {
        Kind::Shrink { cause } => Some(cause),
        _ => None,
    };
    let cause = stuck.iter().find_map(|&call| cause_of(call))?;
    fail(stuck.iter().filter(|&&call| cause_of(call).is_none()).map(|&call| (call, cause.clone())))
}

/// Fails the calls that make up a deadlock. Those that merely wait behind it are left out, since
/// timing decides which of them are there yet.
fn deadlock(snapshot: &Snapshot, graph: &Graph<'_>, stuck: &[usize]) -> Option<Verdict> {
    let knot = graph.knot(*stuck.first()?);
    if let Some(mismatch) = report::lists_differ(snapshot, &knot.calls) {
        return fail_alike(&knot.calls, || mismatch);
    }
    let droppers = knot.calls.iter().flat_map(|&call| &snapshot.calls[call].droppers);
    let ranks =
        Vec::from_iter(droppers.copied().filter(|rank| knot.ranks.binary_search(rank).is_ok()));
    let deadlock = report::deadlock(snapshot, &knot);
    if ranks.is_empty() {
        fail_alike(&knot.calls, || deadlock)
    } else {
        Some(Verdict::Free { ranks, calls: knot.calls, deadlock })
    }
}
