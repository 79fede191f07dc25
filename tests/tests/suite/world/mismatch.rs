//! Ranks that disagree, or whose arguments are refused.

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::{Max, Sum};
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{report, shared_error};

/// The report that every rank gets for `call`, after which the next call must work.
#[track_caller]
fn survivable<T: std::fmt::Debug + Send>(
    ranks: usize,
    call: impl Fn(&Comm) -> Result<T> + Sync,
) -> String {
    report(&shared_error(ranks, |comm| {
        let result = call(&comm);
        let mut one = [1u32];
        comm.all_reduce(&mut one, Sum).expect("the next call works");
        assert_eq!(one[0] as usize, ranks);
        result
    }))
}

#[test]
fn unequal_lengths_name_the_odd_rank_and_change_no_buffer() {
    let report = survivable(3, |comm| {
        let mut values = vec![1.0f32; [8, 8, 6][comm.rank()]];
        let result = comm.all_reduce(&mut values, Sum);
        assert!(values.iter().all(|&value| value == 1.0));
        result
    });
    assert_snapshot!(report, @"
    Mismatch [2]
    ranks disagree on the length in call 1 of the world
      ranks 0-1: all_reduce(8 x f32, sum) at SITE
      rank 2: all_reduce(6 x f32, sum) at SITE
    ");
}

#[test]
fn lengths_are_compared_at_every_size_of_buffer_and_group() {
    for ranks in [3, 16, 17, 40] {
        for (usual, odd) in [(0, 1), (1, 0), (4, 100_000), (409_600, 409_598)] {
            let report = survivable(ranks, |comm| {
                let mut values = vec![1u8; if comm.rank() == 1 { odd } else { usual }];
                let result = comm.all_reduce(&mut values, Sum);
                assert!(values.iter().all(|&value| value == 1));
                result
            });
            assert!(report.starts_with("Mismatch [1]\nranks disagree on the length"), "{report}");
        }
    }
}

#[test]
fn different_operations_give_the_number_of_the_call_and_each_line() {
    let first_line = line!() + 4;
    let error = shared_error(2, |comm| {
        comm.barrier()?;
        match comm.rank() {
            0 => comm.broadcast(&mut [0i32; 4], 0),
            _ => comm.all_reduce(&mut [0i32; 4], Sum),
        }
    });
    let (file, second_line) = (file!(), first_line + 1);
    assert_eq!(
        error.bare().to_string(),
        format!(
            "ranks disagree on the operation in call 2 of the world
  rank 0: broadcast(4 x i32, root 0) at {file}:{first_line}
  rank 1: all_reduce(4 x i32, sum) at {file}:{second_line}"
        )
    );
}

#[test]
fn different_roots() {
    assert_snapshot!(survivable(2, |comm| comm.broadcast(&mut [0u8], comm.rank())), @"
    Mismatch [1]
    ranks disagree on the root in call 1 of the world
      rank 0: broadcast(1 x u8, root 0) at SITE
      rank 1: broadcast(1 x u8, root 1) at SITE
    ");
}

#[test]
fn different_element_types_of_one_size() {
    let report = survivable(2, |comm| match comm.rank() {
        0 => comm.all_reduce(&mut [0f32], Sum),
        _ => comm.all_reduce(&mut [0i32], Sum),
    });
    assert_snapshot!(report, @"
    Mismatch [1]
    ranks disagree on the element type in call 1 of the world
      rank 0: all_reduce(1 x f32, sum) at SITE
      rank 1: all_reduce(1 x i32, sum) at SITE
    ");
}

#[test]
fn different_operators_group_the_ranks_as_ranges() {
    let report = survivable(32, |comm| {
        comm.all_reduce(&mut [0u8], if matches!(comm.rank(), 12 | 13) { Max } else { Sum })
    });
    assert_snapshot!(report, @"
    Mismatch [12, 13]
    ranks disagree on the operator in call 1 of the world
      ranks 0-11, 14-31: all_reduce(1 x u8, sum) at SITE
      ranks 12-13: all_reduce(1 x u8, max) at SITE
    ");
}

#[test]
fn different_counts() {
    let report = survivable(2, |comm| {
        let counts = [[1, 2], [2, 1]][comm.rank()];
        comm.all_gather_v(&[7u8], &mut [0; 3], &counts)
    });
    assert_snapshot!(report, @"
    Mismatch [1]
    ranks disagree on the counts in call 1 of the world
      rank 0: all_gather_v(u8, counts [1, 2]) at SITE
      rank 1: all_gather_v(u8, counts [2, 1]) at SITE
    ");
}

#[test]
fn an_uneven_all_to_all_names_the_pair_and_both_counts() {
    let report = survivable(3, |comm| {
        let send = [[0, 5, 0], [0; 3], [0; 3]][comm.rank()];
        let recv = [[0; 3], [4, 0, 0], [0; 3]][comm.rank()];
        let (input, mut output) = (vec![1u8; send.iter().sum()], vec![0; recv.iter().sum()]);
        let result = comm.all_to_all_v(&input, &mut output, &send, &recv);
        assert!(output.iter().all(|&value| value == 0));
        result
    });
    assert_snapshot!(report, @"
    Mismatch [0, 1]
    ranks disagree on the counts in call 1 of the world
      rank 0 sends 5 to rank 1, which expects 4
      rank 0: all_to_all_v(5 x u8) at SITE
      rank 1: all_to_all_v(4 x u8) at SITE
    ");
}

#[test]
fn one_rank_with_bad_arguments_fails_the_call_for_all() {
    let report = survivable(3, |comm| {
        comm.all_gather(&[0u8; 2], &mut vec![0; if comm.rank() == 1 { 5 } else { 6 }])
    });
    assert_snapshot!(report, @"
    InvalidLength [1]
    rank 1, all_gather(u8) at SITE: the output has 5 elements, but an input of 2 on 3 ranks needs 6
    ");
}

#[test]
fn a_root_outside_the_group_is_refused() {
    assert_snapshot!(survivable(2, |comm| comm.broadcast(&mut [0u8], 2)), @"
    OutOfBounds [0, 1]
    ranks 0-1, broadcast(u8, root 2) at SITE: root 2 is not one of the 2 ranks
    ");
}

#[test]
fn a_non_blocking_call_mismatches_a_blocking_one() {
    for ranks in [2, 20] {
        let report = survivable(ranks, |comm| match comm.rank() {
            1 => Ok(comm.nonblocking().barrier().wait()?.1),
            _ => comm.all_reduce(&mut [0u8], Sum),
        });
        assert!(report.starts_with("Mismatch [1]\nranks disagree on the operation"), "{report}");
    }
}

#[test]
fn a_split_mismatches_any_other_call_and_can_be_tried_again() {
    let report = survivable(2, |comm| {
        let result = match comm.rank() {
            0 => comm.split(0, 0).map(drop),
            _ => comm.barrier().map(drop),
        };
        assert_eq!(comm.split(0, 0).unwrap().members(), [0, 1]);
        result
    });
    assert_snapshot!(report, @"
    Mismatch [1]
    ranks disagree on the operation in call 1 of the world
      rank 0: split() at SITE
      rank 1: barrier() at SITE
    ");
}

#[test]
fn a_subgroup_is_named_by_its_ranks_in_the_world_in_ascending_order() {
    let error = World::cpu(4).run(|comm| {
        let rank = comm.rank();
        let reversed = comm.split(rank.min(1), 4 - rank)?;
        reversed.all_reduce(&mut vec![0u8; if rank == 3 { 2 } else { 1 }], Sum)
    });
    assert_snapshot!(report(&error.unwrap_err()), @"
    Mismatch [3]
    ranks disagree on the length in call 1 of the group of ranks 1-3
      ranks 1-2: all_reduce(1 x u8, sum) at SITE
      rank 3: all_reduce(2 x u8, sum) at SITE
    ");
}

#[test]
fn a_report_on_many_different_calls_is_cut_short() {
    let error = shared_error(40, |comm| comm.all_reduce(&mut vec![0u8; comm.rank()], Sum));
    assert_eq!((error.kind(), error.ranks().len()), (ErrorKind::Mismatch, 39));
    assert_eq!(error.to_string().lines().nth(17), Some("  and 24 more lines"));
}

#[test]
fn a_send_and_its_receive_must_have_one_length_and_type() {
    let against = |recv: fn(&Comm) -> Result<()>| {
        survivable(2, |comm| match comm.rank() {
            0 => comm.send(&[1u32; 5], 1, 9).map(drop),
            _ => recv(comm),
        })
    };
    assert_snapshot!(against(|comm| comm.recv(&mut [0u32; 4], 0, 9).map(drop)), @"
    Mismatch [0, 1]
    a send and its receive disagree on the length
      rank 0: send(5 x u32, to 1, tag 9) at SITE
      rank 1: recv(4 x u32, from 0, tag 9) at SITE
    ");
    assert_snapshot!(against(|comm| comm.recv_vec::<f32>(0, 9).map(drop)), @"
    Mismatch [0, 1]
    a send and its receive disagree on the element type
      rank 0: send(5 x u32, to 1, tag 9) at SITE
      rank 1: recv_vec(5 x f32, from 0, tag 9) at SITE
    ");
}
