//! The events that happened before an event, in the causal sense.

/// Events are numbered from 1, as they happen.
pub(super) type Event = usize;

/// A set of events.
#[derive(Clone, Default)]
pub(super) struct Past {
    bits: Vec<u64>,
    /// The latest event after which one of its polls failed because nothing else could happen, or 0.
    pub(super) stalled_after: Event,
}

impl Past {
    pub(super) fn contains(&self, event: Event) -> bool {
        self.bits.get(event / 64).is_some_and(|word| word >> (event % 64) & 1 == 1)
    }

    pub(super) fn insert(&mut self, event: Event) {
        self.bits.resize(self.bits.len().max(event / 64 + 1), 0);
        self.bits[event / 64] |= 1 << (event % 64);
    }

    pub(super) fn include(&mut self, other: &Self) {
        self.bits.resize(self.bits.len().max(other.bits.len()), 0);
        self.bits.iter_mut().zip(&other.bits).for_each(|(own, other)| *own |= other);
        self.stalled_after = self.stalled_after.max(other.stalled_after);
    }
}
