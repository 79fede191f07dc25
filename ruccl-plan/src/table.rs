//! A dense or sparse table with a value for each cell of a plan.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::PlanError;
use crate::memory;

/// Values by index, each `blank` until it is set.
#[derive(Debug)]
pub(crate) struct Table<T> {
    blank: T,
    entries: Entries<T>,
}

#[derive(Debug)]
enum Entries<T> {
    Dense(Vec<T>),
    Sparse(HashMap<u32, T, BuildHasherDefault<IndexHasher>>),
}

impl<T: Copy> Table<T> {
    /// For indices most of which are used. It starts with room for `len`.
    pub(crate) fn dense(len: usize, blank: T) -> Result<Self, PlanError> {
        Ok(Self { blank, entries: Entries::Dense(memory::filled(len, blank)?) })
    }

    /// For a few indices among many. It starts with room for `len` of them.
    pub(crate) fn sparse(len: usize, blank: T) -> Result<Self, PlanError> {
        let mut entries = HashMap::default();
        entries.try_reserve(len).map_err(memory::exhausted)?;
        Ok(Self { blank, entries: Entries::Sparse(entries) })
    }

    /// A dense table with no room yet.
    pub(crate) fn new(blank: T) -> Self {
        Self { blank, entries: Entries::Dense(Vec::new()) }
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> T {
        *match &self.entries {
            Entries::Dense(entries) => entries.get(index),
            Entries::Sparse(entries) => entries.get(&(index as u32)),
        }
        .unwrap_or(&self.blank)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: usize) -> Result<&mut T, PlanError> {
        match &mut self.entries {
            Entries::Dense(entries) => {
                if index >= entries.len() {
                    entries.try_reserve(index + 1 - entries.len()).map_err(memory::exhausted)?;
                    entries.resize(index + 1, self.blank);
                }
                Ok(&mut entries[index])
            }
            Entries::Sparse(entries) => {
                entries.try_reserve(1).map_err(memory::exhausted)?;
                Ok(entries.entry(index as u32).or_insert(self.blank))
            }
        }
    }

    pub(crate) fn clear(&mut self) {
        match &mut self.entries {
            Entries::Dense(entries) => entries.clear(),
            Entries::Sparse(entries) => entries.clear(),
        }
    }
}

/// One multiplication. Only the built-in algorithms choose these keys, so none is hostile.
#[derive(Default)]
struct IndexHasher(u64);

impl Hasher for IndexHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn write_u32(&mut self, index: u32) {
        self.0 = (self.0 ^ u64::from(index)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        // The table takes the low bits, and the high ones are the well mixed.
        self.0 ^ self.0 >> 32
    }
}
