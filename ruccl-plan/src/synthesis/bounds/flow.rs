//! Minimum cuts, by Dinic's algorithm for maximum flow.

use std::collections::VecDeque;

pub(super) const SOURCE: usize = 0;
pub(super) const SINK: usize = 1;
pub(super) const UNLIMITED: u128 = u128::MAX / 2;

const NONE: usize = usize::MAX;

pub(super) struct Graph {
    /// For each node, the latest edge out of it.
    first: Vec<usize>,
    /// Edge `i ^ 1` is the reverse of edge `i`.
    edges: Vec<Edge>,
}

struct Edge {
    to: usize,
    /// The next edge out of the same node.
    next: usize,
    capacity: u128,
}

impl Graph {
    /// A graph of just the source and the sink.
    pub(super) fn new() -> Self {
        Self { first: vec![NONE; 2], edges: Vec::new() }
    }

    /// Adds `count` nodes, and returns the first.
    pub(super) fn add_nodes(&mut self, count: usize) -> usize {
        self.first.resize(self.first.len() + count, NONE);
        self.first.len() - count
    }

    pub(super) fn add_arc(&mut self, from: usize, to: usize, capacity: u128) {
        for (from, to, capacity) in [(from, to, capacity), (to, from, 0)] {
            self.edges.push(Edge { to, next: self.first[from], capacity });
            self.first[from] = self.edges.len() - 1;
        }
    }

    /// For each node, whether it is on the source's side of a minimum cut.
    pub(super) fn minimum_cut(mut self) -> Vec<bool> {
        loop {
            let levels = self.levels();
            if levels[SINK] == NONE {
                return levels.into_iter().map(|level| level != NONE).collect();
            }
            self.block(&levels);
        }
    }

    fn levels(&self) -> Vec<usize> {
        let mut levels = vec![NONE; self.first.len()];
        levels[SOURCE] = 0;
        let mut queue = VecDeque::from([SOURCE]);
        while let Some(node) = queue.pop_front() {
            let mut index = self.first[node];
            while let Some(edge) = self.edges.get(index) {
                if edge.capacity > 0 && levels[edge.to] == NONE {
                    levels[edge.to] = levels[node] + 1;
                    queue.push_back(edge.to);
                }
                index = edge.next;
            }
        }
        levels
    }

    /// Fills every path that goes one level deeper at each edge.
    fn block(&mut self, levels: &[usize]) {
        let (mut untried, mut path) = (self.first.clone(), Vec::<usize>::new());
        loop {
            let node = path.last().map_or(SOURCE, |&edge| self.edges[edge].to);
            if node == SINK {
                let amount = path.iter().map(|&edge| self.edges[edge].capacity).min().unwrap_or(0);
                for edge in path.drain(..) {
                    self.edges[edge].capacity -= amount;
                    self.edges[edge ^ 1].capacity += amount;
                }
            } else if let Some(edge) = self.edges.get(untried[node]) {
                if edge.capacity > 0 && levels[edge.to] == levels[node] + 1 {
                    path.push(untried[node]);
                } else {
                    untried[node] = edge.next;
                }
            } else if let Some(dead_end) = path.pop() {
                untried[self.edges[dead_end ^ 1].to] = self.edges[dead_end].next;
            } else {
                return;
            }
        }
    }
}
