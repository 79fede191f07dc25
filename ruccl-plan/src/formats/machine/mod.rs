//! One computer's GPUs, PCI tree, sockets and network cards, and the topology that they make.

pub(super) mod nvidia_smi;
mod routes;
pub(super) mod speeds;
mod switches;

use std::collections::BTreeMap;
use std::fmt;
use std::iter::successors;
use std::time::Duration;

use routes::Routes;

use super::unit::Unit;
use super::{FormatError, FormatErrorKind, Result};
use crate::limits::{MAX_RANKS, MAX_VALUES};
use crate::topology::{NETWORK_LATENCY, name_ranks};
use crate::{Link, Switch, Topology};

/// The most GPUs in a machine.
pub(super) const MAX_GPUS: usize = 128;
/// The most sockets, PCI devices and network cards in a machine.
pub(super) const MAX_DEVICES: usize = 4096;

/// Passes `found` through unless it is above `limit`. The message speaks of a topology, not a plan.
pub(super) fn within(what: &str, found: usize, limit: usize) -> Result<usize> {
    let problem = || format!("the topology has {found} {what}; the limit is {limit}");
    (found <= limit)
        .then_some(found)
        .ok_or_else(|| FormatError::new(FormatErrorKind::TooLarge, problem()))
}

/// A computer, as NCCL, RCCL or `nvidia-smi topo -m` describes it. It prints as a line for each GPU.
///
/// GPUs that NVLink or xGMI joins, even through other GPUs, use only those links. All others are
/// linked through the PCI tree and the sockets. Every part that several links pass through becomes
/// a [`Switch`].
///
/// ```
/// use ruccl_plan::formats::{self, ReadOptions};
///
/// let table = "      GPU0  GPU1  NIC0
///              GPU0   X    NV12  PIX
///              GPU1  NV12   X    SYS";
/// let machine = formats::read(table.as_bytes(), &ReadOptions::default())?.machine.unwrap();
/// let cluster = machine.topology(4)?;
/// assert_eq!((cluster.ranks(), cluster.ranks_per_node()), (8, Some(2)));
/// assert!(machine.assumptions().iter().any(|it| it.contains("NVLink carries 20 GB/s")));
/// # Ok::<(), formats::FormatError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Machine {
    /// A parent comes before its children.
    pub(super) devices: Vec<Device>,
    /// In rank order.
    pub(super) gpus: Vec<Gpu>,
    pub(super) cards: Vec<Card>,
    /// What the links between GPUs are called.
    pub(super) fabric: &'static str,
    assumptions: Vec<String>,
}

/// A socket, a PCI switch or a GPU. Speeds here are in GB/s, each way.
#[derive(Clone, Debug)]
pub(super) struct Device {
    pub(super) name: String,
    /// None for a socket.
    pub(super) parent: Option<usize>,
    /// Of the link to its parent or, for a socket, to each other socket of its host.
    pub(super) speed: f64,
    /// An NVLink domain may span several hosts.
    pub(super) host: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Gpu {
    pub(super) device: usize,
    /// The speed of its NVLinks or xGMI links to each other rank.
    pub(super) peers: BTreeMap<usize, f64>,
    /// The speed of its links to the NVSwitches, which count as one switch.
    pub(super) switch_speed: Option<f64>,
}

/// A network card.
#[derive(Clone, Debug)]
pub(super) struct Card {
    pub(super) name: String,
    /// The device that it is plugged into.
    pub(super) parent: usize,
    /// The lower of its ports' speed and its PCI link's.
    pub(super) speed: f64,
}

impl Machine {
    pub(super) fn new() -> Self {
        let (devices, gpus, cards, assumptions) = Default::default();
        Self { devices, gpus, cards, fabric: "NVLink", assumptions }
    }

    /// Returns the device's index.
    pub(super) fn add_device(&mut self, device: Device) -> Result<usize> {
        within("sockets and PCI devices", self.devices.len() + 1, MAX_DEVICES)?;
        self.devices.push(device);
        Ok(self.devices.len() - 1)
    }

    pub(super) fn assume(&mut self, assumption: String) {
        if !self.assumptions.contains(&assumption) {
            self.assumptions.push(assumption);
        }
    }

    /// The speeds that the file does not state, and what was taken for them, a sentence each.
    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    /// The interconnect of `nodes` copies of this machine, on a network that limits nothing.
    ///
    /// Each GPU sends and receives through the card that it reaches fastest, and among those the
    /// nearest. Speeds are rounded, by at most 5%, to whole multiples of one unit.
    pub fn topology(&self, nodes: usize) -> Result<Topology> {
        let size = self.gpus.len();
        let ranks = within("ranks", nodes.saturating_mul(size), MAX_RANKS)?;
        let name = if nodes == 1 { format!("{size} GPUs") } else { format!("{nodes}x{size} GPUs") };
        let mut topology = Topology::new(name, ranks)?;
        topology.set_ranks_per_node(size)?;

        let routes = Routes::new(self, nodes > 1)?;
        let switches = switches::shared_segments(&routes);
        let ends = switches.iter().flat_map(|it| it.senders.ones().chain(it.receivers.ones()));
        let listed: usize = ends.map(|end| if end < size { 1 } else { nodes - 1 }).sum();
        within("ranks in its switches", listed.saturating_mul(nodes), MAX_VALUES)?;
        let speeds: Vec<_> = routes.link_speeds().collect();
        let all_speeds = speeds.iter().map(|link| link.2).chain(switches.iter().map(|it| it.speed));
        let unit = Unit::of(all_speeds);
        topology.set_unit_bandwidth(unit.bytes_per_second())?;

        for node in 0..nodes {
            // The ranks that an end of a route stands for, seen from this node.
            let ranks_at = |end: usize| {
                let nodes = (0..nodes).filter(move |&other| (other == node) == (end < size));
                nodes.map(move |node| node * size + end % size)
            };
            for &(from, to, speed) in &speeds {
                let latency = if to < size { Duration::from_micros(1) } else { NETWORK_LATENCY };
                for to in ranks_at(to) {
                    let link = Link::new(node * size + from, to, unit.count(speed));
                    topology.add_link(link.with_latency(latency))?;
                }
            }
            let prefix = if nodes == 1 { String::new() } else { format!("node {node}: ") };
            for switch in &switches {
                topology.add_switch(Switch::new(
                    format!("{prefix}{}", switch.name),
                    switch.senders.ones().flat_map(ranks_at),
                    switch.receivers.ones().flat_map(ranks_at),
                    unit.count(switch.speed),
                ))?;
            }
        }
        Ok(topology)
    }

    /// `device`, its parent, and so on up to its socket.
    fn ancestry(&self, device: usize) -> impl Iterator<Item = usize> + Clone {
        successors(Some(device), |&device| self.devices[device].parent)
    }

    pub(super) fn socket(&self, device: usize) -> usize {
        self.ancestry(device).last().unwrap_or(device)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cards, card_of) = routes::assign_cards(self);
        for (rank, gpu) in self.gpus.iter().enumerate() {
            let [name, socket] =
                [gpu.device, self.socket(gpu.device)].map(|it| &self.devices[it].name);
            write!(f, "rank {rank} is {name} on {socket}")?;
            if !gpu.peers.is_empty() {
                let peers: Vec<_> = gpu.peers.keys().copied().collect();
                write!(f, "; {} to {}", self.fabric, name_ranks(&peers))?;
            }
            if gpu.switch_speed.is_some() {
                write!(f, "; {} to a switch", self.fabric)?;
            }
            if let Some(card) = card_of[rank] {
                write!(f, "; network through {}", cards[card].name)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
