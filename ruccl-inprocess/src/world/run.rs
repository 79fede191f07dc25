//! Running the ranks' threads, and deciding whose failure to report.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use ruccl_core::{Comm, Error, ErrorKind, InProcessDevice, Result};

use super::World;
use super::monitor::{Departure, Ending};

type Panic = Box<dyn Any + Send>;

pub(super) struct RankResult<T, E> {
    result: Result<Result<T, E>, Panic>,
    departure: Departure,
}

impl<D: InProcessDevice> World<D> {
    pub(super) fn run_threads<T: Send, E: Display + Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
    ) -> Result<Vec<RankResult<T, E>>> {
        let (world, handles) = self.start(true)?;
        let run_rank = |rank, comm| {
            if let Some(baton) = &world.monitor.baton {
                baton.take(rank);
            }
            let mut ending = Ending::Returned;
            // The error's `Display` is the user's code too, and may panic.
            let result = catch_unwind(AssertUnwindSafe(|| {
                program(comm).inspect_err(|error| ending = Ending::Failed(error.to_string()))
            }));
            if let Err(panic) = &result {
                ending = Ending::Panicked(message_of(&**panic).to_owned());
            }
            RankResult { result, departure: world.monitor.end(rank, ending) }
        };
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (rank, comm) in handles.into_iter().enumerate() {
                let builder = thread::Builder::new().name(format!("rank {rank}"));
                match builder.spawn_scoped(scope, move || run_rank(rank, comm)) {
                    Ok(thread) => threads.push(thread),
                    Err(cause) => {
                        let problem = format!(
                            "cannot start a thread for rank {rank} of {}: {cause}",
                            self.ranks
                        );
                        for absent in rank..self.ranks {
                            world.monitor.end(absent, Ending::Failed(problem.clone()));
                        }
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
}

pub(crate) fn message_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("(not a string)")
}

/// Every value, or else the most telling failure: a cause before an echo, a panic before an error,
/// and then the earliest.
pub(super) fn first_cause<T, E>(ranks: Vec<RankResult<T, E>>) -> Result<Vec<T>, E> {
    let mut values = Vec::new();
    let mut failures = Vec::new();
    for RankResult { result, departure } in ranks {
        let priority = (departure.origin, result.is_ok(), departure.order);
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
pub(super) fn each_result<T, E>(ranks: Vec<RankResult<T, E>>) -> Vec<Result<T, E>> {
    let mut results = Vec::new();
    let mut panics = Vec::new();
    for RankResult { result, departure } in ranks {
        match result {
            Ok(result) => results.push(result),
            Err(panic) => panics.push(((departure.origin, departure.order), panic)),
        }
    }
    match panics.into_iter().min_by_key(|(priority, _)| *priority) {
        None => results,
        Some((_, panic)) => resume_unwind(panic),
    }
}
