//! The synchronisation primitives, which loom replaces when it checks the real code.

use std::{ops::Deref, sync::PoisonError, time::Duration};
#[cfg(not(ruccl_loom))]
pub(crate) use std::{sync as flavour, thread};

pub(crate) use flavour::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
pub(crate) use flavour::{Arc, MutexGuard};
#[cfg(ruccl_loom)]
pub(crate) use loom::{cell::UnsafeCell, sync as flavour, thread};

macro_rules! mutex {
    ($flavour:ident) => {
        /// A mutex that ignores poisoning: ruccl runs none of the user's code under its locks.
        #[derive(Debug, Default)]
        pub(crate) struct Mutex<T>($flavour::Mutex<T>);

        impl<T> Mutex<T> {
            pub(crate) fn new(value: T) -> Self {
                Self($flavour::Mutex::new(value))
            }

            #[inline]
            pub(crate) fn lock(&self) -> $flavour::MutexGuard<'_, T> {
                self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
            }
        }
    };
}

mutex!(flavour);

/// For data that plays no part in the protocol, whose locks would only lengthen loom's search.
pub(crate) mod plain {
    use std::sync;

    mutex!(sync);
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

/// A value that one thread sets and others then read. Unlike `OnceLock`, it never blocks, and loom
/// can see it.
pub(crate) struct SetOnce<T> {
    is_claimed: std::sync::atomic::AtomicBool,
    is_set: AtomicBool,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: one thread writes the value, and others read it only after they have seen `is_set`.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> SetOnce<T> {
    /// Sets it, unless it has been set, and returns whether it did.
    #[inline]
    pub(crate) fn set(&self, value: T) -> bool {
        let is_first = !self.is_claimed.swap(true, Ordering::Relaxed);
        if is_first {
            // SAFETY: only this thread has claimed it, and nobody reads it before `is_set`.
            self.value.with_mut(|place| unsafe { *place = Some(value) });
            self.is_set.store(true, Ordering::Release);
        }
        is_first
    }

    /// The value, which `make` gives if there is none. It is none while another thread is setting it.
    #[inline]
    pub(crate) fn get_or_set(&self, make: impl FnOnce() -> T) -> Option<&T> {
        self.get().or_else(|| {
            self.set(make());
            self.get()
        })
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: it is never written again once `is_set`.
        let read = || self.value.with(|value| unsafe { (*value).as_ref() });
        self.is_set.load(Ordering::Acquire).then(read).flatten()
    }
}

impl<T> Default for SetOnce<T> {
    fn default() -> Self {
        Self {
            is_claimed: false.into(),
            is_set: AtomicBool::new(false),
            value: UnsafeCell::new(None),
        }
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
