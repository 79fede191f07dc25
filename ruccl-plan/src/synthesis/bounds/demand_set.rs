//! Demands that must all reach one place, and so must fit through the network as a flow.

use std::collections::{BTreeMap, HashSet};

use super::Cut;
use super::flow::{Graph, SINK, SOURCE, UNLIMITED};
use crate::synthesis::problem::{Network, Problem};

/// The links and demands to visit for each kind of set. Leaving some out only weakens a bound.
const WORK: usize = 1 << 19;

pub(super) struct DemandSet {
    /// The number of demands that start on each set of ranks.
    sources: BTreeMap<Vec<usize>, u128>,
    /// Each demand must reach one of these.
    sinks: Vec<usize>,
    /// Whether links and time run backwards, which makes leaving one rank into reaching it.
    is_mirrored: bool,
}

/// What must reach each rank, what must leave each rank, and what must cross the likely bottlenecks.
pub(super) fn all(problem: &Problem) -> Vec<DemandSet> {
    let ranks = 0..problem.network.ranks();
    let quota = (WORK / (problem.network.links.len() + problem.demands.len())).max(2);
    let reaching = ranks.clone().filter_map(|rank| DemandSet::reaching(problem, vec![rank]));
    let leaving = ranks.filter_map(|rank| DemandSet::leaving(problem, rank));
    let crossing =
        regions(&problem.network, quota).filter_map(|it| DemandSet::reaching(problem, it));
    reaching.take(quota).chain(leaving.take(quota)).chain(crossing).collect()
}

/// The nodes, and for each link the ranks that are nearer to its far end.
fn regions(network: &Network, quota: usize) -> impl Iterator<Item = Vec<usize>> {
    let ranks = network.ranks();
    let size = network.topology.ranks_per_node().unwrap_or(ranks);
    let nodes = (0..ranks).step_by(size).map(move |first| (first..first + size).collect());
    let sides = network.links.iter().take(WORK / ranks).map(move |link| {
        let is_nearer =
            |&it: &usize| network.distance(link.to, it) < network.distance(link.from, it);
        (0..ranks).filter(is_nearer).collect()
    });
    let mut seen = HashSet::new();
    let is_new = move |region: &Vec<usize>| region.len() > 1 && seen.insert(region.clone());
    nodes.chain(sides).filter(is_new).take(quota)
}

/// When the chunks of a flow move.
#[derive(Clone, Copy)]
pub(super) enum Timing<'a> {
    /// At any time within this many rounds.
    Anytime(u128),
    /// One hop in each of these steps.
    Steps(&'a [usize]),
}

impl DemandSet {
    fn reaching(problem: &Problem, sinks: Vec<usize>) -> Option<Self> {
        let mut is_sink = vec![false; problem.network.ranks()];
        sinks.iter().for_each(|&rank| is_sink[rank] = true);
        let meets = |ranks: &[usize]| ranks.iter().any(|&rank| is_sink[rank]);
        let demands = problem.demands.iter().filter(|it| !meets(&it.from) && meets(&it.to));
        Self::of(demands.map(|demand| demand.from.clone()), sinks, false)
    }

    fn leaving(problem: &Problem, rank: usize) -> Option<Self> {
        let demands = problem.demands.iter().filter(|demand| demand.from == [rank]);
        Self::of(demands.map(|demand| vec![problem.farthest(demand).0]), vec![rank], true)
    }

    fn of(
        starts: impl Iterator<Item = Vec<usize>>,
        sinks: Vec<usize>,
        is_mirrored: bool,
    ) -> Option<Self> {
        let mut sources = BTreeMap::new();
        starts.for_each(|ranks| *sources.entry(ranks).or_default() += 1);
        (!sources.is_empty()).then_some(Self { sources, sinks, is_mirrored })
    }

    /// The cut that `chunks` chunks of each demand cannot get through, if there is one.
    pub(super) fn obstacle(
        &self,
        network: &Network,
        chunks: u128,
        timing: Timing<'_>,
    ) -> Option<Cut> {
        let (rounds, layers) = match timing {
            Timing::Anytime(rounds) => (vec![rounds], 1),
            Timing::Steps(rounds) => {
                (rounds.iter().map(|&it| it as u128).collect(), rounds.len() + 1)
            }
        };
        let mut graph = Graph::new();
        let first = graph.add_nodes(layers * network.ranks());
        let layer = |time: usize| first + time.min(layers - 1) * network.ranks();

        let mut limits = Vec::new();
        for time in 0..rounds.len() {
            let step = if self.is_mirrored { rounds.len() - 1 - time } else { time };
            for (from, to, bandwidth) in
                self.add_step(&mut graph, network, layer(time), layer(time + 1))
            {
                graph.add_arc(from, to, u128::from(bandwidth) * rounds[step]);
                limits.push((from, to, step, bandwidth));
            }
        }
        let supplies = graph.add_nodes(self.sources.len());
        for (supply, (ranks, demands)) in (supplies..).zip(&self.sources) {
            graph.add_arc(SOURCE, supply, demands * chunks);
            ranks.iter().for_each(|rank| graph.add_arc(supply, layer(0) + rank, UNLIMITED));
        }
        self.sinks.iter().for_each(|rank| graph.add_arc(layer(layers) + rank, SINK, UNLIMITED));

        let is_behind = graph.minimum_cut();
        let stranded = (supplies..).zip(self.sources.values()).filter(|it| is_behind[it.0]);
        let mut cut =
            Cut { demands: stranded.map(|it| it.1).sum(), bandwidths: vec![0; rounds.len()] };
        for (from, to, step, bandwidth) in limits {
            if is_behind[from] && !is_behind[to] {
                cut.bandwidths[step] += u128::from(bandwidth);
            }
        }
        (cut.demands > 0).then_some(cut)
    }

    /// Joins two layers of ranks, and returns the limited arcs for the caller to add.
    ///
    /// A switch is an arc that all its flow passes, before the link if it has the fewer senders and
    /// otherwise after it. A link keeps only its narrowest switch on each side, and flow may leave
    /// a switch by another link than its own. Both only let more through.
    fn add_step(
        &self,
        graph: &mut Graph,
        network: &Network,
        before: usize,
        after: usize,
    ) -> Vec<(usize, usize, u32)> {
        (0..network.ranks()).for_each(|rank| graph.add_arc(before + rank, after + rank, UNLIMITED));
        let switches = network.topology.switches();
        let gates = graph.add_nodes(2 * switches.len());
        let gate = |switch: usize| (gates + 2 * switch, gates + 2 * switch + 1);
        let ends = |switch: usize| {
            self.orient(switches[switch].sources(), switches[switch].destinations())
        };
        let is_early = |switch: usize| ends(switch).0.len() <= ends(switch).1.len();

        let mut limited = Vec::new();
        for (switch, (entry, exit)) in (0..switches.len()).map(|switch| (switch, gate(switch))) {
            limited.push((entry, exit, network.switch_bandwidth(switch)));
            if is_early(switch) {
                ends(switch)
                    .0
                    .iter()
                    .for_each(|rank| graph.add_arc(before + rank, entry, UNLIMITED));
            } else {
                ends(switch).1.iter().for_each(|rank| graph.add_arc(exit, after + rank, UNLIMITED));
            }
        }
        for (link, on_link) in network.links.iter().zip(&network.switches) {
            let narrowest = |early: bool| {
                let side = on_link.iter().copied().filter(|&switch| is_early(switch) == early);
                side.min_by_key(|&switch| network.switch_bandwidth(switch)).map(gate)
            };
            let (from, to) = self.orient(link.from, link.to);
            let from = narrowest(true).map_or(before + from, |(_, exit)| exit);
            let to = narrowest(false).map_or(after + to, |(entry, _)| entry);
            limited.push((from, to, link.bandwidth));
        }
        limited
    }

    fn orient<T>(&self, from: T, to: T) -> (T, T) {
        if self.is_mirrored { (to, from) } else { (from, to) }
    }
}
