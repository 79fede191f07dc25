//! The synchronisation primitives, which loom replaces when it checks the real code.

use std::{ops::Deref, sync::PoisonError, time::Duration};
#[cfg(not(ruccl_loom))]
pub(crate) use std::{sync as flavour, thread};

pub(crate) use flavour::MutexGuard;
pub(crate) use flavour::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
#[cfg(ruccl_loom)]
pub(crate) use loom::{cell::UnsafeCell, sync as flavour, thread};

/// A mutex that ignores poisoning: ruccl runs none of the user's code under its locks.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(flavour::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(flavour::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(flavour::Condvar);

impl Condvar {
    /// Sleeps until notified, or for at most `limit`, or for no reason.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        limit: Option<Duration>,
    ) -> MutexGuard<'a, T> {
        match limit {
            Some(limit) => {
                self.0.wait_timeout(guard, limit).unwrap_or_else(PoisonError::into_inner).0
            }
            None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
        }
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// `std`'s cell with loom's interface, which shows loom where each access begins and ends.
#[cfg(not(ruccl_loom))]
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(ruccl_loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Keeps a value on cache lines of its own. Processors fetch lines in pairs.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
