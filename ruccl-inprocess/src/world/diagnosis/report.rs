//! Saying why a wait can never end.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ruccl_core::backend::{Brief, RankList, table};
use ruccl_core::{Error, ErrorKind};

use super::graph::Knot;
use super::{Envelope, Fate, GroupRef, Kind, OpenCall, Snapshot};

/// A longer cycle is shown by its two ends.
const STEPS_SHOWN: usize = 12;

/// `call` lacks a rank that ended with `cause`.
pub(super) fn crash(cause: &Error, call: &OpenCall) -> Error {
    let report = format!("{cause}\n  {}", awaited_in(call));
    Error::new(cause.kind(), report).with_ranks(cause.ranks().iter().copied())
}

/// `call` has waited for `limit`.
pub(crate) fn time_out(call: &OpenCall, limit: Duration) -> Error {
    let report = format!("gave up on {} after {limit:?}\n  {}", peers(call), awaited_in(call));
    Error::new(ErrorKind::TimedOut, report).with_ranks(call.awaited())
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
    let hint = hint(&Vec::from_iter(calls.iter().map(|&call| &snapshot.calls[call])));
    let hint = hint.map(|hint| format!("\n  hint: {hint}")).unwrap_or_default();
    let (steps, table) = (steps.join(" -> "), who_waits(snapshot, calls));
    let report = format!("deadlock in the cycle {steps}{table}{hint}");
    Error::new(ErrorKind::Deadlock, report).with_ranks(ranks.iter().copied())
}

/// The ranks that `call` waits for, in words.
fn peers(call: &OpenCall) -> String {
    let awaited = call.awaited();
    let any = if call.needs_any() && awaited.len() > 1 { "any of " } else { "" };
    format!("{any}{}", RankList(&awaited))
}

/// One rank's part in `call`, and where that is.
fn describe(call: &OpenCall, part: &Brief) -> String {
    match call.kind {
        Kind::Collective { number } => format!("{part}, {}", Occasion(&call.group, number)),
        Kind::Message(_) if call.group.id == 0 => part.to_string(),
        _ => format!("{part}, in {}", call.group),
    }
}

/// Where a rank is missed. The waiter of a collective is just the first to notice, so it goes unnamed.
fn awaited_in(call: &OpenCall) -> String {
    let (rank, part) = &call.present[0];
    match call.kind {
        Kind::Message(_) => format!("awaited by rank {rank} in {}", describe(call, part)),
        _ => format!("awaited in {}", describe(call, part)),
    }
}

/// A table of the ranks that are in `calls`, and of those that they wait for in vain.
fn who_waits(snapshot: &Snapshot, calls: &[usize]) -> String {
    let lines = calls.iter().map(|&call| &snapshot.calls[call]).flat_map(|call| {
        let peers = peers(call);
        let line = move |part| format!("waiting for {peers} in {}", describe(call, part));
        call.present.iter().map(move |(rank, part)| (*rank, line(part)))
    });
    table(BTreeSet::from_iter(lines).into_iter().chain(fates(snapshot, calls)))
}

/// How each rank ended that `calls` wait for, in rank order.
fn fates(snapshot: &Snapshot, calls: &[usize]) -> impl Iterator<Item = (usize, String)> {
    let awaited = BTreeSet::from_iter(calls.iter().flat_map(|&it| snapshot.calls[it].awaited()));
    let words = |fate: &Fate| match fate {
        Fate::Leaving | Fate::DroppedItsHandle => "dropped its handle".to_owned(),
        Fate::Returned => "returned".to_owned(),
        Fate::Crashed(error) | Fate::Echoed(error) => {
            format!("ended ({})", error.to_string().lines().next().unwrap_or_default())
        }
    };
    awaited.into_iter().filter_map(move |rank| Some((rank, words(snapshot.fate(rank)?))))
}

/// The likely mistake behind a deadlock, where its shape gives that away.
fn hint(calls: &[&OpenCall]) -> Option<String> {
    let halves = calls.iter().filter_map(|&call| match call.kind {
        Kind::Message(envelope) => Some((call, envelope)),
        _ => None,
    });
    let (sends, recvs): (Vec<_>, Vec<_>) = halves.partition(|(_, half)| half.is_send);
    let hint = if sends.len() == calls.len() {
        "a send waits for its receive, however small it is; use `send_recv` or a `batch`"
    } else if recvs.len() == calls.len() {
        "nobody sends; if another thread of a rank is meant to, give it a handle from `fork`"
    } else if calls.iter().all(|call| matches!(call.kind, Kind::Collective { .. })) {
        "ranks that share several groups must call their collectives in one order"
    } else {
        return sends.iter().find_map(|&send| recvs.iter().find_map(|&recv| near_miss(send, recv)));
    };
    Some(hint.to_owned())
}

type Half<'a> = (&'a OpenCall, Envelope);

/// Why a send and a receive that name each other have not met.
fn near_miss((send, sent): Half<'_>, (recv, wanted): Half<'_>) -> Option<String> {
    let (from, to) = (send.present[0].0, recv.present[0].0);
    (send.absent == [to] && recv.absent.contains(&from)).then(|| {
        if send.group.id == recv.group.id {
            format!("rank {from} sends tag {}, but rank {to} expects tag {}", sent.tag, wanted.tag)
        } else {
            format!("rank {from} sends in one group, but rank {to} receives in another")
        }
    })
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
