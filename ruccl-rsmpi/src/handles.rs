//! The objects behind handles.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::argument::Arg;
use crate::{Error, Result, invalid};

/// A handle of the standard ABI, which is a number.
pub(crate) trait Handle: Copy + PartialEq {
    /// What it stands for, as in "a datatype".
    const KIND: &'static str;
    const NULL: Self;
    const NULL_NAME: &'static str;

    fn from_number(number: usize) -> Self;
    fn number(self) -> usize;
}

/// The ABI keeps lower numbers for predefined handles.
const FIRST_NUMBER: usize = 0x1000;

/// No number is used twice in a process, so a handle that is stale, or another rank's, is noticed.
static NEXT_NUMBER: AtomicUsize = AtomicUsize::new(FIRST_NUMBER);

/// Objects by their handles, oldest first.
pub(crate) struct Table<T>(BTreeMap<usize, T>);

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(crate) fn add<H: Handle>(&mut self, object: T) -> H {
        let handle = H::from_number(NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        self.define(handle, object);
        handle
    }

    pub(crate) fn define(&mut self, handle: impl Handle, object: T) {
        self.0.insert(handle.number(), object);
    }

    pub(crate) fn find(&self, handle: impl Handle) -> Option<&T> {
        self.0.get(&handle.number())
    }

    pub(crate) fn get(&mut self, handle: Arg<impl Handle>) -> Result<&mut T> {
        self.0.get_mut(&handle.value().number()).ok_or_else(|| unknown(handle))
    }

    pub(crate) fn take<H: Handle>(&mut self, handle: Arg<H>) -> Result<T> {
        let number = handle.value().number();
        if number < FIRST_NUMBER && handle.value() != H::NULL {
            return Err(invalid(format!("{} is predefined, or not {}", handle.name(), H::KIND)));
        }
        self.0.remove(&number).ok_or_else(|| unknown(handle))
    }

    /// Takes the object out, and makes the handle at `place` null.
    pub(crate) fn free<H: Handle>(&mut self, place: Arg<*mut H>) -> Result<T> {
        let object = self.take(place.get()?)?;
        place.set(H::NULL).map(|()| object)
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new()
    }
}

fn unknown<H: Handle>(handle: Arg<H>) -> Error {
    let (name, kind, number) = (handle.name(), H::KIND, handle.value().number());
    invalid(if handle.value() == H::NULL {
        format!("{name} is {}", H::NULL_NAME)
    } else if (FIRST_NUMBER..NEXT_NUMBER.load(Ordering::Relaxed)).contains(&number) {
        format!(
            "{name} is not {kind} of this rank: it has been freed, or came through a static from another rank"
        )
    } else {
        format!("{name} is not {kind} that ruccl has: {number:#x}")
    })
}

/// No code panics with one of this crate's locks held.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
