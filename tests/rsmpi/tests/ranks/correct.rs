//! Right programs, above all those that threads could get wrong.

use std::sync::OnceLock;
use std::time::Duration;

use mpi::collective::{SystemOperation, UserOperation};
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::request::{CancelGuard, scope};
use mpi::topology::Color;
use mpi::traits::*;
use num_complex::Complex64;

use crate::on_world;

#[derive(Clone, Copy, Debug, Default, PartialEq, Equivalence)]
struct Particle {
    alive: bool,
    position: [f64; 2],
    id: u16,
}

#[test]
fn one_test_may_run_on_several_sizes() {
    for ranks in 1..=4 {
        on_world(ranks, |world, rank| {
            let mut sum = 0;
            world.all_reduce_into(&(rank + 1), &mut sum, SystemOperation::sum());
            assert_eq!(sum as usize, ranks * (ranks + 1) / 2);
        });
    }
}

#[test]
fn structs_with_padding_are_gathered_to_their_displacements() {
    on_world(3, |world, rank| {
        let particle =
            |id: i32| Particle { alive: true, position: [id.into(), 0.5], id: id as u16 };
        let (own, mut all) = (vec![particle(rank); rank as usize], [Particle::default(); 4]);
        world.all_gather_varcount_into(
            &own[..],
            &mut PartitionMut::new(&mut all[..], [0, 1, 2], [0, 3, 0]),
        );
        assert_eq!(all, [particle(2), particle(2), Particle::default(), particle(1)]);
    });
}

#[test]
fn a_user_operator_folds_in_rank_order() {
    on_world(4, |world, rank| {
        // Each operand is a number and the power of ten above it.
        let append = UserOperation::associative(|left, right| {
            let (left, right) = (left.downcast::<i32>().unwrap(), right.downcast::<i32>().unwrap());
            [right[0], right[1]] = [left[0] * right[1] + right[0], left[1] * right[1]];
        });
        let (own, mut digits) = ([rank + 1, 10], [0, 0]);
        world.all_reduce_into(&own, &mut digits, &append);
        assert_eq!(digits[0], 1234);
        world.scan_into(&own, &mut digits, &append);
        assert_eq!(digits[0], [1, 12, 123, 1234][rank as usize]);
        world.exclusive_scan_into(&own, &mut digits, &append);
        assert_eq!(digits[0], [1, 1, 12, 123][rank as usize]);
    });
}

#[test]
fn logical_and_complex_reductions_are_not_bitwise_or_by_parts() {
    on_world(2, |world, rank| {
        let (mut all, mut product) = (0, Complex64::ZERO);
        world.all_reduce_into(&(1 << (9 * rank)), &mut all, SystemOperation::logical_and());
        world.all_reduce_into(&Complex64::I, &mut product, SystemOperation::product());
        assert_eq!((all, product), (1, -Complex64::ONE));
        world.all_reduce_into(&Complex64::new(1.0, 2.0), &mut product, SystemOperation::sum());
        assert_eq!(product, Complex64::new(2.0, 4.0));
    });
}

#[test]
fn split_keys_are_signed() {
    on_world(3, |world, rank| {
        let reversed = world.split_by_color_with_key(Color::with_value(0), 1 - rank).unwrap();
        assert_eq!(reversed.rank(), 2 - rank);
    });
}

#[test]
fn a_grid_has_rows_and_neighbours() {
    on_world(7, |world, rank| {
        let grid = world.create_cartesian_communicator(&[2, 3], &[false, true], true);
        assert_eq!(grid.is_some(), rank < 6);
        let Some(grid) = grid else { return };
        assert_eq!(grid.rank_to_coordinates(rank), [rank / 3, rank % 3]);
        assert_eq!(
            grid.shift(0, 1),
            if rank < 3 { (None, Some(rank + 3)) } else { (Some(rank - 3), None) }
        );
        assert_eq!(grid.shift(1, 1).1, Some(rank / 3 * 3 + (rank + 1) % 3));
        let mut row = [0; 3];
        grid.subgroup(&[false, true]).all_gather_into(&rank, &mut row);
        assert_eq!(row, [0, 1, 2].map(|column| rank / 3 * 3 + column));
    });
}

#[test]
fn attributes_outlive_the_first_rank_to_finalize() {
    #[derive(Clone, Debug, PartialEq)]
    struct Cache(i32);
    impl CommAttribute for Cache {}
    on_world(2, |world, rank| {
        world.set_attr(Cache(rank));
        world.barrier();
        std::thread::sleep(Duration::from_millis(100) * rank as u32);
        assert_eq!(world.get_attr::<Cache>(), Some(&Cache(rank)));
    });
}

#[test]
fn ranks_may_share_a_universe_in_a_static() {
    static UNIVERSE: OnceLock<Universe> = OnceLock::new();
    ruccl_rsmpi::on_ranks(3, || {
        let (world, mut ranks) =
            (UNIVERSE.get_or_init(|| mpi::initialize().unwrap()).world(), [0; 3]);
        world.all_gather_into(&world.rank(), &mut ranks);
        assert_eq!(ranks, [0, 1, 2]);
    });
}

#[test]
fn a_panic_that_is_caught_is_no_failure() {
    on_world(2, |world, rank| {
        let pending = world.process_at_rank(1 - rank).immediate_receive::<i32>();
        for _ in 0..2 {
            assert!(std::panic::catch_unwind(|| panic!("expected")).is_err());
            world.barrier();
        }
        world.process_at_rank(1 - rank).send(&rank);
        assert_eq!(pending.get().0, 1 - rank);
    });
}

#[test]
fn a_receive_may_be_polled_and_cancelled_after_its_peer_has_ended() {
    on_world(2, |world, rank| {
        let mut stop = 0;
        scope(|scope| {
            let request = world.process_at_rank(1 - rank).immediate_receive_into(scope, &mut stop);
            std::thread::sleep(Duration::from_millis(100) * rank as u32);
            drop(CancelGuard::from(request.test().unwrap_err()));
        });
    });
}

#[test]
fn a_probed_message_is_hidden_from_other_receives() {
    on_world(2, |world, rank| {
        let peer = world.process_at_rank(1 - rank);
        if rank == 0 {
            return mpi::request::scope(|scope| {
                let first = peer.immediate_send(scope, &[1, 2, 3]);
                peer.send(&4);
                first.wait();
            });
        }
        let first = peer.matched_probe();
        assert_eq!(peer.receive::<i32>().0, 4);
        assert_eq!(first.matched_receive_vec::<i32>().0, [1, 2, 3]);
    });
}

#[test]
fn buffered_sends_do_not_wait_and_free_their_room() {
    ruccl_rsmpi::on_ranks(2, || {
        let mut universe = mpi::initialize().unwrap();
        universe.set_buffer_size((1 << 20) + 1024);
        let world = universe.world();
        let peer = world.process_at_rank(1 - world.rank());
        for step in 0..100u8 {
            peer.buffered_send(&vec![step; 1 << 19][..]);
            let mut received = vec![0u8; 1 << 19];
            peer.receive_into(&mut received[..]);
            assert_eq!(received[12345], step);
        }
    });
}

#[test]
fn an_empty_slice_of_bytes_is_not_in_place() {
    on_world(2, |world, rank| {
        let (sent, mut received) = (vec![7u8; rank as usize], vec![0u8; 1 - rank as usize]);
        let sent = Partition::new(&sent[..], [rank, 0], [0, 0]);
        world.all_to_all_varcount_into(
            &sent,
            &mut PartitionMut::new(&mut received[..], [0, 1 - rank], [0, 0]),
        );
        assert_eq!(received, [7][rank as usize..]);
    });
}

#[test]
fn a_test_that_returns_may_keep_its_universe() {
    ruccl_rsmpi::on_ranks(2, || std::mem::forget(mpi::initialize().unwrap()));
}

#[test]
fn a_buffered_send_that_is_cancelled_is_not_left_over() {
    ruccl_rsmpi::on_ranks(2, || {
        let mut universe = mpi::initialize().unwrap();
        universe.set_buffer_size(1024);
        let world = universe.world();
        mpi::request::scope(|scope| {
            let send = world.process_at_rank(1 - world.rank()).immediate_buffered_send(scope, &1u8);
            send.cancel();
            send.wait();
        });
    });
}
