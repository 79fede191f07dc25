//! The messages by which a record models a collective whose group is too large for a plan.
//!
//! They move as many bytes as the direct algorithm does. A root talks to every member. Where that algorithm
//! has every pair talk, each member here talks to those 1, 2, 4 and so on places further round the group.

use ruccl_core::Collective::{
    AllGather, AllReduce, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use ruccl_core::{Error, ErrorKind, MAX_RANKS, Result};

use super::RecordedCall;

/// The messages that are under way together: sender, receiver and number of elements.
type Step = Vec<(usize, usize, usize)>;

/// The steps of `call` between ranks of the world, when the share of each member has `len(member)`.
pub(super) fn steps(call: &RecordedCall, len: impl Fn(usize) -> usize) -> Result<Vec<Step>> {
    let size = call.group.len();
    let from_root =
        |root| vec![Step::from_iter((0..size).map(|member| (root, member, len(member))))];
    let mut steps = match call.collective {
        Some(Broadcast { root } | Scatter { root }) => from_root(root),
        Some(Reduce { root } | Gather { root }) => reversed(from_root(root)),
        Some(AllGather) => doubling(size, len),
        Some(ReduceScatter) => reversed(doubling(size, len)),
        Some(AllReduce) => {
            let chunk = |member| len(0) / size + usize::from(member < len(0) % size);
            [reversed(doubling(size, chunk)), doubling(size, chunk)].concat()
        }
        _ => {
            let problem = format!(
                "a record cannot model {call} on {size} ranks, but only on up to {MAX_RANKS}"
            );
            return Err(Error::new(ErrorKind::TooLarge, problem));
        }
    };
    for step in &mut steps {
        step.retain(|&(from, to, len)| from != to && len > 0);
        step.iter_mut()
            .for_each(|(from, to, _)| (*from, *to) = (call.group[*from], call.group[*to]));
    }
    Ok(steps)
}

/// An all-gather. A member that has the shares of `distance` members up to itself sends them `distance` on.
fn doubling(size: usize, len: impl Fn(usize) -> usize) -> Vec<Step> {
    // Running totals, twice round the group.
    let mut totals = vec![0];
    (0..2 * size).for_each(|at| totals.push(totals[at] + len(at % size)));
    let step = |distance: usize| {
        let message = |member: usize| {
            let (end, shares) = (size + member + 1, distance.min(size - distance));
            (member, (member + distance) % size, totals[end] - totals[end - shares])
        };
        (0..size).map(message).collect()
    };
    (0..).map(|power| 1 << power).take_while(|&distance| distance < size).map(step).collect()
}

/// The same steps backwards, which folds what they spread.
fn reversed(mut steps: Vec<Step>) -> Vec<Step> {
    steps.reverse();
    steps.iter_mut().flatten().for_each(|(from, to, _)| std::mem::swap(from, to));
    steps
}
