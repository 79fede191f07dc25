//! The promises about arithmetic, on values that tell the possible answers apart.

use float8::{F8E4M3, F8E5M2};
use num_complex::{Complex32, Complex64};
use ruccl_inprocess::ReduceOp::{BitAnd, BitOr, Max, Mean, Min, Sum};
use ruccl_inprocess::{
    Collective, CollectiveAlgorithm, Communicator, Element, ErrorKind, ReduceOp, Result, Strategy,
    World, bf16, f16,
};
use ruccl_plan::algorithms;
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
fn the_mean_of_extreme_integers_is_exact_in_the_largest_world() {
    macro_rules! check {
        ($($type:ty),*) => {$(
            for extreme in [<$type>::MIN, <$type>::MAX] {
                let mut values = vec![extreme; 2048];
                cpu_group(2048).all_reduce(&mut values, Mean).unwrap();
                assert_eq!(values, [extreme; 2048]);
            }
        )*};
    }
    check!(i8, u8, i16, u16, i32, u32, i64, u64, isize, usize);
}

#[test]
fn a_mean_is_finite_though_its_sum_is_not() {
    assert_eq!(reduce(Mean, &[2e38f32; 2]), 2e38);
    assert_eq!(reduce(Mean, &[f32::MAX, f32::MAX, f32::MIN, f32::MIN, 5.0]), 1.0);
    assert_eq!(reduce(Mean, &[f64::MIN; 4]), f64::MIN);
    assert_eq!(reduce(Mean, &[bf16::MAX; 7]), bf16::MAX);
    assert_eq!(reduce(Mean, &[f16::MAX; 7]), f16::MAX);
    assert_eq!(reduce(Mean, &[F8E4M3::from_f32(448.0); 7]).to_f32(), 448.0);
    assert_eq!(reduce(Mean, &[F8E5M2::from_f32(57_344.0); 7]).to_f32(), 57_344.0);
    let (single, double) = (Complex32::new(f32::MAX, 1e-45), Complex64::new(1.0, f64::MIN));
    assert_eq!((reduce(Mean, &[single; 2]), reduce(Mean, &[double; 2])), (single, double));
}

#[test]
fn an_infinite_or_nan_input_still_shows_in_a_mean() {
    for &strategy in Strategy::ALL {
        let means = all_reduce(strategy, Mean, &[f32::MAX, f32::MAX, f32::NEG_INFINITY]);
        assert!(means.iter().all(|&mean| mean == f32::NEG_INFINITY), "{strategy:?}");
        let means = all_reduce(strategy, Mean, &[f16::INFINITY, f16::ONE, f16::NEG_INFINITY]);
        assert!(means.iter().all(|mean| mean.to_bits() == f16::NAN.to_bits()), "{strategy:?}");
    }
}

#[test]
fn a_mean_that_overflows_leaves_the_bits_of_its_neighbours_alone() -> Result<()> {
    // Scaling would round these away.
    let tiny = [3, 5, 11].map(f32::from_bits);
    for (len, huge_at) in [(1, 0), (5, 2), (67, 1), (67, 66), (4099, 2000)] {
        let mut inputs = tiny.map(|value| vec![value; len]);
        inputs.iter_mut().for_each(|input| input[huge_at] = 2f32.powi(127));
        let expected = |ranks: usize| {
            let mut means = vec![tiny[..ranks].iter().sum::<f32>() / ranks as f32; len];
            means[huge_at] = 2f32.powi(127);
            means
        };
        let on_threads = World::cpu(3).run(|comm| {
            let [mut mean, mut running] = [(); 2].map(|()| inputs[comm.rank()].clone());
            comm.all_reduce(&mut mean, Mean)?;
            comm.scan(&mut running, Mean)?;
            Ok([mean, running])
        })?;
        assert_eq!(on_threads, [1, 2, 3].map(|ranks| [expected(3), expected(ranks)]));
        cpu_group(3).scan(&mut inputs, Mean)?;
        assert_eq!(inputs, [1, 2, 3].map(expected));
    }
    Ok(())
}

#[test]
fn a_mean_is_finite_under_every_strategy_and_plan() -> Result<()> {
    fn check<T: Element>(values: [T; 2], is_finite: fn(T) -> bool) -> Result<()> {
        let [exact, greatest] = values;
        for (ranks, per_node) in [(3, 1), (10, 5), (16, 4)] {
            let group = || cpu_group(ranks).with_ranks_per_node(per_node);
            let mut groups = vec![
                group().with_strategy(Strategy::Ring),
                group().with_strategy(Strategy::Hierarchical),
                group().with_plan(algorithms::ring(Collective::AllReduce, ranks)?),
            ];
            let halving = algorithms::halving_doubling(Collective::AllReduce, ranks);
            groups.extend(halving.map(|plan| group().with_plan(plan)));
            for group in groups {
                let mut buffers = vec![[exact, greatest].repeat(700); ranks];
                let stats = group.all_reduce(&mut buffers, Mean)?;
                assert_ne!(stats.algorithm, CollectiveAlgorithm::Direct);
                for pair in buffers.concat().chunks(2) {
                    assert!(pair[0] == exact && is_finite(pair[1]), "{pair:?} from {group:?}");
                }
            }
        }
        Ok(())
    }
    check([f16::from_f32(8192.0), f16::MAX], f16::is_finite)?;
    check([bf16::from_f32(2f32.powi(127)), bf16::MIN], bf16::is_finite)?;
    check([2f32.powi(127), f32::MAX], f32::is_finite)?;
    check([2f64.powi(1023), f64::MIN], f64::is_finite)
}

#[test]
fn an_ordinary_mean_on_a_ring_has_the_bits_of_the_rings_sum_divided() -> Result<()> {
    let value = |at: usize| f16::from_f32(2.0 + (at as f32).sin());
    let mut sums =
        Vec::from_iter((0..8).map(|rank| Vec::from_iter((rank * 99..).take(99).map(value))));
    let (group, mut means) = (cpu_group(8).with_strategy(Strategy::Ring), sums.clone());
    group.all_reduce(&mut sums, Sum)?;
    group.all_reduce(&mut means, Mean)?;
    let divided = sums.concat().into_iter().map(|sum| sum / f16::from_f32(8.0));
    assert_eq!(means.concat(), Vec::from_iter(divided));
    Ok(())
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
