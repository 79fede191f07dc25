//! Lower bounds from network flows.
//!
//! All the data that one rank needs must fit through the network as a flow. Checking such flows
//! step by step rules out most impossible sizes. These are counting arguments, which a SAT solver
//! handles very badly.

mod demand_set;
mod flow;

use std::cmp::Ordering;
use std::collections::HashMap;
use std::time::Instant;

use demand_set::{DemandSet, Timing};

use super::problem::Problem;
use crate::lockstep::Size;

/// Rounds for each chunk, exactly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ratio {
    rounds: u128,
    chunks: u128,
}

impl Ratio {
    pub(super) fn of(size: Size) -> Self {
        Self { rounds: size.rounds as u128, chunks: size.chunks as u128 }
    }

    /// The fewest whole rounds in which `chunks` chunks keep to this ratio.
    pub(super) fn rounds_for(self, chunks: usize) -> usize {
        (self.rounds * chunks as u128).div_ceil(self.chunks) as usize
    }

    pub(super) fn to_f64(self) -> f64 {
        self.rounds as f64 / self.chunks as f64
    }
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.rounds * other.chunks).cmp(&(other.rounds * self.chunks))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ratio {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ratio {}

/// Every chunk of some demands must cross links that have these bandwidths, one for each step.
struct Cut {
    demands: u128,
    bandwidths: Vec<u128>,
}

pub(super) struct Bounds<'a> {
    problem: &'a Problem,
    sets: Vec<DemandSet>,
    pub(super) steps: usize,
    pub(super) ratio: Ratio,
    /// By number of steps, the cuts found so far. Each holds for any chunks and rounds.
    cuts: HashMap<usize, Vec<Cut>>,
}

impl<'a> Bounds<'a> {
    pub(super) fn new(problem: &'a Problem) -> Self {
        let (network, sets) = (&problem.network, demand_set::all(problem));
        let (mut steps, mut hops) = (0, 0);
        for demand in &problem.demands {
            let (_, distance) = problem.farthest(demand);
            steps = distance.max(steps);
            hops += distance.max(demand.to.len()) as u128;
        }
        // To begin with, all links together must carry all hops.
        let bandwidth = network.links.iter().map(|link| u128::from(link.bandwidth)).sum();
        let mut ratio = Ratio { rounds: hops, chunks: bandwidth };
        for set in &sets {
            while let Some(cut) = set.obstacle(network, ratio.chunks, Timing::Anytime(ratio.rounds))
            {
                ratio = Ratio { rounds: cut.demands, chunks: cut.bandwidths[0] };
            }
        }
        Self { problem, sets, steps, ratio, cuts: HashMap::new() }
    }

    pub(super) fn allows(&self, size: Size) -> bool {
        (self.steps..=size.rounds).contains(&size.steps) && Ratio::of(size) >= self.ratio
    }

    /// Whether the cuts known so far leave room for steps that begin with these `rounds`.
    pub(super) fn allows_start(&self, size: Size, rounds: &[usize]) -> bool {
        let spare = size.rounds - rounds.iter().sum::<usize>() - (size.steps - rounds.len());
        self.cuts.get(&size.steps).into_iter().flatten().all(|cut| {
            let (known, rest) = cut.bandwidths.split_at(rounds.len());
            let so_far: u128 = known.iter().zip(rounds).map(|(each, &it)| each * it as u128).sum();
            let at_most =
                rest.iter().sum::<u128>() + rest.iter().max().unwrap_or(&0) * spare as u128;
            so_far + at_most >= cut.demands * size.chunks as u128
        })
    }

    /// Whether some flow cannot get through steps of these `rounds`. Its cut is remembered.
    pub(super) fn refutes(&mut self, chunks: usize, rounds: &[usize], deadline: Instant) -> bool {
        let (network, timing) = (&self.problem.network, Timing::Steps(rounds));
        let mut sets = self.sets.iter().take_while(|_| Instant::now() < deadline);
        let cut = sets.find_map(|set| set.obstacle(network, chunks as u128, timing));
        cut.map(|cut| self.cuts.entry(rounds.len()).or_default().push(cut)).is_some()
    }
}
