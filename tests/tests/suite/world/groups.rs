//! Subgroups and meshes.

use std::sync::Barrier;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Mesh, World};

use super::{always_passes, certain_error, report, shared_error};

/// The members of a group, once a collective has confirmed them.
fn roll_call(group: &Comm) -> Vec<usize> {
    let mut ranks = vec![0; group.world_size()];
    group.all_gather(&[group.members()[group.rank()] as u64], &mut ranks).unwrap();
    assert!(ranks.iter().map(|&rank| rank as usize).eq(group.members().iter().copied()));
    group.members().to_vec()
}

#[test]
fn a_split_orders_by_key_and_then_by_rank() {
    let groups = World::cpu(6).run(|comm| {
        let (color, key) =
            [(7, 1), (usize::MAX, 0), (7, 0), (7, 1), (usize::MAX, 0), (0, 9)][comm.rank()];
        let group = comm.split(color, key)?;
        Ok((group.rank(), roll_call(&group)))
    });
    let (seven, last) = (|rank| (rank, vec![2, 0, 3]), |rank| (rank, vec![1, 4]));
    assert_eq!(groups.unwrap(), [seven(1), last(0), seven(0), seven(2), last(1), (0, vec![5])]);
}

#[test]
fn a_rank_may_stay_out_of_a_split() {
    let groups = World::cpu(3).run(|comm| {
        comm.skip_split()?;
        match comm.rank() {
            1 => comm.skip_split().map(|()| vec![]),
            _ => Ok(roll_call(&comm.split(0, 0)?)),
        }
    });
    assert_eq!(groups.unwrap(), [vec![0, 2], vec![], vec![0, 2]]);
}

#[test]
fn splits_nest_and_outlive_their_parents() {
    let result = World::cpu(64).run(|comm| {
        let (rank, mut group) = (comm.rank(), comm);
        for stride in [2, 4, 8, 16, 32, 64] {
            group = group.split(group.rank() % 2, 0)?;
            assert!(roll_call(&group).into_iter().eq((rank % stride..64).step_by(stride)));
        }
        Ok(group.world_size())
    });
    assert_eq!(result.unwrap(), [1; 64]);
}

#[test]
fn peers_and_roots_are_ranks_of_the_subgroup() {
    let received = World::cpu(4).run(|comm| {
        let pair = comm.split(comm.rank() % 2, 4 - comm.rank())?;
        let (mut first, mut other) = ([comm.rank() as u8], [0u8]);
        pair.send_recv(&first, &mut other, 1 - pair.rank(), 1 - pair.rank(), 0)?;
        pair.broadcast(&mut first, 0)?;
        Ok([first[0], other[0]])
    });
    assert_eq!(received.unwrap(), [[2, 2], [3, 3], [2, 0], [3, 1]]);
}

#[test]
fn subgroups_keep_the_nodes_of_their_ranks() {
    let traffic = World::cpu(4).with_ranks_per_node(2).run(|comm| {
        let crossing = |color| -> ruccl_inprocess::Result<_> {
            let stats = comm.split(color, 0)?.split(0, 0)?.all_reduce(&mut [0u8; 8], Sum)?;
            Ok((stats.transferred_bytes, stats.inter_node_bytes))
        };
        Ok([crossing(comm.rank() / 2)?, crossing(comm.rank() % 2)?])
    });
    assert_eq!(traffic.unwrap(), [[(16, 0), (16, 16)]; 4]);
}

#[test]
fn one_group_works_while_another_waits() {
    let finished = Barrier::new(3);
    let sums = World::cpu(4).run(|comm| {
        let (pair, mut sum) = (comm.split(comm.rank() / 2, 0)?, [comm.rank() as u8]);
        // Rank 1 joins rank 0 only after the other pair has finished.
        if comm.rank() == 1 {
            finished.wait();
        }
        pair.all_reduce(&mut sum, Sum)?;
        if comm.rank() >= 2 {
            finished.wait();
        }
        Ok(sum[0])
    });
    assert_eq!(sums.unwrap(), [1, 1, 5, 5]);
}

#[test]
fn shrinking_a_parent_spares_the_groups_just_split_from_it() {
    for _ in 0..50 {
        let result = World::cpu(4).run(|comm| {
            let alone = comm.split(comm.rank(), 0)?;
            comm.shrink()?;
            alone.barrier()
        });
        result.unwrap();
    }
}

#[test]
fn a_mesh_gives_each_rank_its_groups_and_neighbours() {
    let places = World::cpu(12).run(|comm| {
        let mesh = Mesh::new(&comm, 2, 2, 3)?;
        let groups = [mesh.data(), mesh.tensor(), mesh.pipeline()].map(roll_call);
        Ok((groups, mesh.previous_stage(), mesh.next_stage()))
    });
    let places = places.unwrap();
    assert_eq!(places[0], ([vec![0, 2], vec![0, 1], vec![0, 4, 8]], None, Some(1)));
    assert_eq!(places[7], ([vec![5, 7], vec![6, 7], vec![3, 7, 11]], Some(0), Some(2)));
    assert_eq!(places[9], ([vec![9, 11], vec![8, 9], vec![1, 5, 9]], Some(1), None));
}

#[test]
fn a_mesh_must_fit_the_world_and_be_the_same_on_every_rank() {
    assert_snapshot!(report(&shared_error(4, |comm| Mesh::new(&comm, 3, 1, 0))), @"
    InvalidArgument []
    a mesh of 3 x 1 x 0 does not have 4 ranks
    ");
    let error = shared_error(2, |comm| Mesh::new(&comm, 1 + comm.rank(), 2 - comm.rank(), 1));
    assert_snapshot!(report(&error), @"
    Mismatch [1]
    ranks disagree on the mesh: 1 x 2 x 1 on rank 0, 2 x 1 x 1 on rank 1
    ");
}

#[test]
fn only_the_listed_ranks_make_a_group_in_their_order() {
    always_passes(World::cpu(4).with_ranks_per_node(2), |comm| {
        for _ in 0..3 {
            if comm.rank() >= 2 {
                assert_eq!(roll_call(&comm.group(&[3, 2])?), [3, 2]);
            }
            if matches!(comm.rank(), 0 | 3) {
                let ends = comm.group(&[0, 3])?;
                assert_eq!(ends.all_reduce(&mut [0u8; 8], Sum)?.inter_node_bytes, 16);
                assert_eq!(roll_call(&ends.group(&[1, 0])?), [3, 0]);
            }
        }
        Ok(())
    });
}

#[test]
fn lists_that_differ_are_a_mismatch_that_spares_the_parent() {
    let error = certain_error(World::cpu(3), |comm| {
        let result = comm.group(if comm.rank() == 1 { &[1, 0, 2] } else { &[0, 1, 2] });
        comm.barrier().unwrap();
        result
    });
    assert_snapshot!(report(&error), @"
    Mismatch [1]
    ranks disagree on the members of a new group
      ranks 0, 2: group() at SITE, listing ranks 0-2
      rank 1: group() at SITE, listing ranks [1, 0, 2]
    ");
    let error = certain_error(World::cpu(2), |comm| comm.with_label(comm.rank()).group(&[0, 1]));
    assert!(error.to_string().starts_with("ranks disagree on the label of a new group"), "{error}");
}

#[test]
fn a_list_needs_all_of_its_ranks_once_each() {
    let error = certain_error(World::cpu(2), |comm| comm.group(&[0, 1][comm.rank()..]));
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]));
    let kind = |list: &[usize]| World::cpu(1).run(|comm| comm.group(list)).unwrap_err().kind();
    use ErrorKind::{InvalidArgument, OutOfBounds};
    assert_eq!(
        [kind(&[]), kind(&[0, 0]), kind(&[0, 1])],
        [InvalidArgument, InvalidArgument, OutOfBounds]
    );
}
