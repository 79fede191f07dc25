//! What `coroutines.rs` comes to without the feature: every caller is a thread of the system.

use std::{io, ptr};

use ruccl_core::backend::ThreadBody;

use super::ThreadId;
pub(crate) use crate::sync::thread::panicking as is_unwinding;

pub(super) fn current(_: usize) -> Option<ThreadId> {
    None
}

pub(super) fn switch(_: Option<ThreadId>) {}

pub(super) fn spawn(_: usize, _: ThreadId, _: ThreadBody) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// A number that no other live thread has.
#[inline]
pub(crate) fn identity() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
