//! Attributes of communicators, and their keys.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{LazyLock, Mutex};

use crate::argument::Arg;
use crate::handles::lock;
use crate::sys::{
    MPI_ANY_SOURCE, MPI_APPNUM, MPI_Comm, MPI_Comm_copy_attr_function,
    MPI_Comm_delete_attr_function, MPI_HOST, MPI_IO, MPI_PROC_NULL, MPI_TAG_UB, MPI_UNIVERSE_SIZE,
    MPI_WTIME_IS_GLOBAL,
};
use crate::{Result, invalid, link};

/// The ABI keeps lower numbers for predefined keys.
const FIRST_KEY: usize = 0x1000;

/// The address that stands for `MPI_COMM_DUP_FN`.
const DUPLICATE: usize = 1;

#[derive(Clone, Copy)]
pub(crate) struct Callbacks {
    pub(crate) copy: MPI_Comm_copy_attr_function,
    pub(crate) delete: MPI_Comm_delete_attr_function,
    pub(crate) state: usize,
}

/// The callbacks of each key. They outlive its being freed, as its attributes may.
static KEYS: Mutex<Vec<Callbacks>> = Mutex::new(Vec::new());

impl Callbacks {
    pub(crate) fn create_key(self) -> c_int {
        let mut keys = lock(&KEYS);
        keys.push(self);
        (FIRST_KEY + keys.len() - 1) as c_int
    }

    fn of(key: c_int) -> Result<Self> {
        let index = usize::try_from(key).ok().and_then(|key| key.checked_sub(FIRST_KEY));
        let found = index.and_then(|index| lock(&KEYS).get(index).copied());
        found.ok_or_else(|| invalid(format!("{key} is not a key that the program created")))
    }
}

pub(crate) fn free_key(key: Arg<*mut c_int>) -> Result<()> {
    Callbacks::of(key.get()?.value()).and_then(|_| key.set(0))
}

/// The addresses of values by key, oldest first. It is not locked while a callback runs, since that may
/// make calls.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<(c_int, usize)>>);

impl Attributes {
    pub(crate) fn get(&self, key: c_int) -> Result<Option<*mut c_void>> {
        static UNIVERSE_SIZE: LazyLock<c_int> = LazyLock::new(|| link::welcome().ranks as c_int);
        let predefined = match key as u32 {
            MPI_TAG_UB => &c_int::MAX,
            MPI_IO => &MPI_ANY_SOURCE,
            MPI_HOST => &MPI_PROC_NULL,
            MPI_WTIME_IS_GLOBAL | MPI_APPNUM => &0,
            MPI_UNIVERSE_SIZE => &*UNIVERSE_SIZE,
            _ => {
                Callbacks::of(key)?;
                let found = lock(&self.0).iter().find(|it| it.0 == key).map(|it| it.1);
                return Ok(found.map(with_exposed_provenance_mut));
            }
        };
        Ok(Some(std::ptr::from_ref(predefined).cast_mut().cast()))
    }

    pub(crate) fn set(&self, comm: MPI_Comm, key: c_int, value: *mut c_void) -> Result<()> {
        self.delete(comm, key)?;
        lock(&self.0).push((key, value.expose_provenance()));
        Ok(())
    }

    pub(crate) fn delete(&self, comm: MPI_Comm, key: c_int) -> Result<()> {
        let Callbacks { delete, state, .. } = Callbacks::of(key)?;
        let old = lock(&self.0).extract_if(.., |it| it.0 == key).next();
        let Some((delete, (_, value))) = delete.zip(old) else { return Ok(()) };
        let [value, state] = [value, state].map(with_exposed_provenance_mut);
        // SAFETY: the program gave this function for the values of this key.
        check(unsafe { delete(comm, key, value, state) }, "delete")
    }

    pub(crate) fn clear(&self, comm: MPI_Comm) -> Result<()> {
        let attributes = lock(&self.0).clone();
        attributes.into_iter().rev().try_for_each(|(key, _)| self.delete(comm, key))
    }

    /// Those that a duplicate of `comm` gets.
    pub(crate) fn copy(&self, comm: MPI_Comm) -> Result<Self> {
        let (attributes, mut copies) = (lock(&self.0).clone(), Vec::new());
        for (key, value) in attributes {
            let Callbacks { copy: Some(copy), state, .. } = Callbacks::of(key)? else { continue };
            if copy as usize == DUPLICATE {
                copies.push((key, value));
                continue;
            }
            let [value, state] = [value, state].map(with_exposed_provenance_mut);
            let (mut new, mut is_kept) = (null_mut::<c_void>(), 0);
            // SAFETY: the program gave this function for the values of this key.
            let code =
                unsafe { copy(comm, key, state, value, (&raw mut new).cast(), &mut is_kept) };
            check(code, "copy")?;
            copies.extend((is_kept != 0).then_some((key, new.expose_provenance())));
        }
        Ok(Self(Mutex::new(copies)))
    }
}

fn check(code: c_int, callback: &str) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(invalid(format!("an attribute's {callback} function returned {code}")))
    }
}
