//! Counts the chunk reads and writes of each built-in plan, so that an oversized plan can be
//! refused before it is built. Only ruccl should use this module; it may change in any release.
//!
//! Each function is named after its algorithm, and takes 1 to
//! [`MAX_RANKS`](crate::limits::MAX_RANKS) ranks. It returns 0 if the algorithm does not support
//! the collective.

#![allow(missing_docs)]

use ruccl_core::Collective;

/// A copy reads one chunk and writes one.
const COPY: usize = 2;
/// An addition reads two chunks and writes one.
const ADD: usize = 3;

/// Summing one chunk over `ranks` ranks, two terms at a time. A single rank copies its own.
fn sum(ranks: usize) -> usize {
    if ranks == 1 { COPY } else { ADD * (ranks - 1) }
}

pub fn direct(collective: Collective, n: usize) -> usize {
    direct_in_shards(collective, n, n)
}

pub(super) fn direct_in_shards(collective: Collective, n: usize, shards: usize) -> usize {
    match collective {
        Collective::Broadcast { .. } | Collective::Reduce { .. } => n + 1,
        Collective::AllReduce => shards * 2 * n,
        Collective::Gather { .. } | Collective::Scatter { .. } => n * COPY,
        Collective::AllGather | Collective::ReduceScatter => n * (n + 1),
        Collective::AllToAll => n * n * COPY,
        Collective::Scan => n * (n + 1) / 2 + n,
        _ => 0,
    }
}

pub fn ring(collective: Collective, n: usize) -> usize {
    match collective {
        Collective::Broadcast { .. } => n * COPY,
        Collective::Reduce { .. } => sum(n),
        Collective::AllReduce => n * (sum(n) + (n - 1) * COPY),
        Collective::Gather { .. } | Collective::Scatter { .. } => (n * (n - 1) / 2 + 1) * COPY,
        Collective::AllGather => n * n * COPY,
        Collective::ReduceScatter => n * sum(n),
        Collective::AllToAll => (n * n).saturating_mul(n + 1),
        _ => 0,
    }
}

pub fn hierarchical(collective: Collective, nodes: usize, size: usize) -> usize {
    let n = nodes * size;
    match collective {
        Collective::Broadcast { .. } => n * COPY,
        Collective::Reduce { .. } => nodes * sum(size) + sum(nodes),
        Collective::AllReduce => {
            n * (nodes * (sum(size) + (size - 1) * COPY) + (nodes - 1) * (ADD + COPY))
        }
        Collective::Gather { .. } | Collective::Scatter { .. } => 2 * n * COPY,
        Collective::AllGather => n * n * COPY,
        Collective::ReduceScatter => n * (nodes * sum(size) + sum(nodes)),
        Collective::AllToAll => n * (2 * n - size) * COPY,
        _ => 0,
    }
}

pub fn binomial_tree(collective: Collective, n: usize) -> usize {
    match collective {
        Collective::Broadcast { .. } => n * COPY,
        Collective::Reduce { .. } => sum(n),
        Collective::AllReduce => sum(n) + (n - 1) * COPY,
        _ => 0,
    }
}

pub fn halving_doubling(collective: Collective, n: usize) -> usize {
    let paired = 1 << n.ilog2();
    match collective {
        Collective::AllReduce => ring(collective, paired) + (n - paired) * paired * (ADD + COPY),
        Collective::AllGather | Collective::ReduceScatter if paired == n => ring(collective, n),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithms;

    #[test]
    fn the_counts_are_those_of_the_plans() {
        for (nodes, size) in (1..=4).flat_map(|nodes| (1..=4).map(move |size| (nodes, size))) {
            let n = nodes * size;
            for op in Collective::ALL.iter().map(|it| it.with_root(n - 1)) {
                for (plan, count) in [
                    (algorithms::direct(op, n), direct(op, n)),
                    (algorithms::direct_in_shards(op, n, 1), direct_in_shards(op, n, 1)),
                    (algorithms::ring(op, n), ring(op, n)),
                    (algorithms::hierarchical(op, nodes, size), hierarchical(op, nodes, size)),
                    (algorithms::binomial_tree(op, n), binomial_tree(op, n)),
                    (algorithms::halving_doubling(op, n), halving_doubling(op, n)),
                ] {
                    let built = plan.as_ref().map_or(0, |plan| plan.schedule().accesses());
                    assert_eq!(count, built, "{:?}", plan.map(|plan| plan.spec().clone()));
                }
            }
        }
    }
}
