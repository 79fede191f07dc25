//! The interface with a thread for each rank.

mod axes;
mod cancel_safety;
mod checks;
mod coroutines;
mod deadlock;
mod dropped;
mod futures;
mod grids;
mod groups;
mod labels;
mod lost_ranks;
mod messages;
mod mismatch;
mod nonblocking;
mod outcomes;
mod recovery;
mod replicas;
mod running;
mod soundness;
mod stalls;
mod tasks;
mod threads;
mod values;
mod wildcards;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ruccl_inprocess::{Comm, Error, Result, World};

/// An error as [`full_report`] gives it, without the ranks' last calls.
fn report(error: &Error) -> String {
    full_report(&error.bare())
}

/// An error as it prints, after its kind and ranks, with each `file:line` in these tests as `SITE`.
fn full_report(error: &Error) -> String {
    format!("{:?} {:?}\n{}", error.kind(), error.ranks(), without_sites(&error.to_string()))
}

fn without_sites(text: &str) -> String {
    let text = text.replace('\\', "/");
    let mut pieces = text.split("tests/tests/suite/world/");
    let mut report = String::from_iter(pieces.next());
    for piece in pieces {
        let (_, line) = piece.split_once(".rs:").expect("a site has a line");
        report.extend(["SITE", line.trim_start_matches(|c: char| c.is_ascii_digit())]);
    }
    report
}

/// What `run` makes of the `Error::other(text)` that `rank` returns.
fn own_error(rank: usize, text: &str) -> Error {
    Error::other(format!("rank {rank} failed: {text}")).with_ranks([rank])
}

/// The error that `program` gives every one of `ranks` alike.
#[track_caller]
fn shared_error<T: Debug + Send>(
    ranks: usize,
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> Error {
    let results = World::cpu(ranks).run_each(program).unwrap();
    the_same(results.into_iter().map(Result::unwrap_err))
}

#[track_caller]
fn the_same(errors: impl IntoIterator<Item = Error>) -> Error {
    let mut errors: Vec<Error> = errors.into_iter().collect();
    errors.dedup();
    assert_eq!(errors.len(), 1, "{errors:#?}");
    errors.remove(0)
}

/// The error of a run of `program`, which must be the same on free threads, on coroutines and under many seeds.
#[track_caller]
fn certain_error<T: Debug + Send>(
    world: World,
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> Error {
    the_same(variants(world).map(|world| world.run(&program).unwrap_err()))
}

fn variants(world: World) -> impl Iterator<Item = World> {
    let seeded = |world: World, seeds| (0..seeds).map(move |seed| world.clone().with_seed(seed));
    let coroutines = world.clone().with_coroutines();
    seeded(world.clone(), 20).chain(seeded(coroutines.clone(), 5)).chain([world, coroutines])
}

/// Runs `program`, which must succeed, on free threads, on coroutines and under many seeds.
#[track_caller]
fn always_passes(world: World, program: impl Fn(Comm) -> Result<()> + Sync) {
    variants(world).for_each(|world| drop(world.run(&program).unwrap()));
}

/// The ranks of a world of two, whose calls a test makes from lines of their own.
fn two_handles() -> [Comm; 2] {
    World::cpu(2).with_relaxed_checks().handles().unwrap().try_into().unwrap()
}

/// The message with which `body` panics.
#[track_caller]
fn panic_message<T: Debug>(body: impl FnOnce() -> T) -> String {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_err().downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => (*panic.downcast::<&str>().unwrap()).to_owned(),
    }
}

/// Long enough for the other ranks to fall asleep, most times. No test needs them to.
fn dawdle() {
    std::thread::sleep(std::time::Duration::from_millis(10));
}
