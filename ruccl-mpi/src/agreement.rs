//! The round of packets in which ranks compare their calls, before any data moves.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hasher};

use ruccl_core::Result;
use ruccl_core::backend::{Call, Encode, Form, Shares, Summary, judge};

use crate::context::Context;
use crate::group::Turn;
use crate::packet::Signature;

/// A hash of `text` that is the same in every process.
pub(crate) fn hash(text: fmt::Arguments<'_>) -> u64 {
    struct Sink(DefaultHasher);
    impl Write for Sink {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }
    let mut sink = Sink(DefaultHasher::new());
    sink.write_fmt(text).expect("ruccl's own types print without fail");
    sink.0.finish()
}

/// What is the same on every rank that makes this call, but for counts, shapes and the group's name.
pub(crate) fn signature(call: &Call<'_>) -> Signature {
    let Form { operation, op, shares, names, phase, method, .. } = &call.form;
    let (is_even, label, phase) =
        (*shares == Shares::Even, names.label(), phase.map(|it| (it, method)));
    // Only a summary shows the operator of a reduction in phases, and the size of a declared type.
    let summary = (phase.is_some() || call.declared.is_some()).then(|| Summary::from(call));
    let (op, declared) = summary.map_or((*op, None), |it| (it.op, it.declared));
    Signature {
        form: hash(format_args!("{operation:?} {op:?} {is_even} {label:?} {phase:?}")),
        element: hash(format_args!("{} {declared:?}", call.element)),
        len: call.len,
    }
}

/// A few words that are equal on all ranks only if their calls agree, or none if it takes more.
fn fingerprint(call: &Call<'_>) -> Option<impl Encode + PartialEq + use<>> {
    let counts = match &call.form.shares {
        _ if call.refusal.is_some() => return None,
        Shares::Even => Vec::new(),
        Shares::Counts(counts) => counts.to_vec(),
        _ => return None,
    };
    let group_name = call.form.names.group().map(str::to_owned);
    Some(((signature(call), group_name), (counts, call.shape().to_vec())))
}

/// Waits for every rank, and fails on all of them unless their calls agree.
///
/// It returns the ranks' summaries if it needed them, as it always does for pairwise shares.
pub(crate) async fn compare_calls(
    context: &Context<'_>,
    call: &Call<'_>,
    turn: Turn,
) -> Result<Vec<Summary>> {
    let fingerprints = context.all_gather(fingerprint(call)).await?;
    if fingerprints.iter().all(|it| it.is_some() && *it == fingerprints[0]) {
        return Ok(Vec::new());
    }
    let summaries = context.all_gather(Summary::from(call)).await?;
    judge(&summaries, &context.group.members, &format_args!("call {}", turn.call))?;
    Ok(summaries)
}
