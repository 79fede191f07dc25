//! Working space for one worker, without the allocator.

use std::mem::MaybeUninit;

/// The most bytes that are taken from the stack.
pub(super) const LARGE: usize = 128 << 10;

type Word = MaybeUninit<*mut u8>;

/// Calls `work` with `words` words of space. Reserving stack touches each of its pages, so small
/// needs get a small frame.
#[inline]
pub(super) fn with_space(words: usize, work: impl FnOnce(&mut [Word])) {
    const SMALL_WORDS: usize = 256;
    const LARGE_WORDS: usize = LARGE / size_of::<Word>();
    if words <= SMALL_WORDS {
        on_stack::<SMALL_WORDS>(work);
    } else if words <= LARGE_WORDS {
        on_stack::<LARGE_WORDS>(work);
    } else {
        work(&mut Box::new_uninit_slice(words));
    }
}

#[inline(never)]
fn on_stack<const WORDS: usize>(work: impl FnOnce(&mut [Word])) {
    work(&mut [const { Word::uninit() }; WORDS]);
}
