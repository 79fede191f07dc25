//! Passing chunks along a chain of ranks. The ring and hierarchical algorithms build on this.

use crate::{Chunks, PlanBuilder};

/// The `len` positions of a ring, starting with the one after `last` and ending with it.
pub(super) fn ending_at(last: usize, len: usize) -> impl Iterator<Item = usize> + Clone {
    (1..=len).map(move |hops| (last + hops) % len)
}

/// The other positions of a ring of `len`, in the order in which they follow `first`.
pub(super) fn after(first: usize, len: usize) -> impl Iterator<Item = usize> + Clone {
    ending_at(first, len).take(len - 1)
}

/// Copies `data` to each of `stops` in turn, each from the one before.
#[track_caller]
pub(super) fn forward(
    plan: &mut PlanBuilder,
    mut data: Chunks,
    stops: impl Iterator<Item = Chunks>,
) {
    for stop in stops {
        data = plan.copy(data, stop);
    }
}

/// Passes a running total along `ranks`. Each adds its `own` chunks and keeps the total at
/// `partial`, where the last one ends with the whole.
#[track_caller]
pub(super) fn accumulate(
    plan: &mut PlanBuilder,
    mut ranks: impl Iterator<Item = usize>,
    own: impl Fn(usize) -> Chunks,
    partial: impl Fn(usize) -> Chunks,
) {
    let Some(first) = ranks.next() else { return };
    let mut total = own(first);
    for rank in ranks {
        plan.transfer(rank, [total, own(rank)], [partial(rank)]);
        total = partial(rank);
    }
    if total != partial(total.rank()) {
        plan.copy(total, partial(first));
    }
}
