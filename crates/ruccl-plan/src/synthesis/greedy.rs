//! Routing without looking ahead: in each round, every rank takes the best chunks that its
//! neighbours can send it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter;
use std::time::Instant;

use fastrand::Rng;
use fixedbitset::FixedBitSet;

use super::problem::{Network, Problem, Routing};
use crate::lockstep::Hop;

/// Routes `chunks` chunks a parcel in steps of at most the given rounds. Gives up when the steps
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
    /// By rank, the chunks that it had when the step began.
    holds: Vec<FixedBitSet>,
    /// By rank, the chunks that it has not been sent, less those found to be of no use to it.
    wants: Vec<FixedBitSet>,
    /// By chunk and rank, the bandwidth into that rank from those that have or are getting it.
    supply: Vec<u16>,
    /// By chunk, the ranks that have it or are getting it.
    copies: Vec<usize>,
    /// By chunk and receiver, the hops from the nearest copy. Empty if every rank is a receiver.
    nearest: Vec<Vec<usize>>,
    undelivered: usize,
}

impl<'a> State<'a> {
    fn new(problem: &'a Problem, chunks: usize, seed: u64) -> Self {
        let (ranks, total) = (problem.network.ranks(), problem.parcels.len() * chunks);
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
            nearest: Vec::new(),
            undelivered: 0,
        };
        for chunk in 0..total {
            let parcel = &problem.parcels[chunk / chunks];
            let has_bystanders = parcel.from.len() + parcel.to.len() < ranks;
            state.nearest.push(vec![usize::MAX; if has_bystanders { parcel.to.len() } else { 0 }]);
            state.undelivered += parcel.to.len();
            for &rank in &parcel.from {
                state.holds[rank].insert(chunk);
                state.promise(chunk, rank);
            }
        }
        state
    }

    fn receivers(&self, chunk: usize) -> &'a [usize] {
        &self.problem.parcels[chunk / self.chunks].to
    }

    /// Notes that `rank` will have `chunk`.
    fn promise(&mut self, chunk: usize, rank: usize) {
        let (network, receivers) = (&self.problem.network, self.receivers(chunk));
        self.wants[rank].remove(chunk);
        self.copies[chunk] += 1;
        self.undelivered -= usize::from(receivers.binary_search(&rank).is_ok());
        for (nearest, &receiver) in self.nearest[chunk].iter_mut().zip(receivers) {
            *nearest = network.distance(rank, receiver).min(*nearest);
        }
        if receivers.len() > 1 {
            for link in network.outgoing[rank].iter().map(|&link| &network.links[link]) {
                let supply = &mut self.supply[chunk * network.ranks() + link.to];
                *supply = supply.saturating_add(link.bandwidth.try_into().unwrap_or(u16::MAX));
            }
        }
    }

    /// The hops that `chunk` has to go on from `rank`, if sending it there is a step forward.
    fn onward_hops(&self, chunk: usize, rank: usize) -> Option<usize> {
        if self.nearest[chunk].is_empty() {
            return Some(0);
        }
        let hops = self.receivers(chunk).iter().map(|&to| self.problem.network.distance(rank, to));
        hops.zip(&self.nearest[chunk]).filter(|(hops, nearest)| hops < nearest).map(|it| it.0).max()
    }

    fn run_round(&mut self, step: &mut Vec<Hop>, deadline: Instant) -> Option<()> {
        let network = &self.problem.network;
        let mut room = Room::new(network);
        let mut ranks: Vec<usize> = (0..network.ranks()).collect();
        self.rng.shuffle(&mut ranks);
        for to in ranks {
            if Instant::now() >= deadline {
                return None;
            }
            let mut open: Vec<usize> =
                network.incoming[to].iter().copied().filter(|&link| room.is_open(link)).collect();
            self.rng.shuffle(&mut open);
            open.sort_by_key(|&link| Reverse(network.links[link].bandwidth));
            let wishes = self.wishes(to, &open);
            let matching =
                Matching { room: &mut room, holds: &self.holds, open, picks: Vec::new() };
            for Pick { chunk, link, .. } in matching.grant(wishes) {
                step.push(Hop { address: chunk, from: network.links[link].from, to });
                self.promise(chunk, to);
            }
        }
        Some(())
    }

    /// The useful chunks at the far ends of `links`: first those with the longest way to go, then
    /// those that `rank` has the fewest other ways to get, then the rarest.
    fn wishes(&mut self, rank: usize, links: &[usize]) -> impl Iterator<Item = usize> + use<> {
        let network = &self.problem.network;
        let mut offered = FixedBitSet::new();
        links.iter().for_each(|&link| offered.union_with(&self.holds[network.links[link].from]));
        offered.intersect_with(&self.wants[rank]);
        let mut wishes = Vec::new();
        for chunk in offered.ones() {
            let Some(hops) = self.onward_hops(chunk, rank) else {
                self.wants[rank].remove(chunk);
                continue;
            };
            let scarcity = match self.receivers(chunk) {
                [_] => (0, 0),
                _ => (self.supply[chunk * network.ranks() + rank], self.copies[chunk] as u16),
            };
            wishes.push((hops as u16, Reverse(scarcity), self.rng.u16(..), chunk as u32));
        }
        // Only the first few are usually granted, so they are not all sorted.
        let mut wishes = BinaryHeap::from(wishes);
        iter::from_fn(move || wishes.pop().map(|(.., chunk)| chunk as usize))
    }
}

/// What each link and switch can still carry in this round.
struct Room<'a> {
    network: &'a Network,
    links: Vec<u32>,
    switches: Vec<u32>,
}

impl<'a> Room<'a> {
    fn new(network: &'a Network) -> Self {
        let links = network.links.iter().map(|link| link.bandwidth).collect();
        let switches = network.topology.switches().iter().map(|it| it.bandwidth()).collect();
        Self { network, links, switches }
    }

    fn is_open(&self, link: usize) -> bool {
        self.links[link] > 0 && self.network.switches[link].iter().all(|&it| self.switches[it] > 0)
    }

    /// Takes one chunk's worth, and says whether that filled a switch.
    fn take(&mut self, link: usize) -> bool {
        self.links[link] -= 1;
        let switches = &self.network.switches[link];
        switches.iter().for_each(|&switch| self.switches[switch] -= 1);
        switches.iter().any(|&switch| self.switches[switch] == 0)
    }
}

/// Chunks matched to the links into one rank, by augmenting paths.
struct Matching<'a, 'n> {
    room: &'a mut Room<'n>,
    holds: &'a [FixedBitSet],
    open: Vec<usize>,
    picks: Vec<Pick>,
}

struct Pick {
    chunk: usize,
    link: usize,
    /// Whether moving its chunk to another link is being tried, or has failed.
    is_stuck: bool,
}

impl Matching<'_, '_> {
    fn grant(mut self, wishes: impl Iterator<Item = usize>) -> Vec<Pick> {
        for chunk in wishes {
            if self.open.is_empty() {
                break;
            }
            if let Some(link) = self.find_link(chunk) {
                self.picks.push(Pick { chunk, link, is_stuck: false });
            }
        }
        self.picks
    }

    /// Claims a link that can bring `chunk`: an open one, or that of a pick that can move.
    fn find_link(&mut self, chunk: usize) -> Option<usize> {
        let (holds, network) = (self.holds, self.room.network);
        let has_chunk = |link: usize| holds[network.links[link].from].contains(chunk);
        if let Some(place) = self.open.iter().position(|&link| has_chunk(link)) {
            let link = self.open[place];
            if self.room.take(link) {
                self.open.retain(|&link| self.room.is_open(link));
            } else if !self.room.is_open(link) {
                self.open.remove(place);
            }
            return Some(link);
        }
        for index in 0..self.picks.len() {
            let Pick { chunk: other, link, is_stuck } = self.picks[index];
            if !is_stuck && has_chunk(link) {
                self.picks[index].is_stuck = true;
                if let Some(instead) = self.find_link(other) {
                    self.picks[index] = Pick { chunk: other, link: instead, is_stuck: false };
                    return Some(link);
                }
            }
        }
        None
    }
}
