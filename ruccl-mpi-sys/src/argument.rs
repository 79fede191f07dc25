//! A call's arguments, each paired with its name in the standard for error messages.

use std::ffi::{CStr, c_char, c_int};
use std::fmt;

use crate::sys::{MPI_ERR_ARG, MPI_ERR_COUNT, MPI_ERR_RANK, MPI_ERR_ROOT, MPI_ERR_TAG};
use crate::{Error, Result, invalid};

/// An argument, or an element of one. A pointer among them is null, or else valid for what the
/// standard says that its call does with it, and is used for nothing more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arg<T> {
    value: T,
    name: &'static str,
}

impl<T: Copy> Arg<T> {
    /// # Safety
    ///
    /// `value` is the argument `name` of a call that is under way, as the standard requires it to be.
    pub(crate) unsafe fn new(value: T, name: &'static str) -> Self {
        Self { value, name }
    }

    pub(crate) fn value(self) -> T {
        self.value
    }

    pub(crate) fn name(self) -> &'static str {
        self.name
    }
}

impl Arg<c_int> {
    pub(crate) fn count(self) -> Result<usize> {
        let negative = |_| self.refuse(format!("{} is negative: {self}", self.name));
        self.value.try_into().map_err(negative)
    }

    /// The number of one of `len` `things`.
    pub(crate) fn index(self, len: usize, things: &str) -> Result<usize> {
        let outside =
            || self.refuse(format!("{} {self} is not one of the {len} {things}", self.name));
        usize::try_from(self.value).ok().filter(|&index| index < len).ok_or_else(outside)
    }

    /// An error of the class that its name implies.
    fn refuse(self, problem: String) -> Error {
        let class = match self.name {
            "root" => MPI_ERR_ROOT,
            "dest" | "source" | "rank" | "ranks" => MPI_ERR_RANK,
            name if name.ends_with("tag") => MPI_ERR_TAG,
            name if name.contains("count") => MPI_ERR_COUNT,
            _ => MPI_ERR_ARG,
        };
        Error::of_class(class, problem)
    }

    /// None if it is the `special` value.
    pub(crate) fn unless(self, special: c_int) -> Option<Self> {
        (self.value != special).then_some(self)
    }
}

impl<T: Copy> Arg<*const T> {
    pub(crate) fn get(self) -> Result<Arg<T>> {
        self.check()?;
        // SAFETY: it is not null, so it is valid for its call to read.
        Ok(Arg { value: unsafe { self.value.read_unaligned() }, name: self.name })
    }

    /// The `len` elements of an array, which may be null if there are none.
    pub(crate) fn list(self, len: usize) -> Result<Vec<Arg<T>>> {
        if len > 0 {
            self.check()?;
        }
        (0..len).map(|at| Self { value: self.value.wrapping_add(at), ..self }.get()).collect()
    }

    fn check(self) -> Result<()> {
        if self.value.is_null() { Err(invalid(format!("{} is null", self.name))) } else { Ok(()) }
    }
}

impl<T> Arg<*mut T> {
    pub(crate) fn as_const(self) -> Arg<*const T> {
        Arg { value: self.value.cast_const(), name: self.name }
    }

    /// The same pointer, where the standard declares one type and means another.
    pub(crate) fn cast<U>(self) -> Arg<*mut U> {
        Arg { value: self.value.cast(), name: self.name }
    }
}

impl<T: Copy> Arg<*mut T> {
    pub(crate) fn get(self) -> Result<Arg<T>> {
        self.as_const().get()
    }

    pub(crate) fn set(self, value: T) -> Result<()> {
        self.as_const().check()?;
        // SAFETY: it is not null, so it is valid for its call to write.
        unsafe { self.value.write_unaligned(value) };
        Ok(())
    }

    /// An element of an array. Those of a null array are null.
    pub(crate) fn at(self, index: usize) -> Self {
        if self.value.is_null() {
            self
        } else {
            Self { value: self.value.wrapping_add(index), ..self }
        }
    }

    pub(crate) fn set_all(self, values: impl IntoIterator<Item = T>) -> Result<()> {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.at(index).set(value))
    }
}

impl Arg<*mut c_int> {
    pub(crate) fn set_count(self, count: usize) -> Result<()> {
        let too_large = |_| invalid(format!("{} would be {count}, which is no int", self.name));
        self.set(count.try_into().map_err(too_large)?)
    }

    pub(crate) fn set_flag(self, flag: bool) -> Result<()> {
        self.set(flag.into())
    }
}

impl Arg<*const c_char> {
    pub(crate) fn text(self) -> Result<String> {
        self.check()?;
        // SAFETY: it is not null, so it is a string that ends with a zero.
        Ok(unsafe { CStr::from_ptr(self.value) }.to_string_lossy().into_owned())
    }
}

impl Arg<*mut c_char> {
    /// Writes as much of `text` as fits in `capacity` with its final zero, and returns that length.
    pub(crate) fn write_text(self, text: &str, capacity: usize) -> Result<usize> {
        let text = &text.as_bytes()[..text.len().min(capacity - 1)];
        self.set_all(text.iter().chain(&[0]).map(|&byte| byte as c_char)).map(|()| text.len())
    }

    /// Like [`write_text`](Self::write_text), and stores the length in `len`.
    pub(crate) fn set_text(self, text: &str, capacity: u32, len: Arg<*mut c_int>) -> Result<()> {
        len.set_count(self.write_text(text, capacity as usize)?)
    }
}

impl<T: fmt::Display> fmt::Display for Arg<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
