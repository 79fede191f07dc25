//! Which ranks share a node.

use crate::Spec;
use crate::formats::mscclpp::model::ChannelType;

#[derive(Clone, Copy)]
pub(super) struct Nodes {
    count: usize,
    size: usize,
}

impl Nodes {
    /// One node, unless `spec` says otherwise.
    pub(super) fn of(spec: &Spec) -> Self {
        let size = spec.ranks_per_node.unwrap_or(spec.ranks);
        Self { count: spec.ranks / size, size }
    }

    pub(super) fn channel_type(self, a: usize, b: usize) -> ChannelType {
        if a / self.size == b / self.size { ChannelType::Memory } else { ChannelType::Port }
    }

    /// The rank that is `distance` ahead of `rank`. Nodes and places within a node wrap separately.
    pub(super) fn ahead(self, rank: usize, distance: usize) -> usize {
        let node = (rank / self.size + distance / self.size) % self.count;
        node * self.size + (rank + distance) % self.size
    }

    /// How far `to` is [`ahead`](Self::ahead) of `from`.
    pub(super) fn distance(self, from: usize, to: usize) -> usize {
        let nodes = (self.count + to / self.size - from / self.size) % self.count;
        nodes * self.size + (self.size + to % self.size - from % self.size) % self.size
    }

    /// The rounds of a dissemination barrier: inside nodes, and then between ranks in the same place.
    pub(super) fn barrier_distances(self) -> impl Iterator<Item = usize> {
        let doublings = |end: usize| (0..).map(|bit| 1 << bit).take_while(move |&it| it < end);
        doublings(self.size).chain(doublings(self.count).map(move |nodes| nodes * self.size))
    }
}
