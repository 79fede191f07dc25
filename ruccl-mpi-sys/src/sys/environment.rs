//! Starting, ending, and facts about the library.

use std::ffi::{c_char, c_double, c_int};
use std::sync::LazyLock;
use std::time::Instant;

use super::*;
use crate::entry::calls;
use crate::handles::Handle;
use crate::{Error, invalid, mistake, process};

const LEVELS: [u32; 4] =
    [MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED, MPI_THREAD_MULTIPLE];

calls! { call;
    fn MPI_Init(argc: *mut c_int, argv: *mut *mut *mut c_char) {
        process::initialize(MPI_THREAD_SINGLE as c_int)
    }

    fn MPI_Init_thread(
        argc: *mut c_int, argv: *mut *mut *mut c_char, required: c_int, provided: *mut c_int,
    ) {
        if !LEVELS.contains(&(required.value() as u32)) {
            return Err(invalid(format!("{required} is not a level of threading")));
        }
        process::initialize(required.value()).and_then(|()| provided.set(required.value()))
    }

    fn MPI_Query_thread(provided: *mut c_int) {
        provided.set(process::threading().unwrap_or_default())
    }

    fn MPI_Is_thread_main(flag: *mut c_int) {
        flag.set_flag(process::is_main_thread())
    }

    fn MPI_Initialized(flag: *mut c_int) {
        flag.set_flag(process::threading().is_some())
    }

    fn MPI_Finalize() {
        process::finalize()
    }

    fn MPI_Finalized(flag: *mut c_int) {
        flag.set_flag(process::is_finalized())
    }

    fn MPI_Abort(comm: MPI_Comm, errorcode: c_int) {
        Err(mistake(format!("the program aborted with code {errorcode}")))
    }

    fn MPI_Get_version(version: *mut c_int, subversion: *mut c_int) {
        version.set(MPI_VERSION as c_int).and(subversion.set(MPI_SUBVERSION as c_int))
    }

    fn MPI_Get_library_version(version: *mut c_char, resultlen: *mut c_int) {
        version.set_text("ruccl", MPI_MAX_LIBRARY_VERSION_STRING, resultlen)
    }

    fn MPI_Get_processor_name(name: *mut c_char, resultlen: *mut c_int) {
        name.set_text("localhost", MPI_MAX_PROCESSOR_NAME, resultlen)
    }

    fn MPI_Comm_get_parent(parent: *mut MPI_Comm) {
        parent.set(MPI_Comm::NULL)
    }

    fn MPI_Comm_spawn(
        command: *const c_char, argv: *mut *mut c_char, maxprocs: c_int, info: MPI_Info,
        root: c_int, comm: MPI_Comm, intercomm: *mut MPI_Comm, array_of_errcodes: *mut c_int,
    ) {
        Err(no_spawning())
    }

    fn MPI_Comm_spawn_multiple(
        count: c_int, array_of_commands: *mut *mut c_char, array_of_argv: *mut *mut *mut c_char,
        array_of_maxprocs: *const c_int, array_of_info: *const MPI_Info, root: c_int,
        comm: MPI_Comm, intercomm: *mut MPI_Comm, array_of_errcodes: *mut c_int,
    ) {
        Err(no_spawning())
    }
}

fn no_spawning() -> Error {
    mistake("ruccl cannot spawn processes, since its world has a fixed size")
}

/// Seconds since this function was first called in this process.
///
/// # Safety
///
/// Always safe to call. It is `unsafe` only to match `mpi-sys`.
pub unsafe extern "C" fn MPI_Wtime() -> c_double {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

/// The resolution of [`MPI_Wtime`].
///
/// # Safety
///
/// Always safe to call. It is `unsafe` only to match `mpi-sys`.
pub unsafe extern "C" fn MPI_Wtick() -> c_double {
    1e-9
}

pub use self::{MPI_Wtick as RSMPI_Wtick, MPI_Wtime as RSMPI_Wtime};
