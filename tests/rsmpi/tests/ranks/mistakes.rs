//! Wrong programs, and their reports.

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut, UserDatatype};
use mpi::request::scope;
use mpi::topology::SimpleCommunicator as World;
use mpi::traits::*;

use crate::{assert_reports, on_world};

#[test]
fn ranks_that_both_send_first_deadlock() {
    let program = |world: &mut World, rank: i32| {
        world.process_at_rank(1 - rank).send(&[0f32; 8]); // send
        world.process_at_rank(1 - rank).receive_vec::<f32>();
    };
    assert_reports(
        || on_world(2, program),
        &[
            "deadlock",
            "rank 0: waiting for rank 1 in MPI_Send(8 x MPI_FLOAT, to 1, tag 0) @send",
            "rank 1: waiting for rank 0 in MPI_Send(8 x MPI_FLOAT, to 0, tag 0) @send",
            "MPI_Sendrecv",
        ],
    );
}

#[test]
fn types_of_one_size_do_not_match() {
    let program = |world: &mut World, rank: i32| {
        if rank == 0 {
            world.process_at_rank(1).send(&1f32); // send
        } else {
            world.any_process().receive::<i32>(); // receive
        }
    };
    assert_reports(
        || on_world(2, program),
        &[
            "disagree on the datatype",
            "rank 0: MPI_Send(1 x MPI_FLOAT, to 1, tag 0) @send",
            "rank 1: MPI_Recv(1 x MPI_INT32_T, from MPI_ANY_SOURCE, MPI_ANY_TAG) @receive",
        ],
    );
}

#[test]
fn a_probed_message_keeps_its_type() {
    let program = |world: &mut World, rank: i32| {
        if rank == 0 {
            world.process_at_rank(1).send(&[1u64, 2]); // send
        } else {
            world.any_process().receive_vec::<f64>(); // receive
        }
    };
    assert_reports(
        || on_world(2, program),
        &[
            "disagree on the datatype",
            "rank 0: MPI_Send(2 x MPI_UINT64_T, to 1, tag 0) @send",
            "rank 1: MPI_Mrecv(2 x MPI_DOUBLE) @receive",
        ],
    );
}

#[test]
fn a_message_must_fit() {
    let program = |world: &mut World, rank: i32| match rank {
        0 => world.process_at_rank(1).send(&[1u8, 2, 3]),
        _ => _ = world.process_at_rank(0).receive_into(&mut [0u8; 2]),
    };
    assert_reports(
        || on_world(2, program),
        &["disagree on the count", "MPI_Send(3 x MPI_UINT8_T", "MPI_Recv(2 x MPI_UINT8_T"],
    );
}

#[test]
fn structs_are_compared_by_their_fields() {
    let program = |world: &mut World, rank: i32| {
        #[derive(Default, Equivalence)]
        struct Old(i32, f32);
        #[derive(Default, Equivalence)]
        struct New(f32, i32);
        match rank {
            0 => world.process_at_rank(0).broadcast_into(&mut Old::default()),
            _ => world.process_at_rank(0).broadcast_into(&mut New::default()),
        }
    };
    assert_reports(
        || on_world(2, program),
        &[
            "disagree on the datatype",
            "rank 0 sends 1 x {MPI_INT32_T, MPI_FLOAT} to rank 1, which expects 1 x {MPI_FLOAT, MPI_INT32_T}",
        ],
    );
}

#[test]
fn operators_must_agree() {
    let program = |world: &mut World, rank: i32| {
        let op =
            if rank == 2 { SystemOperation::logical_or() } else { SystemOperation::logical_and() };
        world.all_reduce_into(&true, &mut false, op); // reduce
    };
    assert_reports(
        || on_world(3, program),
        &[
            "disagree on the operator",
            "MPI_Allreduce(1 x MPI_C_BOOL, MPI_LAND) @reduce",
            "rank 2: MPI_Allreduce(1 x MPI_C_BOOL, MPI_LOR) @reduce",
        ],
    );
}

#[test]
fn an_operator_must_fit_its_type() {
    let program = |world: &mut World, _: i32| {
        world.all_reduce_into(&true, &mut false, SystemOperation::sum()); // reduce
    };
    assert_reports(
        || on_world(1, program),
        &["rank 0, MPI_Allreduce @reduce", "MPI_SUM is not defined for MPI_C_BOOL"],
    );
}

#[test]
fn roots_must_agree() {
    let program = |world: &mut World, rank: i32| {
        world.process_at_rank(rank).broadcast_into(&mut 0u32);
    };
    assert_reports(
        || on_world(2, program),
        &["disagree on the root", "MPI_Bcast(1 x MPI_UINT32_T, root 0)", "root 1"],
    );
}

#[test]
fn a_blocking_collective_does_not_meet_an_immediate_one() {
    let program = |world: &mut World, rank: i32| {
        if rank == 0 { world.barrier() } else { world.immediate_barrier().wait_without_status() }
    };
    assert_reports(
        || on_world(2, program),
        &["disagree on the operation", "MPI_Barrier()", "MPI_Ibarrier()"],
    );
}

#[test]
fn counts_that_only_the_root_knows_are_checked() {
    let program = |world: &mut World, rank: i32| {
        let (root, own) = (world.process_at_rank(0), vec![0i64; rank as usize]);
        if rank == 0 {
            let mut all = [0i64; 4];
            let mut parts = PartitionMut::new(&mut all[..], [0, 1, 3], [0, 0, 1]);
            root.gather_varcount_into_root(&own[..], &mut parts); // root
        } else {
            root.gather_varcount_into(&own[..]); // other
        }
    };
    assert_reports(
        || on_world(3, program),
        &[
            "disagree on the count",
            "rank 2 sends 2 x MPI_INT64_T to rank 0, which expects 3 x MPI_INT64_T",
            "receive [0, 1, 3] x MPI_INT64_T, root 0) @root",
            "rank 2: MPI_Gatherv(send 2 x MPI_INT64_T, root 0) @other",
        ],
    );
}

#[test]
fn parts_that_are_received_must_not_overlap() {
    let program = |world: &mut World, _: i32| {
        let (sent, mut received) = ([0; 4], [0; 4]);
        let sent = Partition::new(&sent[..], [2, 2], [0, 2]);
        world.all_to_all_varcount_into(
            &sent,
            &mut PartitionMut::new(&mut received[..], [2, 2], [0, 1]),
        );
    };
    assert_reports(
        || on_world(2, program),
        &["MPI_Alltoallv", "overlaps memory that this call also receives into"],
    );
}

#[test]
fn a_rank_that_returns_early_is_missed() {
    let program = |world: &mut World, rank: i32| {
        if rank == 0 {
            world.barrier(); // barrier
        }
    };
    assert_reports(|| on_world(2, program), &["rank 1 never arrived", "MPI_Barrier() @barrier"]);
}

#[test]
fn a_failed_assertion_is_the_report_while_requests_are_live() {
    let program = |world: &mut World, rank: i32| {
        let mut value = 0;
        scope(|scope| {
            let request = world.any_process().immediate_receive_into(scope, &mut value); // receive
            assert!(rank == 0, "the residual grew"); // assertion
            request.wait();
        });
    };
    assert_reports(
        || on_world(2, program),
        &[
            "rank 1 panicked @assertion",
            "the residual grew",
            "MPI_Irecv(1 x MPI_INT32_T, from MPI_ANY_SOURCE, MPI_ANY_TAG) @receive",
        ],
    );
}

#[test]
fn a_deadlock_is_the_report_while_requests_are_live() {
    let program = |world: &mut World, rank: i32| {
        let mut value = 0;
        scope(|scope| {
            let request = world.process_at_rank(1 - rank).immediate_receive_into(scope, &mut value); // receive
            request.wait();
        });
    };
    assert_reports(
        || on_world(2, program),
        &["deadlock", "MPI_Irecv(1 x MPI_INT32_T, from 1, MPI_ANY_TAG) @receive"],
    );
}

#[test]
fn a_wrong_value_comes_with_the_calls_that_were_out_of_step() {
    let program = |world: &mut World, rank: i32| {
        let mut sum = 0;
        if rank == 0 {
            world.all_reduce_into(&1, &mut sum, SystemOperation::sum()); // first
        } else {
            world.all_reduce_into(&5, &mut sum, SystemOperation::sum()); // second
        }
        assert_eq!(sum, 2);
    };
    assert_reports(
        || on_world(2, program),
        &["panicked", "came from different lines", "@first", "@second"],
    );
}

#[test]
fn a_request_must_not_be_left_over() {
    let program = |world: &mut World, _: i32| {
        std::mem::forget(world.any_process().immediate_receive::<u8>()); // receive
    };
    assert_reports(
        || on_world(1, program),
        &[
            "MPI_Finalize",
            "not all is complete",
            "the request of MPI_Irecv(1 x MPI_UINT8_T, from MPI_ANY_SOURCE, MPI_ANY_TAG) @receive",
        ],
    );
}

#[test]
fn a_probed_message_must_not_be_left_over() {
    let program = |world: &mut World, rank: i32| {
        if rank == 0 {
            world.process_at_rank(1).send(&1u8);
        } else {
            std::mem::forget(world.any_process().matched_probe()); // probe
        }
    };
    assert_reports(
        || on_world(2, program),
        &[
            "rank 1, MPI_Finalize",
            "the message of MPI_Mprobe(from MPI_ANY_SOURCE, MPI_ANY_TAG) @probe",
        ],
    );
}

#[test]
fn a_buffered_send_needs_a_buffer() {
    let program = |world: &mut World, _: i32| {
        world.this_process().buffered_send(&1u8);
    };
    assert_reports(|| on_world(1, program), &["MPI_Bsend", "no buffer is attached"]);
}

#[test]
fn a_ready_send_needs_its_receive() {
    let program = |world: &mut World, _: i32| {
        // SAFETY: it is the mistake under test, which the stand-in refuses.
        unsafe { world.this_process().ready_send(&1u8) };
    };
    assert_reports(|| on_world(1, program), &["MPI_Rsend", "has not posted the receive"]);
}

#[test]
fn a_grid_must_be_the_same_on_all_ranks() {
    let program = |world: &mut World, rank: i32| {
        world.create_cartesian_communicator(&[1 + rank, 2 - rank], &[false; 2], false);
    };
    assert_reports(
        || on_world(2, program),
        &["disagree on the grid", "MPI_Cart_create([1, 2])", "MPI_Cart_create([2, 1])"],
    );
}

#[test]
fn two_threads_need_their_level_of_threading() {
    let program = |world: &mut World, _: i32| {
        std::thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| World::world().process_at_rank(1).send(&1u8));
            }
        });
        world.barrier();
    };
    let busy = |world: &mut World, rank| {
        if rank == 0 { program(world, rank) } else { std::thread::park() }
    };
    assert_reports(|| on_world(2, busy), &["rank 0, MPI_Send", "needs MPI_THREAD_MULTIPLE"]);
}

#[test]
fn a_probe_does_not_end_a_send() {
    let program = |world: &mut World, rank: i32| {
        let peer = world.process_at_rank(1 - rank);
        let probed = (rank == 1).then(|| peer.matched_probe());
        if rank == 0 {
            peer.send(&1u8); // send
        }
        world.barrier();
        probed.map(|probed| probed.matched_receive_vec::<u8>());
    };
    assert_reports(
        || on_world(2, program),
        &["deadlock", "MPI_Send(1 x MPI_UINT8_T, to 1, tag 0) @send"],
    );
}

#[test]
fn a_rank_that_crashes_is_named_with_its_signal_and_last_calls() {
    let program = |world: &mut World, rank: i32| {
        world.barrier(); // first
        if rank == 1 {
            // SAFETY: it is the mistake under test, which ends the process.
            unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(1) };
        }
        world.barrier();
    };
    let parts = ["rank 1 crashed with signal", "SIGSEGV", "its last calls", "MPI_Barrier() @first"];
    assert_reports(|| on_world(2, program), &parts);
}

#[test]
fn an_error_that_the_mpi_crate_would_ignore_is_fatal() {
    let program = |world: &mut World, _: i32| {
        // SAFETY: both handles are valid.
        unsafe { mpi::ffi::MPI_Comm_set_errhandler(world.as_raw(), mpi::ffi::RSMPI_ERRORS_RETURN) };
        world.this_process().send_with_tag(&1u8, -7); // send
    };
    assert_reports(|| on_world(1, program), &["MPI_Send @send", "-7", "ignores error codes"]);
}

#[test]
fn spawning_is_refused_by_name() {
    let program = |world: &mut World, _: i32| {
        let _ = world.process_at_rank(0).spawn(&std::process::Command::new("true"), 1);
    };
    assert_reports(|| on_world(1, program), &["MPI_Comm_spawn", "cannot spawn"]);
}

#[test]
fn an_abort_is_a_failure_whatever_its_code() {
    let program = |world: &mut World, rank: i32| {
        if rank == 1 {
            world.abort(0); // abort
        }
    };
    assert_reports(|| on_world(2, program), &["rank 1, MPI_Abort @abort", "code 0"]);
}

#[test]
fn a_buffered_message_must_not_be_left_over() {
    let program = || {
        let mut universe = mpi::initialize().unwrap();
        universe.set_buffer_size(1024);
        if universe.world().rank() == 0 {
            universe.world().process_at_rank(1).buffered_send(&1u8); // send
        }
    };
    let parts =
        ["a message is left over at finalize", "MPI_Bsend(1 x MPI_UINT8_T, to 1, tag 0) @send"];
    assert_reports(|| ruccl_rsmpi::on_ranks(2, program), &parts);
}

#[test]
fn a_datatype_must_not_outlive_the_universe() {
    let program = || {
        let universe = mpi::initialize().unwrap();
        let _pair = UserDatatype::contiguous(2, &u8::equivalent_datatype());
        drop(universe);
    };
    assert_reports(|| ruccl_rsmpi::on_ranks(1, program), &["MPI_Type_free", "has been finalized"]);
}

#[test]
fn a_rank_that_exits_fails_its_test() {
    let program = |_: &mut World, _| std::process::exit(0);
    assert_reports(|| on_world(2, program), &["ended without MPI_Finalize"]);
}

#[test]
fn a_buffered_send_needs_room_for_its_overhead() {
    let program = || {
        let mut universe = mpi::initialize().unwrap();
        universe.set_buffer_size(size_of::<u64>());
        universe.world().this_process().buffered_send(&1u64);
    };
    assert_reports(
        || ruccl_rsmpi::on_ranks(1, program),
        &["104 bytes", "the attached buffer of 8"],
    );
}

#[test]
fn tags_must_agree() {
    let program = |world: &mut World, rank: i32| match rank {
        0 => world.process_at_rank(1).send_with_tag(&1u8, 7),
        _ => _ = world.process_at_rank(0).receive_with_tag::<u8>(8),
    };
    assert_reports(|| on_world(2, program), &["deadlock", "sends tag 7, but rank 1 expects tag 8"]);
}

#[test]
fn ranks_that_never_reach_the_body_fail_their_test() {
    let elsewhere = || {
        let thread = std::thread::Builder::new().name("no test".to_owned());
        let thread = thread.spawn(|| ruccl_rsmpi::on_ranks(2, || ())).unwrap();
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    };
    assert_reports(elsewhere, &["ended before the body of `on_ranks` had run"]);
}
