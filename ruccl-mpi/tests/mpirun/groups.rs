//! Labels, names, groups from lists, and repeated shrinks.

use ruccl_mpi::{CollectiveAlgorithm, Comm, Communicator, ErrorKind, MpiWorld, ReduceOp, Result};

use crate::failures::{fails, sum_of_ones};
use crate::launch::{in_job, run};

#[test]
fn ranks_compare_what_their_calls_mean_and_make_groups() {
    in_job(4, || {
        run(labels_and_names_are_compared);
        run(the_programs_own_types_are_compared_and_counted);
        run(a_form_of_several_calls_matches_only_itself_and_counts_once);
        run(lists_of_other_ranks_fail_on_all_that_give_one);
        for native in [false, true] {
            let world = || MpiWorld::cpu().with_native_reduction(native);
            world().run(only_members_make_a_listed_group).unwrap();
            world().run(any_handle_shrinks_any_number_of_times).unwrap();
        }
        MpiWorld::cpu().with_native_reduction(true).run(mpi_is_given_only_so_many_groups).unwrap();
        let unchecked = MpiWorld::cpu().with_mismatch_check(false).run(|comm| {
            sum_of_ones(&comm.with_label(comm.rank() == 3)).and_then(|_| comm.barrier())
        });
        assert_eq!(unchecked.unwrap_err().kind(), ErrorKind::Aborted);
    });
}

fn labels_and_names_are_compared(comm: Comm) -> Result<()> {
    let odd = comm.rank() == 3;
    let labelled = comm.with_label(if odd { "bias" } else { "weight" });
    let report = fails(sum_of_ones(&labelled), ErrorKind::Mismatch, &[3]);
    assert!(report.contains("on the label") && report.contains("labelled \"bias\""), "{report}");
    fails(if odd { &comm } else { &labelled }.barrier(), ErrorKind::Mismatch, &[3]);
    fails(labelled.split(0, 0), ErrorKind::Mismatch, &[3]);
    fails(if odd { &comm } else { &labelled }.split(0, 0), ErrorKind::Mismatch, &[3]);

    let named = comm.with_name(if odd { "expert" } else { "data" });
    assert!(fails(sum_of_ones(&named), ErrorKind::Mismatch, &[3]).contains("name of the group"));
    fails(named.split(0, 0), ErrorKind::Mismatch, &[3]);
    assert_eq!(sum_of_ones(if odd { &comm } else { &named })?, 4);

    for handle in [&labelled, &named] {
        match comm.rank() {
            2 => drop(fails(handle.send(&[1u8], 3, 0), ErrorKind::Mismatch, &[2, 3])),
            3 => drop(fails(handle.recv(&mut [0u8], 2, 0), ErrorKind::Mismatch, &[2, 3])),
            _ => {}
        }
    }
    assert_eq!(sum_of_ones(&comm.with_label("same").split(0, 0)?)?, 4);
    Ok(())
}

fn the_programs_own_types_are_compared_and_counted(comm: Comm) -> Result<()> {
    let result = match comm.rank() {
        3 => comm.broadcast(&mut [0usize], 0),
        _ => comm.broadcast(&mut [0u64], 0),
    };
    assert!(fails(result, ErrorKind::Mismatch, &[3]).contains("1 x usize"));

    #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Point([f32; 3]);
    impl ruccl_core::Plain for Point {}
    let send = comm.nonblocking().send([Point([1.0; 3]); 2], (comm.rank() + 1) % 4, 0);
    assert_eq!(comm.probe(None, None)?.len, 2);
    assert_eq!(comm.recv_up_to(&mut [Point::default(); 5], None, None)?.len, 2);
    send.finish()?;

    // One element of this type is larger than a packet.
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Block([u8; 600_001]);
    impl Default for Block {
        fn default() -> Self {
            Self([0; 600_001])
        }
    }
    impl ruccl_core::Plain for Block {}
    let mut blocks = bytemuck::zeroed_vec::<Block>(4);
    blocks[comm.rank()].0.fill(comm.rank() as u8);
    comm.all_gather_in_place(&mut blocks)?;
    assert!(blocks.iter().zip(0..).all(|(block, rank)| block.0.iter().all(|&byte| byte == rank)));
    Ok(())
}

fn a_form_of_several_calls_matches_only_itself_and_counts_once(comm: Comm) -> Result<()> {
    comm.all_gather_vec(&[1u8])?;
    let result = match comm.rank() {
        0 => comm.broadcast_vec(&[11u64], 0).map(drop),
        _ => comm.broadcast(&mut [0u64], 0).map(drop),
    };
    let report = fails(result, ErrorKind::Mismatch, &[0]);
    assert!(report.contains("in call 2\n"), "{report}");
    Ok(())
}

fn only_members_make_a_listed_group(comm: Comm) -> Result<()> {
    let reversed = comm.split(0, 3 - comm.rank())?;
    // Rank 0 of the world is in both lists, and rank 1 in neither.
    for (list, members) in [([0, 3], [3, 0]), ([3, 1], [0, 2])] {
        if list.contains(&reversed.rank()) {
            let pair = reversed.group(&list)?;
            let mut sum = [comm.rank() as u32];
            pair.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!((pair.members(), sum[0] as usize), (&members[..], members[0] + members[1]));
        }
    }
    if comm.rank() > 0 {
        let odd = comm.rank() == 2;
        let list = if odd { [3, 2, 1] } else { [1, 2, 3] };
        let report = fails(comm.group(&list), ErrorKind::Mismatch, &[2]);
        assert!(report.contains("rank 2: group([3, 2, 1]) at"), "{report}");
        fails(comm.with_label(odd).group(&[1, 2, 3]), ErrorKind::Mismatch, &[2]);
        assert_eq!(sum_of_ones(&comm.group(&[1, 2, 3])?)?, 3);
    }
    comm.barrier().map(drop)
}

fn lists_of_other_ranks_fail_on_all_that_give_one(comm: Comm) -> Result<()> {
    // Rank 0 does not list rank 2, and rank 3 is listed but makes no such call.
    let lists: [&[usize]; 3] = [&[0, 1], &[0, 1, 2, 3], &[0, 1, 2, 3]];
    if let Some(list) = lists.get(comm.rank()) {
        for list in [list, &[0, 1, 2][..]] {
            let error = comm.group(list).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert!(error.to_string().contains("rank 0: group([0, 1]) at"), "{error}");
        }
    }
    assert_eq!(sum_of_ones(&comm)?, 4);
    Ok(())
}

fn mpi_is_given_only_so_many_groups(comm: Comm) -> Result<()> {
    let is_native = || -> Result<bool> {
        let mut one = [1u32];
        let stats = comm.split(0, 0)?.all_reduce(&mut one, ReduceOp::Sum)?;
        assert_eq!(one, [4]);
        Ok(stats.algorithm == CollectiveAlgorithm::Native)
    };
    let count = if comm.rank() == 1 { 600 } else { 0 };
    let held = (0..count).map(|_| comm.group(&[1])).collect::<Result<Vec<_>>>()?;
    assert!(!is_native()?);
    drop(held);
    assert!(is_native()?);
    Ok(())
}

fn any_handle_shrinks_any_number_of_times(comm: Comm) -> Result<()> {
    if comm.rank() == 3 {
        return Ok(());
    }
    let three = comm.shrink()?;
    assert_eq!(three.members(), [0, 1, 2]);
    if comm.rank() == 2 {
        return Ok(());
    }
    let mut latest = three.clone();
    for round in 0..20 {
        latest = [&comm, &three, &latest][(round + comm.rank()) % 3].shrink()?;
        assert_eq!((latest.members(), sum_of_ones(&latest)?), (&[0, 1][..], 2));
        // Neither may end the group before the other's all-reduce is over.
        let _unsure = latest.barrier();
    }
    let last = comm.shrink()?;
    if comm.rank() == 1 {
        assert_eq!(last.recv(&mut [0u8], 0, 0).unwrap_err().kind(), ErrorKind::Aborted);
    }
    comm.shrink().map(drop)
}
