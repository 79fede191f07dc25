//! Routing messages between ranks that have no direct link.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::topology::Traffic;
use crate::{Link, Topology, TopologyError};

/// Spreads each message over all paths with the fewest hops, in proportion to their bandwidth.
pub(super) struct Router<'a> {
    topology: &'a Topology,
    traffic: Traffic<'a>,
    /// Found on first use, since many plans never leave the links.
    neighbours: Option<Neighbours>,
    /// For each receiver that has needed it, how far every rank is from it.
    distances: BTreeMap<usize, Vec<Option<Distance>>>,
    /// The chunks that are on their way, by receiver, hops to go, and present rank. Messages that
    /// meet at a rank go on as one.
    in_transit: BTreeMap<(usize, usize, usize), f64>,
}

struct Neighbours {
    outgoing: Vec<Vec<Link>>,
    incoming: Vec<Vec<Link>>,
}

#[derive(Clone, Copy, Default)]
struct Distance {
    hops: usize,
    /// Of the slowest of the shortest paths, since each carries a part.
    latency: Duration,
}

impl<'a> Router<'a> {
    pub(super) fn new(topology: &'a Topology) -> Self {
        Self {
            topology,
            traffic: Traffic::new(topology),
            neighbours: None,
            distances: BTreeMap::new(),
            in_transit: BTreeMap::new(),
        }
    }

    /// Adds a message to the step, and returns its latency.
    pub(super) fn send(
        &mut self,
        from: usize,
        to: usize,
        chunks: f64,
    ) -> Result<Duration, TopologyError> {
        if from == to {
            return Ok(Duration::ZERO);
        }
        if let Some(link) = self.topology.link(from, to) {
            self.traffic.add(from, to, chunks);
            return Ok(link.latency);
        }
        let neighbours = self.neighbours.get_or_insert_with(|| Neighbours::of(self.topology));
        let distances = self.distances.entry(to).or_insert_with(|| neighbours.distances_to(to));
        let Some(Distance { hops, latency }) = distances[from] else {
            let has_path = |rank: usize| distances[rank].is_some();
            return Err(TopologyError::disconnected(distances.len(), has_path));
        };
        *self.in_transit.entry((to, hops, from)).or_default() += chunks;
        Ok(latency)
    }

    /// The rounds that the busiest link or switch needs, if anything was sent.
    pub(super) fn finish_step(&mut self) -> Option<f64> {
        while let Some(((to, hops, at), chunks)) = self.in_transit.pop_last() {
            if hops == 1 {
                self.traffic.add(at, to, chunks);
                continue;
            }
            let distances = &self.distances[&to];
            let is_nearer = |link: &&Link| distances[link.to].is_some_and(|next| next.hops < hops);
            let onward = self.neighbours.iter().flat_map(|all| &all.outgoing[at]).filter(is_nearer);
            let bandwidth: f64 = onward.clone().map(|link| f64::from(link.bandwidth)).sum();
            for link in onward {
                let part = chunks * f64::from(link.bandwidth) / bandwidth;
                self.traffic.add(at, link.to, part);
                *self.in_transit.entry((to, hops - 1, link.to)).or_default() += part;
            }
        }
        self.traffic.finish_step().map(|bottleneck| bottleneck.rounds())
    }
}

impl Neighbours {
    fn of(topology: &Topology) -> Self {
        let mut outgoing = vec![Vec::new(); topology.ranks()];
        let mut incoming = outgoing.clone();
        for link in topology.links() {
            outgoing[link.from].push(link);
            incoming[link.to].push(link);
        }
        Self { outgoing, incoming }
    }

    fn distances_to(&self, receiver: usize) -> Vec<Option<Distance>> {
        let mut distances = vec![None; self.incoming.len()];
        distances[receiver] = Some(Distance::default());
        let mut queue = VecDeque::from([receiver]);
        while let Some(rank) = queue.pop_front() {
            let Distance { hops, latency } = distances[rank].unwrap_or_default();
            for link in &self.incoming[rank] {
                let sender = distances[link.from].get_or_insert_with(|| {
                    queue.push_back(link.from);
                    Distance { hops: hops + 1, latency: Duration::ZERO }
                });
                if sender.hops == hops + 1 {
                    sender.latency = sender.latency.max(latency + link.latency);
                }
            }
        }
        distances
    }
}
