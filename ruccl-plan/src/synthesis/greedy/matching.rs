//! Matching chunks to the links into one rank, by augmenting paths.

use fixedbitset::FixedBitSet;

use crate::synthesis::problem::Network;

/// What each link and switch can still carry in this round.
pub(super) struct Capacity<'a> {
    network: &'a Network,
    links: Vec<u32>,
    switches: Vec<u32>,
    taken: Vec<usize>,
}

impl<'a> Capacity<'a> {
    pub(super) fn new(network: &'a Network) -> Self {
        let links = network.links.iter().map(|link| link.bandwidth).collect();
        let switches = network.topology.switches().iter().map(|it| it.bandwidth()).collect();
        Self { network, links, switches, taken: Vec::new() }
    }

    /// Starts the next round.
    pub(super) fn refill(&mut self) {
        for link in self.taken.drain(..) {
            self.links[link] += 1;
            self.network.switches[link].iter().for_each(|&switch| self.switches[switch] += 1);
        }
    }

    pub(super) fn is_open(&self, link: usize) -> bool {
        self.links[link] > 0 && self.network.switches[link].iter().all(|&it| self.switches[it] > 0)
    }

    /// Takes one chunk's worth, and says whether that filled a switch.
    fn take(&mut self, link: usize) -> bool {
        self.taken.push(link);
        self.links[link] -= 1;
        let switches = &self.network.switches[link];
        switches.iter().for_each(|&switch| self.switches[switch] -= 1);
        switches.iter().any(|&switch| self.switches[switch] == 0)
    }
}

/// Gives as many `wanted` chunks as it can, the earliest first, one of the `open` links into a rank.
/// `holds` has the chunks of each sender. Returns each assigned chunk with its link.
pub(super) fn assign(
    wanted: impl Iterator<Item = usize>,
    open: Vec<usize>,
    holds: &[FixedBitSet],
    capacity: &mut Capacity<'_>,
) -> Vec<(usize, usize)> {
    let mut matching = Matching { capacity, holds, open, picks: Vec::new() };
    for chunk in wanted {
        if let Some(link) = matching.find_link(chunk) {
            matching.picks.push(Pick { chunk, link, is_stuck: false });
        }
        if matching.open.is_empty() {
            break;
        }
    }
    matching.picks.into_iter().map(|pick| (pick.chunk, pick.link)).collect()
}

struct Matching<'a, 'n> {
    capacity: &'a mut Capacity<'n>,
    holds: &'a [FixedBitSet],
    open: Vec<usize>,
    picks: Vec<Pick>,
}

struct Pick {
    chunk: usize,
    link: usize,
    /// Whether moving its chunk to another link is being tried, or has failed.
    is_stuck: bool,
}

impl Matching<'_, '_> {
    /// Claims a link that can bring `chunk`: an open one, or that of a pick that can move.
    fn find_link(&mut self, chunk: usize) -> Option<usize> {
        let (holds, network) = (self.holds, self.capacity.network);
        let has_chunk = |link: usize| holds[network.links[link].from].contains(chunk);
        if let Some(place) = self.open.iter().position(|&link| has_chunk(link)) {
            let link = self.open[place];
            if self.capacity.take(link) {
                self.open.retain(|&link| self.capacity.is_open(link));
            } else if !self.capacity.is_open(link) {
                self.open.remove(place);
            }
            return Some(link);
        }
        for index in 0..self.picks.len() {
            let Pick { chunk: other, link, is_stuck } = self.picks[index];
            if !is_stuck && has_chunk(link) {
                self.picks[index].is_stuck = true;
                if let Some(instead) = self.find_link(other) {
                    self.picks[index] = Pick { chunk: other, link: instead, is_stuck: false };
                    return Some(link);
                }
            }
        }
        None
    }
}
