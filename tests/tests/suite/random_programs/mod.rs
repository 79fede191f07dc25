//! Random programs, with faults and planted mistakes, end with no hang, no wrong result and no
//! false deadlock. A failure gives the number of its program, which is also its seed.

mod data;
mod program;
mod rank;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use program::{Leaving, Program};
use rank::{Comm, PLANTED_EXIT, Rank};
use ruccl_inprocess::testing::{Record, Recorder};
use ruccl_inprocess::{Communicator, Error, ErrorKind, Result, World};

/// A program takes milliseconds, so one that takes this long has hung. The seconds are waited for
/// one by one, so that suspending the process does not look like a hang.
const HANG_SECONDS: usize = 120;

#[test]
fn hundreds_end_well_under_seeded_schedules() {
    check_all(0..300, Schedule::Seeded);
}

#[test]
fn hundreds_end_well_on_free_threads() {
    check_all(300..600, Schedule::Free);
}

#[test]
fn hundreds_end_well_on_coroutines() {
    check_all(600..900, Schedule::Coroutines);
}

#[test]
fn hundreds_end_alike_on_seeded_coroutines_and_threads() {
    check_all(900..1200, Schedule::SeededCoroutines);
}

#[test]
#[ignore = "takes minutes"]
fn thousands_end_well_on_coroutines() {
    check_many(Schedule::SeededCoroutines);
    check_many(Schedule::Coroutines);
}

#[test]
#[ignore = "takes minutes"]
fn thousands_end_well_under_seeded_schedules() {
    check_many(Schedule::Seeded);
}

#[test]
#[ignore = "takes minutes"]
fn thousands_end_well_on_free_threads() {
    check_many(Schedule::Free);
}

/// Checks 10,000, or `RUCCL_PROGRAMS`. A program mostly waits, so several run side by side.
fn check_many(schedule: Schedule) {
    const SHARDS: u64 = 10;
    let count = std::env::var("RUCCL_PROGRAMS").map_or(10_000, |count| count.parse().unwrap());
    let start = |shard: u64| count * shard / SHARDS;
    thread::scope(|scope| {
        for shard in 0..SHARDS {
            scope.spawn(move || check_all(start(shard)..start(shard + 1), schedule));
        }
    });
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Schedule {
    Seeded,
    /// On coroutines, and then again on threads.
    SeededCoroutines,
    Free,
    /// With no seed.
    Coroutines,
}

/// What became of one rank.
#[derive(Clone, Debug, Default, PartialEq)]
struct Story {
    /// Whether it made every step, and met the others at the end.
    finished: bool,
    errors: Vec<Error>,
    /// Who was left, if it regrouped.
    survivors: Option<Vec<usize>>,
    choices: Vec<usize>,
}

/// How many programs came to each kind of end.
#[derive(Debug, Default)]
struct Tally {
    finished: usize,
    deadlocked: usize,
    struck: usize,
    regrouped: usize,
}

fn check_all(numbers: Range<u64>, schedule: Schedule) {
    let describe = |number| format!("program {number}: {:?}", Program::new(number));
    let (sender, begun) = mpsc::channel();
    let count = numbers.clone().count();
    let worker = thread::spawn(move || {
        let (mut tally, mut failed) = (Tally::default(), Vec::new());
        for number in numbers {
            sender.send(number).unwrap();
            match catch_unwind(|| check(number, schedule)) {
                Ok(stories) => tally.add(&stories),
                Err(_) => {
                    eprintln!("failed in {}", describe(number));
                    failed.push(number);
                }
            }
        }
        (tally, failed)
    });
    let (mut number, mut seconds) = (0, 0);
    loop {
        match begun.recv_timeout(Duration::from_secs(1)) {
            Ok(next) => (number, seconds) = (next, 0),
            Err(RecvTimeoutError::Timeout) if seconds < HANG_SECONDS => seconds += 1,
            Err(RecvTimeoutError::Timeout) => panic!("hung in {}", describe(number)),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let (tally, failed) = worker.join().unwrap();
    assert!(failed.is_empty(), "these programs failed: {failed:?}");
    println!("{tally:?}");
    let Tally { finished, deadlocked, struck, regrouped } = tally;
    assert!([finished, deadlocked, struck, regrouped].iter().all(|&ends| ends > count / 20));
}

impl Tally {
    fn add(&mut self, stories: &[Story]) {
        let errors = || stories.iter().flat_map(|story| &story.errors);
        self.finished += usize::from(stories.iter().all(|story| story.finished));
        self.deadlocked += usize::from(errors().any(|it| it.kind() == ErrorKind::Deadlock));
        self.struck += usize::from(errors().any(|it| it.to_string().contains("injected fault")));
        self.regrouped += usize::from(stories.iter().any(|story| story.survivors.is_some()));
    }
}

fn check(number: u64, schedule: Schedule) -> Vec<Story> {
    let program = Program::new(number);
    let mut world = World::cpu(program.ranks)
        .with_strategy(program.strategy)
        .with_ranks_per_node(program.ranks_per_node)
        .with_fallible_devices();
    world = program.faults.iter().copied().fold(world, World::with_fault);
    if program.is_relaxed {
        world = world.with_relaxed_checks();
    }
    if let Some(bytes) = program.window_bytes {
        world = world.with_window_bytes(bytes);
    }
    world = match schedule {
        Schedule::Seeded | Schedule::SeededCoroutines => world.with_seed(number),
        Schedule::Free | Schedule::Coroutines => world,
    };
    // Half go unrecorded, so that many run with no tool at all.
    let recorder = number.is_multiple_of(2).then(Recorder::new);
    world = recorder.iter().fold(world, World::with_recorder);

    let run = |world: &World<_>| {
        let stories = Mutex::new(vec![Story::default(); program.ranks]);
        let ran = catch_unwind(AssertUnwindSafe(|| {
            world.run_each(|comm| live(&program, comm, &stories))
        }));
        match ran {
            Ok(results) => check_results(&program, &results.unwrap()),
            Err(panic) => assert!(panic.downcast_ref() == Some(&PLANTED_EXIT)),
        }
        lock(&stories).clone()
    };
    let stories = match schedule {
        Schedule::Seeded | Schedule::Free => run(&world),
        _ => run(&world.clone().with_coroutines()),
    };
    judge(&program, &stories);
    if let Some(recorder) = recorder {
        check_totals(&recorder.record().unwrap());
    }
    if schedule == Schedule::SeededCoroutines
        || schedule == Schedule::Seeded && number.is_multiple_of(3)
    {
        assert_eq!(run(&world), stories, "the replay on threads differs");
    }
    stories
}

/// Where nothing is planted to end a group, a rank fails exactly if it has ignored a mistake.
fn check_results(program: &Program, results: &[Result<()>]) {
    for (rank, result) in results.iter().enumerate().filter(|_| program.hazards() == 0) {
        let expected = program.ignores_a_mistake(rank).then_some(ErrorKind::Mismatch);
        assert_eq!(result.as_ref().err().map(Error::kind), expected, "rank {rank}: {result:?}");
    }
}

fn lock(stories: &Mutex<Vec<Story>>) -> MutexGuard<'_, Vec<Story>> {
    stories.lock().unwrap()
}

/// One rank's whole program.
fn live(program: &Program, comm: Comm, stories: &Mutex<Vec<Story>>) -> Result<()> {
    let (rank, mut story) = (comm.rank(), Story::default());
    let result = catch_unwind(AssertUnwindSafe(|| work_and_recover(program, comm, &mut story)));
    // A world reports only one panic, and a planted one must not hide another.
    if result.as_ref().is_err_and(|panic| panic.downcast_ref() != Some(&PLANTED_EXIT)) {
        story.errors.push(Error::other("an assertion failed"));
    }
    lock(stories)[rank] = story;
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

fn work_and_recover(program: &Program, mut comm: Comm, story: &mut Story) -> Result<()> {
    let (rank, first) = (comm.rank(), comm.clone());
    let mut result = Rank::run(program, &comm, &mut story.choices).and_then(|stayed| {
        story.finished = stayed && comm.barrier().map(|_| true)?;
        Ok(())
    });
    while let Err(error) = result {
        story.errors.push(error.clone());
        let is_own = matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Device)
            && error.ranks().contains(&rank);
        if !program.recovers || is_own || !error.kind().is_fatal() || story.errors.len() > 8 {
            return Err(error);
        }
        result = [&comm, &first][rank % 2].shrink().and_then(|survivors| {
            comm = survivors;
            let mut ranks = vec![0; comm.world_size()];
            comm.all_gather(&[rank as u64], &mut ranks)?;
            assert!(ranks.iter().map(|&rank| rank as usize).eq(comm.members().iter().copied()));
            story.survivors = Some(comm.members().to_vec());
            Ok(())
        });
    }
    Ok(())
}

fn judge(program: &Program, stories: &[Story]) {
    let errors = || stories.iter().flat_map(|story| &story.errors);
    for error in errors() {
        assert!(is_explained(program, error), "nothing planted explains {error:?}");
    }
    if errors().next().is_none() && program.exit.is_none() {
        assert!(stories.iter().all(|story| story.finished));
    }
    if let Some(standoff) = program.standoff().filter(|_| program.hazards() == 1) {
        let is_reported = |error: &Error| error.kind() == ErrorKind::Deadlock;
        assert!(errors().any(is_reported), "{standoff:?} went unreported: {stories:?}");
    }

    let regrouped: Vec<usize> =
        (0..program.ranks).filter(|&rank| stories[rank].survivors.is_some()).collect();
    for &rank in &regrouped {
        let survivors = stories[rank].survivors.as_ref().unwrap();
        // A late abort or fault can strike just as they finish, and then only some go round again.
        assert!(program.hazards() > 1 || *survivors == regrouped, "{stories:?}");
    }
    if program.recovers && program.hazards() == 1 {
        let culprit = program.failures().map(|it| it.rank()).chain(program.exit.map(|it| it.rank));
        let culprit = culprit.last();
        let is_well = |rank: usize| stories[rank].finished || regrouped.contains(&rank);
        assert!(
            (0..program.ranks).all(|rank| is_well(rank) || Some(rank) == culprit),
            "{stories:?}"
        );
    }
}

/// Whether an error names something that was planted.
fn is_explained(program: &Program, error: &Error) -> bool {
    let text = error.bare().to_string();
    if error.kind() == ErrorKind::Deadlock {
        // Nothing shows that the rank which left was the one that a receive from any needed.
        let is_unserved = text.contains("waiting for any of") && text.contains("returned");
        return program.standoff().is_some() || program.exit.is_some() && is_unserved;
    }
    let names_exit = |exit: program::Exit| match exit.how {
        // A rank that returns early drops the requests that it had meant to wait for later.
        Leaving::Returns => {
            text.contains("never arrived") && text.contains("returned")
                || !program.is_relaxed
                    && text.contains(&format!("rank {} never took a result", exit.rank))
        }
        _ => text.contains(PLANTED_EXIT) || text.contains(&format!("rank {} panicked", exit.rank)),
    };
    // A rank that leaves early passes on a mistake that it never looked at.
    text.contains("dropped a request that failed: ")
        && program.steps.iter().any(|it| it.blunderer.is_some())
        || program.failures().any(|fault| text.contains(&fault.to_string()))
        || program.exit.is_some_and(names_exit)
        || program.standoff().is_some() && text.contains("deadlock")
}

/// The matrix comes from walking the plans, and the total from the calls' own statistics.
fn check_totals(record: &Record) {
    let ranks = || 0..record.world_size();
    let sent = |from| ranks().map(move |to| record.traffic().bytes(from, to));
    assert_eq!(ranks().flat_map(sent).sum::<usize>(), record.transferred_bytes());
}
