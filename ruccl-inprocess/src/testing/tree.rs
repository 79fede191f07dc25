//! The tree of choices that [`explore_all`](super::explore_all) searches, one path a run.
//!
//! Each run repeats an earlier one up to some node, takes another branch there, and chooses at random
//! below it. The branch nearest the root goes first. So no path is taken twice, and a search that is cut
//! off has varied both its early and its late choices.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::random::SplitMix64;

#[derive(Default)]
pub(super) struct Tree {
    path: Path,
    /// How many nodes the current run has reached.
    depth: usize,
    /// How many of its nodes the current run takes from an earlier one.
    repeated: usize,
    /// The depths at which the current run has shown that waiting could give another option.
    waits: BTreeSet<usize>,
    /// The nodes that have been given a branch for waiting, by discoverer and depth.
    nodes_with_waits: HashSet<(usize, usize)>,
    /// The branches that no run has taken, by the number of forks above them and then by age.
    untried: BTreeMap<(usize, usize), Branch>,
    branches_made: usize,
    runs_ended: usize,
    random: SplitMix64,
    /// Whether a run has failed to repeat an earlier one.
    has_diverged: bool,
}

#[derive(Default)]
struct Path {
    /// By depth. A node that had one option and took it is left out, as most are.
    forks: Vec<Node>,
    /// For each stretch of the path, its first depth and the run that discovered it. Run 0 is left out.
    discoverers: Vec<(usize, usize)>,
}

#[derive(Clone, Copy)]
struct Node {
    depth: usize,
    options: usize,
    /// `options` itself stands for waiting until there are others.
    chosen: usize,
}

/// The path that follows `stem` down to `node`.
struct Branch {
    stem: Arc<Path>,
    node: Node,
}

impl Path {
    fn forks_above(&self, depth: usize) -> &[Node] {
        &self.forks[..self.forks.partition_point(|fork| fork.depth < depth)]
    }

    fn node(&self, depth: usize) -> Node {
        let fork = self.forks_above(depth + 1).last().filter(|fork| fork.depth == depth);
        fork.copied().unwrap_or(Node { depth, options: 1, chosen: 0 })
    }

    fn discoverer(&self, depth: usize) -> usize {
        self.discoverers.iter().rfind(|(first, _)| *first <= depth).map_or(0, |(_, run)| *run)
    }

    /// The nodes above `depth`. Those from there on are for `run` to discover.
    fn cut(&self, depth: usize, run: usize) -> Self {
        let kept = self.discoverers.iter().copied().filter(|(first, _)| *first < depth);
        let discoverers = kept.chain([(depth, run)]).collect();
        Self { forks: self.forks_above(depth).to_vec(), discoverers }
    }
}

impl Tree {
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn has_diverged(&self) -> bool {
        self.has_diverged
    }

    /// Reaches the next node, and returns one of `0..options`, or `options` to wait for others.
    pub(super) fn choose(&mut self, options: usize) -> usize {
        let depth = self.depth;
        if depth < self.repeated && self.path.node(depth).options != options {
            self.diverge();
        }
        self.depth += 1;
        if depth >= self.repeated && options > 1 {
            // The first run takes the first options, which gives the shortest schedule.
            let chosen = if self.runs_ended == 0 { 0 } else { self.random.below(options) };
            self.path.forks.push(Node { depth, options, chosen });
        }
        self.path.node(depth).chosen
    }

    /// Gives up repeating an earlier run, which the current one has left by itself.
    fn diverge(&mut self) {
        self.path = self.path.cut(self.depth, self.runs_ended);
        (self.repeated, self.has_diverged) = (self.depth, true);
    }

    /// Notes that the node at `depth` could have had another option, had it waited.
    pub(super) fn allow_waiting(&mut self, depth: usize) {
        self.waits.insert(depth);
    }

    /// The depth and the choice of each node in `depths` whose choice is not 0.
    pub(super) fn choices(&self, depths: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let forks = self.path.forks.iter().map(|fork| (fork.depth, fork.chosen));
        forks.filter(move |(depth, chosen)| depths.contains(depth) && *chosen > 0)
    }

    /// Ends the current run, and returns whether there is another path. It forgets the branches that
    /// `runs_left` more runs cannot reach.
    pub(super) fn advance(&mut self, runs_left: usize) -> bool {
        if self.depth < self.repeated {
            self.diverge();
        }
        self.add_branches();
        while self.untried.len() > runs_left.saturating_add(1) {
            self.untried.pop_last();
        }
        let Some((_, Branch { stem, node })) = self.untried.pop_first() else { return false };
        (self.depth, self.repeated) = (0, node.depth + 1);
        self.runs_ended += 1;
        self.path = stem.cut(self.repeated, self.runs_ended);
        self.path.forks.pop_if(|fork| fork.depth == node.depth);
        self.path.forks.push(node);
        true
    }

    /// Adds the branches that the current run has discovered.
    fn add_branches(&mut self) {
        let stem = Arc::new(std::mem::take(&mut self.path));
        let new_forks = stem.forks.iter().filter(|fork| fork.depth >= self.repeated);
        let other_options = new_forks.flat_map(|&fork| {
            let others = (0..fork.options).filter(move |&option| option != fork.chosen);
            others.map(move |chosen| Node { chosen, ..fork })
        });
        let waits = std::mem::take(&mut self.waits)
            .into_iter()
            .filter(|&depth| self.nodes_with_waits.insert((stem.discoverer(depth), depth)))
            .map(|depth| stem.node(depth))
            .map(|node| Node { chosen: node.options, ..node });
        for node in other_options.chain(waits) {
            self.branches_made += 1;
            let priority = (stem.forks_above(node.depth).len(), self.branches_made);
            self.untried.insert(priority, Branch { stem: Arc::clone(&stem), node });
        }
    }
}
