//! The objects behind handles.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::argument::Arg;
use crate::stack::Stack;
use crate::{Error, Result};

/// A handle of the standard ABI, which is a number.
pub(crate) trait Handle: Copy + PartialEq {
    /// What it stands for, as in "a datatype".
    const KIND: &'static str;
    const NULL: Self;
    const NULL_NAME: &'static str;
    /// The class of the error for a bad one.
    const CLASS: u32;
    /// Whether one that is never freed is a leak. Other checks cover requests and messages.
    const CAN_LEAK: bool;

    fn from_number(number: usize) -> Self;
    fn number(self) -> usize;
}

/// The ABI keeps lower numbers for predefined handles.
const FIRST_NUMBER: usize = 0x1000;

/// No number is used twice in a process, so a handle that is stale is noticed.
static NEXT_NUMBER: AtomicUsize = AtomicUsize::new(FIRST_NUMBER);

/// The kind of each handle that the program must free, and where it was made.
static UNFREED: Mutex<BTreeMap<usize, (&str, Stack)>> = Mutex::new(BTreeMap::new());

/// Notes that the current call has made `handle`, which is a leak unless it is freed.
pub(crate) fn note_creation<H: Handle>(handle: H) {
    let stack = Stack::capture();
    lock(&UNFREED).insert(handle.number(), (H::KIND, stack));
}

/// The kind and the stack of each handle that has not been freed.
pub(crate) fn leaks() -> Vec<(String, usize)> {
    lock(&UNFREED).values().map(|&(kind, stack)| (kind.to_owned(), stack.0)).collect()
}

/// Objects by their handles.
pub(crate) struct Table<T>(BTreeMap<usize, T>);

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(crate) fn add<H: Handle>(&mut self, object: T) -> H {
        let handle = H::from_number(NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        self.define(handle, object);
        if H::CAN_LEAK {
            note_creation(handle);
        }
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

    fn take<H: Handle>(&mut self, handle: Arg<H>) -> Result<T> {
        let number = handle.value().number();
        if number < FIRST_NUMBER && handle.value() != H::NULL {
            let problem = format!("{} is predefined, or not {}", handle.name(), H::KIND);
            return Err(Error::of_class(H::CLASS, problem));
        }
        lock(&UNFREED).remove(&number);
        self.0.remove(&number).ok_or_else(|| unknown(handle))
    }

    /// Takes the object out, and makes the handle at `place` null.
    pub(crate) fn free<H: Handle>(&mut self, place: Arg<*mut H>) -> Result<T> {
        let object = self.take(place.get()?)?;
        place.set(H::NULL).map(|()| object)
    }
}

fn unknown<H: Handle>(handle: Arg<H>) -> Error {
    let (name, kind, number) = (handle.name(), H::KIND, handle.value().number());
    Error::of_class(
        H::CLASS,
        if handle.value() == H::NULL {
            format!("{name} is {}", H::NULL_NAME)
        } else if (FIRST_NUMBER..NEXT_NUMBER.load(Ordering::Relaxed)).contains(&number) {
            format!("{name} has been freed, or is not {kind}")
        } else {
            format!("{name} is not {kind} that ruccl has: {number:#x}")
        },
    )
}

/// No code panics with one of this crate's locks held.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
