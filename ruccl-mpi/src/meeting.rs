//! The round of letters in which ranks compare their calls, before any data moves.

use ruccl_core::backend::{Call, Operation, Shares, Summary, judge};
use ruccl_core::{Collective, ElementType, ReduceOp, Result};

use crate::codec::{Reader, Writer, code};
use crate::line::Line;
use crate::post::Stamp;

/// What is the same on every rank that makes this call, but for counts and shapes.
pub(crate) fn stamp(call: &Call<'_>) -> Stamp {
    let collective = call.form.collective();
    let codes = [
        collective.and_then(Collective::root).unwrap_or(0) as u64,
        collective.map_or(0, |collective| 1 + code(Collective::ALL, collective.with_root(0))),
        call.form.op.map_or(0, |op| code(ReduceOp::ALL, op)),
        code(ElementType::ALL, call.element),
        u64::from(call.form.shares == Shares::Even),
        u64::from(call.form.operation == Operation::Split),
    ];
    [codes.into_iter().fold(0, |form, code| form << 8 | code), call.len as u64]
}

/// A few words that are equal on all ranks only if their calls agree, or none if it takes more.
fn fingerprint(call: &Call<'_>) -> Option<Vec<u8>> {
    let counts = match &call.form.shares {
        _ if call.refusal.is_some() => return None,
        Shares::Even => &[][..],
        Shares::Counts(counts) => counts,
        _ => return None,
    };
    let writer = stamp(call).into_iter().fold(Writer::default(), Writer::word);
    Some(writer.sizes(counts).sizes(call.shape()).0)
}

/// Waits for every rank, and fails on all of them unless their calls agree.
///
/// It returns the ranks' summaries if it needed them, as it always does for pairwise shares.
pub(crate) async fn meet(line: &Line<'_>, call: &Call<'_>) -> Result<Vec<Summary>> {
    let prints = line.share(fingerprint(call).unwrap_or_default()).await?;
    if prints.iter().all(|print| !print.is_empty() && *print == prints[0]) {
        return Ok(Vec::new());
    }
    let notes = line.share(Writer::default().summary(&call.into()).0).await?;
    let summaries: Vec<Summary> = notes.iter().map(|note| Reader(note).summary()).collect();
    judge(&summaries, &line.group.members, &format_args!("call {}", line.address.number))?;
    Ok(summaries)
}
