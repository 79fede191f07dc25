//! A map from the threads of a world, in which finding a rank's first thread takes no search.

use std::collections::BTreeMap;

use super::ThreadId;

pub(super) struct PerThread<T> {
    first: Vec<Option<T>>,
    spawned: BTreeMap<ThreadId, T>,
    len: usize,
}

impl<T> PerThread<T> {
    /// A map with a value for the first thread of each rank.
    pub(super) fn new(first: impl IntoIterator<Item = T>) -> Self {
        let first = Vec::from_iter(first.into_iter().map(Some));
        Self { len: first.len(), first, spawned: BTreeMap::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: ThreadId) -> Option<&mut T> {
        match self.first.get_mut(id.0) {
            Some(first) => first.as_mut(),
            None => self.spawned.get_mut(&id),
        }
    }

    /// Adds a spawned thread.
    pub(super) fn insert(&mut self, id: ThreadId, value: T) {
        self.len += usize::from(self.spawned.insert(id, value).is_none());
    }

    pub(super) fn remove(&mut self, id: ThreadId) -> Option<T> {
        let removed = match self.first.get_mut(id.0) {
            Some(first) => first.take(),
            None => self.spawned.remove(&id),
        };
        removed.inspect(|_| self.len -= 1)
    }

    /// Takes every value out.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        let Self { first, spawned, .. } = std::mem::replace(self, Self::new([]));
        first.into_iter().flatten().chain(spawned.into_values())
    }
}
