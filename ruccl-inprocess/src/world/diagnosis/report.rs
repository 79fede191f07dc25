//! Saying why a wait can never end.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{RankList, table};
use ruccl_core::{Error, ErrorKind};

use super::diagnosis::Roll;
use super::wait::{Envelope, Target, Wait};

/// A longer cycle is shown by its two ends.
const STEPS_SHOWN: usize = 12;

/// A wait that can never end, with the ranks that it waits for.
pub(super) type Stuck<'a> = (&'a Wait, Vec<usize>);

/// `wait` needs a rank that ended with `cause`.
pub(super) fn crash(cause: &Error, wait: &Wait) -> Error {
    let report = format!("{cause}\n  {}", awaited(wait));
    Error::new(cause.kind(), report).with_ranks(cause.ranks().iter().copied())
}

/// `wait` has passed its limit. There is no error if it is over all the same.
pub(super) fn time_out(wait: &Wait, limit: Duration) -> Option<Error> {
    let absent = Some(wait.absent()).filter(|absent| !absent.is_empty())?;
    let any = if wait.needs_any() && absent.len() > 1 { "any of " } else { "" };
    let report =
        format!("gave up on {any}{} after {limit:?}\n  {}", RankList(&absent), awaited(wait));
    Some(Error::new(ErrorKind::TimedOut, report).with_ranks(absent))
}

/// Where a rank is missed. The waiter of a collective is just the first to notice, so it goes unnamed.
fn awaited(wait: &Wait) -> String {
    match wait.target {
        Target::Message(..) => format!("awaited by rank {} in {}", wait.rank(), wait.doing),
        _ => format!("awaited in {}", wait.doing),
    }
}

/// The `stuck` waits need ranks that have left.
pub(super) fn lost(roll: &Roll, stuck: &[Stuck<'_>]) -> Error {
    let fates = fates(roll, stuck);
    let gone: Vec<usize> = fates.iter().map(|(rank, _)| *rank).collect();
    let table = table(waiting(stuck).into_iter().chain(fates));
    let report = format!("{} never arrived{table}{}", RankList(&gone), history(stuck));
    Error::new(ErrorKind::RankLost, report).with_ranks(gone)
}

/// The `stuck` waits need each other, for one along `cycle`.
pub(super) fn deadlock(roll: &Roll, stuck: &[Stuck<'_>], cycle: &[usize]) -> Error {
    let mut steps: Vec<String> = cycle.iter().map(usize::to_string).collect();
    if steps.len() > STEPS_SHOWN {
        steps.splice(STEPS_SHOWN / 2..steps.len() - STEPS_SHOWN / 2, ["...".to_owned()]);
    }
    let waiting = waiting(stuck);
    let ranks: Vec<usize> = waiting.iter().map(|(rank, _)| *rank).collect();
    let table = table(waiting.into_iter().chain(fates(roll, stuck)));
    let hint = hint(stuck).map(|hint| format!("\n  hint: {hint}")).unwrap_or_default();
    let report =
        format!("deadlock in the cycle {}{table}{hint}{}", steps.join(" -> "), history(stuck));
    Error::new(ErrorKind::Deadlock, report).with_ranks(ranks)
}

/// What each rank waits for. One that has started the same collective without blocking counts,
/// whether or not it has got as far as waiting.
fn waiting(stuck: &[Stuck<'_>]) -> BTreeSet<(usize, String)> {
    let (mut lines, mut boards) = (BTreeSet::new(), HashSet::new());
    for (wait, absent) in stuck {
        let any = if wait.needs_any() && absent.len() > 1 { "any of " } else { "" };
        let line = |doing: &str| format!("waiting for {any}{} in {doing}", RankList(absent));
        lines.insert((wait.rank(), line(&wait.doing)));
        if let Target::Board(number, _) = wait.target
            && boards.insert(wait.collective())
        {
            let (group, occasion) = (&wait.group, wait.group.occasion(number).to_string());
            for (member, call) in group.board.posted(number) {
                lines.insert((group.members[member], line(&format!("{call}, {occasion}"))));
            }
        }
    }
    lines
}

/// How each rank ended that is waited for in vain, in rank order.
fn fates(roll: &Roll, stuck: &[Stuck<'_>]) -> Vec<(usize, String)> {
    let awaited: BTreeSet<usize> = stuck.iter().flat_map(|(_, absent)| absent).copied().collect();
    let fate = |rank: usize| Some((rank, roll.ranks[rank].fate.as_ref()?.describe()));
    awaited.into_iter().filter_map(fate).collect()
}

/// The last calls of the ranks that wait or are waited for, if the world records them.
fn history(stuck: &[Stuck<'_>]) -> String {
    let waiters = stuck.iter().map(|(wait, _)| wait.rank());
    let named: BTreeSet<usize> =
        waiters.chain(stuck.iter().flat_map(|(_, absent)| absent).copied()).collect();
    stuck.first().map(|(wait, _)| wait.group.world.history(named)).unwrap_or_default()
}

/// The likely mistake behind a deadlock, where its shape gives that away.
fn hint(stuck: &[Stuck<'_>]) -> Option<String> {
    let messages = stuck.iter().filter_map(|&(wait, _)| match wait.target {
        Target::Message(envelope, _) => Some((wait, envelope)),
        _ => None,
    });
    let (mut sends, recvs): (Vec<_>, Vec<_>) = messages.partition(|(_, half)| half.is_send);
    sends.sort_by_key(|(wait, half)| (wait.rank(), half.peer, half.tag));
    let hint = if sends.len() == stuck.len() {
        "a send waits for its receive, however small it is; use `send_recv` or a `batch`"
    } else if recvs.len() == stuck.len() {
        "nobody sends; if another thread of a rank is meant to, give it a handle from `fork`"
    } else if stuck.iter().all(|(wait, _)| wait.collective().is_some()) {
        "ranks that share several groups must call their collectives in one order"
    } else {
        return sends.iter().find_map(|&send| recvs.iter().find_map(|&recv| near_miss(send, recv)));
    };
    Some(hint.to_owned())
}

/// Why a send and a receive that name each other have not met.
fn near_miss((send, sent): (&Wait, Envelope), (recv, wanted): (&Wait, Envelope)) -> Option<String> {
    let (from, to) = (send.rank(), recv.rank());
    let names = |wait: &Wait, half: Envelope, rank| {
        half.peer.is_none_or(|peer| wait.group.members[peer] == rank)
    };
    (names(send, sent, to) && names(recv, wanted, from)).then(|| {
        if Arc::ptr_eq(&send.group, &recv.group) {
            format!("rank {from} sends tag {}, but rank {to} expects tag {}", sent.tag, wanted.tag)
        } else {
            format!("rank {from} sends in one group, but rank {to} receives in another")
        }
    })
}
