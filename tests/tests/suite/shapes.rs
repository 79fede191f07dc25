//! Lengths and rank counts that have broken other libraries.

use ruccl_inprocess::{Collective, ErrorKind, ReduceOp, Result, Strategy, World};
use ruccl_plan::algorithms;
use ruccl_plan::program::Program;
use ruccl_tests::{Trial, cpu_group};

/// Checks every form of `collectives` through both doors, under every strategy.
fn check(collectives: &[Collective], ranks: usize, lens: &[usize]) {
    let node = if ranks.is_multiple_of(2) { 2 } else { 1 };
    for &strategy in Strategy::ALL {
        let group = cpu_group(ranks).with_strategy(strategy).with_ranks_per_node(node);
        let world = World::cpu(ranks).with_strategy(strategy).with_ranks_per_node(node);
        for (&collective, &len) in
            collectives.iter().flat_map(|it| lens.iter().map(move |len| (it, len)))
        {
            for trial in Trial::forms(collective, ranks, len) {
                assert_eq!(trial.clone().check(&group), trial.check_threads(&world));
            }
        }
    }
}

#[test]
fn every_operation_takes_empty_buffers() {
    check(Collective::ALL, 4, &[0]);
}

#[test]
fn all_reduce_takes_lengths_that_nothing_divides() {
    for ranks in [1, 2, 3, 5, 7, 8] {
        check(&[Collective::AllReduce], ranks, &[1, ranks - 1, ranks + 1, 73]);
    }
}

#[test]
fn in_place_gives_the_bits_of_out_of_place_under_every_strategy() -> Result<()> {
    for ranks in 2..=8 {
        let values = |rank| (0..73).map(|index| 1.0 / (3 + rank * 73 + index) as f32).collect();
        let inputs: Vec<Vec<f32>> = (0..ranks).map(values).collect();
        for &strategy in Strategy::ALL {
            let node = if ranks % 2 == 0 { 2 } else { ranks };
            let group = cpu_group(ranks).with_strategy(strategy).with_ranks_per_node(node);
            let (mut in_place, mut outputs) = (inputs.clone(), vec![vec![0.0; 73]; ranks]);
            group.all_reduce(&mut in_place, ReduceOp::Sum)?;
            group.all_reduce_into(&inputs, &mut outputs, ReduceOp::Sum)?;
            assert_eq!(in_place, outputs, "{group:?}");
        }
    }
    Ok(())
}

#[test]
fn the_mean_of_one_rank_writes_all_of_its_output() {
    for len in [1, 9, 73, 1001, 100_003] {
        for trial in Trial::forms(Collective::AllReduce, 1, len) {
            trial.averaged().check(&cpu_group(1));
        }
    }
}

#[test]
fn a_rank_may_send_nothing_and_another_receive_nothing() -> Result<()> {
    let (inputs, counts) =
        ([vec![], vec![1.0f64, 2.0, 3.0], vec![4.0]], [[0, 0, 0], [2, 0, 1], [1, 0, 0]]);
    for &strategy in Strategy::ALL {
        let group = cpu_group(3).with_strategy(strategy);
        let (outputs, _) = group.all_to_all_v(&inputs, &counts)?;
        assert_eq!(group.download(&outputs)?, [vec![1.0, 2.0, 4.0], vec![], vec![3.0]]);
    }
    Ok(())
}

#[test]
fn seventy_three_elements_scatter_over_four_ranks_without_padding() -> Result<()> {
    let (group, inputs) = (cpu_group(4), vec![(0..73).map(f64::from).collect::<Vec<_>>(); 4]);
    let (shares, _) = group.reduce_scatter_v(&inputs, &[18, 19, 18, 18], ReduceOp::Mean)?;
    let shares = group.download(&shares)?;
    assert_eq!((shares[1].len(), shares.concat()), (19, inputs[0].clone()));

    let error = group.reduce_scatter(&inputs, ReduceOp::Mean).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidLength);
    assert!(error.to_string().contains("reduce_scatter_v"), "{error}");
    Ok(())
}

#[test]
fn outputs_larger_than_the_caches_are_whole() {
    let (group, world) = (cpu_group(3), World::cpu(3));
    for (collective, len) in [
        (Collective::Broadcast { root: 1 }, 2_500_001),
        (Collective::AllReduce, 1_300_003),
        (Collective::AllGather, 600_001),
        (Collective::AllToAll, 400_003),
    ] {
        let trial = Trial::forms(collective, 3, len).swap_remove(0);
        trial.clone().check(&group);
        trial.check_threads(&world);
    }
}

#[test]
fn large_outputs_at_odd_addresses_touch_nothing_around_them() -> Result<()> {
    const LEN: usize = (16 << 20) + 13;
    let inputs = [vec![3u8; LEN], vec![4; LEN]];
    let (mut first, mut second) = (vec![9; LEN + 40], vec![9; LEN + 40]);
    let mut outputs = [&mut first[1..][..LEN], &mut second[39..][..LEN]];
    cpu_group(2).all_reduce_into(&inputs, &mut outputs, ReduceOp::Sum)?;
    assert!(first == [vec![9; 1], vec![7; LEN], vec![9; 39]].concat());
    assert!(second == [vec![9; 39], vec![7; LEN], vec![9; 1]].concat());
    Ok(())
}

#[test]
#[cfg(target_pointer_width = "64")]
fn chunks_and_statistics_are_right_beyond_32_bits() -> Result<()> {
    let program = Program::new(&algorithms::ring(Collective::AllReduce, 3)?, true, &[0; 3])?;
    for len in [(1 << 31) + 5, (1 << 32) + 5] {
        let parts: Vec<_> = program.lanes().iter().map(|lane| program.part(lane, len)).collect();
        assert_eq!((parts[0].start, parts[2].end), (0, len));
        assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert!(parts.iter().all(|part| part.len().abs_diff(len / 3) <= 1));
        assert_eq!(program.stats(|lane| parts[lane].len()).transferred_bytes, 4 * len);
    }
    Ok(())
}

#[test]
#[cfg(target_pointer_width = "64")]
#[ignore = "needs over 4 GiB of memory"]
fn the_last_byte_of_more_than_four_gibibytes_arrives() -> Result<()> {
    const LEN: usize = (1 << 32) + 5;
    let mut buffers = [vec![0u8; LEN], vec![0; LEN]];
    (buffers[0][LEN - 1], buffers[1][LEN - 1]) = (3, 4);
    let stats = cpu_group(2).reduce_in_place(&mut buffers, ReduceOp::Sum, 0)?;
    assert_eq!((&buffers[0][LEN - 2..], stats.transferred_bytes), (&[0, 7][..], LEN));
    Ok(())
}
