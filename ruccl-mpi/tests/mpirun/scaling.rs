//! How many messages a small call takes, counted through MPI's profiling interface.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use mpi::ffi::{MPI_Comm, MPI_Datatype, MPI_Request, PMPI_Isend};
use ruccl_mpi::{Communicator, ReduceOp};

use crate::collectives::{compare, float};
use crate::launch::{Transport, in_jobs, run};

thread_local! {
    static SENT: Cell<u32> = const { Cell::new(0) };
}

/// Takes the place of MPI's own, which is the only way in which ruccl sends.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Isend(
    bytes: *const c_void,
    count: c_int,
    datatype: MPI_Datatype,
    to: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: *mut MPI_Request,
) -> c_int {
    SENT.set(SENT.get() + 1);
    // SAFETY: it is the same function under its other name.
    unsafe { PMPI_Isend(bytes, count, datatype, to, tag, comm, request) }
}

#[test]
fn a_small_call_and_its_check_take_a_message_for_each_doubling_of_the_ranks() {
    in_jobs(&[4, 16], &[Transport::SharedMemory], || {
        run(|comm| {
            let rounds = comm.world_size().ilog2();
            SENT.set(0);
            comm.all_reduce(&mut [1.0f64], ReduceOp::Sum)?;
            assert_eq!(SENT.replace(0), rounds);
            comm.barrier()?;
            assert_eq!(SENT.replace(0), rounds);
            // One of each collective, with the bits of a fold in rank order.
            let calls = compare(&comm, (2, ReduceOp::Sum), float)?.len() as u32;
            assert_eq!(SENT.replace(0), calls * rounds);
            comm.barrier().map(drop)
        });
    });
}
