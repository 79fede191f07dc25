//! Running the ranks' threads, and deciding whose failure to report.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use ruccl_core::backend::panic_message;
use ruccl_core::{Error, ErrorKind, Result};

use super::diagnosis::Fate;
use super::matching::Shared;
use super::waiting::ThreadId;

type Panic = Box<dyn Any + Send>;

/// How one rank's program ended.
pub(super) struct Ended<T, E> {
    result: Result<Result<T, E>, Panic>,
    origin: Origin,
    /// Lower for a rank that ended earlier.
    order: usize,
}

/// Whether a failure is news, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Own,
    /// The rank had been given an error, which its own may wrap.
    Unclear,
    /// It only passes on the error that it was given.
    Echo,
}

/// Runs `program` on a thread for each of `handles`. `is_same` tells whether the program's error is
/// the one that its rank was given.
pub(super) fn threads<C: Send, T: Send, E: Display + Send>(
    shared: &Shared,
    handles: Vec<C>,
    program: impl Fn(C) -> Result<T, E> + Sync,
    is_same: fn(&E, &Error) -> bool,
) -> Result<Vec<Ended<T, E>>> {
    let (scheduler, ranks) = (shared.waiting.scheduler.as_ref(), handles.len());
    let end = |rank, fate| {
        let order = shared.monitor.end(rank, fate);
        scheduler.inspect(|scheduler| scheduler.exit(rank, ThreadId(rank)));
        order
    };
    let run_rank = |rank, comm| {
        scheduler.inspect(|scheduler| scheduler.enter(ThreadId(rank)));
        let mut ending = (Origin::Own, Fate::Returned);
        // The error's `Display` is the user's code too, and may panic.
        let result = catch_unwind(AssertUnwindSafe(|| {
            program(comm).inspect_err(|error| {
                ending = match shared.monitor.told(rank) {
                    Some((told, _)) if is_same(error, &told) => (Origin::Echo, Fate::Echoed(told)),
                    Some((told, true)) => (Origin::Unclear, Fate::Echoed(told)),
                    _ => (Origin::Own, Fate::crashed(rank, &format!("failed: {error}"))),
                }
            })
        }));
        if let Err(panic) = &result {
            ending = ending_of_panic(rank, panic_message(&**panic), shared.monitor.told(rank));
        }
        Ended { result, origin: ending.0, order: end(rank, ending.1) }
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, comm) in handles.into_iter().enumerate() {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            match builder.spawn_scoped(scope, move || run_rank(rank, comm)) {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    let problem =
                        format!("cannot start a thread for rank {rank} of {ranks}: {cause}");
                    (rank..ranks).for_each(|it| {
                        _ = end(it, Fate::crashed(it, &format!("failed: {problem}")))
                    });
                    return Err(Error::new(ErrorKind::OutOfMemory, problem).with_ranks([rank]));
                }
            }
        }
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        };
        Ok(threads.into_iter().map(join).collect())
    })
}

/// An assertion that fails after an error is news, where unwrapping the error is not. `unwrap` keeps
/// nothing of an error but its text, so here alone a cause is recognised by that.
fn ending_of_panic(rank: usize, message: &str, told: Option<(Error, bool)>) -> (Origin, Fate) {
    match told.filter(|(told, _)| message.contains(&told.bare().to_string())) {
        Some((told, _)) => (Origin::Echo, Fate::Echoed(told)),
        None => (Origin::Own, Fate::crashed(rank, &format!("panicked: {message}"))),
    }
}

/// Every value, or else the most telling failure: a cause before an echo, a panic before an error,
/// and then the earliest.
pub(super) fn first_cause<T, E>(ranks: Vec<Ended<T, E>>) -> Result<Vec<T>, E> {
    let mut values = Vec::new();
    let mut failures = Vec::new();
    for Ended { result, origin, order } in ranks {
        let priority = (origin, result.is_ok(), order);
        match result {
            Ok(Ok(value)) => values.push(value),
            Ok(Err(error)) => failures.push((priority, Ok(error))),
            Err(panic) => failures.push((priority, Err(panic))),
        }
    }
    match failures.into_iter().min_by_key(|(priority, _)| *priority) {
        None => Ok(values),
        Some((_, Ok(error))) => Err(error),
        Some((_, Err(panic))) => resume_unwind(panic),
    }
}

/// Every result, unless a rank panicked.
pub(super) fn each_result<T, E>(ranks: Vec<Ended<T, E>>) -> Vec<Result<T, E>> {
    let mut results = Vec::new();
    let mut panics = Vec::new();
    for Ended { result, origin, order } in ranks {
        match result {
            Ok(result) => results.push(result),
            Err(panic) => panics.push(((origin, order), panic)),
        }
    }
    match panics.into_iter().min_by_key(|(priority, _)| *priority) {
        None => results,
        Some((_, panic)) => resume_unwind(panic),
    }
}
