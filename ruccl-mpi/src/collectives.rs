//! Running a collective on one rank: comparing the calls, and then moving the data.
//!
//! The inputs of a small call travel with the comparison, and each rank folds its own result from
//! them. Any other call runs this rank's part of its plan. Both use the kernel that threads use, on
//! the same sources in the same order, so the bits are the same.

use std::sync::Arc;

use ruccl_core::backend::{Call, Operation, Shares};
use ruccl_core::kernel::Kernel;
use ruccl_core::{CollectiveAlgorithm, CollectiveStats, Error, ReduceOp, Result};
use ruccl_plan::{Lengths, Part, Piece};

use crate::agreement::{Comparison, signature};
use crate::context::{Context, Waiting};
use crate::group::Group;
use crate::native::Native;
use crate::progress::lock;
use crate::span::Span;

/// A call is small if no rank's input has more bytes than this. Every rank then gets every input.
const SMALL: usize = 1024;

/// This rank's part of the plan for `call`, or none if the call moves nothing or has a refusal. An
/// error is this rank's refusal of the call.
#[inline]
pub(crate) fn plan(group: &Group, call: &Call<'_>) -> Result<Option<Arc<Part>>> {
    let part = if call.refusal.is_none() { group.plans.choose(call)? } else { None };
    if let (Some(part), Operation::Custom(_)) = (&part, &call.form.operation) {
        lengths(call, part, &[])?;
    }
    Ok(part)
}

/// `sent` holds the counts of an uneven all-to-all.
#[inline]
fn lengths<'a>(call: &'a Call<'_>, part: &Part, sent: &'a [Vec<usize>]) -> Result<Lengths<'a>> {
    Ok(match (&call.form.operation, &call.form.shares) {
        (Operation::Custom(_), _) => {
            Lengths::Even(part.share_len(call.input.len(), call.output.len())?)
        }
        (_, Shares::Counts(counts)) => Lengths::Counts(counts),
        (_, Shares::Pairwise { .. }) => Lengths::Pairwise(sent),
        _ => Lengths::Even(call.len),
    })
}

/// Ranks that agree on a call agree on this too, unless its shares are pairwise.
#[inline]
fn is_small(call: &Call<'_>, ranks: usize) -> bool {
    let Some(collective) = call.form.collective() else { return false };
    let shares = collective.input_shares(collective.root().unwrap_or(0), ranks);
    let longest_input = match &call.form.shares {
        Shares::Even => call.len.saturating_mul(shares),
        Shares::Counts(counts) if shares == 1 => counts.iter().copied().fold(0, usize::max),
        Shares::Counts(counts) => counts.iter().copied().fold(0, usize::saturating_add),
        _ => call.input.len(),
    };
    longest_input.saturating_mul(call.element.size()) <= SMALL
}

/// `part` is what [`plan`] gave.
///
/// # Safety
///
/// The call's regions are on the host, and stay lent until the future is complete.
#[inline]
pub(crate) async unsafe fn perform(
    context: &Context<'_>,
    call: &Call<'_>,
    part: Option<&Arc<Part>>,
) -> Result<CollectiveStats> {
    let group = context.group;
    let spans @ [input, output] = match call.refusal {
        // SAFETY: the regions of a call without a refusal are lent, and only the output is written.
        None => [call.input, call.output].map(|it| unsafe { Span::of(it, call.element) }),
        Some(_) => [Span::EMPTY; 2],
    };
    // Only the direct algorithm folds in rank order, and only it may be replaced.
    let direct = part.filter(|it| matches!(it.algorithm(), CollectiveAlgorithm::Direct));
    let native = direct.and_then(|_| Native::choose(group, call));
    let is_small = direct.is_some() && native.is_none() && is_small(call, group.size());
    // A barrier is only a comparison, pairwise counts are known to no rank without one, and MPI's own
    // reductions may overrun a buffer if ranks disagree.
    let is_checked = group.process.checked
        || call.form.operation == Operation::Barrier
        || matches!(call.form.shares, Shares::Pairwise { .. })
        || native.is_some()
        || call.refusal.is_some() && Native::choose(group, call).is_some()
        || group.plans.depend_on_placement();
    let unchecked = |problem: &dyn std::fmt::Display| {
        group.aborted(format!("{problem}\nwithout the mismatch check, that ends the group"))
    };
    if let (false, Some(refusal)) = (is_checked, &call.refusal) {
        return Err(unchecked(&format!("{}: {refusal}", context.rank_and_call())));
    }
    let compare = || Comparison::new(context, call, is_small.then_some(input));
    let mut comparison = (is_checked || is_small).then(compare);
    if let Some(comparison) = &mut comparison {
        match comparison.run(context, call).await {
            Err(error) if !is_checked && !error.kind().is_fatal() => return Err(unchecked(&error)),
            result => result?,
        }
    }
    let Some(part) = part else { return Ok(CollectiveStats::default()) };
    let Some(agreed) = comparison.as_ref().filter(|it| is_small && it.has_every_input()) else {
        return Box::pin(async {
            let its_turn = || group.order.is_next(context.turn).then_some(());
            context
                .until(|_| Ok(its_turn().ok_or_else(|| Waiting::ForAny(context.others()))?))
                .await?;
            context.check(&group.progress().endpoint())?;
            match &native {
                // SAFETY: the ranks agree on the call, and it is the call's turn.
                Some(native) => unsafe { native.perform(context, spans) }.await,
                None => run(context, call, (Arc::clone(part), comparison.as_ref()), spans).await,
            }
        })
        .await;
    };
    let lengths = lengths(call, part, &agreed.sent)?;
    fold_inputs(call, (part, lengths), agreed, output)?;
    Ok(part.stats(lengths, call.element.size()))
}

#[inline]
fn kernel(call: &Call<'_>) -> Kernel {
    Kernel::new(call.element, call.form.op.unwrap_or(ReduceOp::Sum))
}

/// Makes the output of a small call from the inputs of all the ranks.
#[inline]
fn fold_inputs(
    call: &Call<'_>,
    (part, lengths): (&Part, Lengths<'_>),
    agreed: &Comparison,
    mut output: Span,
) -> Result<()> {
    let (kernel, size) = (kernel(call), call.element.size());
    for [ranks, elements] in part.results(lengths) {
        let bytes = elements.start * size..elements.end * size;
        // SAFETY: the inputs are only read, and outlive the fold.
        let source = |rank| unsafe { Span::reading(agreed.input(rank)) }.part(bytes.clone());
        let (result, divisor) = (output.part(0..bytes.len()), ranks.len());
        Span::fold(kernel, ranks.map(source), [result], (&[], divisor))?;
        output = output.part(bytes.len()..usize::MAX);
    }
    Ok(())
}

/// Goes through the rounds of this rank's part.
async fn run(
    context: &Context<'_>,
    call: &Call<'_>,
    (mut part, agreed): (Arc<Part>, Option<&Comparison>),
    [input, output]: [Span; 2],
) -> Result<CollectiveStats> {
    let (group, size) = (context.group, call.element.size());
    // The other ranks are past the comparison, and would wait for this one.
    let fatal = |error: Error| group.aborted(format!("{}: {error}", context.rank_and_call()));
    // As on threads, the first rank's call chooses the plan.
    if let Some(agreed) = agreed.filter(|it| it.is_in_place(0) != call.in_place) {
        let mut first = call.clone();
        first.in_place = agreed.is_in_place(0);
        part = group.plans.choose(&first).map_err(fatal)?.unwrap_or(part);
    }
    let lengths = lengths(call, &part, agreed.map_or(&[], |it| &it.sent))?;
    let stats = part.stats(lengths, size);
    if stats.algorithm == CollectiveAlgorithm::Direct {
        part = group.plans.relay(call).map_err(fatal)?.unwrap_or(part);
    }

    let (kernel, signature, packet) = (kernel(call), signature(call), context.window());
    let window = (packet / size).max(1);
    let mut scratch = std::mem::take(&mut *lock(&group.process.scratch));
    let bytes = part.scratch_len(lengths, window).saturating_mul(size);
    // SAFETY: the scratch lives to the end of the function, and `exchange` leaves no request.
    let areas =
        [input, output, unsafe { scratch.span(bytes) }.ok_or_else(|| context.no_room(bytes))?];
    let span =
        |it: &Piece| areas[it.area as usize].part(it.range.start * size..it.range.end * size);
    let spans = |pieces: &[(usize, Piece)]| {
        // A piece takes several packets only if one element is larger than a packet.
        Vec::from_iter(pieces.iter().flat_map(|(peer, piece)| {
            let whole = span(piece);
            (0..whole.len().div_ceil(packet)).map(move |index| (*peer, whole.window(index, packet)))
        }))
    };
    for round in part.rounds(lengths, window) {
        context.exchange(signature, &spans(&round.sends), spans(&round.receives)).await?;
        for fold in &round.folds {
            let (sources, destinations) = (fold.sources.iter(), fold.destinations.iter());
            Span::fold(
                kernel,
                sources.map(span),
                destinations.map(span),
                fold.weights_and_divisor(),
            )?;
        }
    }
    *lock(&group.process.scratch) = scratch;
    Ok(stats)
}
