//! Interconnects: which ranks are linked, how fast, and which links share a switch.

mod display;
mod error;
mod shapes;
mod side;
mod traffic;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use display::name_speed;
pub use error::TopologyError;
pub(crate) use error::name_ranks;
use side::Side;
pub(crate) use traffic::Traffic;
#[cfg(feature = "formats")]
pub(crate) use traffic::{Bottleneck, Resource};

use crate::Quoted;
use crate::limits::MAX_RANKS;

/// The latency of a link between nodes, where nothing states it.
pub(crate) const NETWORK_LATENCY: Duration = Duration::from_micros(5);

/// An interconnect, for the [cost model](crate::Cost) and for synthesis.
///
/// A bandwidth is an integer: the number of chunks carried in one *round*. A bandwidth of 1 stands
/// for [`unit_bandwidth`](Self::unit_bandwidth) bytes per second.
///
/// `Display` lists the links and switches. `FromStr` accepts the names below. Their links run both
/// ways, with a bandwidth of 1 and a latency of 1 µs unless the table says otherwise.
///
/// | Text | Links |
/// |---|---|
/// | `ring:N`, `line:N` | each rank to the next, with or without the last to the first |
/// | `star:N` | rank 0 to every other |
/// | `full:N` | every pair |
/// | `torus:AxB` | `A` rows of `B` ranks; each row and each column is a ring |
/// | `dgx1` | the NVLinks of a DGX-1: eight ranks, with bandwidths of 1 and 2 |
/// | `cluster:NODESxRANKS` | every pair, through switches: each rank sends and receives 12 inside its node, and 1 with a latency of 5 µs outside it |
///
/// ```
/// use ruccl_plan::{Link, Topology};
///
/// let mut topology: Topology = "line:4".parse()?;
/// topology.add_link(Link::new(3, 0, 2))?; // a fast way back
/// assert_eq!(topology.links().count(), 7);
/// assert!(topology.link(0, 3).is_none());
/// # Ok::<(), ruccl_plan::TopologyError>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Topology {
    name: String,
    ranks: usize,
    ranks_per_node: Option<usize>,
    unit_bandwidth: f64,
    /// The bandwidth and the nanoseconds of each pair, at `from * ranks + to`.
    pairs: Vec<(u32, u32)>,
    /// For a cluster that has too many pairs to list, the size of its nodes.
    cluster: Option<usize>,
    switches: Vec<Switch>,
    /// Each switch is listed under the ranks of its smaller side, which keeps the lists short.
    switches_by_source: Vec<Vec<usize>>,
    switches_by_destination: Vec<Vec<usize>>,
}

/// A one-way connection between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The sender.
    pub from: usize,
    /// The receiver.
    pub to: usize,
    /// The number of chunks that the link carries per round.
    pub bandwidth: u32,
    /// The time that an empty message takes. It may be at most one second.
    pub latency: Duration,
}

impl Link {
    /// A link with a latency of 1 µs.
    pub fn new(from: usize, to: usize, bandwidth: u32) -> Self {
        Self { from, to, bandwidth, latency: Duration::from_micros(1) }
    }

    /// The same link with another latency.
    #[must_use]
    pub fn with_latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }
}

/// A cap on the total bandwidth of all links from a set of sources to a set of destinations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Switch {
    name: String,
    sources: Side,
    destinations: Side,
    bandwidth: u32,
}

impl Switch {
    /// A switch that carries `bandwidth` chunks per round from `sources` to `destinations`.
    pub fn new(
        name: impl Into<String>,
        sources: impl IntoIterator<Item = usize>,
        destinations: impl IntoIterator<Item = usize>,
        bandwidth: u32,
    ) -> Self {
        let (sources, destinations) =
            (Side::Listed(rank_set(sources).into()), Side::Listed(rank_set(destinations).into()));
        Self { name: name.into(), sources, destinations, bandwidth }
    }

    /// The switch's name, used in errors.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The senders, in order.
    pub fn sources(&self) -> &[usize] {
        self.sources.list()
    }

    /// The receivers, in order.
    pub fn destinations(&self) -> &[usize] {
        self.destinations.list()
    }

    /// The number of chunks that the switch carries per round.
    pub fn bandwidth(&self) -> u32 {
        self.bandwidth
    }
}

/// Sorted, and without repeats.
pub(crate) fn rank_set(ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut ranks: Vec<usize> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl Topology {
    /// The default speed of bandwidth 1, in bytes per second: 25 GB/s.
    pub const DEFAULT_UNIT_BANDWIDTH: f64 = 25e9;

    /// A topology with no links. It may have up to [`MAX_RANKS`] ranks.
    pub fn new(name: impl Into<String>, ranks: usize) -> Result<Self, TopologyError> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(invalid(format!("a topology has 1 to {MAX_RANKS} ranks, not {ranks}")));
        }
        Ok(Self { pairs: vec![(0, 0); ranks * ranks], ..Self::without_pairs(name.into(), ranks) })
    }

    fn without_pairs(name: String, ranks: usize) -> Self {
        Self {
            name,
            ranks,
            ranks_per_node: None,
            unit_bandwidth: Self::DEFAULT_UNIT_BANDWIDTH,
            pairs: Vec::new(),
            cluster: None,
            switches: Vec::new(),
            switches_by_source: vec![Vec::new(); ranks],
            switches_by_destination: vec![Vec::new(); ranks],
        }
    }

    /// Adds a one-way link, replacing any link with the same sender and receiver.
    pub fn add_link(&mut self, link: Link) -> Result<(), TopologyError> {
        let Link { from, to, bandwidth, latency } = link;
        let problem = if from.max(to) >= self.ranks {
            format!("there are {} ranks", self.ranks)
        } else if self.cluster.is_some() {
            format!("a cluster of more than {MAX_RANKS} ranks has fixed links")
        } else if from == to {
            "a link joins two different ranks".to_owned()
        } else if bandwidth == 0 {
            "its bandwidth is 0".to_owned()
        } else if latency > Duration::from_secs(1) {
            format!("its latency of {latency:?} is above a second")
        } else {
            self.pairs[from * self.ranks + to] = (bandwidth, latency.as_nanos() as u32);
            return Ok(());
        };
        Err(invalid(format!("cannot link rank {from} to rank {to}: {problem}")))
    }

    /// Adds a switch. A switch only limits links; it does not create any.
    pub fn add_switch(&mut self, switch: Switch) -> Result<(), TopologyError> {
        let Switch { name, sources, destinations, bandwidth } = &switch;
        let name = Quoted(name);
        let highest = sources.highest().max(destinations.highest());
        if let Some(rank) = highest.filter(|&rank| rank >= self.ranks) {
            let ranks = self.ranks;
            return Err(invalid(format!("switch {name} names rank {rank} of {ranks} ranks")));
        }
        if *bandwidth == 0 {
            return Err(invalid(format!("switch {name} has a bandwidth of 0")));
        }
        let (side, index) = if sources.len() <= destinations.len() {
            (sources, &mut self.switches_by_source)
        } else {
            (destinations, &mut self.switches_by_destination)
        };
        side.list().iter().for_each(|&rank| index[rank].push(self.switches.len()));
        self.switches.push(switch);
        Ok(())
    }

    /// Limits all that `rank` sends to `peers`, and all that it receives from them. `peers` is sorted.
    pub(crate) fn add_port(
        &mut self,
        rank: usize,
        port: &str,
        peers: impl Into<Side>,
        bandwidth: u32,
    ) -> Result<(), TopologyError> {
        let (own, peers) = (Side::Listed(Arc::new([rank])), &peers.into());
        for (direction, sources, destinations) in [("out", &own, peers), ("in", peers, &own)] {
            let name = format!("rank {rank} {port} {direction}");
            let (sources, destinations) = (sources.clone(), destinations.clone());
            self.add_switch(Switch { name, sources, destinations, bandwidth })?;
        }
        Ok(())
    }

    /// Gives every link this latency.
    pub fn set_latency(&mut self, latency: Duration) -> Result<(), TopologyError> {
        (0..self.ranks).try_for_each(|from| {
            let links: Vec<Link> = self.links_from(from).collect();
            links.into_iter().try_for_each(|link| self.add_link(link.with_latency(latency)))
        })
    }

    /// Sets the speed of bandwidth 1, in bytes per second.
    pub fn set_unit_bandwidth(&mut self, bytes_per_second: f64) -> Result<(), TopologyError> {
        if !(bytes_per_second.is_finite() && bytes_per_second >= 1.0) {
            return Err(invalid(format!(
                "a link carries at least 1 byte a second, and a finite number, not {bytes_per_second}"
            )));
        }
        self.unit_bandwidth = bytes_per_second;
        Ok(())
    }

    /// Groups the ranks into nodes of `size` consecutive ranks.
    pub fn set_ranks_per_node(&mut self, size: usize) -> Result<(), TopologyError> {
        if !self.ranks.is_multiple_of(size) {
            return Err(invalid(format!(
                "{} ranks do not divide into nodes of {size}",
                self.ranks
            )));
        }
        self.ranks_per_node = Some(size);
        Ok(())
    }

    /// The topology's name. It is only a label.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The number of ranks per node, if set.
    pub fn ranks_per_node(&self) -> Option<usize> {
        self.ranks_per_node
    }

    /// The speed of bandwidth 1, in bytes per second.
    pub fn unit_bandwidth(&self) -> f64 {
        self.unit_bandwidth
    }

    /// The link from one rank to another, if there is one.
    pub fn link(&self, from: usize, to: usize) -> Option<Link> {
        if from.max(to) >= self.ranks {
            return None;
        }
        if let Some(size) = self.cluster {
            return shapes::cluster_link(from, to, size);
        }
        let (bandwidth, nanoseconds) = self.pairs[from * self.ranks + to];
        let latency = Duration::from_nanos(nanoseconds.into());
        (bandwidth > 0).then_some(Link { from, to, bandwidth, latency })
    }

    /// Every link, ordered by sender and then by receiver.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        (0..self.ranks).flat_map(|from| self.links_from(from))
    }

    /// The switches.
    pub fn switches(&self) -> &[Switch] {
        &self.switches
    }

    pub(crate) fn links_from(&self, from: usize) -> impl Iterator<Item = Link> {
        (0..self.ranks).filter_map(move |to| self.link(from, to))
    }

    /// The indices of the switches that limit a link.
    pub(crate) fn switches_on(&self, from: usize, to: usize) -> impl Iterator<Item = usize> {
        let listed = self.switches_by_source[from].iter().chain(&self.switches_by_destination[to]);
        listed.copied().filter(move |&index| {
            let Switch { sources, destinations, .. } = &self.switches[index];
            sources.contains(from) && destinations.contains(to)
        })
    }
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Topology")
            .field("name", &self.name)
            .field("ranks", &self.ranks)
            .field("links", &self.links().count())
            .field("switches", &self.switches.len())
            .finish_non_exhaustive()
    }
}

fn invalid(problem: String) -> TopologyError {
    TopologyError::Invalid(problem)
}
