//! Tests that know nothing of ruccl. Each also passes alone under Open MPI, on three ranks.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::process::Command;

use mpi::collective::SystemOperation;
use mpi::datatype::UserDatatype;
use mpi::topology::SimpleCommunicator as World;
use mpi::traits::*;
use mpi::{Threading, ffi};

// In this file, each `unsafe` block makes calls as the MPI standard describes them.

fn add_up(comm: &impl Communicator, value: i32) -> i32 {
    let mut sum = 0;
    comm.all_reduce_into(&value, &mut sum, SystemOperation::sum());
    sum
}

/// The ranks after and before this one.
fn neighbours(world: &World) -> [i32; 2] {
    [1, world.size() - 1].map(|step| (world.rank() + step) % world.size())
}

#[test]
fn a_test_that_initializes_runs_on_every_rank() {
    let universe = mpi::initialize().unwrap();
    assert_eq!(add_up(&universe.world(), 1), 3);
}

#[test]
fn another_test_needs_no_mpi() {
    assert!(!mpi::environment::is_initialized());
}

#[mpi_test::mpi_test(np = [2, 4])]
fn launched_by_the_mpi_test_crate() {
    let universe = mpi::initialize().unwrap();
    assert!([2, 4].contains(&add_up(&universe.world(), 1)));
}

#[test]
fn launched_by_a_test_that_reads_the_status() {
    let mpirun = |ranks: &str| {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["--oversubscribe", "-np", ranks]).arg(std::env::current_exe().unwrap());
        mpirun.args(["a_test_that_initializes_runs_on_every_rank", "--exact"]).output().unwrap()
    };
    assert!(mpirun("3").status.success());
    assert!(!mpirun("2").status.success());
}

#[test]
fn threads_communicate_at_once() {
    let (universe, level) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    assert_eq!(level, Threading::Multiple);
    let [next, previous] = neighbours(&universe.world());
    std::thread::scope(|threads| {
        for tag in 0..3 {
            threads.spawn(move || {
                let world = World::world();
                (0..50).for_each(|step| world.process_at_rank(next).send_with_tag(&step, tag));
            });
            threads.spawn(move || {
                let world = World::world();
                for step in 0..50 {
                    assert_eq!(
                        world.process_at_rank(previous).receive_with_tag::<i32>(tag).0,
                        step
                    );
                }
            });
        }
        assert_eq!(add_up(&universe.world().duplicate(), 1), 3);
    });
}

#[test]
fn dimensions_are_balanced() {
    let _universe = mpi::initialize().unwrap();
    for (ranks, mut dims, due) in
        [(12, [0; 3], [3, 2, 2]), (7, [0; 3], [7, 1, 1]), (24, [0, 2, 0], [4, 2, 3])]
    {
        unsafe { ffi::MPI_Dims_create(ranks, 3, dims.as_mut_ptr()) };
        assert_eq!(dims, due);
    }
}

#[test]
fn persistent_requests_read_their_buffers_at_each_start() {
    let universe = mpi::initialize().unwrap();
    let (world, int) = (universe.world(), i32::equivalent_datatype().as_raw());
    let ([next, previous], mut values) = (neighbours(&world), [0; 2]);
    let [sent, received] = [&raw mut values[0], &raw mut values[1]];
    unsafe {
        let mut requests = [ffi::RSMPI_REQUEST_NULL; 2];
        ffi::MPI_Send_init(sent.cast(), 1, int, next, 0, world.as_raw(), &mut requests[0]);
        ffi::MPI_Recv_init(received.cast(), 1, int, previous, 0, world.as_raw(), &mut requests[1]);
        for step in 0..4 {
            *sent = 10 * step + world.rank();
            ffi::MPI_Startall(2, requests.as_mut_ptr());
            ffi::MPI_Waitall(2, requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE);
            assert_eq!(*received, 10 * step + previous);
        }
        requests.iter_mut().for_each(|request| _ = ffi::MPI_Request_free(request));
    }
}

#[test]
fn errors_can_be_returned() {
    let universe = mpi::initialize().unwrap();
    let (world, int) = (universe.world(), i32::equivalent_datatype().as_raw());
    let (mut class, mut len, mut text) = (0, 0, [0; ffi::MPI_MAX_ERROR_STRING as usize]);
    unsafe {
        ffi::MPI_Comm_set_errhandler(world.as_raw(), ffi::RSMPI_ERRORS_RETURN);
        let copy = world.duplicate();
        ffi::MPI_Comm_set_errhandler(world.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL);
        assert_ne!(ffi::MPI_Send(1.pointer(), -1, int, 0, 0, copy.as_raw()), 0);
        let code = ffi::MPI_Send(1.pointer(), 1, int, 99, 0, copy.as_raw());
        ffi::MPI_Error_class(code, &mut class);
        ffi::MPI_Error_string(code, text.as_mut_ptr(), &mut len);
        assert_eq!(CStr::from_ptr(text.as_ptr()), c"MPI_ERR_RANK: invalid rank");
    }
    assert_eq!((class, len), (ffi::MPI_ERR_RANK as i32, 26));
    assert_eq!(add_up(&world, 1), 3);
}

#[test]
fn an_info_object_keeps_its_hints() {
    let _universe = mpi::initialize().unwrap();
    let (mut keys, mut is_found, mut value) = (0, 0, [0 as c_char; 8]);
    unsafe {
        let mut info = ffi::RSMPI_INFO_NULL;
        ffi::MPI_Info_create(&mut info);
        for text in [c"1", c"16"] {
            ffi::MPI_Info_set(info, c"stripes".as_ptr(), text.as_ptr());
        }
        ffi::MPI_Info_get_nkeys(info, &mut keys);
        ffi::MPI_Info_get(info, c"stripes".as_ptr(), 7, value.as_mut_ptr(), &mut is_found);
        assert_eq!((keys, is_found, CStr::from_ptr(value.as_ptr())), (1, 1, c"16"));
        ffi::MPI_Info_free(&mut info);
    }
}

#[test]
fn a_subarray_picks_a_block() {
    let universe = mpi::initialize().unwrap();
    let (world, int) = (universe.world(), i32::equivalent_datatype().as_raw());
    let (matrix, own) = (Vec::from_iter(0..12), world.this_process());
    let orders = [(ffi::MPI_ORDER_C, [6, 7, 10, 11]), (ffi::MPI_ORDER_FORTRAN, [7, 8, 10, 11])];
    for (order, due) in orders {
        let mut block = [0; 4];
        unsafe {
            let [sizes, lens, starts] = [&[3, 4], &[2, 2], &[1, 2]].map(|list| list.as_ptr());
            let mut made = MaybeUninit::uninit();
            ffi::MPI_Type_create_subarray(
                2,
                sizes,
                lens,
                starts,
                order as _,
                int,
                made.as_mut_ptr(),
            );
            ffi::MPI_Type_commit(made.as_mut_ptr());
            let datatype = UserDatatype::from_raw(made.assume_init());
            let view = mpi::datatype::View::with_count_and_datatype(&matrix[..], 1, &datatype);
            mpi::point_to_point::send_receive_into(&view, &own, &mut block, &own);
        }
        assert_eq!(block, due);
    }
}

#[test]
fn a_communicator_is_duplicated_in_the_background() {
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let copy = unsafe {
        let (mut copy, mut request) = (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL);
        ffi::MPI_Comm_idup(world.as_raw(), &mut copy, &mut request);
        assert_eq!(add_up(&world, 1), 3);
        ffi::MPI_Wait(&mut request, ffi::RSMPI_STATUS_IGNORE);
        World::from_raw(copy)
    };
    assert_eq!(add_up(&copy, copy.rank()), 3);
}
