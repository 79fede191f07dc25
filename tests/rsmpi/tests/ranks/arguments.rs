//! Arguments that the standard forbids, and calls in the wrong place, which only `mpi::ffi` can make.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use mpi::ffi::{self, MPI_Comm, MPI_Datatype};

use crate::{assert_reports, on_world};

/// The arguments of a send of one `i32` that is right until a test changes one.
struct Send {
    buffer: *const c_void,
    count: i32,
    datatype: MPI_Datatype,
    peer: i32,
    tag: i32,
    comm: MPI_Comm,
}

// In this file, each call is the mistake under test, which the stand-in refuses before it reads a buffer.

#[track_caller]
fn assert_send_is_refused(spoil: unsafe fn(&mut Send), cause: &str) {
    let program = |_: &mut _, _| unsafe {
        let (buffer, datatype) = ((&7 as *const i32).cast(), ffi::RSMPI_INT32_T);
        let mut send =
            Send { buffer, count: 1, datatype, peer: 0, tag: 0, comm: ffi::RSMPI_COMM_WORLD };
        spoil(&mut send);
        ffi::MPI_Send(send.buffer, send.count, send.datatype, send.peer, send.tag, send.comm);
    };
    assert_reports(|| on_world(1, program), &["rank 0, MPI_Send", cause]);
}

#[test]
fn a_buffer_must_not_be_null() {
    assert_send_is_refused(|send| send.buffer = null(), "is null");
}

#[test]
fn a_count_must_not_be_negative() {
    assert_send_is_refused(|send| send.count = -1, "count is negative: -1");
}

#[test]
fn a_peer_must_be_in_the_communicator() {
    assert_send_is_refused(|send| send.peer = 5, "5 is not one of the 1");
}

#[test]
fn a_tag_must_not_be_negative() {
    assert_send_is_refused(|send| send.tag = -7, "-7");
}

#[test]
fn a_communicator_must_not_be_null() {
    assert_send_is_refused(|send| send.comm = unsafe { ffi::RSMPI_COMM_NULL }, "is MPI_COMM_NULL");
}

#[test]
fn a_datatype_must_be_committed() {
    let derive = |send: &mut Send| {
        _ = unsafe { ffi::MPI_Type_contiguous(1, send.datatype, &mut send.datatype) }
    };
    assert_send_is_refused(derive, "has not been committed");
}

#[test]
fn a_datatype_must_not_have_been_freed() {
    let free = |send: &mut Send| unsafe {
        ffi::MPI_Type_contiguous(1, send.datatype, &mut send.datatype);
        ffi::MPI_Type_commit(&mut send.datatype);
        ffi::MPI_Type_free(&mut { send.datatype });
    };
    assert_send_is_refused(free, "freed");
}

#[test]
fn a_root_must_be_in_the_communicator() {
    let program = |_: &mut _, _| unsafe {
        ffi::MPI_Bcast(null_mut(), 0, ffi::RSMPI_INT32_T, 2, ffi::RSMPI_COMM_WORLD);
    };
    assert_reports(|| on_world(1, program), &["MPI_Bcast", "root 2 is not one of the 1"]);
}

#[test]
fn a_call_must_not_come_before_mpi_init() {
    let program = || _ = unsafe { ffi::MPI_Barrier(ffi::RSMPI_COMM_WORLD) };
    assert_reports(
        || ruccl_rsmpi::on_ranks(1, program),
        &["MPI_Barrier", "has not been initialized"],
    );
}
