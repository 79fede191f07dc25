//! Greedy routing: in each round, every rank takes the most useful chunks that its neighbours can
//! send.

mod matching;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter;
use std::ops::Range;
use std::time::Instant;

use fastrand::Rng;
use fixedbitset::FixedBitSet;
use matching::Capacity;

use super::problem::{Problem, Routing};
use crate::lockstep::Hop;

/// Routes `chunks` chunks a demand in steps of at most the given rounds. Gives up when the steps
/// or the time run out.
pub(super) fn route(
    problem: &Problem,
    chunks: usize,
    rounds: impl IntoIterator<Item = usize>,
    seed: u64,
    deadline: Instant,
) -> Option<Routing> {
    let mut state = State::new(problem, chunks, seed);
    let mut steps = Vec::new();
    for rounds in rounds {
        let mut step = Vec::new();
        for _ in 0..rounds {
            let sent = step.len();
            state.run_round(&mut step, deadline)?;
            if step.len() == sent {
                break;
            }
        }
        step.iter().for_each(|hop| state.holds[hop.to].insert(hop.address));
        steps.push(step);
        if state.undelivered == 0 {
            return Some(problem.routing(chunks, steps));
        }
    }
    None
}

struct State<'a> {
    problem: &'a Problem,
    chunks: usize,
    rng: Rng,
    capacity: Capacity<'a>,
    /// By rank, the chunks that it had when the step began.
    holds: Vec<FixedBitSet>,
    /// By rank, the chunks that it has not been sent, less those found to be of no use to it.
    wants: Vec<FixedBitSet>,
    /// By chunk and rank, the bandwidth into that rank from those that have or are getting it.
    supply: Vec<u16>,
    /// By chunk, the ranks that have it or are getting it.
    copies: Vec<u16>,
    /// For each chunk in turn, its receivers, each with the hops from the nearest copy. A chunk
    /// that every rank needs lists none.
    goals: Vec<(u16, u16)>,
    /// Where each chunk's goals start, and where the last end.
    goal_starts: Vec<usize>,
    undelivered: usize,
}

impl<'a> State<'a> {
    fn new(problem: &'a Problem, chunks: usize, seed: u64) -> Self {
        let (ranks, total) = (problem.network.ranks(), problem.demands.len() * chunks);
        let mut everything = FixedBitSet::with_capacity(total);
        everything.insert_range(..);
        let mut state = Self {
            problem,
            chunks,
            rng: Rng::with_seed(seed),
            holds: vec![FixedBitSet::with_capacity(total); ranks],
            wants: vec![everything; ranks],
            supply: vec![0; total * ranks],
            copies: vec![0; total],
            goals: Vec::new(),
            goal_starts: vec![0],
            capacity: Capacity::new(&problem.network),
            undelivered: 0,
        };
        for chunk in 0..total {
            let demand = &problem.demands[chunk / chunks];
            if demand.from.len() + demand.to.len() < ranks {
                state.goals.extend(demand.to.iter().map(|&rank| (rank as u16, u16::MAX)));
            }
            state.goal_starts.push(state.goals.len());
            state.undelivered += demand.to.len();
            for &rank in &demand.from {
                state.holds[rank].insert(chunk);
                state.promise(chunk, rank);
            }
        }
        state
    }

    fn goals_of(&self, chunk: usize) -> Range<usize> {
        self.goal_starts[chunk]..self.goal_starts[chunk + 1]
    }

    /// Notes that `rank` will have `chunk`.
    fn promise(&mut self, chunk: usize, rank: usize) {
        let (network, goals) = (&self.problem.network, self.goals_of(chunk));
        let receivers = &self.problem.demands[chunk / self.chunks].to;
        self.wants[rank].remove(chunk);
        self.copies[chunk] += 1;
        self.undelivered -= usize::from(receivers.binary_search(&rank).is_ok());
        if goals.len() != 1 {
            for link in network.outgoing[rank].iter().map(|&link| &network.links[link]) {
                let supply = &mut self.supply[chunk * network.ranks() + link.to];
                *supply = supply.saturating_add(link.bandwidth.try_into().unwrap_or(u16::MAX));
            }
        }
        for (receiver, nearest) in &mut self.goals[goals] {
            *nearest = (network.distance(rank, (*receiver).into()) as u16).min(*nearest);
        }
    }

    /// The hops that `chunk` has to go on from `rank`, if sending it there is a step forward.
    fn onward_hops(&self, chunk: usize, rank: usize) -> Option<u16> {
        let gain = |&(receiver, nearest): &(u16, u16)| {
            Some(self.problem.network.distance(rank, receiver.into()) as u16)
                .filter(|&it| it < nearest)
        };
        match &self.goals[self.goals_of(chunk)] {
            [] => Some(0),
            goals => goals.iter().filter_map(gain).max(),
        }
    }

    fn run_round(&mut self, step: &mut Vec<Hop>, deadline: Instant) -> Option<()> {
        let network = &self.problem.network;
        let mut ranks: Vec<usize> = (0..network.ranks()).collect();
        ranks.retain(|&rank| !self.wants[rank].is_clear());
        self.rng.shuffle(&mut ranks);
        self.capacity.refill();
        for to in ranks {
            if Instant::now() >= deadline {
                return None;
            }
            let mut open = network.incoming[to].clone();
            open.retain(|&link| self.capacity.is_open(link));
            self.rng.shuffle(&mut open);
            open.sort_by_key(|&link| Reverse(network.links[link].bandwidth));
            let wanted = self.wanted(to, &open);
            for (chunk, link) in matching::assign(wanted, open, &self.holds, &mut self.capacity) {
                step.push(Hop { address: chunk, from: network.links[link].from, to });
                self.promise(chunk, to);
            }
        }
        Some(())
    }

    /// The useful chunks at the far ends of `links`: first those with the longest way to go, then
    /// those that `rank` has the fewest other ways to get, then the rarest.
    fn wanted(&mut self, rank: usize, links: &[usize]) -> impl Iterator<Item = usize> + use<> {
        let network = &self.problem.network;
        let mut offered = FixedBitSet::new();
        links.iter().for_each(|&link| offered.union_with(&self.holds[network.links[link].from]));
        offered.intersect_with(&self.wants[rank]);
        let mut wanted = Vec::new();
        for chunk in offered.ones() {
            let Some(hops) = self.onward_hops(chunk, rank) else {
                self.wants[rank].remove(chunk);
                continue;
            };
            let scarcity = match self.goals_of(chunk).len() {
                1 => (0, 0),
                _ => (self.supply[chunk * network.ranks() + rank], self.copies[chunk]),
            };
            wanted.push((hops, Reverse(scarcity), self.rng.u16(..), chunk as u32));
        }
        // Only the first few are usually assigned, so they are not all sorted.
        let mut wanted = BinaryHeap::from(wanted);
        iter::from_fn(move || wanted.pop().map(|(.., chunk)| chunk as usize))
    }
}
