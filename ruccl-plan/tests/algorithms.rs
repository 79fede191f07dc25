//! The built-in algorithms cost what their documentation says.

use ruccl_plan::algorithms::{self, Channels};
use ruccl_plan::{Collective, Plan, PlanBuilder, PlanError, Spec};

/// The steps in which chunks cross ranks, and the chunks that cross.
fn cost(plan: &Plan) -> (usize, usize) {
    let crossing = plan.schedule().steps.iter().map(|step| {
        step.iter().map(|transfer| transfer.count * transfer.crossings().count()).sum::<usize>()
    });
    (crossing.clone().filter(|&chunks| chunks > 0).count(), crossing.sum())
}

#[test]
fn a_tree_takes_logarithmic_steps_from_any_root() -> Result<(), PlanError> {
    for ranks in 1..=13usize {
        let levels = ranks.next_power_of_two().ilog2() as usize;
        for root in 0..ranks {
            for collective in [Collective::Broadcast { root }, Collective::Reduce { root }] {
                let plan = algorithms::binomial_tree(collective, ranks)?;
                assert_eq!(cost(&plan), (levels, ranks - 1), "{collective:?} on {ranks}");
            }
        }
        let plan = algorithms::binomial_tree(Collective::AllReduce, ranks)?;
        assert_eq!(cost(&plan), (2 * levels, 2 * (ranks - 1)));
    }
    Ok(())
}

#[test]
fn halving_and_doubling_move_as_little_as_a_ring() -> Result<(), PlanError> {
    for levels in 0..5 {
        let ranks = 1 << levels;
        for collective in [Collective::ReduceScatter, Collective::AllGather] {
            let plan = algorithms::halving_doubling(collective, ranks)?;
            assert_eq!(cost(&plan), (levels, ranks * (ranks - 1)));
        }
        for ranks in ranks..2 * ranks {
            let plan = algorithms::halving_doubling(Collective::AllReduce, ranks)?;
            let steps = 2 * levels + if ranks.is_power_of_two() { 0 } else { 2 };
            assert_eq!(cost(&plan), (steps, 2 * (ranks - 1) * (1 << levels)));
        }
    }
    let refusal = algorithms::halving_doubling(Collective::AllGather, 6).unwrap_err();
    assert!(refusal.to_string().ends_with("needs a power of two of ranks, not 6"));
    Ok(())
}

#[test]
fn manual_channels_keep_traffic_between_nodes_apart() -> Result<(), PlanError> {
    let manual = algorithms::hierarchical_all_reduce(3, 4, Channels::Manual)?;
    assert_eq!(cost(&manual), cost(&algorithms::hierarchical(Collective::AllReduce, 3, 4)?));
    for transfer in manual.schedule().steps.iter().flatten() {
        let leaves_node = transfer.crossings().any(|(from, to)| from / 4 != to / 4);
        assert_eq!(transfer.channel == Some(1), leaves_node);
    }
    Ok(())
}

#[test]
fn instances_keep_the_steps_and_cut_the_chunks_finer() -> Result<(), PlanError> {
    for &collective in Collective::ALL.iter().filter(|&&it| it != Collective::Scan) {
        let plan = algorithms::hierarchical(collective, 2, 3)?;
        let (steps, chunks) = cost(&plan);
        assert_eq!(cost(&plan.replicate(3)?), (steps, 3 * chunks), "{collective}");
        assert!(matches!(plan.replicate(0), Err(PlanError::Invalid(_))));
        assert!(matches!(plan.replicate(usize::MAX), Err(PlanError::TooLarge { .. })));
    }
    Ok(())
}

#[test]
fn the_builder_gives_each_instance_its_own_channel() -> Result<(), PlanError> {
    let mut spec = Spec::new("hop", Collective::Broadcast { root: 0 }, 2);
    (spec.in_place, spec.instances) = (true, 2);
    let mut plan = PlanBuilder::from_spec(spec, 1);
    plan.copy(plan.input().chunk(0, 0), plan.output().chunk(1, 0));
    let plan = plan.build()?;
    let step = &plan.schedule().steps[0];
    let placed: Vec<_> = step.iter().map(|it| (it.sources[0].index, it.channel)).collect();
    assert_eq!(placed, [(0, Some(0)), (1, Some(1))]);
    assert_eq!(plan.spec().instances, 2);
    Ok(())
}
