//! On random programs, no seed and no free run finds an outcome that a complete search missed.

mod program;
mod rank;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ruccl_inprocess::testing::explore_all;
use ruccl_inprocess::{Communicator, Result, World};

use self::program::Program;
use self::rank::Seen;

/// The limit of each search.
const MOST_RUNS: usize = 400;

/// Time limits end the loops of a program that deadlocks. A search lets its own pass only when nothing else
/// can happen, so that can be short.
const SEARCH_LIMIT: Duration = Duration::from_millis(20);
const SAMPLE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
struct Tally {
    complete: usize,
    /// Searches that found a failure, such as a deadlock.
    failed: usize,
    incomplete: usize,
    /// The rest count complete searches only.
    with_bounded_polls: usize,
    with_many_outcomes: usize,
    runs: usize,
    outcomes_explored: usize,
    outcomes_sampled: usize,
}

fn run(
    world: &World,
    program: &Program,
    time_limit: Duration,
    jitter: Option<u64>,
) -> Result<Vec<Seen>> {
    world.run(|comm| {
        let jitter = jitter.map(|seed| Rng::with_seed(seed << 8 | comm.rank() as u64));
        rank::run(&comm.with_time_limit(time_limit), program, jitter)
    })
}

/// Searches a program, and then runs it `samples` times with seeds and as often on free threads.
fn compare(number: u64, samples: u64, tally: &Mutex<Tally>) {
    let program = Program::random(number);
    let (world, mut explored) = (World::cpu(program.steps.len()), BTreeSet::new());
    let test = |world: &World| Ok(explored.insert(run(world, &program, SEARCH_LIMIT, None)?));
    let coverage = match explore_all(&world, MOST_RUNS, test) {
        Ok(coverage) => coverage,
        Err(found) if found.incomplete.is_some() => return tally.lock().unwrap().incomplete += 1,
        Err(_) => return tally.lock().unwrap().failed += 1,
    };
    let mut sampled = BTreeSet::new();
    for sample in 0..samples {
        let seeded = run(&world.clone().with_seed(sample), &program, SAMPLE_LIMIT, None);
        let free = run(&world, &program, SAMPLE_LIMIT, Some(sample));
        for (how, outcome) in [("seed", seeded), ("free run", free)] {
            assert!(
                outcome.as_ref().is_ok_and(|it| explored.contains(it)),
                "program {number}, {how} {sample}: {outcome:?}\nof {program:?}\nis not in {explored:?}"
            );
            sampled.extend(outcome);
        }
    }
    let mut tally = tally.lock().unwrap();
    tally.complete += 1;
    tally.with_bounded_polls += usize::from(coverage.has_bounded_polls);
    tally.with_many_outcomes += usize::from(explored.len() > 2);
    tally.runs += coverage.runs;
    tally.outcomes_explored += explored.len();
    tally.outcomes_sampled += sampled.len();
}

fn compare_all(programs: usize, samples: u64) {
    let (tally, threads) = (Mutex::default(), thread::available_parallelism().unwrap().get());
    thread::scope(|scope| {
        for first in 0..threads {
            let (share, tally) = ((first..programs).step_by(threads), &tally);
            scope.spawn(move || share.for_each(|number| compare(number as u64, samples, tally)));
        }
    });
    let tally = tally.into_inner().unwrap();
    println!("{tally:?}");
    assert!(2 * tally.complete >= programs, "too few are complete: {tally:?}");
    assert!(3 * tally.with_many_outcomes >= tally.complete, "too few vary: {tally:?}");
}

#[test]
fn a_complete_search_has_every_outcome_that_sampling_finds() {
    compare_all(30, 10);
}

#[test]
#[ignore = "takes minutes"]
fn a_complete_search_has_every_outcome_that_sampling_finds_in_2000_programs() {
    compare_all(2000, 30);
}
