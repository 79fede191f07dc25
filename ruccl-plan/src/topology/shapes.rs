//! The topologies that have a name, such as `ring:8`.

use std::str::FromStr;
use std::sync::Arc;

use ruccl_core::MAX_COROUTINE_RANKS;

use super::{Link, NETWORK_LATENCY, Side, Topology, TopologyError, invalid};
use crate::limits::MAX_RANKS;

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
            ("cluster", &[nodes, size]) => {
                cluster(Topology::new(text, nodes.saturating_mul(size))?, size)
            }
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

impl Topology {
    /// The topology `cluster:NODESxRANKS`, which may here have as many ranks as a world of coroutines.
    ///
    /// Beyond [`MAX_RANKS`] it serves the cost model, and its links cannot be changed.
    ///
    /// ```
    /// use ruccl_plan::Topology;
    ///
    /// assert_eq!(Topology::cluster(4, 8)?, "cluster:4x8".parse()?);
    /// assert_eq!(Topology::cluster(2048, 8)?.link(0, 16_383).unwrap().bandwidth, 1);
    /// # Ok::<(), ruccl_plan::TopologyError>(())
    /// ```
    pub fn cluster(nodes: usize, ranks_per_node: usize) -> Result<Self, TopologyError> {
        let name = format!("cluster:{nodes}x{ranks_per_node}");
        let empty = match nodes.saturating_mul(ranks_per_node) {
            ranks @ 1..=MAX_RANKS => Self::new(name, ranks)?,
            ranks @ 1..=MAX_COROUTINE_RANKS => {
                Self { cluster: Some(ranks_per_node), ..Self::without_pairs(name, ranks) }
            }
            _ => {
                let problem = format!("{name} does not have 1 to {MAX_COROUTINE_RANKS} ranks");
                return Err(invalid(problem));
            }
        };
        cluster(empty, ranks_per_node)
    }
}

pub(super) fn cluster_link(from: usize, to: usize, size: usize) -> Option<Link> {
    (from != to).then(|| match from / size == to / size {
        true => Link::new(from, to, NODE_BANDWIDTH),
        false => Link::new(from, to, 1).with_latency(NETWORK_LATENCY),
    })
}

/// Makes `topology`, which is empty, a cluster with nodes of `size`.
fn cluster(mut topology: Topology, size: usize) -> Result<Topology, TopologyError> {
    let ranks = topology.ranks;
    topology.set_ranks_per_node(size)?;
    if topology.cluster.is_none() {
        let mut links = pairs(ranks).filter_map(|(from, to)| cluster_link(from, to, size));
        links.try_for_each(|link| topology.add_link(link))?;
    }
    for node in 0..ranks / size {
        let members = node * size..(node + 1) * size;
        let inside: Arc<[usize]> = members.clone().collect();
        let outside = Side::outside(members.clone(), ranks);
        for rank in members {
            topology.add_port(rank, "node port", &inside, NODE_BANDWIDTH)?;
            topology.add_port(rank, "network card", outside.clone(), 1)?;
        }
    }
    Ok(topology)
}
