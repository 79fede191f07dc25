//! How many messages a small call takes, counted through MPI's profiling interface, and great numbers
//! of requests.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use mpi::ffi::{MPI_Comm, MPI_Datatype, MPI_Request, PMPI_Isend};
use ruccl_mpi::{Communicator, ReduceOp};

use crate::collectives::{compare, float};
use crate::launch::{Transport, in_job, in_jobs, run};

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

#[test]
fn more_long_messages_than_mpi_has_tags_can_be_outstanding_and_keep_their_order() {
    const COUNT: u32 = 33_000;
    in_job(2, || {
        run(|comm| {
            let (calls, other) = (comm.nonblocking(), 1 - comm.rank());
            let start = |number| match comm.rank() {
                0 => calls.send(vec![number; 513], other, number % 3),
                _ => calls.recv(vec![0; 513], other, number % 3),
            };
            if comm.rank() == 1 {
                comm.barrier()?;
            }
            let requests = Vec::from_iter((0..COUNT).map(start));
            if comm.rank() == 0 {
                comm.barrier()?;
            }
            for (number, request) in (0..COUNT).zip(requests) {
                assert!(request.finish()? == [number; 513]);
            }
            Ok(())
        });
    });
}

#[test]
fn thousands_of_large_collectives_each_get_their_turn() {
    in_job(2, || {
        run(|comm| {
            let start = |number| comm.nonblocking().all_reduce(vec![number; 300], ReduceOp::Sum);
            let requests = Vec::from_iter((0..2000u32).map(start));
            for (number, request) in (0..2000).zip(requests).rev() {
                assert!(request.finish()? == [2 * number; 300]);
            }
            Ok(())
        });
    });
}
