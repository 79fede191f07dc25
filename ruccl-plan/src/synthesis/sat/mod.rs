//! Encoding a routing problem as a SAT formula, for steps of given lengths.
//!
//! One variable says whether a chunk crosses a link in a step. Another says whether a rank has a
//! chunk after a step. A rank receives each chunk at most once, which loses no solution. Only one
//! demand in each orbit of the symmetry has variables. The others reuse them with the ranks
//! permuted.

mod formula;

use std::collections::HashSet;
use std::time::Instant;

use batsat::Lit;
use formula::Formula;
pub(super) use formula::Stopped;

use super::problem::{Demand, Problem, Routing};
use super::symmetry::Group;
use crate::lockstep::Hop;

/// A routing with this symmetry, or none if there is none.
pub(super) fn solve(
    problem: &Problem,
    chunks: usize,
    rounds: &[usize],
    symmetry: &Group,
    conflicts: u64,
    deadline: Instant,
) -> Result<Option<Routing>, Stopped> {
    let formula = Formula::new(conflicts, deadline);
    let mut encoder = Encoder { problem, chunks, rounds, formula, choices: Vec::new() };
    for (index, demand) in problem.demands.iter().enumerate() {
        if symmetry.iter().all(|renaming| renaming.demands[index] >= index) {
            encoder.add_demand(index, demand, symmetry.len() == 1)?;
        }
    }
    encoder.rename_choices(symmetry);
    encoder.add_bandwidths()?;
    Ok(encoder.formula.solve()?.then(|| encoder.routing()))
}

/// A send that may be made.
#[derive(Clone, Copy)]
struct CandidateSend {
    is_made: Lit,
    step: usize,
    hop: Hop,
}

struct Encoder<'a> {
    problem: &'a Problem,
    chunks: usize,
    rounds: &'a [usize],
    formula: Formula,
    choices: Vec<CandidateSend>,
}

impl Encoder<'_> {
    /// The chunks of a demand are interchangeable, so they can be put in order. That spares a proof
    /// from refuting every permutation of them, but makes solutions harder to find.
    fn add_demand(
        &mut self,
        index: usize,
        demand: &Demand,
        is_for_proof: bool,
    ) -> Result<(), Stopped> {
        let mut previous = Vec::new();
        for address in index * self.chunks..(index + 1) * self.chunks {
            let start = self.choices.len();
            self.add_chunk(address, demand)?;
            let own = &mut self.choices[start..];
            own.sort_by_key(|choice| choice.step);
            let own: Vec<Lit> = own.iter().map(|choice| choice.is_made).collect();
            self.formula.order(&previous, &own)?;
            if is_for_proof {
                previous = own;
            }
        }
        Ok(())
    }

    fn add_chunk(&mut self, address: usize, demand: &Demand) -> Result<(), Stopped> {
        let (network, steps) = (&self.problem.network, self.rounds.len());
        let has: Vec<Vec<Lit>> =
            (0..network.ranks()).map(|rank| self.holding(demand, rank)).collect();
        let mut departures = vec![Vec::new(); network.ranks()];
        for (to, step) in (0..network.ranks()).flat_map(|to| (0..steps).map(move |step| (to, step)))
        {
            let (had, gets) = (has[to][step], has[to][step + 1]);
            if had == gets {
                continue;
            }
            let mut arrivals = Vec::new();
            for from in network.incoming[to].iter().map(|&link| network.links[link].from) {
                if has[from][step] != self.formula.constant(false) {
                    let is_made = self.formula.variable();
                    for effect in [has[from][step], !had, gets] {
                        self.formula.any([!is_made, effect])?;
                    }
                    arrivals.push(is_made);
                    departures[from].push(is_made);
                    self.choices.push(CandidateSend {
                        is_made,
                        step,
                        hop: Hop { address, from, to },
                    });
                }
            }
            self.formula.any([!had, gets])?;
            self.formula.count(&arrivals, 0, 1)?;
            self.formula.any(arrivals.into_iter().chain([had, !gets]))?;
        }
        for (rank, departures) in departures.into_iter().enumerate() {
            if demand.to.contains(&rank) {
                self.formula.any([has[rank][steps]])?;
            } else if !demand.from.contains(&rank) {
                // A bystander takes a chunk only to pass it on.
                self.formula.any(departures.into_iter().chain([!has[rank][steps]]))?;
            }
        }
        Ok(())
    }

    /// Whether `rank` has a chunk of `demand` after 0, 1, 2... steps. That can change only once the
    /// chunk can be there, and while it can still reach a receiver from there.
    fn holding(&mut self, demand: &Demand, rank: usize) -> Vec<Lit> {
        let (network, steps) = (&self.problem.network, self.rounds.len());
        let earliest = network.gap(&demand.from, &[rank]);
        let latest = steps.saturating_sub(network.gap(&[rank], &demand.to));
        let mut has = self.formula.constant(earliest == 0);
        let after = |time| {
            if earliest > 0 && (earliest..=latest).contains(&time) {
                has = self.formula.variable();
            }
            has
        };
        (0..=steps).map(after).collect()
    }

    fn rename_choices(&mut self, symmetry: &Group) {
        let chunks = self.chunks;
        let images = |&choice: &CandidateSend| {
            let Hop { address, from, to } = choice.hop;
            symmetry.iter().map(move |renaming| {
                let address = renaming.demands[address / chunks] * chunks + address % chunks;
                let hop = Hop { address, from: renaming.ranks[from], to: renaming.ranks[to] };
                CandidateSend { hop, ..choice }
            })
        };
        self.choices = self.choices.iter().flat_map(images).collect();
    }

    /// Limits each link and switch from above. Where a rank needs nearly all that its links can
    /// bring, it limits them from below too: the solver would take very long to find that out.
    fn add_bandwidths(&mut self) -> Result<(), Stopped> {
        let (network, steps) = (&self.problem.network, self.rounds.len());
        let mut on_links = vec![vec![Vec::new(); steps]; network.links.len()];
        let mut on_switches = vec![vec![Vec::new(); steps]; network.topology.switches().len()];
        for &CandidateSend { is_made, step, hop } in &self.choices {
            let link = network.links.partition_point(|it| (it.from, it.to) < (hop.from, hop.to));
            on_links[link][step].push(is_made);
            network.switches[link].iter().for_each(|&it| on_switches[it][step].push(is_made));
        }

        let slack = self.slack();
        let links = network.links.iter().map(|link| (link.bandwidth, slack[link.to])).zip(on_links);
        let switches = network.topology.switches().iter().map(|it| (it.bandwidth(), usize::MAX));
        // The symmetry makes many of these the same.
        let mut stated = HashSet::new();
        for ((bandwidth, slack), by_step) in links.chain(switches.zip(on_switches)) {
            for (sends, rounds) in by_step.into_iter().zip(self.rounds) {
                let most = rounds.saturating_mul(bandwidth as usize);
                let least = most.saturating_sub(slack);
                if stated.insert((sends.clone(), least, most)) {
                    self.formula.count(&sends, least, most)?;
                }
            }
        }
        Ok(())
    }

    /// For each rank, the chunks that its links can bring, less those that it needs.
    fn slack(&self) -> Vec<usize> {
        let rounds: usize = self.rounds.iter().sum();
        let mut slack = vec![0usize; self.problem.network.ranks()];
        for link in &self.problem.network.links {
            slack[link.to] =
                slack[link.to].saturating_add(rounds.saturating_mul(link.bandwidth as usize));
        }
        for &rank in self.problem.demands.iter().flat_map(|demand| &demand.to) {
            slack[rank] = slack[rank].saturating_sub(self.chunks);
        }
        slack
    }

    fn routing(&self) -> Routing {
        let mut steps = vec![Vec::new(); self.rounds.len()];
        for choice in self.choices.iter().filter(|choice| self.formula.is_true(choice.is_made)) {
            steps[choice.step].push(choice.hop);
        }
        self.problem.routing(self.chunks, steps)
    }
}
