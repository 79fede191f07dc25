//! Seeded random cases, between the points of the conformance grid.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ruccl_inprocess::conformance::Suite;
use ruccl_inprocess::{Collective, CollectiveAlgorithm, CpuDevice, ElementType, World};
use ruccl_tests::{Trial, cpu_group};

use crate::random_plan::random_plan;

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(2);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_world_length_and_window_conforms(
        ranks in 1..=12usize,
        len in 0..400usize,
        element in select(ElementType::ALL),
        strategy in select(ruccl_inprocess::Strategy::ALL),
        window in 16..600usize,
    ) {
        let suite = Suite::new().with_ranks([ranks]).with_lengths([len]).with_elements([element]);
        let suite = suite.with_strategies([strategy]).with_window_bytes(window).with_sample(2);
        suite.check_device(|ranks| Ok(vec![CpuDevice::default(); ranks]))?;
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_verified_plan_is_right_in_place_and_out_of_place(
        collective in select(Collective::ALL),
        (ranks, root) in (1..=5usize, 0..60usize),
        (in_place, mean, threads) in any::<(bool, bool, bool)>(),
        len in 0..40usize,
        window in proptest::option::of(1..64usize),
        seed in any::<u64>(),
    ) {
        let collective = collective.with_root(root % ranks);
        let plan = random_plan(collective, ranks, in_place, seed);
        let mut group = cpu_group(ranks).with_plan(plan.clone());
        let mut world = World::cpu(ranks).with_plan(plan);
        if let Some(bytes) = window {
            (group, world) = (group.with_window_bytes(bytes), world.with_window_bytes(bytes));
        }
        for trial in Trial::forms(collective, ranks, len) {
            let trial = if mean { trial.averaged() } else { trial };
            let stats = if threads { trial.check_threads(&world) } else { trial.check(&group) };
            prop_assert_eq!(stats.algorithm, CollectiveAlgorithm::Plan("random".into()));
        }
    }
}
