//! The topologies that have a name, such as `ring:8`.

use std::str::FromStr;
use std::sync::Arc;

use super::{Link, NETWORK_LATENCY, Topology, TopologyError, invalid};

const SHAPES: &str = "ring:N, line:N, star:N, full:N, torus:AxB, dgx1, cluster:NODESxRANKS";

/// What a rank of a cluster can send, and receive, inside its node. Its network card has 1.
const NODE_BANDWIDTH: u32 = 12;

impl FromStr for Topology {
    type Err = TopologyError;

    fn from_str(text: &str) -> Result<Self, TopologyError> {
        let unknown = || invalid(format!("unknown topology {text:?}; choose from {SHAPES}"));
        let (shape, sizes) = match text.split_once(':') {
            Some((shape, sizes)) => (shape, sizes.split('x').map(str::parse).collect()),
            None => (text, Ok(Vec::<usize>::new())),
        };
        match (shape, &sizes.map_err(|_| unknown())?[..]) {
            ("ring", &[n]) => both_ways(text, n, (0..n).map(|rank| (rank, (rank + 1) % n, 1))),
            ("line", &[n]) => both_ways(text, n, (1..n).map(|rank| (rank - 1, rank, 1))),
            ("star", &[n]) => both_ways(text, n, (1..n).map(|rank| (0, rank, 1))),
            ("full", &[n]) => both_ways(text, n, pairs(n).map(|(a, b)| (a, b, 1))),
            ("torus", &[rows, columns]) => torus(text, rows, columns),
            ("dgx1", []) => dgx1(text),
            ("cluster", &[nodes, size]) => cluster(text, nodes, size),
            _ => Err(unknown()),
        }
    }
}

fn pairs(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).flat_map(move |from| (0..ranks).map(move |to| (from, to)))
}

/// Joins each `(rank, rank, bandwidth)` in both directions, unless the ranks are the same.
fn both_ways(
    name: &str,
    ranks: usize,
    links: impl Iterator<Item = (usize, usize, u32)>,
) -> Result<Topology, TopologyError> {
    let mut topology = Topology::new(name, ranks)?;
    for (a, b, bandwidth) in links.filter(|(a, b, _)| a != b) {
        topology.add_link(Link::new(a, b, bandwidth))?;
        topology.add_link(Link::new(b, a, bandwidth))?;
    }
    Ok(topology)
}

fn torus(name: &str, rows: usize, columns: usize) -> Result<Topology, TopologyError> {
    let ranks = rows.saturating_mul(columns);
    let links = (0..ranks).flat_map(|rank| {
        let beside = rank / columns * columns + (rank + 1) % columns;
        [(rank, beside, 1), (rank, (rank + columns) % ranks, 1)]
    });
    both_ways(name, ranks, links)
}

/// The hybrid cube mesh is two rings through all eight GPUs, one of them of doubled links.
fn dgx1(name: &str) -> Result<Topology, TopologyError> {
    let rings = [([0, 1, 3, 2, 6, 7, 5, 4], 2), ([0, 2, 1, 5, 6, 4, 7, 3], 1)];
    let links = rings.into_iter().flat_map(|(ring, bandwidth)| {
        (0..8).map(move |place| (ring[place], ring[(place + 1) % 8], bandwidth))
    });
    both_ways(name, 8, links)
}

fn cluster(name: &str, nodes: usize, size: usize) -> Result<Topology, TopologyError> {
    let ranks = nodes.saturating_mul(size);
    let mut topology = Topology::new(name, ranks)?;
    topology.set_ranks_per_node(size)?;
    for (from, to) in pairs(ranks).filter(|(from, to)| from != to) {
        topology.add_link(if from / size == to / size {
            Link::new(from, to, NODE_BANDWIDTH)
        } else {
            Link::new(from, to, 1).with_latency(NETWORK_LATENCY)
        })?;
    }
    for node in 0..nodes {
        let members = node * size..(node + 1) * size;
        let inside: Arc<[usize]> = members.clone().collect();
        let outside: Arc<[usize]> = (0..members.start).chain(members.end..ranks).collect();
        for rank in members {
            topology.add_port(rank, "node port", &inside, NODE_BANDWIDTH)?;
            topology.add_port(rank, "network card", &outside, 1)?;
        }
    }
    Ok(topology)
}
