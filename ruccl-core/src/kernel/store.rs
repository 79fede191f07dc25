//! How the results of a fold are written.

/// A way to write a block.
pub(super) trait Store {
    const CAN_STREAM: bool = false;

    /// # Safety
    ///
    /// `to` is valid for writing a `T`, though perhaps not aligned for one.
    unsafe fn store<T: Copy>(to: *mut T, block: T, streams: bool);
}

pub(super) struct Cached;

impl Store for Cached {
    #[inline(always)]
    unsafe fn store<T: Copy>(to: *mut T, block: T, _: bool) {
        // SAFETY: `to` is valid for writing a `T`, and this needs no alignment.
        unsafe { to.write_unaligned(block) }
    }
}
