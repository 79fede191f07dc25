//! Deciding from a snapshot of a world whether its waits can ever end, and saying why not.
//!
//! A call is *stuck* if no running rank can be reached from it, by going from a call to the ranks
//! that it lacks and from a blocked rank to the calls that it waits in. A slow rank is running, so
//! no clock decides this.

mod graph;
mod report;
mod snapshot;
#[cfg(test)]
mod tests;

use ruccl_core::Error;

use self::graph::Graph;
pub(super) use self::report::{Occasion, time_out};
pub(super) use self::snapshot::{Envelope, Fate, GroupRef, Kind, OpenCall, Snapshot, Status};

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// Every wait may yet end.
    Healthy,
    /// These calls are stuck, but the report waits to learn how a leaving rank ends.
    TooEarly(Vec<usize>),
    /// These calls must fail, each with its error. Others may then be able to go on.
    Fail(Vec<(usize, Error)>),
}

/// What must become of the calls of `snapshot`, which the verdict names by their index.
pub(super) fn diagnose(snapshot: &Snapshot) -> Verdict {
    let Snapshot { ranks, calls } = snapshot;
    // Nobody waits for slow peers to hear of a crash, unless another peer could serve instead.
    let needs_all = (0..calls.len()).filter(|&call| !calls[call].needs_any());
    if let Some(verdict) = crashes(snapshot, needs_all) {
        return verdict;
    }
    let graph = Graph::new(snapshot);
    let stuck = graph.stuck_calls();
    let is_leaving = |&rank: &usize| ranks[rank] == Status::Gone(Fate::Leaving);
    if stuck.iter().any(|&call| calls[call].absent.iter().any(is_leaving)) {
        return Verdict::TooEarly(stuck);
    }
    lost(snapshot, &stuck)
        .or_else(|| left_behind(snapshot, &stuck))
        // If a crashed rank might have served a receive from any, the rest is no deadlock.
        .or_else(|| crashes(snapshot, stuck.iter().copied()))
        .or_else(|| deadlock(snapshot, &graph, &stuck))
        .unwrap_or(Verdict::Healthy)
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
    let is_lost = |&call: &usize| match &snapshot.calls[call] {
        call if call.needs_any() => call.awaited().iter().all(is_gone),
        call => call.absent.iter().any(is_gone),
    };
    let lost: Vec<usize> = stuck.iter().copied().filter(is_lost).collect();
    fail_alike(&lost, || report::lost(snapshot, &lost))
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
    fail_alike(&knot.calls, || report::deadlock(snapshot, &knot))
}
