//! Running the ranks' threads or coroutines, and noting how each ends.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use ruccl_core::backend::{catch_panic, panic_message};
use ruccl_core::{Error, ErrorKind, Result};

use super::diagnosis::{Fate, quotes};
use super::matching::{Shared, await_threads, enter_rank};
use super::verdict::{Ended, Failure, Origin, Panic};
use super::waiting::ThreadId;
use super::watchdog::Watchdog;

/// Gives the program's error as ruccl's own, if it has that type.
pub(super) type AsError<E> = fn(&E) -> Option<&Error>;

/// Runs `program` on a thread for each of `handles`, while this thread is the `watchdog`.
pub(super) fn threads<C: Send, T: Send, E: From<Error> + Display + Send>(
    shared: &Arc<Shared>,
    handles: Vec<C>,
    watchdog: Watchdog,
    program: impl Fn(C) -> Result<T, E> + Sync,
    as_error: AsError<E>,
) -> Result<Vec<Ended<T, E>>> {
    let (ranks, (running, watched)) = (handles.len(), mpsc::channel());
    let program = &program;
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, comm) in handles.into_iter().enumerate() {
            let running = running.clone();
            let run = move || {
                let ended = run_rank(shared, rank, || program(comm), as_error);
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
                        exit(shared, absent);
                    }
                    return Err(Error::new(ErrorKind::OutOfMemory, problem).with_ranks([rank]));
                }
            }
        }
        drop(running);
        watchdog.watch(&Arc::downgrade(shared), &watched);
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|it| resume_unwind(it))
        };
        Ok(Vec::from_iter(threads.into_iter().map(join)))
    })
}

/// Runs `program` on a coroutine of this thread for each of `handles`.
#[cfg(feature = "coroutines")]
pub(super) fn coroutines<C, T, E: From<Error> + Display>(
    (shared, pool): (&Arc<Shared>, &super::pool::Pool),
    handles: Vec<C>,
    watchdog: Watchdog,
    program: impl Fn(C) -> Result<T, E>,
    as_error: AsError<E>,
) -> Result<Vec<Ended<T, E>>> {
    use std::cell::Cell;

    use ruccl_core::backend::RankList;

    let ranks =
        Vec::from_iter(handles.into_iter().map(|it| (Cell::new(Some(it)), Cell::new(None))));
    let run = |rank: usize| {
        let (comm, ended) = &ranks[rank];
        let comm = comm.take().expect("a rank starts once");
        ended.set(Some(run_rank(shared, rank, || program(comm), as_error)));
    };
    pool.run(shared, watchdog, (ranks.len(), &run))?;
    let ended = ranks.into_iter().map(|(_, ended)| ended.take().expect("every rank has ended"));
    let ended = Vec::from_iter(ended);
    // The panic hook names the thread, which is the caller's.
    let has_panicked = |&rank: &usize| {
        let Ended { result, failure } = &ended[rank];
        result.is_err() && failure.as_ref().is_some_and(|it| it.origin < Origin::Wrapped)
    };
    let panicked = Vec::from_iter((0..ended.len()).filter(has_panicked));
    if !panicked.is_empty() {
        eprintln!("ruccl: {} panicked", RankList(&panicked));
    }
    Ok(ended)
}

/// Prints where ranks came from different lines, if one has failed by itself. ruccl's own reports say this.
/// A failed assertion, or the program's own error, cannot.
pub(super) fn note_divergences<T, E>(shared: &Shared, ended: &[Ended<T, E>]) {
    let is_own =
        |rank: &Ended<T, E>| rank.failure.as_ref().is_some_and(|it| it.origin == Origin::Own);
    if let Some(notes) =
        ended.iter().any(is_own).then(|| shared.monitor.history.if_diverged()).flatten()
    {
        eprintln!("ruccl: in the run that failed,{notes}");
    }
}

fn exit(shared: &Shared, rank: usize) {
    shared.waiting.scheduler.as_ref().inspect(|scheduler| scheduler.exit(rank, ThreadId(rank)));
}

/// Runs one rank's program, waits for the threads that it spawned, and tells the monitor how it ended.
fn run_rank<T, E: From<Error> + Display>(
    shared: &Shared,
    rank: usize,
    program: impl FnOnce() -> Result<T, E>,
    as_error: AsError<E>,
) -> Ended<T, E> {
    enter_rank(shared, rank);
    let monitor = &shared.monitor;
    let fail = |(origin, text, fate)| Failure { origin, text, order: monitor.end(rank, fate) };
    let mut of_error = None;
    // The error's `Display` is the user's code too, and may panic.
    let mut result = catch_unwind(AssertUnwindSafe(|| {
        program().inspect_err(|it| of_error = Some(classify_error(shared, rank, it, as_error(it))))
    }));
    // Its peers hear of a failure at once, since its threads may be waiting for them.
    let of_panic = result.as_ref().err().map(|panic| classify_panic(shared, rank, panic));
    let mut failure = of_panic.or(of_error).map(fail);
    await_threads(shared, rank);

    if let Some(message) = shared.unseen.panic(rank).filter(|_| result.is_ok()) {
        let panic: Panic = Box::new(message);
        let mut of_thread = fail(classify_panic(shared, rank, &panic));
        if let Some(own) = failure.filter(|own| own.origin == Origin::Own) {
            eprintln!("ruccl: rank {rank} {}", own.text);
            of_thread.origin = Origin::Own;
        }
        failure = Some(of_thread);
        let replaced = std::mem::replace(&mut result, Err(panic));
        let _ = catch_panic(|| drop(replaced));
    } else if let Some(error) =
        failure.is_none().then(|| shared.unseen.error(monitor, rank)).flatten()
    {
        // Peers that still need the rank must get an error that ends their group.
        let text = format!("failed: {}", error.bare());
        let is_fatal = error.kind().is_fatal();
        let fate = if is_fatal { Fate::Echoed(error.clone()) } else { Fate::crashed(rank, &text) };
        failure = Some(fail((Origin::Unseen, text, fate)));
        // Dropping its value and converting the error are the user's code.
        result = catch_unwind(AssertUnwindSafe(|| result.map(drop).map(|()| Err(error.into()))))
            .and_then(|it| it);
    }
    if failure.is_none() {
        monitor.end(rank, Fate::Returned);
    }
    exit(shared, rank);
    Ended { result, failure }
}

/// Where a failure came from, its text, and the fate that its rank's peers hear of.
type Classified = (Origin, String, Fate);

/// Classifies the `error` that `rank` returned. It is `typed` too if it has ruccl's own type.
fn classify_error(
    shared: &Shared,
    rank: usize,
    error: &dyn Display,
    typed: Option<&Error>,
) -> Classified {
    let text =
        format!("failed: {}", typed.map_or_else(|| error.to_string(), |it| it.bare().to_string()));
    let is_echo = |told: &Error| typed.map_or_else(|| quotes(&text, told), |it| it == told);
    // ruccl's reports name the ranks at fault, and a program's own errors do not.
    let is_report = typed.is_some_and(|it| !it.ranks().is_empty() && it.kind() != ErrorKind::Other);
    let (origin, fate) = match shared.monitor.told(rank) {
        Some((told, _)) if is_echo(&told) => (Origin::Echo, Fate::Echoed(told)),
        Some((told, _)) if quotes(&text, &told) => (Origin::Wrapped, Fate::Echoed(told)),
        Some((told, true)) if !is_report => (Origin::Unclear, Fate::Echoed(told)),
        _ if is_report || quotes_refusal(shared, rank, &text) => {
            (Origin::Refusal, Fate::crashed(rank, &text))
        }
        _ => (Origin::Own, Fate::crashed(rank, &text)),
    };
    (origin, text, fate)
}

fn classify_panic(shared: &Shared, rank: usize, panic: &Panic) -> Classified {
    let message = panic_message(&**panic);
    let fate = shared.monitor.fate_of_panic(rank, message);
    let origin = match fate {
        Fate::Echoed(_) => Origin::Echo,
        _ if quotes_refusal(shared, rank, message) => Origin::Refusal,
        _ => Origin::Own,
    };
    (origin, format!("panicked: {message}"), fate)
}

fn quotes_refusal(shared: &Shared, rank: usize, text: &str) -> bool {
    shared.unseen.last_refusal(rank).is_some_and(|refusal| quotes(text, &refusal))
}
