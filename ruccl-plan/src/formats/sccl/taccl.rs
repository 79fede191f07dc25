//! TACCL's dialect, translated into the objects of msccl-tools.
//!
//! Its topology is one node, a number of copies, and times instead of bandwidths. Its sends also
//! have a start time, a link and an operation. Its rounds are times too, and its collective is stored
//! already cut into chunks.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use fixedbitset::FixedBitSet;
use serde::de::{self, IgnoredAny, SeqAccess};
use serde::{Deserialize, Deserializer};

use super::{json, topology};
use crate::Link;
use crate::formats::machine::within;
use crate::formats::unit::Unit;
use crate::formats::{FormatError, FormatErrorKind, Result};
use crate::limits::{MAX_RANKS, MAX_SWITCHES, MAX_VALUES};
use crate::lockstep::{self, Hop, Sends, least_rounds};
use crate::topology::{NETWORK_LATENCY, rank_set};

#[derive(Deserialize)]
pub(super) struct Algorithm {
    name: String,
    instance: json::Instance,
    input_map: json::Map,
    output_map: json::Map,
    steps: Vec<Step>,
    collective: json::Collective,
    topology: Topology,
}

#[derive(Deserialize)]
struct Step {
    sends: Vec<Send>,
}

/// `[address, sender, receiver]`, and then perhaps a time, a link, and `"rrc"` or `null`.
struct Send {
    hop: Hop,
    /// Whether the receiver adds it to what it has, or else stores it.
    is_added: bool,
}

#[derive(Deserialize)]
pub(super) struct Topology {
    name: String,
    copies: usize,
    /// The number of links in a node, by receiver and then by sender.
    node_links: Vec<Vec<u32>>,
    /// The time that one of those links needs for a chunk. It is read as microseconds for a megabyte.
    node_invbws: Vec<Vec<f64>>,
    /// The same for a link between nodes.
    remote_invbw: Option<f64>,
    /// For each local rank, the local ranks of every other node that it sends to.
    internode_conn: Option<BTreeMap<usize, Vec<usize>>>,
    /// The local ranks on each switch.
    #[serde(default)]
    local_switches: Vec<Vec<usize>>,
}

impl<'de> Deserialize<'de> for Send {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        enum Operation {
            #[serde(rename = "rrc")]
            Add,
        }

        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Send;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a send of 3 to 6 entries")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Send, A::Error> {
                let mut next = |read| {
                    entries.next_element()?.ok_or_else(|| de::Error::invalid_length(read, &self))
                };
                let hop = Hop { address: next(0)?, from: next(1)?, to: next(2)? };
                let has_link = entries.next_element::<IgnoredAny>()?.is_some()
                    && entries.next_element::<IgnoredAny>()?.is_some();
                let operation: Option<Option<Operation>> =
                    if has_link { entries.next_element()? } else { None };
                Ok(Send { hop, is_added: operation.flatten().is_some() })
            }
        }

        deserializer.deserialize_seq(Visitor)
    }
}

impl Algorithm {
    /// Translates the file, has `prove` prove it, and checks the operations that its sends state.
    pub(super) fn read(
        self,
        prove: impl FnOnce(json::Algorithm) -> Result<lockstep::Algorithm>,
    ) -> Result<lockstep::Algorithm> {
        let Self { name, mut instance, input_map, output_map, steps, mut collective, .. } = self;
        let topology = self.topology.read()?;
        let hops = |step: &Step| step.sends.iter().map(|send| send.hop).collect();
        let sends = Sends { chunks: 1, steps: steps.iter().map(hops).collect() };
        let rounds = least_rounds(&topology, &sends)?;
        instance.extra_rounds = rounds.iter().sum::<usize>() - rounds.len();
        instance.chunks = join_chunks(&mut collective);
        let step = |(hops, rounds): (Vec<Hop>, usize)| json::Step {
            rounds,
            sends: hops.iter().map(|hop| [hop.address, hop.from, hop.to]).collect(),
            ..Default::default()
        };
        let algorithm = prove(json::Algorithm {
            name,
            instance,
            input_map,
            output_map,
            steps: sends.steps.into_iter().zip(rounds).map(step).collect(),
            collective,
            topology: topology::write(&topology),
            ..Default::default()
        })?;
        check_operations(&algorithm, &steps)?;
        Ok(algorithm)
    }
}

/// Undoes the cutting of a collective into chunks, and returns their number. That is in its name;
/// the instance of an all-reduce has another.
fn join_chunks(collective: &mut json::Collective) -> usize {
    let Some((name, chunks)) = collective.name.rsplit_once(",chunks=") else { return 1 };
    let chunks = chunks.parse().unwrap_or(0);
    let is_whole = |parts: &[json::Chunk]| {
        parts.len() == chunks
            && parts[0].addr.is_multiple_of(chunks)
            && parts.iter().enumerate().all(|(index, part)| {
                part.addr.checked_sub(parts[0].addr) == Some(index)
                    && (&part.pre, &part.post) == (&parts[0].pre, &parts[0].post)
            })
    };
    if chunks == 0 || !collective.chunks.chunks(chunks).all(is_whole) {
        return 1;
    }
    collective.name.truncate(name.len());
    collective.chunks.retain(|part| part.addr.is_multiple_of(chunks));
    collective.chunks.iter_mut().for_each(|whole| whole.addr /= chunks);
    chunks
}

/// The proof works out which sends must add and which must store. TACCL's own lowering does as the
/// file says, so the two have to agree.
fn check_operations(algorithm: &lockstep::Algorithm, steps: &[Step]) -> Result<()> {
    let start = |address: usize, rank: usize| -> FixedBitSet {
        let terms = &algorithm.conditions.addresses()[&(address / algorithm.sends.chunks)];
        (0..terms.len()).filter(|&term| terms[term].pre.binary_search(&rank).is_ok()).collect()
    };
    // By address and rank, the terms of the sum that it holds.
    let mut held: HashMap<(usize, usize), FixedBitSet> = HashMap::new();
    for (step, Step { sends }) in steps.iter().enumerate() {
        let sent = sends.iter().map(|&Send { hop: Hop { address, from, .. }, .. }| {
            held.get(&(address, from)).cloned().unwrap_or_else(|| start(address, from))
        });
        for (&Send { hop, is_added }, sent) in sends.iter().zip(Vec::from_iter(sent)) {
            let own =
                held.entry((hop.address, hop.to)).or_insert_with(|| start(hop.address, hop.to));
            let problem = match is_added {
                true if own.is_clear() => "adds it to a chunk that holds nothing",
                true if !own.is_disjoint(&sent) => "adds it, and so counts some data twice",
                false if !own.is_subset(&sent) => "stores it, and so loses data that it held",
                _ => {
                    own.union_with(&sent);
                    continue;
                }
            };
            let problem = format!("step {step}, {hop}: rank {} {problem}", hop.to);
            return Err(FormatError::new(FormatErrorKind::WrongResult, problem));
        }
    }
    Ok(())
}

impl Topology {
    pub(super) fn read(self) -> Result<crate::Topology> {
        let (size, copies) = (self.node_links.len(), self.copies);
        let ranks = within("ranks", size.saturating_mul(copies), MAX_RANKS)?;
        let mut topology = crate::Topology::new(&self.name, ranks)?;
        topology.set_ranks_per_node(size)?;
        topology::check_square("node_links", &self.node_links, size)?;
        topology::check_square("node_invbws", &self.node_invbws, size)?;
        let (local, remote, ports) = (self.local_links()?, self.remote_links()?, self.ports()?);
        let links = local.iter().chain(&remote).map(|link| link.2);
        let unit = Unit::of(links.chain(ports.values().copied()));
        topology.set_unit_bandwidth(unit.bytes_per_second())?;

        for node in 0..copies {
            let first = node * size;
            let others =
                || (0..copies).filter(move |&other| other != node).map(|other| other * size);
            for &(from, to, speed) in &local {
                topology.add_link(Link::new(first + from, first + to, unit.count(speed)))?;
            }
            for (&(from, to, speed), other) in
                remote.iter().flat_map(|it| others().map(move |at| (it, at)))
            {
                let link = Link::new(first + from, other + to, unit.count(speed));
                topology.add_link(link.with_latency(NETWORK_LATENCY))?;
            }
            for ((rank, peers), &speed) in &ports {
                let peers = peers.iter().map(|peer| first + peer).collect();
                topology.add_port(first + rank, "switch", &peers, unit.count(speed))?;
            }
            // With more than two nodes, all of a rank's links to other nodes share one's speed.
            if let Some(&(.., speed)) = remote.first().filter(|_| copies > 2) {
                let peers = others().flat_map(|other| other..other + size).collect();
                for rank in rank_set(remote.iter().flat_map(|link| [link.0, link.1])) {
                    topology.add_port(first + rank, "network", &peers, unit.count(speed))?;
                }
            }
        }
        Ok(topology)
    }

    /// Each `(from, to, GB/s)` inside a node.
    fn local_links(&self) -> Result<Vec<(usize, usize, f64)>> {
        let size = self.node_links.len();
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        let linked = pairs.filter(|&(from, to)| from != to && self.node_links[to][from] > 0);
        let link = |(from, to): (usize, usize)| {
            Ok((from, to, f64::from(self.node_links[to][from]) * self.local_speed(from, to)?))
        };
        linked.map(link).collect()
    }

    fn local_speed(&self, from: usize, to: usize) -> Result<f64> {
        speed(self.node_invbws[to][from], format_args!("node_invbws[{to}][{from}]"))
    }

    /// Each `(from, to, GB/s)` between one node and any other, in local ranks.
    fn remote_links(&self) -> Result<Vec<(usize, usize, f64)>> {
        let mut links = Vec::new();
        for (&from, receivers) in self.internode_conn.iter().flatten().filter(|_| self.copies > 1) {
            let speed = speed(self.remote_invbw.unwrap_or(0.0), format_args!("remote_invbw"))?;
            self.local_ranks("internode_conn", &[from])?;
            let receivers = self.local_ranks("internode_conn", receivers)?;
            links.extend(receivers.into_iter().map(|to| (from, to, speed)));
        }
        Ok(links)
    }

    /// By a rank and its peers on a switch, the GB/s between them. A switch that is listed several
    /// times is several switches side by side.
    fn ports(&self) -> Result<BTreeMap<(usize, Vec<usize>), f64>> {
        let listed: usize = self.local_switches.iter().map(Vec::len).sum();
        within("switches", listed.saturating_mul(2 * self.copies), MAX_SWITCHES)?;
        within(
            "ranks in its switches",
            2 * listed * self.copies * self.node_links.len(),
            MAX_VALUES,
        )?;
        let mut ports = BTreeMap::new();
        for switch in &self.local_switches {
            let ranks = self.local_ranks("local_switches", switch)?;
            for &rank in &ranks {
                let Some(&peer) = ranks.iter().find(|&&peer| peer != rank) else { continue };
                *ports.entry((rank, ranks.clone())).or_default() += self.local_speed(rank, peer)?;
            }
        }
        Ok(ports)
    }

    fn local_ranks(&self, key: &str, ranks: &[usize]) -> Result<Vec<usize>> {
        let size = self.node_links.len();
        match ranks.iter().find(|&&rank| rank >= size) {
            Some(rank) => Err(FormatError::malformed(format!(
                "{key} names rank {rank}, but a node has {size}"
            ))),
            None => Ok(rank_set(ranks.iter().copied())),
        }
    }
}

/// The GB/s of a link that needs this many microseconds for a megabyte.
fn speed(microseconds: f64, key: fmt::Arguments<'_>) -> Result<f64> {
    if !(0.01..=1e6).contains(&microseconds) {
        let problem = format!("{key} is {microseconds}, but a link's time is 0.01 to 1000000");
        return Err(FormatError::malformed(problem));
    }
    Ok(1e3 / microseconds)
}
