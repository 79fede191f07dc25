//! Symmetries of a problem: permutations of the ranks that leave it unchanged.
//!
//! Requiring a solution to have the same symmetries divides the number of variables by the size of
//! the symmetry group. A problem may have only asymmetric solutions, so failing to find a symmetric
//! one proves nothing.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;

use super::problem::{Demand, Network, Problem};
use crate::topology::rank_set;

/// The renamings that are drawn at random, to build groups from.
const SAMPLES: usize = 48;
/// The comparisons of two ranks that drawing them all may take.
const PATIENCE: usize = 1 << 22;
/// The groups that are tried before solving with none.
const GROUPS: usize = 2;

/// Where each rank, and so each demand, goes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Renaming {
    pub(super) ranks: Vec<usize>,
    pub(super) demands: Vec<usize>,
}

/// Renamings that are closed under composition, of which only the identity fixes any demand.
pub(super) type Group = BTreeSet<Renaming>;

/// A few groups, the largest first, and last the one that holds only the identity.
pub(super) fn groups(problem: &Problem) -> Vec<Group> {
    let identity = Renaming {
        ranks: (0..problem.network.ranks()).collect(),
        demands: (0..problem.demands.len()).collect(),
    };
    let mut sampler = Sampler::new(problem);
    let mut samples: Vec<Renaming> = (0..SAMPLES).filter_map(|_| sampler.draw()).collect();
    let mut groups = Vec::new();
    for _ in 0..4 * GROUPS {
        sampler.rng.shuffle(&mut samples);
        let (mut group, mut generators) = (Group::from([identity.clone()]), Vec::new());
        for sample in &samples {
            if !group.contains(sample) {
                generators.push(sample);
                match generate(&identity, &generators) {
                    Some(larger) => group = larger,
                    None => _ = generators.pop(),
                }
            }
        }
        if group.len() > 1 && !groups.contains(&group) {
            groups.push(group);
        }
    }
    groups.sort_by_key(|group| usize::MAX - group.len());
    groups.truncate(GROUPS);
    groups.push(Group::from([identity]));
    groups
}

/// All products of `generators`, unless one of them fixes a demand or they far outnumber the ranks.
fn generate(identity: &Renaming, generators: &[&Renaming]) -> Option<Group> {
    let then = |first: &[usize], second: &[usize]| first.iter().map(|&it| second[it]).collect();
    let (mut group, mut fresh) = (Group::from([identity.clone()]), vec![identity.clone()]);
    while let Some(known) = fresh.pop() {
        for generator in generators {
            let product = Renaming {
                ranks: then(&known.ranks, &generator.ranks),
                demands: then(&known.demands, &generator.demands),
            };
            if group.insert(product.clone()) {
                let fixes_one = product.demands.iter().enumerate().any(|(from, &to)| from == to);
                if fixes_one || group.len() > 2 * identity.ranks.len() {
                    return None;
                }
                fresh.push(product);
            }
        }
    }
    Some(group)
}

/// Draws renamings by backtracking in a random order.
struct Sampler<'a> {
    problem: &'a Problem,
    /// The indices of equal demands.
    indices: HashMap<&'a Demand, Vec<usize>>,
    /// The demands that each rank holds, and needs. A renaming must keep both numbers.
    roles: Vec<(usize, usize)>,
    rng: Rng,
    patience: usize,
}

impl<'a> Sampler<'a> {
    fn new(problem: &'a Problem) -> Self {
        let mut indices = HashMap::<_, Vec<_>>::new();
        let mut roles = vec![(0, 0); problem.network.ranks()];
        for (index, demand) in problem.demands.iter().enumerate() {
            indices.entry(demand).or_default().push(index);
            demand.from.iter().for_each(|&rank| roles[rank].0 += 1);
            demand.to.iter().for_each(|&rank| roles[rank].1 += 1);
        }
        Self { problem, indices, roles, rng: Rng::with_seed(0), patience: PATIENCE }
    }

    fn draw(&mut self) -> Option<Renaming> {
        let mut ranks = Vec::new();
        self.extend(&mut ranks)?;
        let rename = |set: &[usize]| rank_set(set.iter().map(|&rank| ranks[rank]));
        let mut demands = vec![0; self.problem.demands.len()];
        for (demand, own) in &self.indices {
            let image = Demand { from: rename(&demand.from), to: rename(&demand.to) };
            let theirs = self.indices.get(&image).filter(|theirs| theirs.len() == own.len())?;
            own.iter().zip(theirs).for_each(|(&from, &to)| demands[from] = to);
        }
        Some(Renaming { ranks, demands })
    }

    /// Finds images for the ranks that have none yet.
    fn extend(&mut self, images: &mut Vec<usize>) -> Option<()> {
        let (network, rank) = (&self.problem.network, images.len());
        if rank == network.ranks() {
            return Some(());
        }
        let mut choices: Vec<usize> =
            (0..network.ranks()).filter(|&it| self.roles[it] == self.roles[rank]).collect();
        self.rng.shuffle(&mut choices);
        for image in choices {
            // A rank that is taken fails too, since only a rank itself is no hops away.
            let agrees = |(other, &its): (usize, &usize)| {
                relation(network, rank, other) == relation(network, image, its)
            };
            let agreeing = images.iter().enumerate().take_while(|&pair| agrees(pair)).count();
            self.patience = self.patience.checked_sub(agreeing + 1)?;
            if agreeing == rank {
                images.push(image);
                if self.extend(images).is_some() {
                    return Some(());
                }
                images.pop();
            }
        }
        None
    }
}

/// The hops and the bandwidth between two ranks, each way.
fn relation(network: &Network, a: usize, b: usize) -> [(usize, Option<u32>); 2] {
    [(a, b), (b, a)].map(|(from, to)| {
        (network.distance(from, to), network.topology.link(from, to).map(|link| link.bandwidth))
    })
}
