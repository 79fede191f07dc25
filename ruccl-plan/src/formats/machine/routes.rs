//! The parts of a machine that data passes through between two GPUs.
//!
//! In a machine of `g` GPUs, the *ends* of a route are `0..g` for its own GPUs, and `g..2g` for those
//! of any other node. All nodes are alike, so this describes a cluster of any size.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;

use super::{Card, Machine};
use crate::formats::{FormatError, Result};

/// One direction of a physical connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Segment {
    /// NVLink or xGMI, from one rank to another.
    Peer(usize, usize),
    /// From a rank to the NVSwitches.
    ToSwitch(usize),
    FromSwitch(usize),
    /// From a card to the network.
    Send(usize),
    Receive(usize),
    /// From a device to its parent.
    Up(usize),
    Down(usize),
    Sockets(usize, usize),
}

pub(super) struct Routes<'a> {
    machine: &'a Machine,
    cards: Vec<Card>,
    /// By sending and receiving end, the segments in this machine. Other pairs have no link.
    pub(super) by_ends: BTreeMap<(usize, usize), Vec<Segment>>,
}

impl<'a> Routes<'a> {
    pub(super) fn new(machine: &'a Machine, has_network: bool) -> Result<Self> {
        let (gpus, size) = (&machine.gpus, machine.gpus.len());
        let (cards, card_of) = assign_cards(machine);
        let mut by_ends = BTreeMap::new();
        for from in 0..size {
            let reached = reached_over_fabric(machine, from);
            for to in (0..size).filter(|&to| to != from) {
                let route = fabric_route(machine, from, to).or_else(|| {
                    pci_route(machine, gpus[from].device, gpus[to].device).filter(|_| !reached[to])
                });
                by_ends.extend(route.map(|route| ((from, to), route)));
            }
        }
        for rank in (0..size).filter(|_| has_network) {
            let card = card_of[rank].ok_or_else(|| {
                FormatError::unsupported(format!(
                    "copies of this machine cannot be joined: the file shows no network card for rank {rank}"
                ))
            })?;
            let (gpu, slot) = (gpus[rank].device, cards[card].parent);
            let through = |segment, from, to| {
                Vec::from_iter(pci_route(machine, from, to).into_iter().flatten().chain([segment]))
            };
            for remote in size..2 * size {
                by_ends.insert((rank, remote), through(Segment::Send(card), gpu, slot));
                by_ends.insert((remote, rank), through(Segment::Receive(card), slot, gpu));
            }
        }
        Ok(Self { machine, cards, by_ends })
    }

    /// The number of GPUs in the machine.
    pub(super) fn size(&self) -> usize {
        self.machine.gpus.len()
    }

    /// The `(from, to, speed)` of each link that starts in this machine.
    pub(super) fn link_speeds(&self) -> impl Iterator<Item = (usize, usize, f64)> {
        let size = self.size();
        self.by_ends.range(..(size, 0)).map(move |(&(from, to), route)| {
            // The second half of a link between nodes is in the receiver's machine.
            let arrival = to.checked_sub(size).map(|to| &self.by_ends[&(from + size, to)]);
            let segments = route.iter().chain(arrival.into_iter().flatten());
            (from, to, slowest(self.machine, &self.cards, segments))
        })
    }

    pub(super) fn speed(&self, segment: Segment) -> f64 {
        slowest(self.machine, &self.cards, [&segment])
    }

    pub(super) fn name(&self, segment: Segment) -> String {
        let (name, fabric) =
            (|device: usize| &self.machine.devices[device].name, self.machine.fabric);
        let gpu = |rank: usize| name(self.machine.gpus[rank].device);
        match segment {
            Segment::Peer(from, to) => format!("{fabric} from {} to {}", gpu(from), gpu(to)),
            Segment::ToSwitch(rank) => format!("{fabric} out of {}", gpu(rank)),
            Segment::FromSwitch(rank) => format!("{fabric} into {}", gpu(rank)),
            Segment::Send(card) => format!("sent by {}", self.cards[card].name),
            Segment::Receive(card) => format!("received by {}", self.cards[card].name),
            Segment::Up(device) => format!("up from {}", name(device)),
            Segment::Down(device) => format!("down to {}", name(device)),
            Segment::Sockets(from, to) => format!("{} to {}", name(from), name(to)),
        }
    }
}

fn slowest<'s>(
    machine: &Machine,
    cards: &[Card],
    segments: impl IntoIterator<Item = &'s Segment>,
) -> f64 {
    let speed = |segment: &Segment| match *segment {
        Segment::Peer(from, to) => machine.gpus[from].peers[&to],
        Segment::ToSwitch(rank) | Segment::FromSwitch(rank) => {
            machine.gpus[rank].switch_speed.unwrap_or_default()
        }
        Segment::Send(card) | Segment::Receive(card) => cards[card].speed,
        Segment::Up(device) | Segment::Down(device) | Segment::Sockets(device, _) => {
            machine.devices[device].speed
        }
    };
    segments.into_iter().map(speed).fold(f64::INFINITY, f64::min)
}

/// The route over NVLink or xGMI that passes through no other GPU.
fn fabric_route(machine: &Machine, from: usize, to: usize) -> Option<Vec<Segment>> {
    if machine.gpus[from].peers.contains_key(&to) {
        return Some(vec![Segment::Peer(from, to)]);
    }
    let is_switched = [from, to].iter().all(|&rank| machine.gpus[rank].switch_speed.is_some());
    is_switched.then(|| vec![Segment::ToSwitch(from), Segment::FromSwitch(to)])
}

/// The ranks that data from `start` can reach over NVLink or xGMI alone.
fn reached_over_fabric(machine: &Machine, start: usize) -> FixedBitSet {
    let mut reached = FixedBitSet::with_capacity(machine.gpus.len());
    let mut pending = vec![start];
    while let Some(from) = pending.pop() {
        for to in 0..machine.gpus.len() {
            if !reached[to] && fabric_route(machine, from, to).is_some() {
                reached.insert(to);
                pending.push(to);
            }
        }
    }
    reached
}

/// The route between two devices through the PCI tree and the sockets, if they are in one host.
fn pci_route(machine: &Machine, from: usize, to: usize) -> Option<Vec<Segment>> {
    if machine.devices[from].host != machine.devices[to].host {
        return None;
    }
    let [mut up, mut down] = [from, to].map(|device| Vec::from_iter(machine.ancestry(device)));
    let (socket, other_socket) = (up.pop()?, down.pop()?);
    while !up.is_empty() && up.last() == down.last() {
        up.pop();
        down.pop();
    }
    let across = (socket != other_socket).then_some(Segment::Sockets(socket, other_socket));
    let (up, down) = (up.into_iter().map(Segment::Up), down.into_iter().rev().map(Segment::Down));
    Some(up.chain(across).chain(down).collect())
}

/// The cards, and for each rank the one that it uses.
///
/// As in NCCL, a GPU takes the card that it reaches fastest, and among those the nearest. Equal
/// cards are dealt out evenly. A card that is left over adds its speed to one beside it.
pub(super) fn assign_cards(machine: &Machine) -> (Vec<Card>, Vec<Option<usize>>) {
    let mut cards = machine.cards.clone();
    let mut users = vec![0; cards.len()];
    let mut card_of = Vec::new();
    for gpu in &machine.gpus {
        let candidates = cards.iter().enumerate().filter_map(|(index, card)| {
            let route = pci_route(machine, gpu.device, card.parent)?;
            let speed = slowest(machine, &cards, &route).min(card.speed);
            let distance = route.iter().filter(|it| !matches!(it, Segment::Down(_))).count();
            Some((speed, (distance, users[index], index)))
        });
        let best = candidates.min_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        let card = best.map(|(_, (.., index))| index);
        card.inspect(|&card| users[card] += 1);
        card_of.push(card);
    }
    for (spare, _) in machine.cards.iter().zip(&users).filter(|&(_, &users)| users == 0) {
        let used = cards.iter_mut().zip(&users).filter(|&(_, &users)| users > 0);
        let beside = used.map(|(card, _)| card).filter(|card| card.parent == spare.parent);
        if let Some(card) = beside.min_by(|a, b| a.speed.total_cmp(&b.speed)) {
            card.speed += spare.speed;
            card.name += &format!(" + {}", spare.name);
        }
    }
    (cards, card_of)
}
