//! Checking the ranks' calls against each other, and saying how they differ.

use std::collections::HashMap;
use std::fmt::{Display, Write};
use std::mem::discriminant;

use super::summary::Aspect;
use super::{Call, Conflict, DeclaredType, Message, Operation, RankList, Shares, Summary};
use crate::{Error, ErrorKind, Result};

/// Reports list this many lines, and count the rest.
const LINES_SHOWN: usize = 16;

/// Checks that `calls`, one for each of `members`, are acceptable and agree. It allocates only to
/// write the report, which begins with `occasion`.
#[inline]
pub fn agree<'a>(
    calls: impl Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: impl Display,
) -> Result<()> {
    let ranks = 0..members.len();
    let first = calls(0);
    if first.form.names.original().is_some() {
        agree_on_originals(&calls, members, &occasion)?;
    }
    let (mut shape, mut group_name, label) = (None, None, first.form.names.label());
    let alike = ranks.clone().all(|rank| {
        let call = calls(rank);
        call.refusal.is_none()
            && (call.len, call.element, call.form.op) == (first.len, first.element, first.form.op)
            && DeclaredType::are_same(call.declared, first.declared)
            && is_same(&call.form.operation, &first.form.operation)
            && call.form.phase == first.form.phase
            && (call.form.phase.is_none() || (call.form.method, call.form.given_op()) == (first.form.method, first.form.given_op()))
            && (call.form.names.is_empty() && label.is_none()
                || call.form.names.label() == label
                && call.form.names.group().is_none_or(|name| *group_name.get_or_insert(name) == name))
            && (call.shape.is_empty() || **shape.get_or_insert(&call.shape) == call.shape)
            && match (&call.form.shares, &first.form.shares) {
                (Shares::Pairwise { send, .. }, Shares::Pairwise { .. }) => {
                    send.iter().enumerate().all(|(to, sent)| {
                        matches!(&calls(to).form.shares, Shares::Pairwise { recv, .. } if recv.get(rank) == Some(sent))
                    })
                }
                (Shares::Even, Shares::Even) => true,
                (own, first) => own == first,
            }
    });
    if alike { Ok(()) } else { Err(disagreement(&calls, members, &occasion)) }
}

/// The report on calls that are refused, or differ.
#[cold]
fn disagreement<'a>(
    calls: &dyn Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: &dyn Display,
) -> Error {
    let ranks = 0..members.len();
    let summaries: Vec<Summary> = ranks.clone().map(|rank| calls(rank).into()).collect();
    judge(&summaries, members, occasion).err().unwrap_or_else(|| {
        let first = calls(0).declared.expect("only types can differ where summaries do not");
        let others = ranks.filter(|&rank| calls(rank).declared != Some(first));
        let table = table(members.iter().copied().zip(summaries.iter().map(|call| &call.text)));
        first.namesakes(table).with_ranks(others.map(|rank| members[rank]))
    })
}

/// Equality, without the jump table that the derived one compiles to.
#[inline(always)]
fn is_same(a: &Operation<'_>, b: &Operation<'_>) -> bool {
    match (a, b) {
        (Operation::Standard(a), Operation::Standard(b)) => {
            discriminant(a) == discriminant(b) && a.root() == b.root()
        }
        _ => a == b,
    }
}

/// Like [`agree`], for calls that have been summarised.
pub fn judge(summaries: &[Summary], members: &[usize], occasion: &dyn Display) -> Result<()> {
    let calls = || members.iter().copied().zip(summaries);
    let refusals = || calls().filter_map(|(rank, call)| Some((rank, call, call.refusal.as_ref()?)));
    // A fatal refusal, such as a device's failure, must not hide behind a lesser one.
    if let Some((_, call, refusal)) = refusals().min_by_key(|(.., error)| !error.kind().is_fatal())
    {
        let same = |other: &Summary| other.text == call.text && other.refusal == call.refusal;
        let ranks = sorted(calls().filter(|(_, other)| same(other)).map(|(rank, _)| rank));
        let context = format!("{}, {}", RankList(&ranks), call.text);
        return Err(refusal.clone().context(context).with_ranks(refusals().map(|(rank, ..)| rank)));
    }

    for aspect in Aspect::by_priority(Aspect::OF_CALLS) {
        let values =
            calls().filter_map(|(rank, call)| Some((rank, call.value(aspect, Aspect::OF_CALLS)?)));
        let texts = || table(calls().map(|(rank, call)| (rank, &call.text)));
        dissent(aspect.name(), values, occasion, texts)?;
    }
    judge_pairs(summaries, members, occasion)
}

/// Fails unless the ranks' `values` of `aspect` are all the same. The report ends with `table`.
fn dissent<T: AsRef<str>>(
    aspect: &str,
    values: impl IntoIterator<Item = (usize, T)>,
    occasion: &dyn Display,
    table: impl FnOnce() -> String,
) -> Result<()> {
    let mut parties = group(values);
    if parties.len() <= 1 {
        return Ok(());
    }
    // The sort is stable, so among equals the party of the lowest rank is the majority.
    parties.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let dissenters = parties.into_iter().skip(1).flat_map(|(_, ranks)| ranks);
    let report = format!("ranks disagree on the {aspect} in {occasion}{}", table());
    Err(Error::new(ErrorKind::Mismatch, report).with_ranks(dissenters))
}

fn judge_pairs(summaries: &[Summary], members: &[usize], occasion: &dyn Display) -> Result<()> {
    let calls = || members.iter().copied().zip(summaries);
    let mut lines = Vec::new();
    let mut at_fault = Vec::new();
    for (index, (from, sender)) in calls().enumerate() {
        for ((to, receiver), sent) in calls().zip(&sender.send) {
            let expected = receiver.recv.get(index).unwrap_or(&0);
            if sent != expected {
                let [sent, expected] = [sent, expected].map(|count| count / sender.width.max(1));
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

fn sorted(ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut ranks: Vec<usize> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks
}

/// The ranks that have each text, ordered by their lowest rank.
fn group<T: AsRef<str>>(texts: impl IntoIterator<Item = (usize, T)>) -> Vec<(String, Vec<usize>)> {
    let mut groups: HashMap<String, Vec<usize>> = HashMap::new();
    for (rank, text) in texts {
        groups.entry(text.as_ref().to_owned()).or_default().push(rank);
    }
    let mut groups: Vec<_> =
        groups.into_iter().map(|(text, ranks)| (text, sorted(ranks))).collect();
    groups.sort_unstable_by(|a, b| (a.1[0], &a.0).cmp(&(b.1[0], &b.0)));
    groups
}

/// Indented lines for a report, one for each set of ranks that have the same text.
#[doc(hidden)]
pub fn table<T: AsRef<str>>(texts: impl IntoIterator<Item = (usize, T)>) -> String {
    let lines =
        group(texts).into_iter().map(|(text, ranks)| format!("{}: {text}", RankList(&ranks)));
    indent(lines.collect())
}

fn indent(lines: Vec<String>) -> String {
    let mut text = String::new();
    for line in lines.iter().take(LINES_SHOWN) {
        let _ = write!(text, "\n  {line}");
    }
    if lines.len() > LINES_SHOWN {
        let _ = write!(text, "\n  and {} more lines", lines.len() - LINES_SHOWN);
    }
    text
}

impl Message {
    /// Checks a send against the receive that it met. `ranks` are the two in the world's numbering.
    pub fn check_pair(send: &Self, recv: &Self, ranks: [usize; 2]) -> Result<()> {
        let originals = send.names.original().zip(recv.names.original());
        if let Some((sent, due)) = originals {
            due.meet(sent).map_err(|conflict| conflict.of_message(sent, due, ranks))?;
        }
        let alike = send.refusal.is_none()
            && recv.refusal.is_none()
            && send.element == recv.element
            && DeclaredType::are_same(send.declared, recv.declared)
            && (originals.is_some() || send.names == recv.names)
            && match recv.may_be_shorter {
                true => send.region.len() <= recv.region.len(),
                false => send.region.len() == recv.region.len() && send.shape == recv.shape,
            };
        if alike {
            return Ok(());
        }
        Self::judge_pair(&send.summary(), &recv.summary(), ranks)?;
        let Some(declared) = send.declared.filter(|_| send.declared != recv.declared) else {
            return Ok(());
        };
        let halves = ranks.into_iter().zip([send, recv].map(Self::to_string));
        Err(declared.namesakes(table(halves)).with_ranks(ranks))
    }

    /// Like [`check_pair`](Self::check_pair), for halves that have been summarised.
    pub fn judge_pair(send: &Summary, recv: &Summary, ranks: [usize; 2]) -> Result<()> {
        for (half, rank) in [send, recv].into_iter().zip(ranks) {
            if let Some(refusal) = &half.refusal {
                let context = format!("rank {rank}, {}", half.text);
                return Err(refusal.clone().context(context).with_ranks([rank]));
            }
        }
        let overflows = send.len.zip(recv.capacity).is_some_and(|(len, capacity)| len > capacity);
        let differs = |&aspect: &Aspect| {
            let [sent, due] = [send, recv].map(|half| half.value(aspect, Aspect::OF_MESSAGES));
            sent.zip(due).is_some_and(|(sent, due)| sent != due)
                || aspect == Aspect::Len && overflows
        };
        let Some(aspect) = Aspect::by_priority(Aspect::OF_MESSAGES).find(differs) else {
            return Ok(());
        };
        Err(disagreement_of_pair(aspect.name(), &send.text, &recv.text, ranks))
    }
}

fn disagreement_of_pair(
    aspect: &str,
    send: &dyn Display,
    recv: &dyn Display,
    ranks @ [from, to]: [usize; 2],
) -> Error {
    let report = format!(
        "a send and its receive disagree on the {aspect}\n  rank {from}: {send}\n  rank {to}: {recv}"
    );
    Error::new(ErrorKind::Mismatch, report).with_ranks(ranks)
}

impl Conflict {
    /// The report on a send and its receive, which `ranks` of the world made.
    pub fn of_message(&self, send: &dyn Display, recv: &dyn Display, ranks: [usize; 2]) -> Error {
        disagreement_of_pair(self.aspect, send, recv, ranks)
    }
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
    let texts = |shown: &dyn Fn(usize) -> bool| {
        table(parts().filter(|it| shown(it.0)).map(|(rank, call)| (rank, call.to_string())))
    };

    let methods = parts().map(|(rank, call)| (rank, call.method()));
    dissent("operation", methods, occasion, || texts(&|_| true))?;
    let terms = originals.iter().map(|call| call.terms()).max_by_key(|terms| terms.len());
    for (index, (aspect, _)) in terms.unwrap_or_default().iter().enumerate() {
        let values = parts().filter_map(|(rank, call)| Some((rank, &call.terms().get(index)?.1)));
        dissent(aspect, values, occasion, || texts(&|_| true))?;
    }

    for (from, sender) in parts() {
        for (to, receiver) in parts() {
            let Err(Conflict { aspect, given, expected }) = receiver.meet(sender) else { continue };
            let detail =
                format!("rank {from} sends {given} to rank {to}, which expects {expected}");
            let texts = texts(&|rank| rank == from || rank == to);
            let report = format!("ranks disagree on the {aspect} in {occasion}\n  {detail}{texts}");
            return Err(Error::new(ErrorKind::Mismatch, report).with_ranks([from, to]));
        }
    }
    Ok(())
}
