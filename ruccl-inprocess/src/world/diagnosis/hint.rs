//! The mistake behind a deadlock, where its shape gives that away.

use ruccl_core::backend::{Mistake, RankList};

use super::{Envelope, Kind, OpenCall, Snapshot};

type Half<'a> = (&'a OpenCall, Envelope);

/// A hint for `ranks`, which wait for each other in `calls`.
pub(super) fn hint(snapshot: &Snapshot, ranks: &[usize], calls: &[usize]) -> Option<String> {
    let sharing =
        Vec::from_iter(snapshot.sharing_handles.iter().copied().filter(|it| ranks.contains(it)));
    if !sharing.is_empty() {
        return Some(format!(
            "a second thread used a handle or request of {}, and ruccl takes the two for one; \
             start it with `spawn`, or give it a handle from `fork`",
            RankList(&sharing)
        ));
    }
    let calls = Vec::from_iter(calls.iter().map(|&call| &snapshot.calls[call]));
    let halves = calls.iter().filter_map(|&call| match call.kind {
        Kind::Message(envelope) => Some((call, envelope)),
        _ => None,
    });
    let (sends, recvs): (Vec<_>, Vec<_>) = halves.partition(|(_, half)| half.is_send);
    let near_miss =
        sends.iter().find_map(|&send| recvs.iter().find_map(|&recv| near_miss(send, recv)));
    let hint = if near_miss.is_some() {
        return near_miss;
    } else if calls.iter().any(|call| !call.droppers.is_empty()) {
        "dropping a request waits for it; keep it until its peers can have made their calls, or `cancel` it"
    } else if sends.len() == calls.len() {
        let own = "a send waits for its receive, however small it is; use `send_recv` or a `batch`, with tags that match";
        calls[0].present[0].1.names.advice(Mistake::AllSend, own)?
    } else if recvs.len() == calls.len() {
        let own = "every rank here receives, and only a thread from `spawn` or `fork` could send meanwhile";
        calls[0].present[0].1.names.advice(Mistake::AllReceive, own)?
    } else if calls.iter().all(|call| matches!(call.kind, Kind::Collective { .. })) {
        return between_groups(&calls);
    } else {
        return None;
    };
    Some(hint.to_owned())
}

/// Why collectives of different groups wait for each other.
fn between_groups(calls: &[&OpenCall]) -> Option<String> {
    calls.iter().find(|call| call.group.id != calls[0].group.id)?;
    let line = calls[0].present[0].1.line();
    let hint = if calls.iter().all(|call| call.present[0].1.line() == line) {
        "these calls come from one line, but the ranks pass it different groups"
    } else {
        "ranks that share several groups must call their collectives in one order, and skip none"
    };
    Some(hint.to_owned())
}

/// Why a send and a receive that name each other have not met.
fn near_miss((send, sent): Half<'_>, (recv, wanted): Half<'_>) -> Option<String> {
    let (from, to) = (send.present[0].0, recv.present[0].0);
    if send.absent != [to] || !recv.absent.contains(&from) {
        None
    } else if send.group.id == recv.group.id {
        Some(format!(
            "rank {from} sends tag {}, but rank {to} expects tag {}",
            sent.tag?, wanted.tag?
        ))
    } else {
        Some(format!("rank {from} sends in one group, but rank {to} receives in another"))
    }
}
