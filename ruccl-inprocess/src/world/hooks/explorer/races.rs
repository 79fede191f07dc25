//! The decisions of a run that could have come out differently, had they waited.

use std::collections::BTreeSet;

use super::past::{Event, Past};

/// A decision that has been made.
#[derive(Clone, Copy)]
pub(super) struct Made {
    /// Its depth in the tree of choices. A run that only repeats another has left the tree.
    pub(super) node: Option<usize>,
    pub(super) event: Event,
}

#[derive(Default)]
pub(super) struct Races {
    /// The nodes that need a branch in which their decision waits.
    pub(super) nodes: BTreeSet<usize>,
    /// Whether a decision would have to wait for a stall to end, which no branch does.
    pub(super) has_stalled: bool,
}

impl Races {
    pub(super) fn insert(&mut self, decision: Made) {
        self.nodes.extend(decision.node);
    }

    /// Notes an event with this `past`, which would have changed the options of `decisions`. It races
    /// with those that it does not follow from.
    pub(super) fn check(&mut self, decisions: impl IntoIterator<Item = Made>, past: &Past) {
        for decision in decisions.into_iter().filter(|it| !past.contains(it.event)) {
            self.insert(decision);
            self.has_stalled |= decision.node.is_some() && past.stalled_after >= decision.event;
        }
    }
}
