//! What an event follows from.

/// A set of events, which are numbered as they happen.
#[derive(Clone, Default)]
pub(super) struct Past(Vec<u64>);

impl Past {
    pub(super) fn contains(&self, event: usize) -> bool {
        self.0.get(event / 64).is_some_and(|word| word >> (event % 64) & 1 == 1)
    }

    pub(super) fn insert(&mut self, event: usize) {
        self.0.resize(self.0.len().max(event / 64 + 1), 0);
        self.0[event / 64] |= 1 << (event % 64);
    }

    pub(super) fn include(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own |= other);
    }
}
