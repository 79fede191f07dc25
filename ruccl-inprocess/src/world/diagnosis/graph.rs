//! Who waits for whom.

use super::{OpenCall, Snapshot, Status};

/// The nodes are the ranks and then the calls. A rank points to the calls that it waits in, and a
/// call to the ranks that it lacks, so a collective of many ranks adds few edges.
pub(super) struct Graph<'a> {
    snapshot: &'a Snapshot,
    forward: Vec<Vec<usize>>,
    backward: Vec<Vec<usize>>,
}

/// Ranks that all wait for each other, directly or not, and for nobody else.
pub(super) struct Knot {
    pub(super) ranks: Vec<usize>,
    pub(super) calls: Vec<usize>,
    /// One cycle within it, with its lowest rank at both ends.
    pub(super) cycle: Vec<usize>,
}

impl<'a> Graph<'a> {
    /// Ranks that are gone are left out.
    pub(super) fn new(snapshot: &'a Snapshot) -> Self {
        let nodes = snapshot.ranks.len() + snapshot.calls.len();
        let (mut forward, mut backward) = (vec![Vec::new(); nodes], vec![Vec::new(); nodes]);
        let is_there = |&&rank: &&usize| snapshot.fate(rank).is_none();
        let calls = || (snapshot.ranks.len()..).zip(&snapshot.calls);
        // A rank that joins a thread waits for what that thread does, so joins count only if it is
        // in nothing else.
        for (node, call) in
            calls().filter(|it| !it.1.is_join()).chain(calls().filter(|it| it.1.is_join()))
        {
            let counts = |&&rank: &&usize| !call.is_join() || forward[rank].is_empty();
            let waits = Vec::from_iter(
                call.waiters.iter().filter(is_there).filter(counts).map(|&rank| (rank, node)),
            );
            let lacks = call.absent.iter().filter(is_there).map(|&rank| (node, rank));
            let alternatives =
                call.alternatives.iter().map(|other| (node, snapshot.ranks.len() + other));
            for (from, to) in waits.into_iter().chain(lacks).chain(alternatives) {
                forward[from].push(to);
                backward[to].push(from);
            }
        }
        Self { snapshot, forward, backward }
    }

    /// The calls from which nothing that is still moving can be reached.
    pub(super) fn stuck_calls(&self) -> Vec<usize> {
        let Snapshot { ranks, calls, .. } = self.snapshot;
        let is_running = |&rank: &usize| ranks[rank] == Status::Running;
        let is_moving =
            |&call: &usize| calls[call].has_stragglers || calls[call].absent.iter().any(is_running);
        let moving = (0..calls.len()).filter(is_moving).map(|call| ranks.len() + call);
        let may_end = reach(&self.backward, moving);
        (0..calls.len()).filter(|call| !may_end[ranks.len() + call]).collect()
    }

    /// The calls that `call` leads to.
    pub(super) fn calls_behind(&self, call: usize) -> Vec<usize> {
        let first_call = self.snapshot.ranks.len();
        let reached = reach(&self.forward, [first_call + call]);
        (0..self.snapshot.calls.len()).filter(|call| reached[first_call + call]).collect()
    }

    /// The knot that the stuck `call` leads to.
    pub(super) fn knot(&self, call: usize) -> Knot {
        let first_call = self.snapshot.ranks.len();
        let mut node = first_call + call;
        let members = loop {
            let (ahead, behind) = (reach(&self.forward, [node]), reach(&self.backward, [node]));
            match (0..ahead.len()).find(|&other| ahead[other] && !behind[other]) {
                Some(further) => node = further,
                None => break ahead,
            }
        };
        let ranks: Vec<usize> = (0..first_call).filter(|&rank| members[rank]).collect();
        let calls = (first_call..members.len()).filter(|&node| members[node]);
        let cycle = ranks.first().and_then(|&rank| self.cycle_from(rank)).unwrap_or_default();
        Knot { ranks, calls: calls.map(|node| node - first_call).collect(), cycle }
    }

    /// Follows the lowest awaited rank until the path comes round.
    fn cycle_from(&self, mut rank: usize) -> Option<Vec<usize>> {
        let (Snapshot { ranks, calls, .. }, mut path) = (self.snapshot, Vec::new());
        let mut is_on_path = vec![false; ranks.len()];
        while !std::mem::replace(&mut is_on_path[rank], true) {
            path.push(rank);
            let calls = self.forward[rank].iter().map(|node| &calls[node - ranks.len()]);
            let awaited = calls.flat_map(OpenCall::awaited);
            rank = awaited.filter(|&it| self.snapshot.fate(it).is_none()).min()?;
        }
        let mut cycle: Vec<usize> = path.into_iter().skip_while(|&step| step != rank).collect();
        let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
        cycle.rotate_left(lowest);
        cycle.push(cycle[0]);
        Some(cycle)
    }
}

/// For each node, whether it is one of `starts` or `edges` lead to it from there.
fn reach(edges: &[Vec<usize>], starts: impl IntoIterator<Item = usize>) -> Vec<bool> {
    let (mut reached, mut unvisited) = (vec![false; edges.len()], Vec::from_iter(starts));
    while let Some(node) = unvisited.pop() {
        if !std::mem::replace(&mut reached[node], true) {
            unvisited.extend(&edges[node]);
        }
    }
    reached
}
