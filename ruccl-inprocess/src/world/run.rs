//! Running the ranks' threads, and deciding whose failure to report.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ruccl_core::backend::{catch_panic, panic_message};
use ruccl_core::{Error, ErrorKind, Result};

use super::diagnosis::Fate;
use super::matching::{Shared, await_threads, enter_rank};
use super::waiting::ThreadId;
use super::watchdog;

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
pub(super) fn threads<C: Send, T: Send, E: From<Error> + Display + Send>(
    shared: &Shared,
    handles: Vec<C>,
    time_limit: Option<Duration>,
    program: impl Fn(C) -> Result<T, E> + Sync,
    is_same: fn(&E, &Error) -> bool,
) -> Result<Vec<Ended<T, E>>> {
    let (ranks, (running, watched)) = (handles.len(), mpsc::channel());
    let exit = |rank| shared.waiting.scheduler.as_ref().map(|it| it.exit(rank, ThreadId(rank)));
    let (program, exit) = (&program, &exit);
    let ended = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, comm) in handles.into_iter().enumerate() {
            let running = running.clone();
            let run = move || {
                enter_rank(shared, rank);
                let ended = run_rank(shared, rank, || program(comm), is_same);
                exit(rank);
                drop(running);
                ended
            };
            match thread::Builder::new().name(format!("rank {rank}")).spawn_scoped(scope, run) {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    let problem =
                        format!("cannot start a thread for rank {rank} of {ranks}: {cause}");
                    for absent in rank..ranks {
                        shared
                            .monitor
                            .end(absent, Fate::crashed(absent, &format!("failed: {problem}")));
                        exit(absent);
                    }
                    return Err(Error::new(ErrorKind::OutOfMemory, problem).with_ranks([rank]));
                }
            }
        }
        drop(running);
        time_limit.inspect(|&limit| watchdog::watch(shared, ranks, limit, &watched));
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|it| resume_unwind(it))
        };
        Ok(Vec::from_iter(threads.into_iter().map(join)))
    })?;
    // ruccl's own reports say this. A failed assertion, or the program's own error, cannot.
    let is_own =
        |rank: &Ended<T, E>| rank.origin == Origin::Own && !matches!(rank.result, Ok(Ok(_)));
    if let Some(notes) =
        ended.iter().any(is_own).then(|| shared.monitor.history.if_diverged()).flatten()
    {
        eprintln!("ruccl: in the run that failed,{notes}");
    }
    Ok(ended)
}

/// Runs one rank's program, waits for the threads that it spawned, and tells the monitor how it ended.
fn run_rank<T, E: From<Error> + Display>(
    shared: &Shared,
    rank: usize,
    program: impl FnOnce() -> Result<T, E>,
    is_same: fn(&E, &Error) -> bool,
) -> Ended<T, E> {
    let monitor = &shared.monitor;
    let of_panic = |panic: &Panic| match monitor.fate_of_panic(rank, panic_message(&**panic)) {
        fate @ Fate::Echoed(_) => (Origin::Echo, fate),
        fate => (Origin::Own, fate),
    };
    let mut failure = None;
    // The error's `Display` is the user's code too, and may panic.
    let mut result = catch_unwind(AssertUnwindSafe(|| {
        program().inspect_err(|error| {
            failure = Some(match monitor.told(rank) {
                Some((told, _)) if is_same(error, &told) => (Origin::Echo, Fate::Echoed(told)),
                Some((told, true)) => (Origin::Unclear, Fate::Echoed(told)),
                _ => (Origin::Own, Fate::crashed(rank, &format!("failed: {error}"))),
            });
        })
    }));
    // Its peers hear of a failure at once, since its threads may be waiting for them.
    let failure = result.as_ref().err().map(of_panic).or(failure);
    let mut ending = failure.map(|(origin, fate)| (origin, monitor.end(rank, fate)));
    await_threads(shared, rank);

    if let Some(message) = shared.unseen.panic(rank).filter(|_| result.is_ok()) {
        let panic: Panic = Box::new(message);
        let (origin, fate) = of_panic(&panic);
        ending = Some((origin, monitor.end(rank, fate)));
        let replaced = std::mem::replace(&mut result, Err(panic));
        let _ = catch_panic(|| drop(replaced));
    } else if let Some(error) =
        ending.is_none().then(|| shared.unseen.error(monitor, rank)).flatten()
    {
        // Peers that still need the rank must get an error that ends their group.
        let lost = || Fate::crashed(rank, &format!("failed: {}", error.bare()));
        let fate = if error.kind().is_fatal() { Fate::Echoed(error.clone()) } else { lost() };
        ending = Some((Origin::Unclear, monitor.end(rank, fate)));
        // Dropping its value and converting the error are the user's code.
        result = catch_unwind(AssertUnwindSafe(|| result.map(drop).map(|()| Err(error.into()))))
            .and_then(|it| it);
    }
    let (origin, order) =
        ending.unwrap_or_else(|| (Origin::Own, monitor.end(rank, Fate::Returned)));
    Ended { result, origin, order }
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
