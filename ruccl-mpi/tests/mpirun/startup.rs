//! Joining a job, and ending one.

use std::ffi::{c_int, c_void};
use std::process::Command;

use mpi::ffi;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator as _, CommunicatorCollectives as _};
use ruccl_mpi::{Communicator, Error, ErrorKind, MpiWorld};

use crate::failures::fails;
use crate::launch::{INSIDE, Transport, in_job, is_rank, launch, run, test_name};

#[test]
fn a_failed_rank_ends_a_job_whose_program_initialised_mpi_although_a_peer_is_stuck() {
    if is_rank() {
        let _universe = mpi::initialize_with_threading(mpi::Threading::Multiple);
        let _unprinted = MpiWorld::cpu().run::<()>(|comm| {
            while comm.rank() == 1 {
                std::thread::park();
            }
            Err(Error::other("the disk is full"))
        });
        return;
    }
    let job = launch(&|| (), 2, Transport::SharedMemory);
    let said = String::from_utf8_lossy(&job.stderr);
    assert_eq!(job.status.code(), Some(1), "{job:?}");
    assert!(said.contains("rank 0 failed: the disk is full"), "{said}");
}

#[test]
fn a_process_that_another_mpis_launcher_started_is_refused() {
    if is_rank() {
        let report = fails(MpiWorld::cpu().run(|_| Ok(())), ErrorKind::Unsupported, &[]);
        return println!("{report}");
    }
    let mut process = Command::new(std::env::current_exe().unwrap());
    process.args(["--exact", test_name(&|| ()), "--nocapture"]).env(INSIDE, "1");
    // What MPICH's launcher sets, and an Open MPI that opens no socket.
    process.env("PMI_SIZE", "4");
    process.envs([
        ("OMPI_MCA_ess_singleton_isolated", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self"),
    ]);
    let output = process.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("PMI_SIZE=4"), "{output:?}");
}

#[test]
fn a_world_that_mpi_cannot_copy_is_an_error() {
    extern "C" fn refuse(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_int,
    ) -> c_int {
        ffi::MPI_ERR_OTHER as c_int
    }
    extern "C" fn forget(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        0
    }
    in_job(1, || {
        let (mut key, null) = (0, std::ptr::null_mut());
        // SAFETY: MPI is running, and the callbacks use none of their arguments.
        unsafe {
            ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN);
            ffi::MPI_Comm_create_keyval(Some(refuse), Some(forget), &raw mut key, null);
            ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_WORLD, key, null);
        }
        let report = fails(MpiWorld::cpu().run(|_| Ok(())), ErrorKind::Device, &[]);
        assert!(report.contains("MPI_Comm_dup"), "{report}");
        // SAFETY: MPI is running, and the attribute is there.
        unsafe { ffi::MPI_Comm_delete_attr(ffi::RSMPI_COMM_WORLD, key) };
        run(|comm| comm.barrier());
    });
}

#[test]
fn a_world_is_made_of_the_programs_own_communicator() {
    in_job(3, || {
        let all = SimpleCommunicator::world();
        let color = Color::with_value(all.rank() % 2);
        let own = all.split_by_color_with_key(color, -all.rank()).unwrap();
        let gathered = MpiWorld::cpu().with_communicator(own.duplicate()).run(|comm| {
            own.barrier();
            assert_eq!(comm.rank(), own.rank() as usize);
            comm.all_gather_vec(&[all.rank()])
        });
        assert_eq!(gathered.unwrap().concat(), if all.rank() == 1 { &[1][..] } else { &[2, 0] });
    });
}
