//! Who waits for whom.

use std::collections::{BTreeMap, BTreeSet};

type Edges = BTreeMap<usize, Vec<usize>>;

#[derive(Default)]
pub(super) struct WaitGraph {
    awaits: Edges,
    awaited_by: Edges,
}

impl WaitGraph {
    /// Each edge is a rank, and one that it waits for.
    pub(super) fn new(edges: impl Iterator<Item = (usize, usize)>) -> Self {
        let mut graph = Self::default();
        for (from, to) in edges {
            graph.awaits.entry(from).or_default().push(to);
            graph.awaited_by.entry(to).or_default().push(from);
        }
        graph
    }

    /// Ranks that all wait for each other, directly or not, and for nobody else.
    pub(super) fn knot(&self) -> Option<BTreeSet<usize>> {
        let mut rank = *self.awaits.keys().next()?;
        loop {
            let ahead = reach(&self.awaits, rank);
            match ahead.difference(&reach(&self.awaited_by, rank)).next() {
                Some(&further) => rank = further,
                None => return Some(ahead),
            }
        }
    }

    /// Follows the lowest awaited rank until the path comes round, and returns the round, with its
    /// lowest rank at both ends.
    pub(super) fn cycle_from(&self, mut rank: usize) -> Option<Vec<usize>> {
        let mut path = Vec::new();
        while !path.contains(&rank) {
            path.push(rank);
            rank = *self.awaits.get(&rank)?.iter().min()?;
        }
        let mut cycle: Vec<usize> = path.into_iter().skip_while(|&step| step != rank).collect();
        let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
        cycle.rotate_left(lowest);
        cycle.push(cycle[0]);
        Some(cycle)
    }
}

/// `start`, and every rank that `edges` lead to from there.
fn reach(edges: &Edges, start: usize) -> BTreeSet<usize> {
    let (mut reached, mut unvisited) = (BTreeSet::from([start]), vec![start]);
    while let Some(rank) = unvisited.pop() {
        let next = edges.get(&rank).into_iter().flatten();
        unvisited.extend(next.filter(|&&next| reached.insert(next)));
    }
    reached
}
