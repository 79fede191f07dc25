//! Saying why a wait can never end.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ruccl_core::backend::{Brief, RankList, table};
use ruccl_core::{Error, ErrorKind};

use super::graph::{Graph, Knot};
use super::hint::hint;
use super::{Fate, GroupRef, Kind, OpenCall, Snapshot, Status};

/// A longer cycle is shown by its two ends.
const STEPS_SHOWN: usize = 12;

/// What is said of a rank that is in no call.
const OUTSIDE: &str = "running, or waiting outside ruccl";

/// `call` lacks a rank that ended with `cause`.
pub(super) fn crash(cause: &Error, call: &OpenCall) -> Error {
    let report = format!("{cause}\n  {}", awaited_in(call));
    Error::new(cause.kind(), report).with_ranks(cause.ranks().iter().copied())
}

/// Call `index` has waited for `limit`. The ranks at fault are those at the end of the chain of waits.
pub(crate) fn time_out(snapshot: &Snapshot, index: usize, limit: Duration) -> Error {
    let (call, chain) = (&snapshot.calls[index], Graph::new(snapshot).calls_behind(index));
    let awaited = BTreeSet::from_iter(chain.iter().flat_map(|&it| snapshot.calls[it].awaited()));
    let is_in_chain =
        |rank: &usize| chain.iter().any(|&it| snapshot.calls[it].waiters.contains(rank));
    let is_outside = |&rank: &usize| snapshot.ranks[rank] == Status::Running && !is_in_chain(&rank);
    let outside = Vec::from_iter(awaited.into_iter().filter(is_outside));
    let mut report = format!("gave up on {} after {limit:?}\n  {}", peers(call), awaited_in(call));
    if chain.len() > 1 {
        report += &who_waits(snapshot, &chain);
        report += &table(outside.iter().map(|&rank| (rank, OUTSIDE)));
    }
    let at_fault = if outside.is_empty() { call.awaited() } else { outside };
    Error::new(ErrorKind::TimedOut, report).with_ranks(at_fault)
}

/// A table of every rank of a world in which nothing moves. It is empty if no rank waits and none has failed.
/// `probes` are those that ranks are trying in a loop.
pub(crate) fn stall(snapshot: &Snapshot, probes: &[(usize, Brief)]) -> String {
    let ranks = 0..snapshot.ranks.len();
    let mut lines = waits(snapshot, &Vec::from_iter(0..snapshot.calls.len()));
    lines.extend(probes.iter().map(|(rank, probe)| (*rank, format!("polling with {probe}"))));
    let has_failed = |rank| snapshot.fate(rank).and_then(Fate::error).is_some();
    if lines.is_empty() && !ranks.clone().any(has_failed) {
        return String::new();
    }
    let waiting = BTreeSet::from_iter(lines.iter().map(|(rank, _)| *rank));
    let others = ranks.filter(|rank| !waiting.contains(rank));
    lines.extend(others.map(|rank| (rank, snapshot.fate(rank).map_or(OUTSIDE.to_owned(), ending))));
    table(lines)
}

/// Whether `text` passes on `error`. `unwrap` and the program's own error types keep only its text.
pub(crate) fn quotes(text: &str, error: &Error) -> bool {
    text.contains(&error.bare().to_string())
}

/// The error for `calls` that wait for each other, if they all make a group from a list.
pub(super) fn lists_differ(snapshot: &Snapshot, calls: &[usize]) -> Option<Error> {
    let calls = Vec::from_iter(calls.iter().map(|&call| &snapshot.calls[call]));
    let group = &calls.first()?.group;
    let mut lists = Vec::new();
    for call in &calls {
        let Kind::Listing { ranks } = &call.kind else { return None };
        lists.push((call.group == *group).then_some(ranks)?);
    }
    let aspect = if lists.iter().all(|list| *list == lists[0]) { "label" } else { "members" };
    let parts = calls
        .iter()
        .flat_map(|call| call.present.iter().map(|(rank, it)| (*rank, describe(call, it))));
    let report = format!("ranks disagree on the {aspect} of a new group{}", table(parts));
    let usual = calls.iter().rev().max_by_key(|call| call.present.len())?;
    let odd =
        calls.iter().filter(|&call| !std::ptr::eq(*call, *usual)).flat_map(|call| &call.waiters);
    Some(Error::new(ErrorKind::Mismatch, report).with_ranks(odd.copied()))
}

/// `calls` need ranks that have left.
pub(super) fn lost(snapshot: &Snapshot, calls: &[usize]) -> Error {
    let gone: Vec<usize> = fates(snapshot, calls).map(|(rank, _)| rank).collect();
    let report = format!("{} never arrived{}", RankList(&gone), who_waits(snapshot, calls));
    Error::new(ErrorKind::RankLost, report).with_ranks(gone)
}

pub(super) fn deadlock(snapshot: &Snapshot, Knot { ranks, calls, cycle }: &Knot) -> Error {
    let mut steps: Vec<String> = cycle.iter().map(usize::to_string).collect();
    if steps.len() > STEPS_SHOWN {
        steps.splice(STEPS_SHOWN / 2..steps.len() - STEPS_SHOWN / 2, ["...".to_owned()]);
    }
    let hint = hint(snapshot, ranks, calls);
    let hint = hint.map(|hint| format!("\n  hint: {hint}")).unwrap_or_default();
    let (steps, table) = (steps.join(" -> "), who_waits(snapshot, calls));
    let report = format!("deadlock in the cycle {steps}{table}{hint}");
    Error::new(ErrorKind::Deadlock, report).with_ranks(ranks.iter().copied())
}

/// The ranks that `call` waits for, in words.
fn peers(call: &OpenCall) -> String {
    if call.is_join() {
        return "a thread".to_owned();
    }
    let awaited = call.awaited();
    let any = if call.needs_any() && awaited.len() > 1 { "any of " } else { "" };
    format!("{any}{}", RankList(&awaited))
}

/// One rank's part in `call`, and where that is.
fn describe(call: &OpenCall, part: &Brief) -> String {
    match &call.kind {
        Kind::Collective { number } => format!("{part}, {}", Occasion(&call.group, *number)),
        Kind::Listing { ranks } => format!("{part}, listing {}", List(ranks)),
        Kind::Join => part.to_string(),
        Kind::Message(_) if call.group.id == 0 => part.to_string(),
        _ => format!("{part}, in {}", call.group),
    }
}

/// Where a rank is missed. The waiter of a collective is just the first to notice, so it goes unnamed.
fn awaited_in(call: &OpenCall) -> String {
    let (rank, part) = &call.present[0];
    match call.kind {
        Kind::Message(_) | Kind::Join => {
            format!("awaited by rank {rank} in {}", describe(call, part))
        }
        _ => format!("awaited in {}", describe(call, part)),
    }
}

/// A table of the ranks that are in `calls`, and of those that they wait for in vain.
fn who_waits(snapshot: &Snapshot, calls: &[usize]) -> String {
    table(waits(snapshot, calls).into_iter().chain(fates(snapshot, calls)))
}

/// What each rank that is in `calls` waits for.
fn waits(snapshot: &Snapshot, calls: &[usize]) -> BTreeSet<(usize, String)> {
    let lines = calls.iter().map(|&call| &snapshot.calls[call]).flat_map(|call| {
        let peers = peers(call);
        call.present.iter().map(move |(rank, part)| {
            let why = if call.droppers.contains(rank) { "the dropped request of " } else { "" };
            (*rank, format!("waiting for {peers} in {why}{}", describe(call, part)))
        })
    });
    lines.collect()
}

/// How each rank ended that `calls` wait for, in rank order.
fn fates(snapshot: &Snapshot, calls: &[usize]) -> impl Iterator<Item = (usize, String)> {
    let awaited = BTreeSet::from_iter(calls.iter().flat_map(|&it| snapshot.calls[it].awaited()));
    awaited.into_iter().filter_map(move |rank| Some((rank, ending(snapshot.fate(rank)?))))
}

fn ending(fate: &Fate) -> String {
    match fate {
        Fate::Leaving | Fate::DroppedItsHandle => "dropped its handle".to_owned(),
        Fate::Returned => "returned".to_owned(),
        Fate::Crashed(error) | Fate::Echoed(error) => {
            format!("ended ({})", error.to_string().lines().next().unwrap_or_default())
        }
    }
}

/// Ranks in their own order.
struct List<'a>(&'a [usize]);

impl fmt::Display for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ranks if ranks.is_sorted() => RankList(ranks).fmt(f),
            ranks if ranks.len() <= STEPS_SHOWN => write!(f, "ranks {ranks:?}"),
            ranks => write!(
                f,
                "ranks {:?} and {} more",
                &ranks[..STEPS_SHOWN],
                ranks.len() - STEPS_SHOWN
            ),
        }
    }
}

impl fmt::Display for GroupRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.id == 0 {
            return f.write_str("the world");
        }
        let mut ranks = self.members.to_vec();
        ranks.sort_unstable();
        write!(f, "the group of {}", RankList(&ranks))
    }
}

/// One of a group's collectives, as in `call 3 of the world`.
pub(crate) struct Occasion<'a>(pub(crate) &'a GroupRef, pub(crate) u64);

impl fmt::Display for Occasion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "call {} of {}", self.1, self.0)
    }
}
