//! The problem that the search solves: copying data over a network to the ranks that need it. It
//! involves no sums.

use std::collections::VecDeque;

use crate::lockstep::{Hop, Sends, Size, least_rounds};
use crate::{Link, Topology};

/// The distance between ranks that no path joins.
pub(super) const UNREACHABLE: usize = u16::MAX as usize;

/// Data that some ranks have and others need. Both lists are sorted, and share no rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Demand {
    pub(super) from: Vec<usize>,
    pub(super) to: Vec<usize>,
}

/// A topology with its links numbered and its distances known.
pub(super) struct Network {
    pub(super) topology: Topology,
    pub(super) links: Vec<Link>,
    /// For each link, the switches that limit it.
    pub(super) switches: Vec<Vec<usize>>,
    pub(super) incoming: Vec<Vec<usize>>,
    pub(super) outgoing: Vec<Vec<usize>>,
    distances: Vec<Vec<u16>>,
}

impl Network {
    pub(super) fn new(topology: Topology) -> Self {
        let links: Vec<Link> = topology.links().collect();
        let switches =
            links.iter().map(|it| topology.switches_on(it.from, it.to).collect()).collect();
        let mut incoming = vec![Vec::new(); topology.ranks()];
        let mut outgoing = incoming.clone();
        for (index, link) in links.iter().enumerate() {
            incoming[link.to].push(index);
            outgoing[link.from].push(index);
        }
        let mut network =
            Self { topology, links, switches, incoming, outgoing, distances: Vec::new() };
        network.distances = (0..network.ranks()).map(|from| network.distances_from(from)).collect();
        network
    }

    fn distances_from(&self, from: usize) -> Vec<u16> {
        let mut distances = vec![u16::MAX; self.ranks()];
        distances[from] = 0;
        let (mut queue, mut unseen) = (VecDeque::from([from]), self.ranks() - 1);
        while let Some(rank) = queue.pop_front().filter(|_| unseen > 0) {
            for next in self.outgoing[rank].iter().map(|&link| self.links[link].to) {
                if distances[next] == u16::MAX {
                    distances[next] = distances[rank] + 1;
                    unseen -= 1;
                    queue.push_back(next);
                }
            }
        }
        distances
    }

    pub(super) fn ranks(&self) -> usize {
        self.topology.ranks()
    }

    /// The fewest hops from one rank to another.
    pub(super) fn distance(&self, from: usize, to: usize) -> usize {
        self.distances[from][to].into()
    }

    /// The fewest hops from any rank of one set to any of another.
    pub(super) fn gap(&self, from: &[usize], to: &[usize]) -> usize {
        let distances = from.iter().flat_map(|&a| to.iter().map(move |&b| self.distance(a, b)));
        distances.min().unwrap_or(UNREACHABLE)
    }

    pub(super) fn switch_bandwidth(&self, switch: usize) -> u32 {
        self.topology.switches()[switch].bandwidth()
    }
}

/// With `c` chunks a demand, part `p` of demand `i` is chunk `i * c + p`.
pub(super) struct Problem {
    pub(super) network: Network,
    pub(super) demands: Vec<Demand>,
}

/// A solution to a [`Problem`]. No rank gets a chunk twice, so each chunk travels down a tree.
#[derive(Clone)]
pub(super) struct Routing {
    pub(super) size: Size,
    pub(super) sends: Sends,
}

impl Problem {
    /// The receiver of `demand` that is the most hops from its holders, and those hops.
    pub(super) fn farthest(&self, demand: &Demand) -> (usize, usize) {
        let hops = demand.to.iter().map(|&to| (to, self.network.gap(&demand.from, &[to])));
        hops.max_by_key(|&(_, hops)| hops).unwrap_or_default()
    }

    /// Drops the sends that lead nowhere and the steps left empty, and measures the rest.
    pub(super) fn routing(&self, chunks: usize, mut steps: Vec<Vec<Hop>>) -> Routing {
        let ranks = self.network.ranks();
        let mut passes_on =
            fixedbitset::FixedBitSet::with_capacity(self.demands.len() * chunks * ranks);
        for step in steps.iter_mut().rev() {
            step.retain(|&Hop { address, from, to }| {
                let is_needed = passes_on[address * ranks + to]
                    || self.demands[address / chunks].to.binary_search(&to).is_ok();
                if is_needed {
                    passes_on.insert(address * ranks + from);
                }
                is_needed
            });
        }
        steps.retain(|step| !step.is_empty());
        let sends = Sends { chunks, steps };
        let rounds = least_rounds(&self.network.topology, &sends).expect("searches keep to links");
        Routing { size: Size::new(chunks, rounds.len(), rounds.iter().sum()), sends }
    }
}
