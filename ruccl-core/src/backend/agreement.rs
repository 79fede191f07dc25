//! Checking the ranks' calls against each other, and saying how they differ.
//!
//! Calls are compared by their [keys](super::Key), and summarised only if the keys differ.
//! `first_difference` then finds the difference that the report names.

use std::fmt::Display;

use super::table::{group, indent, sorted, table};
use super::{Call, Conflict, Key, Message, RankList, Shares, Summary};
use crate::{Error, ErrorKind, Result};

/// Checks that `calls`, one for each of `members`, are valid and agree with each other.
///
/// A report says that the calls met on this `occasion`. Nothing is allocated if their keys are
/// equal.
#[inline]
pub fn agree<'a>(
    calls: impl Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: impl Display,
) -> Result<()> {
    let key = calls(0).key();
    if key.is_translation {
        agree_on_originals(&calls, members, &occasion)?;
    }
    let expects = |to: usize, from: usize| match &calls(to).form.shares {
        Shares::Pairwise { recv, .. } => recv.get(from),
        _ => None,
    };
    let is_expected = |from: usize| match &calls(from).form.shares {
        Shares::Pairwise { send, .. } => {
            send.iter().enumerate().all(|(to, sent)| expects(to, from) == Some(sent))
        }
        _ => true,
    };
    let is_alike = |rank| {
        calls(rank).refusal.is_none()
            && (rank == 0 || calls(rank).key() == key)
            && is_expected(rank)
    };
    if (0..members.len()).all(is_alike) { Ok(()) } else { explain(&calls, members, &occasion) }
}

/// Judges calls whose keys differ, or of which one is refused.
#[cold]
fn explain<'a>(
    calls: &dyn Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: &dyn Display,
) -> Result<()> {
    let calls = Vec::from_iter((0..members.len()).map(calls));
    let summaries = Vec::from_iter(calls.iter().copied().map(Summary::from));
    judge(&summaries, members, occasion)?;
    check_type_ids(calls.iter().map(|call| call.key()), &summaries, members)
}

/// Tells apart two types with the same name and size. That is possible only within one process.
fn check_type_ids<'a>(
    keys: impl Iterator<Item = Key<'a>>,
    summaries: &[Summary],
    ranks: &[usize],
) -> Result<()> {
    let types = Vec::from_iter(keys.map(|key| key.element));
    let others =
        Vec::from_iter((0..ranks.len()).filter(|&at| types[at] != types[0]).map(|at| ranks[at]));
    if others.is_empty() {
        return Ok(());
    }
    let table = table(ranks.iter().copied().zip(summaries.iter().map(|call| &call.text)));
    let report = format!("ranks gave different types called {}{table}", types[0]);
    Err(Error::new(ErrorKind::Mismatch, report).with_ranks(others))
}

/// Like [`agree`], for calls that have been summarised.
pub fn judge(summaries: &[Summary], members: &[usize], occasion: &dyn Display) -> Result<()> {
    let calls = || members.iter().copied().zip(summaries);
    if let Some(refusal) = first_refusal(&Vec::from_iter(calls())) {
        return Err(refusal);
    }
    if let Some((term, minority)) = first_difference(&Vec::from_iter(calls())) {
        let table = table(calls().map(|(rank, call)| (rank, &call.text)));
        let report = format!("ranks disagree on the {term} in {occasion}{table}");
        return Err(Error::new(ErrorKind::Mismatch, report).with_ranks(minority));
    }
    judge_counts(summaries, members, occasion)
}

/// The report on a refusal among `calls`, which come with their ranks.
fn first_refusal(calls: &[(usize, &Summary)]) -> Option<Error> {
    let refusals =
        || calls.iter().filter_map(|&(rank, call)| Some((rank, call, call.refusal.as_ref()?)));
    // A fatal refusal, such as a device's failure, must not hide behind a lesser one.
    let (_, call, refusal) = refusals().min_by_key(|(.., error)| !error.kind().is_fatal())?;
    let is_same = |other: &Summary| other.text == call.text && other.refusal == call.refusal;
    let ranks = sorted(refusals().filter(|(_, other, _)| is_same(other)).map(|(rank, ..)| rank));
    let context = format!("{}, {}", RankList(&ranks), call.text);
    Some(refusal.clone().context(context).with_ranks(refusals().map(|(rank, ..)| rank)))
}

/// The first term on which `calls` differ, and the ranks outside the largest set that agrees on it.
fn first_difference<'a>(calls: &[(usize, &'a Summary)]) -> Option<(&'a str, Vec<usize>)> {
    let terms = calls.iter().map(|(_, call)| &call.terms).max_by_key(|terms| terms.len())?;
    terms.iter().enumerate().find_map(|(index, (name, _))| {
        let values = calls
            .iter()
            .filter_map(|(rank, call)| Some((*rank, call.terms.get(index)?.1.as_ref()?)));
        let mut parties = group(values);
        // The sort is stable, so among equals the party of the lowest rank is the majority.
        parties.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        let minority = Vec::from_iter(parties.into_iter().skip(1).flat_map(|(_, ranks)| ranks));
        (!minority.is_empty()).then_some((name.as_str(), minority))
    })
}

/// Checks that each rank of an uneven all-to-all expects what it is sent.
fn judge_counts(summaries: &[Summary], members: &[usize], occasion: &dyn Display) -> Result<()> {
    let calls = || members.iter().copied().zip(summaries);
    let mut lines = Vec::new();
    let mut at_fault = Vec::new();
    for (index, (from, sender)) in calls().enumerate() {
        for ((to, receiver), sent) in calls().zip(&sender.send) {
            let expected = receiver.recv.get(index).unwrap_or(&0);
            if sent != expected {
                lines.push(format!(
                    "rank {from} sends {sent} to rank {to}, which expects {expected}"
                ));
                at_fault.extend([from, to]);
            }
        }
    }
    if lines.is_empty() {
        return Ok(());
    }
    let at_fault = sorted(at_fault);
    let involved = calls().filter(|(rank, _)| at_fault.binary_search(rank).is_ok());
    let table = table(involved.map(|(rank, call)| (rank, &call.text)));
    let report = format!("ranks disagree on the counts in {occasion}{}{table}", indent(lines));
    Err(Error::new(ErrorKind::Mismatch, report).with_ranks(at_fault))
}

impl Message {
    /// Checks that a send and its matched receive agree. `ranks` are their ranks in the world.
    pub fn check_pair(send: &Self, recv: &Self, ranks: [usize; 2]) -> Result<()> {
        if let Some((sent, due)) = send.names.original().zip(recv.names.original()) {
            due.meet(sent)
                .map_err(|conflict| mismatch_of_pair(conflict.aspect, sent, due, ranks))?;
        }
        let (sent, mut due) = (send.key(), recv.key());
        if recv.may_be_shorter && send.region.len() <= recv.region.len() {
            (due.len, due.shape) = (sent.len, sent.shape);
        }
        if sent == due && send.refusal.is_none() && recv.refusal.is_none() {
            return Ok(());
        }
        let summaries = [send.summary(), recv.summary()];
        Self::judge_pair(&summaries[0], &summaries[1], ranks)?;
        check_type_ids([sent, due].into_iter(), &summaries, &ranks)
            .map_err(|it| it.with_ranks(ranks))
    }

    /// Like [`check_pair`](Self::check_pair), for halves that have been summarised.
    pub fn judge_pair(send: &Summary, recv: &Summary, ranks: [usize; 2]) -> Result<()> {
        let halves = [(ranks[0], send), (ranks[1], recv)];
        if let Some(refusal) = halves.iter().find_map(|half| first_refusal(&[*half])) {
            return Err(refusal);
        }
        let term = first_difference(&halves).map(|(term, _)| term);
        let term = term.or((send.len > recv.len).then_some("length"));
        term.map_or(Ok(()), |term| Err(mismatch_of_pair(term, &send.text, &recv.text, ranks)))
    }
}

fn mismatch_of_pair(
    term: &str,
    send: &dyn Display,
    recv: &dyn Display,
    ranks @ [from, to]: [usize; 2],
) -> Error {
    let report = format!(
        "a send and its receive disagree on the {term}\n  rank {from}: {send}\n  rank {to}: {recv}"
    );
    Error::new(ErrorKind::Mismatch, report).with_ranks(ranks)
}

/// Checks the originals of `calls`, one for each of `members`, if they all have one.
#[cold]
fn agree_on_originals<'a>(
    calls: &dyn Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: &dyn Display,
) -> Result<()> {
    let originals = (0..members.len()).map(|member| calls(member).form.names.original());
    let Some(originals) = originals.collect::<Option<Vec<_>>>() else { return Ok(()) };
    let parts = || members.iter().copied().zip(originals.iter().copied());
    let (method, terms) = (originals[0].method(), originals[0].terms());
    // An original is slow to print, since that looks up its line.
    if originals.iter().any(|call| (call.method(), call.terms()) != (method, terms)) {
        let summaries = originals.iter().map(|call| {
            let summary = Summary::default().with("operation", call.method());
            call.terms().iter().fold(summary, |summary, (name, value)| summary.with(name, value))
        });
        let mut summaries = Vec::from_iter(summaries);
        if judge(&summaries, members, occasion).is_err() {
            summaries.iter_mut().zip(&originals).for_each(|(it, call)| it.text = call.to_string());
            return judge(&summaries, members, occasion);
        }
    }
    for (from, sender) in parts() {
        for (to, receiver) in parts() {
            let Err(Conflict { aspect, given, expected }) = receiver.meet(sender) else { continue };
            let detail =
                format!("rank {from} sends {given} to rank {to}, which expects {expected}");
            let pair = parts().filter(|(rank, _)| [from, to].contains(rank));
            let texts = table(pair.map(|(rank, call)| (rank, call.to_string())));
            let report = format!("ranks disagree on the {aspect} in {occasion}\n  {detail}{texts}");
            return Err(Error::new(ErrorKind::Mismatch, report).with_ranks([from, to]));
        }
    }
    Ok(())
}
