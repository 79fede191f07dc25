//! Minimum cuts, by Dinic's algorithm for maximum flow.

use std::collections::VecDeque;

pub(super) const SOURCE: usize = 0;
pub(super) const SINK: usize = 1;
pub(super) const UNLIMITED: u128 = u128::MAX / 2;

const NONE: usize = usize::MAX;

pub(super) struct Graph {
    /// For each node, the latest arc out of it.
    first: Vec<usize>,
    /// Arc `i ^ 1` is the reverse of arc `i`.
    arcs: Vec<Arc>,
}

struct Arc {
    to: usize,
    /// The next arc out of the same node.
    next: usize,
    room: u128,
}

impl Graph {
    /// A graph of just the source and the sink.
    pub(super) fn new() -> Self {
        Self { first: vec![NONE; 2], arcs: Vec::new() }
    }

    /// Adds `count` nodes, and returns the first.
    pub(super) fn add_nodes(&mut self, count: usize) -> usize {
        self.first.resize(self.first.len() + count, NONE);
        self.first.len() - count
    }

    pub(super) fn add_arc(&mut self, from: usize, to: usize, capacity: u128) {
        for (from, to, room) in [(from, to, capacity), (to, from, 0)] {
            self.arcs.push(Arc { to, next: self.first[from], room });
            self.first[from] = self.arcs.len() - 1;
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
            while let Some(arc) = self.arcs.get(index) {
                if arc.room > 0 && levels[arc.to] == NONE {
                    levels[arc.to] = levels[node] + 1;
                    queue.push_back(arc.to);
                }
                index = arc.next;
            }
        }
        levels
    }

    /// Fills every path that goes one level deeper at each arc.
    fn block(&mut self, levels: &[usize]) {
        let (mut untried, mut path) = (self.first.clone(), Vec::<usize>::new());
        loop {
            let node = path.last().map_or(SOURCE, |&arc| self.arcs[arc].to);
            if node == SINK {
                let amount = path.iter().map(|&arc| self.arcs[arc].room).min().unwrap_or(0);
                for arc in path.drain(..) {
                    self.arcs[arc].room -= amount;
                    self.arcs[arc ^ 1].room += amount;
                }
            } else if let Some(arc) = self.arcs.get(untried[node]) {
                if arc.room > 0 && levels[arc.to] == levels[node] + 1 {
                    path.push(untried[node]);
                } else {
                    untried[node] = arc.next;
                }
            } else if let Some(dead_end) = path.pop() {
                untried[self.arcs[dead_end ^ 1].to] = self.arcs[dead_end].next;
            } else {
                return;
            }
        }
    }
}
