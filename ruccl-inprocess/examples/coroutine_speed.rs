//! Times the same runs on threads and on coroutines, in turns, and prints the medians.
//!
//! `cargo run --release -p ruccl-inprocess --features coroutines --example coroutine_speed [ROW]`

use std::time::{Duration, Instant};

use ruccl_inprocess::testing::{Incomplete, explore, explore_all};
use ruccl_inprocess::{Comm, Communicator, ReduceOp, Result, World};

const TURNS: usize = 7;

const WORKERS: usize = 4;
const TASKS: u32 = 10;
/// The farm has 98,304 schedules. A turn runs this many, spread over them.
const SCHEDULES: usize = 2000;

fn all_reduces(comm: &Comm, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| comm.all_reduce(&mut [1f32; 2], ReduceOp::Sum).map(drop))
}

/// The time of one seeded run of 20 small all-reduces.
fn seeded_run(world: &World) -> Result<Duration> {
    let (start, runs) = (Instant::now(), 1280 / world.world_size() as u32);
    explore(world, 0..runs.into(), |world| world.run(|comm| all_reduces(&comm, 20)))?;
    Ok(start.elapsed() / runs)
}

/// Rank 0 gives each worker a task, and the next to whichever answers first. Task 0 says to stop.
fn farm(comm: Comm) -> Result<()> {
    let mut task = 0u32;
    if comm.rank() > 0 {
        while comm.recv(&mut task, 0, 0).map(|_| task > 0)? {
            comm.send(&task, 0, 1)?;
        }
        return Ok(());
    }
    let mut tasks = 1..=TASKS;
    let mut give = |worker| comm.send(&tasks.next().unwrap_or(0), worker, 0).map(drop);
    (1..=WORKERS).try_for_each(&mut give)?;
    (0..TASKS).try_for_each(|_| give(comm.recv_any(&mut task, 1)?.0))
}

/// The time that `explore_all` takes for one schedule of the farm.
fn schedule_of_farm(world: &World) -> Result<Duration> {
    let start = Instant::now();
    let stopped = explore_all(world, SCHEDULES, |world| world.run(farm)).err();
    assert_eq!(stopped.and_then(|it| it.incomplete), Some(Incomplete::Limit));
    Ok(start.elapsed() / SCHEDULES as u32)
}

/// The time of one all-reduce of 8 bytes, with no seed.
fn small_all_reduce(world: &World) -> Result<Duration> {
    const CALLS: usize = 50_000;
    let times = world.run(|comm| {
        all_reduces(&comm, 100)?;
        let start = Instant::now();
        all_reduces(&comm, CALLS).map(|()| start.elapsed())
    })?;
    Ok(times[0] / CALLS as u32)
}

fn main() -> Result<()> {
    type Measure = fn(&World) -> Result<Duration>;
    let rows: [(&str, usize, Measure); 4] = [
        ("seeded run, 4 ranks", 4, seeded_run),
        ("seeded run, 64 ranks", 64, seeded_run),
        ("farm, one schedule", 1 + WORKERS, schedule_of_farm),
        ("all-reduce, 8 ranks", 8, small_all_reduce),
    ];
    let wanted = std::env::args().nth(1).unwrap_or_default();
    println!("{:22}{:>12}{:>12}{:>15}", "", "threads", "coroutines", "times as fast");
    for (name, ranks, measure) in rows.into_iter().filter(|row| row.0.contains(&wanted)) {
        let worlds = [World::cpu(ranks), World::cpu(ranks).with_coroutines()];
        let mut times = [Vec::new(), Vec::new()];
        for side in (0..2).cycle().take(2 * TURNS) {
            times[side].push(measure(&worlds[side])?);
        }
        let [threads, coroutines] = times.map(|mut it| *it.select_nth_unstable(TURNS / 2).1);
        let ratio = threads.div_duration_f64(coroutines);
        println!("{name:22}{threads:>12.2?}{coroutines:>12.2?}{ratio:>15.1}");
    }
    Ok(())
}
