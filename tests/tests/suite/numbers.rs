//! The promises about arithmetic, on values that tell the possible answers apart.

use ruccl_inprocess::ReduceOp::{BitAnd, BitOr, Max, Mean, Min, Sum};
use ruccl_inprocess::{Element, ErrorKind, ReduceOp, Result, Strategy, bf16, f16};
use ruccl_tests::cpu_group;

/// Every element of the all-reduce of buffers that each repeat one of `values`. They are long
/// enough for both the vector loop and its tail.
fn all_reduce<T: Element>(strategy: Strategy, op: ReduceOp, values: &[T]) -> Vec<T> {
    let mut buffers: Vec<Vec<T>> = values.iter().map(|&value| vec![value; 301]).collect();
    cpu_group(values.len()).with_strategy(strategy).all_reduce(&mut buffers, op).unwrap();
    buffers.concat()
}

/// The one result, under the default strategy.
#[track_caller]
fn reduce<T: Element>(op: ReduceOp, values: &[T]) -> T {
    let results = all_reduce(Strategy::default(), op, values);
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results[0]
}

#[test]
fn half_types_are_rounded_once() {
    for position in 0..5 {
        let mut values = [bf16::ONE; 5];
        values[position] = bf16::from_f32(256.0);
        assert_eq!(reduce(Sum, &values).to_f32(), 260.0);
    }
    assert_eq!(reduce(Mean, &[f16::from_f32(40_000.0); 2]).to_f32(), 40_000.0);
}

#[test]
fn a_sum_is_the_same_at_every_offset_and_length() -> Result<()> {
    let values = [1e8f32, 1.0, -1e8, 1.0];
    for len in [1, 4, 67, 4099, 300_007] {
        for offset in [0, 1, 7] {
            let mut memory = values.map(|value| vec![value; offset + len]);
            let mut buffers = memory.each_mut().map(|buffer| &mut buffer[offset..]);
            cpu_group(4).all_reduce(&mut buffers, Sum)?;
            assert!(buffers.iter().all(|buffer| buffer.iter().all(|&sum| sum == 1.0)));
        }
    }
    assert!(all_reduce(Strategy::Ring, Sum, &values).contains(&0.0), "these values show a ring");
    Ok(())
}

#[test]
fn all_reduce_is_reduce_scatter_and_then_all_gather() -> Result<()> {
    for ranks in [2, 4, 7] {
        let value = |at: usize| bf16::from_f32((at as f32).sin() * 100.0);
        let len = ranks * 37;
        let values = |rank| (rank * len..).take(len).map(value).collect::<Vec<_>>();
        let (group, mut whole) = (cpu_group(ranks), (0..ranks).map(values).collect::<Vec<_>>());
        let mut halves = whole.clone();
        group.all_reduce(&mut whole, Sum)?;
        group.reduce_scatter_in_place(&mut halves, Sum)?;
        group.all_gather_in_place(&mut halves)?;
        assert_eq!(whole, halves);
    }
    Ok(())
}

#[test]
fn an_integer_mean_is_the_exact_sum_divided_toward_zero() {
    for &strategy in Strategy::ALL {
        for (values, mean) in [(&[1, 2, 4][..], 2), (&[-1, -2, -4], -2), (&[i32::MAX; 2], i32::MAX)]
        {
            assert!(all_reduce(strategy, Mean, values).iter().all(|&found| found == mean));
        }
    }
    assert_eq!(reduce(Mean, &[u64::MAX, u64::MAX, u64::MAX - 3]), u64::MAX - 1);
}

#[test]
fn min_and_max_keep_nan_from_any_rank_and_order_the_zeros() {
    for &strategy in Strategy::ALL {
        for (position, op) in (0..4).flat_map(|position| [(position, Min), (position, Max)]) {
            let mut values = [1.0f32, 2.0, 3.0, 4.0];
            values[position] = f32::NAN;
            assert!(all_reduce(strategy, op, &values).iter().all(|found| found.is_nan()));
        }
        for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
            assert!(all_reduce(strategy, Min, &zeros).iter().all(|zero| zero.is_sign_negative()));
            assert!(all_reduce(strategy, Max, &zeros).iter().all(|zero| zero.is_sign_positive()));
        }
    }
}

#[test]
fn bool_has_any_and_all_but_no_sum() {
    let mut votes = [true; 256];
    assert!(reduce(BitOr, &votes) && reduce(BitAnd, &votes));
    votes[255] = false;
    assert!(reduce(BitOr, &votes) && !reduce(BitAnd, &votes));
    assert!(!reduce(BitOr, &[false; 3]));
    let error = cpu_group(2).all_reduce(&mut [vec![true], vec![true]], Sum).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnsupportedOperator);
}

#[test]
fn integers_wrap() {
    assert_eq!(reduce(Sum, &[120i8, 100]), -36);
    assert_eq!(reduce(ReduceOp::Product, &[i32::MAX, 2]), -2);
}
