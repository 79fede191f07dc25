//! Info objects, which are sets of hints. ruccl keeps them, and acts on none.

use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use super::*;
use crate::argument::Arg;
use crate::entry::calls;
use crate::handles::{Handle, Table, lock};
use crate::{Error, Result};

/// Keys and values, oldest first.
type Hints = Vec<(String, String)>;

static INFOS: Mutex<Table<Hints>> = Mutex::new(Table::new());

calls! { call;
    fn MPI_Info_create(info: *mut MPI_Info) {
        info.set(lock(&INFOS).add(Hints::new()))
    }

    fn MPI_Info_dup(info: MPI_Info, newinfo: *mut MPI_Info) {
        let hints = info.hints()?;
        newinfo.set(lock(&INFOS).add(hints))
    }

    fn MPI_Info_free(info: *mut MPI_Info) {
        lock(&INFOS).free(info).map(drop)
    }

    fn MPI_Info_set(info: MPI_Info, key: *const c_char, value: *const c_char) {
        let key = bounded(key, MPI_MAX_INFO_KEY, MPI_ERR_INFO_KEY)?;
        let value = bounded(value, MPI_MAX_INFO_VAL, MPI_ERR_INFO_VALUE)?;
        let mut infos = lock(&INFOS);
        let hints = infos.get(info)?;
        match hints.iter_mut().find(|hint| hint.0 == key) {
            Some(hint) => hint.1 = value,
            None => hints.push((key, value)),
        }
        Ok(())
    }

    fn MPI_Info_delete(info: MPI_Info, key: *const c_char) {
        let key = key.text()?;
        let deleted = lock(&INFOS).get(info)?.extract_if(.., |hint| hint.0 == key).next();
        deleted.map(drop).ok_or_else(|| Error::of_class(MPI_ERR_INFO_NOKEY, format!("there is no hint {key:?}")))
    }

    fn MPI_Info_get(
        info: MPI_Info, key: *const c_char, valuelen: c_int, value: *mut c_char, flag: *mut c_int,
    ) {
        let Some(found) = info.look_up(key, flag)? else { return Ok(()) };
        value.write_text(&found, valuelen.count()? + 1).map(drop)
    }

    fn MPI_Info_get_valuelen(info: MPI_Info, key: *const c_char, valuelen: *mut c_int, flag: *mut c_int) {
        info.look_up(key, flag)?.map_or(Ok(()), |found| valuelen.set_count(found.len()))
    }

    fn MPI_Info_get_string(
        info: MPI_Info, key: *const c_char, buflen: *mut c_int, value: *mut c_char, flag: *mut c_int,
    ) {
        let Some(found) = info.look_up(key, flag)? else { return Ok(()) };
        if let capacity @ 1.. = buflen.get()?.count()? {
            value.write_text(&found, capacity)?;
        }
        buflen.set_count(found.len() + 1)
    }

    fn MPI_Info_get_nkeys(info: MPI_Info, nkeys: *mut c_int) {
        nkeys.set_count(info.hints()?.len())
    }

    fn MPI_Info_get_nthkey(info: MPI_Info, n: c_int, key: *mut c_char) {
        let hints = info.hints()?;
        key.write_text(&hints[n.index(hints.len(), "hints")?].0, MPI_MAX_INFO_KEY as usize).map(drop)
    }

    fn MPI_Comm_set_info(comm: MPI_Comm, info: MPI_Info) {
        comm.communicator().and_then(|_| info.check())
    }

    // It gives the hints that are in use.
    fn MPI_Comm_get_info(comm: MPI_Comm, info_used: *mut MPI_Info) {
        comm.communicator()?;
        info_used.set(lock(&INFOS).add(Hints::new()))
    }
}

impl Arg<MPI_Info> {
    /// Fails unless it is an info object or `MPI_INFO_NULL`.
    pub(super) fn check(self) -> Result<()> {
        if self.value() == MPI_Info::NULL { Ok(()) } else { self.hints().map(drop) }
    }

    fn hints(self) -> Result<Hints> {
        lock(&INFOS).get(self).cloned()
    }

    /// The value of `key`. It sets `flag` to whether there is one.
    fn look_up(self, key: Arg<*const c_char>, flag: Arg<*mut c_int>) -> Result<Option<String>> {
        let key = key.text()?;
        let found = self.hints()?.into_iter().find(|hint| hint.0 == key).map(|hint| hint.1);
        flag.set_flag(found.is_some()).map(|()| found)
    }
}

/// `text`, if it is not empty and fits in `capacity` with its final zero.
fn bounded(text: Arg<*const c_char>, capacity: u32, class: u32) -> Result<String> {
    let (name, text) = (text.name(), text.text()?);
    if (1..capacity as usize).contains(&text.len()) {
        return Ok(text);
    }
    let problem = format!("{name} has {} bytes, and needs 1 to {}", text.len(), capacity - 1);
    Err(Error::of_class(class, problem))
}
