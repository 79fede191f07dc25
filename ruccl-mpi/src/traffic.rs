//! Counting the bytes that a call moves, over all of its ranks.

use std::collections::HashMap;

use ruccl_core::CollectiveStats;

/// Which of a group's ranks share a machine.
#[derive(Debug)]
pub(crate) struct Nodes {
    node: Vec<usize>,
    /// For each rank, the number of ranks on other machines.
    far: Vec<usize>,
}

impl Nodes {
    /// Ranks with equal entries in `node` share a machine.
    pub(crate) fn new(node: Vec<usize>) -> Self {
        let mut sizes = HashMap::new();
        node.iter().for_each(|node| *sizes.entry(node).or_insert(0) += 1);
        let far = node.iter().map(|own| node.len() - sizes[own]).collect();
        Self { node, far }
    }

    pub(crate) fn of(&self, ranks: &[usize]) -> Self {
        Self::new(ranks.iter().map(|&rank| self.node[rank]).collect())
    }

    fn apart(&self, a: usize, b: usize) -> usize {
        usize::from(self.node[a] != self.node[b])
    }
}

/// Each method adds one step, in which data goes either way between the ranks that it names.
pub(crate) struct Traffic<'a> {
    nodes: &'a Nodes,
    stats: CollectiveStats,
}

impl<'a> Traffic<'a> {
    pub(crate) fn new(nodes: &'a Nodes) -> Self {
        Self { nodes, stats: CollectiveStats::default() }
    }

    pub(crate) fn stats(self) -> CollectiveStats {
        self.stats
    }

    /// Each flow is a size, how often it crosses between ranks, and how often between nodes.
    fn step(&mut self, flows: impl IntoIterator<Item = (usize, usize, usize)>) {
        let before = self.stats.transferred_bytes;
        for (bytes, crossings, far) in flows {
            self.stats.transferred_bytes += bytes * crossings;
            self.stats.inter_node_bytes += bytes * far;
        }
        self.stats.steps += usize::from(self.stats.transferred_bytes > before);
    }

    pub(crate) fn between(&mut self, a: usize, b: usize, bytes: usize) {
        self.step([(bytes, usize::from(a != b), self.nodes.apart(a, b))]);
    }

    /// `sizes[r]` between rank `r` and the root.
    pub(crate) fn with_root(&mut self, root: usize, sizes: &[usize]) {
        let nodes = self.nodes;
        let flow = |(rank, &bytes)| (bytes, usize::from(rank != root), nodes.apart(rank, root));
        self.step(sizes.iter().enumerate().map(flow));
    }

    /// `sizes[r]` between rank `r` and each other rank.
    pub(crate) fn with_all(&mut self, sizes: &[usize]) {
        let flows = sizes.iter().zip(&self.nodes.far);
        self.step(flows.map(|(&bytes, &far)| (bytes, sizes.len() - 1, far)));
    }

    /// `sizes[r]` between rank `r` and each other rank, leaving out the root, whose size is zero.
    pub(crate) fn with_all_but(&mut self, root: usize, sizes: &[usize]) {
        let nodes = self.nodes;
        let far = |rank: usize| nodes.far[rank] - nodes.apart(rank, root);
        self.step(
            sizes.iter().enumerate().map(|(rank, &bytes)| (bytes, sizes.len() - 2, far(rank))),
        );
    }

    /// `bytes` between each rank and each higher one.
    pub(crate) fn upward(&mut self, bytes: usize) {
        let (ranks, far) = (self.nodes.far.len(), self.nodes.far.iter().sum::<usize>());
        self.step([(bytes, ranks * (ranks - 1) / 2, far / 2)]);
    }

    /// `bytes(from, to)` for every ordered pair.
    pub(crate) fn pairwise(&mut self, bytes: impl Fn(usize, usize) -> usize) {
        let (nodes, ranks) = (self.nodes, self.nodes.far.len());
        let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        self.step(pairs.map(|(a, b)| (bytes(a, b), usize::from(a != b), nodes.apart(a, b))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_formula_equals_a_count_of_its_pairs() {
        let nodes = Nodes::new(vec![0, 0, 2, 0, 2, 5]);
        let (root, sizes) = (2, [3, 5, 0, 7, 11, 13]);
        let count = |step: &dyn Fn(&mut Traffic<'_>)| {
            let mut traffic = Traffic::new(&nodes);
            step(&mut traffic);
            traffic.stats()
        };
        let pairs = |bytes: &dyn Fn(usize, usize) -> usize| count(&|t| t.pairwise(bytes));
        let only = |wanted: bool, bytes: usize| if wanted { bytes } else { 0 };

        assert_eq!(count(&|t| t.with_all(&sizes)), pairs(&|a, _| sizes[a]));
        assert_eq!(count(&|t| t.with_root(1, &sizes)), pairs(&|a, b| only(b == 1, sizes[a])));
        assert_eq!(
            count(&|t| t.with_all_but(root, &sizes)),
            pairs(&|a, b| only(b != root, sizes[a]))
        );
        assert_eq!(count(&|t| t.upward(4)), pairs(&|a, b| only(a < b, 4)));
        let far = count(&|t| t.between(1, 2, 9));
        assert_eq!((far.steps, far.transferred_bytes, far.inter_node_bytes), (1, 9, 9));
        assert_eq!(count(&|t| t.between(1, 3, 9)).inter_node_bytes, 0);
        assert_eq!(count(&|t| t.between(1, 1, 9)), CollectiveStats::default());
    }
}
