//! Working space for a job's workers, which a repeated call does not allocate again.

use std::mem::MaybeUninit;

use crate::sync::plain::Mutex;

/// The most bytes that a worker's scratch should take, so that it stays in the cache.
pub(super) const BUDGET: usize = 128 << 10;

/// Up to this many words come from the stack, which may be small.
const STACK_WORDS: usize = 256;

type Word = MaybeUninit<usize>;

/// The space of the workers that are not using theirs.
#[derive(Debug, Default)]
pub(super) struct Pool(Mutex<Vec<Box<[Word]>>>);

impl Pool {
    /// Calls `work` with at least `words` words of space.
    #[inline]
    pub(super) fn with_space(&self, words: usize, work: impl FnOnce(&mut [Word])) {
        if words <= STACK_WORDS {
            return work(&mut [const { Word::uninit() }; STACK_WORDS]);
        }
        let spare = self.0.lock().pop().filter(|space| space.len() >= words);
        let mut space = spare.unwrap_or_else(|| Box::new_uninit_slice(words));
        work(&mut space);
        self.0.lock().push(space);
    }
}
