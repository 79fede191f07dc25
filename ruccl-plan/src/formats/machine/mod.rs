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

/// A computer, as described by NCCL's or RCCL's XML dump or by `nvidia-smi topo -m`. `Display`
/// prints one line per GPU.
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
///
/// # Input
///
/// A file describes one machine. The reader skips surrounding prompts, prose, Markdown and HTML,
/// and also a table's legend, colour codes and log prefixes.
///
/// The ranks are the GPUs, ordered by their `rank` attributes or by the table's rows. XML with no
/// `gpu` elements, as cloud providers ship it, gives only the PCI tree, with a warning.
///
/// A machine may have 128 GPUs, and 4,096 sockets and PCI devices. A GPU that is split among
/// several ranks is refused.
///
/// # Routes
///
/// - GPUs connected by NVLink or xGMI, even through other GPUs, use only those links. All
///   NVSwitches count as one switch.
/// - Other GPUs are linked through the PCI tree and the sockets. An NVLink or C2C link to a
///   processor replaces the GPU's PCI link.
/// - Each component that several links share becomes a [`Switch`]. If one switch cannot cover
///   exactly those links, the component becomes several switches, marked `(in part)`. Each gets the
///   component's full speed, so the model is then optimistic.
/// - In a table, GPUs with the same CPU or NUMA affinity share a socket, even if their path is
///   `SYS`. Network cards that are near no GPU share one extra socket.
/// - In a table, a GPU is on an NVSwitch if it has the same NVLink count to every other GPU, and
///   more than 18 in total.
///
/// # Speeds
///
/// Nothing is measured. These are the speeds that NCCL and RCCL (2.31 and later) assume, in GB/s
/// each way. The table from `nvidia-smi` states no speeds, so it gets fixed ones.
///
/// | Component | From XML | From a table |
/// |---|---|---|
/// | NVLink | By `sm`: 18 for 60, 20 for 70 and 80, 12 for 86, 20.6 for 90, 40.1 for 100, 31.2 for 107 | 20 |
/// | xGMI link | 36 for gfx90a, 48 for gfx94x and gfx95x, 64 for gfx1250, otherwise 24 | |
/// | PCI link | 12 for 16 lanes at 8 GT/s, and others in proportion | 24 |
/// | Between sockets | Intel: 6, 10, 22 or 40 by model. AMD: 32 for Zen 5, 24 for Zen 3 and 4, otherwise 16. POWER: 32. Arm: 6 | 16 |
/// | Network card | The speed of its ports, capped by its PCI link | 24 |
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

    /// The speeds that were assumed because the file does not state them. Each entry is one
    /// sentence.
    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    /// The topology of `nodes` copies of this machine, connected by a network of unlimited
    /// bandwidth.
    ///
    /// Each GPU uses the network card that it reaches fastest, or the nearest of equally fast
    /// cards. An unused card adds its speed to a neighbouring card. With more than one node, a
    /// machine that has no card is refused.
    ///
    /// Speeds are rounded, by at most 5%, to whole multiples of one unit.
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
