//! Wherever memory runs out while a plan is built, verified or lowered, the result is an error.
//!
//! An allocation that could not fail would abort this test's process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ruccl_core::{Error, ErrorKind};
use ruccl_plan::program::Program;
use ruccl_plan::selection::{Choice, Preferences, Selector};
use ruccl_plan::{Collective, Plan, PlanError, algorithms};

/// Enough for what does not grow with a plan: its name, and the names of its scratch.
const LEAST_BUDGET: usize = 1024;

thread_local! {
    /// The bytes that this thread may still allocate.
    static BUDGET: Cell<usize> = const { Cell::new(usize::MAX) };
    /// How many bytes the first allocation that failed was short of.
    static SHORTFALL: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Budgeted;

#[global_allocator]
static ALLOCATOR: Budgeted = Budgeted;

// SAFETY: every block comes from `System` and goes back to it with the same layout, and returning
// null is how an allocator reports failure.
unsafe impl GlobalAlloc for Budgeted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(left) = BUDGET.get().checked_sub(layout.size()) else {
            SHORTFALL.set(SHORTFALL.get().or(Some(layout.size() - BUDGET.get())));
            return std::ptr::null_mut();
        };
        BUDGET.set(left);
        // SAFETY: `GlobalAlloc::alloc` is never called with a size of zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BUDGET.set(BUDGET.get().saturating_add(layout.size()));
        // SAFETY: `alloc` got this block from `System` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `work` under budgets that each let it get one allocation further, until it succeeds.
fn fail_each_allocation<T>(work: impl Fn() -> Result<T, PlanError>) -> T {
    let mut budget = LEAST_BUDGET;
    loop {
        BUDGET.set(budget);
        let result = work();
        BUDGET.set(usize::MAX);
        match (result, SHORTFALL.take()) {
            (Ok(done), None) if budget > LEAST_BUDGET => return done,
            (Err(error), Some(shortfall)) => {
                assert_eq!(Error::from(error).kind(), ErrorKind::OutOfMemory);
                budget += shortfall;
            }
            (result, shortfall) => panic!("{:?} when {shortfall:?} short", result.map(drop)),
        }
    }
}

#[test]
fn building_verifying_and_lowering_report_a_lack_of_memory() {
    let algorithms: [fn(Collective) -> Result<Plan, PlanError>; 5] = [
        |collective| algorithms::direct(collective, 8),
        |collective| algorithms::ring(collective, 8),
        |collective| algorithms::hierarchical(collective, 2, 4),
        |collective| algorithms::binomial_tree(collective, 8),
        |collective| algorithms::halving_doubling(collective, 8),
    ];
    for build in algorithms {
        for &collective in Collective::ALL {
            let Ok(expected) = build(collective) else { continue };
            let plan = fail_each_allocation(|| build(collective));
            assert_eq!(plan, expected);
            let doubled = fail_each_allocation(|| plan.replicate(2));
            for in_place in [false, true] {
                fail_each_allocation(|| Program::new(&doubled, in_place, &[0; 8]));
            }
        }
    }
}

#[test]
fn a_built_in_plan_that_is_too_large_is_refused_before_it_is_built() {
    let small = algorithms::ring(Collective::AllReduce, 8).unwrap();
    BUDGET.set(LEAST_BUDGET);
    let refusals = [
        algorithms::ring(Collective::AllReduce, 2048),
        algorithms::ring(Collective::AllToAll, 256),
        algorithms::hierarchical(Collective::AllReduce, 256, 8),
        algorithms::hierarchical(Collective::ReduceScatter, 2048, 1),
        algorithms::halving_doubling(Collective::AllReduce, 2048),
        small.replicate(100_000),
    ];
    BUDGET.set(usize::MAX);
    for refusal in refusals {
        assert_eq!(Error::from(refusal.unwrap_err()).kind(), ErrorKind::TooLarge);
    }
}

/// Ranks in nodes of four.
fn cluster<'a>(preferences: &'a Preferences, ranks: usize) -> (Selector<'a>, Vec<usize>) {
    let selector = Selector { preferences, ranks, ranks_per_node: Some(4), is_subgroup: false };
    (selector, (0..ranks).map(|rank| rank / 4).collect())
}

fn choices(collective: Collective) -> [Choice; 3] {
    let direct = Choice::Direct { collective, sharded: true };
    [direct, Choice::Hierarchical(collective), Choice::Ring(collective)]
}

#[test]
fn lowering_lane_by_lane_reports_a_lack_of_memory() {
    let preferences = Preferences::default();
    let (selector, nodes) = cluster(&preferences, 8);
    for choice in [Collective::AllReduce, Collective::Scan].into_iter().flat_map(choices) {
        if selector.lower(choice, true, &nodes).unwrap().is_some() {
            fail_each_allocation(|| selector.lower(choice, true, &nodes));
        }
        fail_each_allocation(|| selector.part(choice, 3, &nodes));
    }
}

#[test]
fn a_ranks_part_needs_two_kilobytes_for_each_rank_and_the_whole_plan_more() {
    const RANKS: usize = 128;
    let preferences = Preferences::default();
    let (selector, nodes) = cluster(&preferences, RANKS);
    let all_to_all = choices(Collective::AllToAll)[0];
    let others = [Collective::AllReduce, Collective::AllGather].into_iter().flat_map(choices);
    for choice in others.chain([all_to_all]) {
        BUDGET.set(2048 * RANKS);
        let (part, plan) = (selector.part(choice, 1, &nodes).map(drop), selector.plan(choice));
        BUDGET.set(usize::MAX);
        assert!(part.is_ok() && matches!(plan, Err(PlanError::OutOfMemory)), "{choice:?}");
    }
}
