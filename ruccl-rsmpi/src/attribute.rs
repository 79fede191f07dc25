//! Attributes of communicators, and their keys.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

use crate::argument::Arg;
use crate::handles::lock;
use crate::rank::Rank;
use crate::stack::Stack;
use crate::sys::{
    MPI_ANY_SOURCE, MPI_APPNUM, MPI_Comm, MPI_Comm_copy_attr_function,
    MPI_Comm_delete_attr_function, MPI_HOST, MPI_IO, MPI_PROC_NULL, MPI_TAG_UB, MPI_UNIVERSE_SIZE,
    MPI_WTIME_IS_GLOBAL,
};
use crate::{Result, invalid};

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

struct Key {
    callbacks: Callbacks,
    /// If the `mpi` crate created it, the ranks on which it has done so since the key was last freed.
    sharers: Option<Vec<usize>>,
}

/// Keys belong to the process.
///
/// The `mpi` crate keeps one for each type in a static, which any rank may fill and the first to finalize
/// empties. So a key outlives being freed, and ranks on which that crate gives the same callbacks share one.
static KEYS: Mutex<Vec<Key>> = Mutex::new(Vec::new());

impl Callbacks {
    fn addresses(self) -> [Option<usize>; 2] {
        [self.copy.map(|it| it as usize), self.delete.map(|it| it as usize)]
    }

    pub(crate) fn create_key(self) -> Result<c_int> {
        let (rank, is_shared) = (Rank::current()?.number, Stack::capture().is_through_rsmpi());
        let mut keys = lock(&KEYS);
        let fits = |key: &Key| {
            is_shared
                && key.callbacks.addresses() == self.addresses()
                && key.sharers.as_ref().is_some_and(|ranks| !ranks.contains(&rank))
        };
        let index = keys.iter().position(fits).unwrap_or_else(|| {
            keys.push(Key { callbacks: self, sharers: is_shared.then(Vec::new) });
            keys.len() - 1
        });
        keys[index].sharers.iter_mut().for_each(|ranks| ranks.push(rank));
        Ok((FIRST_KEY + index) as c_int)
    }

    fn of(key: c_int) -> Result<Self> {
        with_key(key, |key| key.callbacks)
    }
}

fn with_key<R>(key: c_int, look: impl FnOnce(&mut Key) -> R) -> Result<R> {
    let index = usize::try_from(key).ok().and_then(|key| key.checked_sub(FIRST_KEY));
    let found = index.and_then(|index| lock(&KEYS).get_mut(index).map(look));
    found.ok_or_else(|| invalid(format!("{key} is not a key that the program created")))
}

pub(crate) fn free_key(key: Arg<*mut c_int>) -> Result<()> {
    with_key(key.get()?.value(), |key| key.sharers.iter_mut().for_each(Vec::clear))?;
    key.set(0)
}

/// Values by key, oldest first. No borrow lasts while a callback runs, since that may make calls.
#[derive(Default)]
pub(crate) struct Attributes(RefCell<Vec<(c_int, *mut c_void)>>);

impl Attributes {
    pub(crate) fn get(&self, key: c_int) -> Result<Option<*mut c_void>> {
        let rank = Rank::current()?;
        let predefined = match key as u32 {
            MPI_TAG_UB => &c_int::MAX,
            MPI_IO => &MPI_ANY_SOURCE,
            MPI_HOST => &MPI_PROC_NULL,
            MPI_WTIME_IS_GLOBAL => &1,
            MPI_APPNUM => &0,
            MPI_UNIVERSE_SIZE => &rank.universe_size,
            _ => {
                Callbacks::of(key)?;
                return Ok(self.0.borrow().iter().find(|it| it.0 == key).map(|it| it.1));
            }
        };
        Ok(Some(std::ptr::from_ref(predefined).cast_mut().cast()))
    }

    pub(crate) fn set(&self, comm: MPI_Comm, key: c_int, value: *mut c_void) -> Result<()> {
        self.delete(comm, key)?;
        self.0.borrow_mut().push((key, value));
        Ok(())
    }

    pub(crate) fn delete(&self, comm: MPI_Comm, key: c_int) -> Result<()> {
        let Callbacks { delete, state, .. } = Callbacks::of(key)?;
        let old = self.0.borrow_mut().extract_if(.., |it| it.0 == key).next();
        let Some((delete, (_, value))) = delete.zip(old) else { return Ok(()) };
        // SAFETY: the program gave this function for the values of this key.
        check(unsafe { delete(comm, key, value, with_exposed_provenance_mut(state)) }, "delete")
    }

    pub(crate) fn clear(&self, comm: MPI_Comm) -> Result<()> {
        let attributes = self.0.borrow().clone();
        attributes.into_iter().rev().try_for_each(|(key, _)| self.delete(comm, key))
    }

    /// Those that a duplicate of `comm` gets.
    pub(crate) fn copy(&self, comm: MPI_Comm) -> Result<Self> {
        let (attributes, mut copies) = (self.0.borrow().clone(), Vec::new());
        for (key, value) in attributes {
            let Callbacks { copy: Some(copy), state, .. } = Callbacks::of(key)? else { continue };
            if copy as usize == DUPLICATE {
                copies.push((key, value));
                continue;
            }
            let (state, mut new, mut is_kept) =
                (with_exposed_provenance_mut(state), null_mut::<c_void>(), 0);
            // SAFETY: the program gave this function for the values of this key.
            let code =
                unsafe { copy(comm, key, state, value, (&raw mut new).cast(), &mut is_kept) };
            check(code, "copy")?;
            copies.extend((is_kept != 0).then_some((key, new)));
        }
        Ok(Self(RefCell::new(copies)))
    }
}

fn check(code: c_int, callback: &str) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(invalid(format!("an attribute's {callback} function returned {code}")))
    }
}
