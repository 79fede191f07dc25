//! Reducing a collective to copy-only problems, and converting their solutions back into sends.
//!
//! Summing into one rank is the same as copying out of it, run backwards over reversed links. A sum
//! that several ranks need is cut into one part per rank. Each part is summed into its rank, and
//! then copied to the others.

use std::collections::HashSet;

use super::SynthesisError;
use super::bounds::Ratio;
use super::problem::{Demand, Network, Problem, Routing, UNREACHABLE};
use crate::lockstep::{Conditions, Contribution, Hop, Sends, Size, common_multiple};
use crate::topology::rank_set;
use crate::{Link, PlanError, Switch, Topology, TopologyError};

/// The summing or the copying half of a collective.
pub(super) struct Phase {
    /// Its index in [`Phases::problems`].
    pub(super) problem: usize,
    is_summing: bool,
    /// For each demand, which part of which address it is.
    addresses: Vec<usize>,
}

pub(super) struct Phases {
    /// The parts that each address is cut into before it is cut into chunks.
    pub(super) parts: usize,
    /// Those that have anything to do, in order.
    pub(super) phases: Vec<Phase>,
    /// One serves both phases where they mirror each other.
    pub(super) problems: Vec<Problem>,
}

impl Phases {
    pub(super) fn new(
        topology: &Topology,
        conditions: &Conditions,
    ) -> Result<Self, SynthesisError> {
        let sums = conditions.addresses().values().filter(|terms| terms.len() > 1);
        let parts = sums.map(|terms| terms[0].post.len()).max().unwrap_or(1).max(1);
        let (mut summing, mut copying) = (Vec::new(), Vec::new());
        for (&whole, terms) in conditions.addresses() {
            let contributors = contributors(conditions, whole, terms)?;
            let post = &terms[0].post;
            for (part, &owner) in post.iter().cycle().take(parts).enumerate() {
                let address = whole.saturating_mul(parts).saturating_add(part);
                let holders = if terms.len() > 1 { vec![owner] } else { terms[0].pre.clone() };
                summing.extend(demand(vec![owner], &contributors).map(|it| (address, it)));
                copying.extend(demand(holders, post).map(|it| (address, it)));
            }
        }
        let mut all = Self { parts, phases: Vec::new(), problems: Vec::new() };
        all.add(topology, summing, true)?;
        all.add(topology, copying, false)?;
        Ok(all)
    }

    fn add(
        &mut self,
        topology: &Topology,
        demands: Vec<(usize, Demand)>,
        is_summing: bool,
    ) -> Result<(), TopologyError> {
        if demands.is_empty() {
            return Ok(());
        }
        let (addresses, demands): (_, Vec<_>) = demands.into_iter().unzip();
        let is_the_same =
            |it: &Problem| it.demands == demands && same_limits(&it.network.topology, topology);
        if !self.problems.last().is_some_and(is_the_same) {
            let links = if is_summing { reversed(topology)? } else { topology.clone() };
            let problem = Problem { network: Network::new(links), demands };
            check_connected(&problem, is_summing)?;
            self.problems.push(problem);
        }
        self.phases.push(Phase { problem: self.problems.len() - 1, is_summing, addresses });
        Ok(())
    }

    /// The sends of the whole collective, from a solution to each phase.
    pub(super) fn join<'a>(
        &self,
        solutions: impl IntoIterator<Item = &'a Sends>,
    ) -> Result<Sends, PlanError> {
        let mut all = Sends { chunks: self.parts, steps: Vec::new() };
        for (phase, &Sends { chunks, ref steps }) in self.phases.iter().zip(solutions) {
            let translate = |&Hop { address, from, to }: &Hop| {
                let first = phase.addresses[address / chunks].saturating_mul(chunks);
                let (from, to) = if phase.is_summing { (to, from) } else { (from, to) };
                Hop { address: first.saturating_add(address % chunks), from, to }
            };
            let mut steps: Vec<Vec<Hop>> =
                steps.iter().map(|step| step.iter().map(translate).collect()).collect();
            steps.iter_mut().for_each(|step| step.sort_unstable());
            if phase.is_summing {
                steps.reverse();
            }
            all = all.then(&Sends { chunks: chunks * self.parts, steps })?;
        }
        Ok(all)
    }
}

/// The ranks whose inputs are summed at an address; none if nothing is.
fn contributors(
    conditions: &Conditions,
    address: usize,
    terms: &[Contribution],
) -> Result<Vec<usize>, PlanError> {
    let problem = if terms.len() == 1 {
        return Ok(Vec::new());
    } else if terms.iter().any(|term| term.post != terms[0].post) {
        "ranks need different sums"
    } else if terms.iter().any(|term| term.pre.len() > 1) {
        "a term of the sum starts on several ranks"
    } else {
        return Ok(rank_set(terms.iter().map(|term| term.pre[0])));
    };
    let goal = conditions.goal();
    Err(PlanError::Unsupported(format!(
        "cannot synthesize {goal}: at address {address}, {problem}"
    )))
}

/// The size of routings that run one after another, in the fewest chunks that suit them all.
pub(super) fn total(routings: &[&Routing]) -> Size {
    let sizes = || routings.iter().map(|routing| routing.size);
    let chunks = sizes().map(|size| size.chunks).fold(1, common_multiple);
    let rounds = sizes().map(|size| size.rounds * (chunks / size.chunks)).sum();
    Size::new(chunks, sizes().map(|size| size.steps).sum(), rounds)
}

/// The choices of one routing from each frontier that no other choice beats, by steps.
pub(super) fn best_combinations<'r>(
    frontiers: impl Iterator<Item = Vec<&'r Routing>>,
) -> Vec<Vec<&'r Routing>> {
    let mut choices = vec![Vec::new()];
    for frontier in frontiers {
        let extend =
            |choice: Vec<_>| frontier.iter().map(move |&next| [&choice[..], &[next]].concat());
        choices = choices.into_iter().flat_map(extend).collect();
    }
    let ratio = |choice: &[&Routing]| Ratio::of(total(choice));
    choices.sort_by_key(|choice| (total(choice).steps, ratio(choice), total(choice).chunks));
    choices.dedup_by(|later, kept| ratio(later) >= ratio(kept));
    choices
}

fn demand(from: Vec<usize>, to: &[usize]) -> Option<Demand> {
    let to: Vec<usize> = to.iter().copied().filter(|it| from.binary_search(it).is_err()).collect();
    (!to.is_empty()).then_some(Demand { from, to })
}

fn reversed(topology: &Topology) -> Result<Topology, TopologyError> {
    let mut reversed = Topology::new(topology.name(), topology.ranks())?;
    topology.ranks_per_node().map_or(Ok(()), |size| reversed.set_ranks_per_node(size))?;
    for link in topology.links() {
        reversed.add_link(Link { from: link.to, to: link.from, ..link })?;
    }
    for switch in topology.switches() {
        let (sources, destinations) = (switch.destinations().to_vec(), switch.sources().to_vec());
        reversed.add_switch(Switch::new(
            switch.name(),
            sources,
            destinations,
            switch.bandwidth(),
        ))?;
    }
    Ok(reversed)
}

fn same_limits(a: &Topology, b: &Topology) -> bool {
    fn switches(topology: &Topology) -> HashSet<(&[usize], &[usize], u32)> {
        let all = topology.switches().iter();
        all.map(|switch| (switch.sources(), switch.destinations(), switch.bandwidth())).collect()
    }
    let limit = |link: Link| (link.from, link.to, link.bandwidth);
    a.links().map(limit).eq(b.links().map(limit)) && switches(a) == switches(b)
}

fn check_connected(problem: &Problem, is_reversed: bool) -> Result<(), TopologyError> {
    let network = &problem.network;
    for demand in &problem.demands {
        if let (lost, UNREACHABLE) = problem.farthest(demand) {
            return Err(TopologyError::disconnected(network.ranks(), |rank| {
                let (from, to) = if is_reversed { (demand.from[0], rank) } else { (rank, lost) };
                network.distance(from, to) != UNREACHABLE
            }));
        }
    }
    Ok(())
}
