//! The load on each link and switch during one step.

use std::collections::HashMap;
use std::mem;

use super::Topology;

/// Adds up the chunks that cross each link, to find what holds a step up.
pub(crate) struct Traffic<'a> {
    topology: &'a Topology,
    links: SparseSums,
    switches: SparseSums,
}

/// A link or a switch.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "formats"), allow(dead_code))]
pub(crate) enum Resource {
    Link { from: usize, to: usize },
    Switch(usize),
}

/// The resource that needs the longest to carry its load.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "formats"), allow(dead_code))]
pub(crate) struct Bottleneck {
    pub(crate) resource: Resource,
    pub(crate) chunks: f64,
    pub(crate) bandwidth: u32,
}

impl Bottleneck {
    pub(crate) fn rounds(&self) -> f64 {
        self.chunks / f64::from(self.bandwidth)
    }
}

impl<'a> Traffic<'a> {
    pub(crate) fn new(topology: &'a Topology) -> Self {
        let links = topology.pairs.len();
        let switches = if topology.cluster.is_some() { 0 } else { topology.switches.len() };
        Self { topology, links: SparseSums::new(links), switches: SparseSums::new(switches) }
    }

    /// Puts `chunks` on a link, which must exist.
    pub(crate) fn add(&mut self, from: usize, to: usize, chunks: f64) {
        self.links.add(from * self.topology.ranks + to, chunks);
    }

    /// Finds the bottleneck, if there was any traffic, and starts the next step.
    pub(crate) fn finish_step(&mut self) -> Option<Bottleneck> {
        let Topology { ranks, switches, .. } = self.topology;
        let mut worst: Option<Bottleneck> = None;
        let mut consider = |resource, chunks, bandwidth| {
            let candidate = Bottleneck { resource, chunks, bandwidth };
            if worst.is_none_or(|worst| candidate.rounds() > worst.rounds()) {
                worst = Some(candidate);
            }
        };
        for (index, chunks) in self.links.drain() {
            let (from, to) = (index / ranks, index % ranks);
            let bandwidth = self.topology.link(from, to).map_or(0, |link| link.bandwidth);
            consider(Resource::Link { from, to }, chunks, bandwidth);
            for switch in self.topology.switches_on(from, to) {
                self.switches.add(switch, chunks);
            }
        }
        for (index, chunks) in self.switches.drain() {
            consider(Resource::Switch(index), chunks, switches[index].bandwidth);
        }
        worst
    }
}

/// Sums by index, which can be emptied without visiting those that are zero.
struct SparseSums {
    sums: Vec<f64>,
    /// The sums beyond the end of that table.
    others: HashMap<usize, f64>,
    touched: Vec<usize>,
}

impl SparseSums {
    fn new(len: usize) -> Self {
        Self { sums: vec![0.0; len], others: HashMap::new(), touched: Vec::new() }
    }

    fn add(&mut self, index: usize, amount: f64) {
        let sum = self.sums.get_mut(index).unwrap_or_else(|| self.others.entry(index).or_default());
        if *sum == 0.0 {
            self.touched.push(index);
        }
        *sum += amount;
    }

    fn drain(&mut self) -> impl Iterator<Item = (usize, f64)> {
        self.touched.drain(..).map(|index| {
            let sum =
                self.sums.get_mut(index).map(mem::take).or_else(|| self.others.remove(&index));
            (index, sum.unwrap_or_default())
        })
    }
}
