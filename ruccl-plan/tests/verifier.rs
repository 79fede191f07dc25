//! The verifier accepts every built-in plan, and rejects damaged ones with a reason.

use ruccl_plan::program::Program;
use ruccl_plan::{
    Area, Chunk, Collective, Plan, PlanBuilder, PlanError, Schedule, algorithms, limits,
};

fn built_in(nodes: usize, size: usize) -> Vec<Plan> {
    let ranks = nodes * size;
    let mut plans = Vec::new();
    for collective in Collective::ALL {
        let collective = collective.with_root(ranks / 2);
        plans.push(algorithms::direct(collective, ranks).unwrap());
        if collective != Collective::Scan {
            plans.push(algorithms::ring(collective, ranks).unwrap());
            plans.push(algorithms::hierarchical(collective, nodes, size).unwrap());
        }
    }
    plans
}

fn positions(schedule: &Schedule) -> Vec<(usize, usize)> {
    let steps = schedule.steps.iter().enumerate();
    steps.flat_map(|(step, all)| (0..all.len()).map(move |index| (step, index))).collect()
}

/// The message, without the origins, which change with every edit of the algorithms.
fn refusal(mut schedule: Schedule) -> String {
    schedule.steps.iter_mut().flatten().for_each(|transfer| transfer.origin = None);
    schedule.verify().unwrap_err().to_string()
}

fn ring_all_reduce() -> Schedule {
    algorithms::ring(Collective::AllReduce, 3).unwrap().into_schedule()
}

#[test]
fn removing_any_transfer_of_a_built_in_plan_is_caught() {
    for (nodes, size) in [(1, 1), (1, 3), (3, 1), (2, 3), (3, 2)] {
        for plan in built_in(nodes, size) {
            for (step, index) in positions(plan.schedule()) {
                let mut damaged = plan.schedule().clone();
                damaged.steps[step].remove(index);
                assert!(damaged.verify().is_err(), "{} without {step}/{index}", plan.spec().name);
            }
        }
    }
}

#[test]
fn repeating_any_source_of_a_built_in_plan_is_caught() {
    for plan in built_in(2, 2) {
        for (step, index) in positions(plan.schedule()) {
            let mut damaged = plan.schedule().clone();
            let sources = &mut damaged.steps[step][index].sources;
            sources.push(sources[0]);
            let message = refusal(damaged);
            assert!(message.contains("counted twice"), "{}: {message}", plan.spec().name);
        }
    }
}

#[test]
fn a_wrong_result_names_the_chunk_the_step_and_both_values() {
    let mut schedule = ring_all_reduce();
    schedule.steps[1][0].sources[1] = Chunk::new(1, Area::Input, 0);
    assert_eq!(
        refusal(schedule),
        "rank 0 output[0] ends as 2*r1[0] + r2[0], expected r0[0] + r1[0] + r2[0]: r0[0] missing; \
         r1[0] counted twice or more; last written by step 1 (transfer 0); 3 wrong in all"
    );
}

#[test]
fn reading_before_writing_is_refused() {
    let mut schedule = ring_all_reduce();
    schedule.steps.swap(0, 1);
    assert_eq!(
        refusal(schedule),
        "step 0 (transfer 0) reads rank 2 output[0] before anything is written there"
    );
}

#[test]
fn two_writes_in_one_step_are_refused() {
    let mut schedule = ring_all_reduce();
    let twin = schedule.steps[0][0].clone();
    schedule.steps[0].push(twin);
    assert_eq!(
        refusal(schedule),
        "rank 2 output[0] is written twice in one step, by step 0 (transfer 0) and by step 0 (transfer 3)"
    );
}

#[test]
fn a_range_past_the_end_is_refused() {
    let mut schedule = ring_all_reduce();
    schedule.steps[0][2].count = 2;
    assert_eq!(
        refusal(schedule),
        "step 0 (transfer 2) uses rank 0 input[3], but there are 3 ranks with 3 input chunks each"
    );
}

#[test]
fn the_builder_points_at_the_authors_line() {
    let mut plan = PlanBuilder::new("typo", Collective::AllReduce, 2, 1);
    let inbox = plan.scratch("inbox", 1);
    let line = line!() + 1;
    plan.copy(plan.input().chunk(0, 0), inbox.chunk(1, 1));
    assert_eq!(
        plan.build().unwrap_err().to_string(),
        format!(
            "{}:{line}: cannot use rank 1 scratch \"inbox\"[1..2]: that buffer has 1 chunks",
            file!()
        )
    );
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    let too_large = |result: Result<Plan, _>| matches!(result, Err(PlanError::TooLarge { .. }));
    assert!(too_large(algorithms::ring(Collective::AllReduce, limits::MAX_RANKS + 1)));
    assert!(too_large(algorithms::hierarchical(Collective::AllReduce, usize::MAX, 8)));
    assert!(too_large(PlanBuilder::new("huge", Collective::AllToAll, 8, usize::MAX).build()));
}

#[test]
fn chunks_tile_lengths_beyond_32_bits() {
    let plan = algorithms::ring(Collective::AllReduce, 7).unwrap();
    let program = Program::new(&plan, true, &[0; 7]).unwrap();
    for len in [(1u64 << 31) + 5, (1 << 32) + 5].map(usize::try_from).into_iter().flatten() {
        let parts: Vec<_> = program.lanes().iter().map(|lane| program.part(lane, len)).collect();
        assert_eq!((parts[0].start, parts[6].end), (0, len));
        assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert_eq!(program.stats(|lane| parts[lane].len()).transferred_bytes, 12 * len);
    }
}
