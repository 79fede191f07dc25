//! Making communicators, asking about them, and their attributes.

use std::ffi::{c_char, c_int, c_void};

use super::*;
use crate::argument::Arg;
use crate::attribute::{Callbacks, free_key};
use crate::entry::calls;
use crate::handles::lock;
use crate::invalid;
use crate::regroup::{self, Regrouping};

calls! { call;
    fn MPI_Comm_rank(comm: MPI_Comm, rank: *mut c_int) {
        rank.set_count(comm.communicator()?.rank)
    }

    fn MPI_Comm_size(comm: MPI_Comm, size: *mut c_int) {
        size.set_count(comm.communicator()?.size())
    }

    fn MPI_Comm_group(comm: MPI_Comm, group: *mut MPI_Group) {
        group.create(comm.communicator()?.group())
    }

    fn MPI_Comm_compare(comm1: MPI_Comm, comm2: MPI_Comm, result: *mut c_int) {
        result.set(comm1.communicator()?.compare(&*comm2.communicator()?) as c_int)
    }

    fn MPI_Comm_set_name(comm: MPI_Comm, comm_name: *const c_char) {
        let comm = comm.communicator()?;
        *lock(&comm.name) = Some(comm_name.text()?);
        Ok(())
    }

    fn MPI_Comm_get_name(comm: MPI_Comm, comm_name: *mut c_char, resultlen: *mut c_int) {
        let standard = match comm.value() {
            MPI_Comm::WORLD => "MPI_COMM_WORLD",
            MPI_Comm::SELF => "MPI_COMM_SELF",
            _ => "",
        };
        let name = comm.communicator()?.given_name();
        comm_name.set_text(name.as_deref().unwrap_or(standard), MPI_MAX_OBJECT_NAME, resultlen)
    }

    fn MPI_Comm_dup(comm: MPI_Comm, newcomm: *mut MPI_Comm) {
        newcomm.create(regroup::duplicate(call, comm)?)
    }

    fn MPI_Comm_dup_with_info(comm: MPI_Comm, info: MPI_Info, newcomm: *mut MPI_Comm) {
        info.check()?;
        newcomm.create(regroup::duplicate(call, comm)?)
    }

    fn MPI_Comm_idup(comm: MPI_Comm, newcomm: *mut MPI_Comm, request: *mut MPI_Request) {
        regroup::start_duplicate(call.immediate(), comm, newcomm)?.issue(request)
    }

    fn MPI_Comm_split(comm: MPI_Comm, color: c_int, key: c_int, newcomm: *mut MPI_Comm) {
        let comm = comm.communicator()?;
        let color = color.unless(MPI_UNDEFINED).map(Arg::count).transpose()?;
        let shown = color.map_or("MPI_UNDEFINED".to_owned(), |color| format!("color {color}"));
        let regrouping = Regrouping::new(call, &comm, format!("{shown}, key {key}"));
        newcomm.create(regrouping.split(color, key.value())?)
    }

    // All ranks are on one machine.
    fn MPI_Comm_split_type(
        comm: MPI_Comm, split_type: c_int, key: c_int, info: MPI_Info, newcomm: *mut MPI_Comm,
    ) {
        let (comm, kind) = (comm.communicator()?, split_type.unless(MPI_UNDEFINED));
        if kind.is_some_and(|kind| kind.value() as u32 != MPI_COMM_TYPE_SHARED) {
            return Err(invalid(format!("split_type {split_type} is not MPI_COMM_TYPE_SHARED")));
        }
        let regrouping = Regrouping::new(call, &comm, format!("key {key}"));
        newcomm.create(regrouping.split(kind.map(|_| 0), key.value())?)
    }

    fn MPI_Comm_create(comm: MPI_Comm, group: MPI_Group, newcomm: *mut MPI_Comm) {
        newcomm.create(regroup::create(call, &*comm.communicator()?, &group.ranks()?)?)
    }

    fn MPI_Comm_create_group(comm: MPI_Comm, group: MPI_Group, tag: c_int, newcomm: *mut MPI_Comm) {
        let (comm, group) = (comm.communicator()?, group.ranks()?);
        newcomm.create(regroup::create_group(call, &comm, &group, tag.count()?)?)
    }

    fn MPI_Comm_free(comm: *mut MPI_Comm) {
        comm.free()
    }

    fn MPI_Comm_disconnect(comm: *mut MPI_Comm) {
        comm.free()
    }

    fn MPI_Intercomm_create(
        local_comm: MPI_Comm, local_leader: c_int, peer_comm: MPI_Comm, remote_leader: c_int,
        tag: c_int, newintercomm: *mut MPI_Comm,
    ) {
        let local = (local_comm.communicator()?, local_leader);
        newintercomm.create(regroup::connect(call, local, (peer_comm, remote_leader), tag)?)
    }

    fn MPI_Intercomm_merge(intercomm: MPI_Comm, high: c_int, newintracomm: *mut MPI_Comm) {
        newintracomm.create(regroup::merge(call, &*intercomm.communicator()?, high.value() != 0)?)
    }

    fn MPI_Comm_test_inter(comm: MPI_Comm, flag: *mut c_int) {
        flag.set_flag(comm.communicator()?.is_inter())
    }

    fn MPI_Comm_remote_size(comm: MPI_Comm, size: *mut c_int) {
        let comm = comm.communicator()?;
        comm.check_inter(true).and(size.set_count(comm.peers().len()))
    }

    fn MPI_Comm_remote_group(comm: MPI_Comm, group: *mut MPI_Group) {
        let comm = comm.communicator()?;
        comm.check_inter(true).and(group.create(comm.peer_group()))
    }

    fn MPI_Comm_create_keyval(
        copy: MPI_Comm_copy_attr_function, delete: MPI_Comm_delete_attr_function,
        keyval: *mut c_int, extra_state: *mut c_void,
    ) {
        let state = extra_state.value().expose_provenance();
        keyval.set(Callbacks { copy: copy.value(), delete: delete.value(), state }.create_key())
    }

    fn MPI_Comm_free_keyval(keyval: *mut c_int) {
        free_key(keyval)
    }

    fn MPI_Comm_set_attr(comm: MPI_Comm, keyval: c_int, attribute_val: *mut c_void) {
        comm.communicator()?.attributes.set(comm.value(), keyval.value(), attribute_val.value())
    }

    fn MPI_Comm_get_attr(
        comm: MPI_Comm, keyval: c_int, attribute_val: *mut c_void, flag: *mut c_int,
    ) {
        let value = comm.communicator()?.attributes.get(keyval.value())?;
        flag.set_flag(value.is_some())?;
        attribute_val.cast().set(value.unwrap_or_default())
    }

    fn MPI_Comm_delete_attr(comm: MPI_Comm, keyval: c_int) {
        comm.communicator()?.attributes.delete(comm.value(), keyval.value())
    }
}
