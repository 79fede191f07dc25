//! Calls that programs make through `mpi::ffi`.

use mpi::collective::SystemOperation;
use mpi::ffi;
use mpi::topology::{Color, InterCommunicator, MergeOrder, SimpleCommunicator as World};
use mpi::traits::*;

use crate::{assert_reports, on_world};

fn graph(world: &World, sources: &[i32], destinations: &[i32]) -> World {
    // SAFETY: each list is given with its length.
    unsafe {
        let (mut graph, unweighted) = (ffi::RSMPI_COMM_NULL, ffi::RSMPI_UNWEIGHTED());
        let (ins, outs) = (sources.len() as i32, destinations.len() as i32);
        #[rustfmt::skip]
        ffi::MPI_Dist_graph_create_adjacent(
            world.as_raw(), ins, sources.as_ptr(), unweighted, outs, destinations.as_ptr(), unweighted,
            ffi::RSMPI_INFO_NULL, 0, &mut graph,
        );
        World::from_raw(graph)
    }
}

/// Sends one of `sent` to each of the `N` destinations, and returns one from each of the `N` sources.
fn to_neighbours<const N: usize>(comm: &impl Communicator, sent: [i32; N]) -> [i32; N] {
    let (mut received, int) = ([-1; N], i32::equivalent_datatype().as_raw());
    // SAFETY: both arrays have an element for each neighbour.
    unsafe {
        ffi::MPI_Neighbor_alltoall(
            sent.pointer(),
            1,
            int,
            received.pointer_mut(),
            1,
            int,
            comm.as_raw(),
        )
    };
    received
}

#[test]
fn neighbours_are_in_the_order_in_which_they_were_listed() {
    on_world(3, |world, rank| {
        let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
        let graph = graph(world, &[next, previous, next], &[previous, previous, next]);
        let received = to_neighbours(&graph, [0, 1, 2].map(|edge| 10 * rank + edge));
        assert_eq!(received, [10 * next, 10 * previous + 2, 10 * next + 1]);
    });
}

#[test]
fn in_a_grid_what_is_sent_down_comes_from_above() {
    on_world(2, |world, rank| {
        let ring = world.create_cartesian_communicator(&[2], &[true], false).unwrap();
        let other = 10 * (1 - rank);
        assert_eq!(to_neighbours(&ring, [10 * rank, 10 * rank + 1]), [other + 1, other]);
        let line = world.create_cartesian_communicator(&[2], &[false], false).unwrap();
        assert_eq!(to_neighbours(&line, [7, 8]), if rank == 0 { [-1, 7] } else { [8, -1] });
    });
}

#[test]
fn both_ends_must_list_an_edge() {
    let program = |world: &mut World, rank: i32| _ = graph(world, &[], &[1][rank as usize..]);
    let parts = [
        "disagree on the peers",
        "rank 0 sends",
        "to rank 1, which expects nothing",
        "from [], to [1]",
    ];
    assert_reports(|| on_world(2, program), &parts);
}

#[test]
fn an_inter_communicator_joins_two_groups() {
    on_world(5, |world, rank| {
        let side = world.split_by_color_with_key(Color::with_value(rank % 2), -rank).unwrap();
        // SAFETY: the leaders are ranks 4 and 3 of the world.
        let inter = unsafe {
            let mut inter = ffi::RSMPI_COMM_NULL;
            ffi::MPI_Intercomm_create(
                side.as_raw(),
                0,
                world.as_raw(),
                3 + rank % 2,
                7,
                &mut inter,
            );
            InterCommunicator::from_raw(inter)
        };
        let (mut others, mut sum) = (vec![0; inter.remote_size() as usize], 0);
        inter.all_gather_into(&rank, &mut others[..]);
        assert_eq!(others, if rank % 2 == 0 { &[3, 1][..] } else { &[4, 2, 0] });
        inter.all_reduce_into(&rank, &mut sum, SystemOperation::sum());
        assert_eq!(sum, others.iter().sum());
        match rank {
            0 => inter.process_at_rank(1).send(&rank),
            1 => assert_eq!(inter.any_process().receive::<i32>().1.source_rank(), 2),
            _ => {}
        }
        let merged = inter.merge(if rank % 2 == 0 { MergeOrder::High } else { MergeOrder::Low });
        assert_eq!(merged.rank(), [4, 1, 3, 0, 2][rank as usize]);
    });
}

#[test]
fn a_buffer_must_not_change_while_it_is_sent() {
    let program = |world: &mut World, _| {
        let (mut value, int) = (1, i32::equivalent_datatype().as_raw());
        let (place, receive) = (&raw mut value, world.this_process().immediate_receive::<i32>());
        // SAFETY: it is the mistake under test, which is harmless on the stand-in.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Isend(place.cast(), 1, int, 0, 0, world.as_raw(), &mut request); // send
            *place = 2;
            ffi::MPI_Wait(&mut request, ffi::RSMPI_STATUS_IGNORE);
        }
        receive.get();
    };
    assert_reports(
        || on_world(1, program),
        &["MPI_Isend(1 x MPI_INT32_T, to 0, tag 0) @send", "changed"],
    );
}

#[test]
fn a_buffer_must_not_be_received_into_while_it_is_sent() {
    let program = |world: &mut World, _| {
        let (mut value, int) = ([1, 2], i32::equivalent_datatype().as_raw());
        // SAFETY: it is the mistake under test, which is refused before the receive starts.
        unsafe {
            let (place, mut request) = ((&raw mut value).cast(), ffi::RSMPI_REQUEST_NULL);
            ffi::MPI_Isend(place, 1, int, 0, 0, world.as_raw(), &mut request); // send
            ffi::MPI_Irecv(place, 2, int, 0, 0, world.as_raw(), &mut request);
        }
    };
    let parts = ["MPI_Irecv", "the unfinished MPI_Isend(1 x MPI_INT32_T, to 0, tag 0) @send"];
    assert_reports(|| on_world(1, program), &parts);
}

#[test]
fn a_buffer_must_not_change_while_it_is_received_into() {
    let program = |world: &mut World, _| {
        let (mut value, int) = (1, i32::equivalent_datatype().as_raw());
        let place = &raw mut value;
        // SAFETY: it is the mistake under test, which is harmless on the stand-in.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Irecv(place.cast(), 1, int, 0, 0, world.as_raw(), &mut request); // receive
            // Two other receives share a buffer, which is tolerated.
            let (mut scratch, mut other) = (0, ffi::RSMPI_REQUEST_NULL);
            for _ in 0..2 {
                ffi::MPI_Irecv((&raw mut scratch).cast(), 1, int, 0, 1, world.as_raw(), &mut other);
            }
            *place = 2;
            world.this_process().send(&3);
            ffi::MPI_Wait(&mut request, ffi::RSMPI_STATUS_IGNORE);
        }
    };
    let parts = ["wrote to", "MPI_Irecv(1 x MPI_INT32_T, from 0, tag 0) @receive"];
    assert_reports(|| on_world(1, program), &parts);
}

#[test]
fn a_persistent_request_must_end_before_it_starts_again() {
    let program = |world: &mut World, _| {
        let (mut value, int) = (0, i32::equivalent_datatype().as_raw());
        // SAFETY: it is the mistake under test, which the stand-in refuses.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Recv_init(value.pointer_mut(), 1, int, 0, 0, world.as_raw(), &mut request);
            ffi::MPI_Start(&mut request);
            ffi::MPI_Start(&mut request); // again
        }
    };
    assert_reports(|| on_world(1, program), &["MPI_Start @again", "is not complete"]);
}

#[test]
fn a_duplicate_that_a_rank_never_starts_is_a_deadlock() {
    let program = |world: &mut World, rank| {
        if rank == 1 {
            world.process_at_rank(0).receive::<u8>();
            return;
        }
        // SAFETY: the handles outlive the calls.
        unsafe {
            let (mut copy, mut request) = (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL);
            ffi::MPI_Comm_idup(world.as_raw(), &mut copy, &mut request); // duplicate
            ffi::MPI_Wait(&mut request, ffi::RSMPI_STATUS_IGNORE);
        }
    };
    assert_reports(|| on_world(2, program), &["deadlock", "MPI_Comm_idup() @duplicate"]);
}
