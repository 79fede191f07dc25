//! Spawning a thread that the back end tracks as part of a rank.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;

use crate::backend::{Backend, SpawnedThread, ThreadEnding, panic_message};
use crate::{Error, ErrorKind, Result};

/// A handle on a thread from [`Communicator::spawn`](crate::Communicator::spawn). The thread keeps
/// running if the handle is dropped.
pub struct JoinHandle<T> {
    thread: Result<thread::JoinHandle<Ended<T>>>,
    watched: Option<Arc<dyn SpawnedThread>>,
}

/// The result of a thread's closure.
struct Ended<T> {
    result: Option<thread::Result<Result<T>>>,
    /// Whether the back end will report an error that nobody takes.
    is_watched: bool,
}

impl<T> Drop for Ended<T> {
    fn drop(&mut self) {
        if let (Some(Ok(Err(error))), false) = (&self.result, self.is_watched) {
            eprintln!("ruccl: a thread that nobody joined failed: {error}");
        }
    }
}

/// Runs `body` on a new thread of the rank of `backend`.
#[track_caller]
pub(super) fn spawn<T: Send + 'static>(
    backend: &dyn Backend,
    body: impl FnOnce(Arc<dyn Backend>) -> Result<T> + Send + 'static,
) -> JoinHandle<T> {
    let (site, rank) = (Location::caller(), backend.members()[backend.rank()]);
    let (backend, watched) = backend.begin_thread(site);
    let inside = watched.clone();
    let run = move || {
        inside.iter().for_each(|thread| thread.enter());
        // A back end that watches the thread must be able to tell whether its handles outlive it.
        let unwatched = inside.is_none().then(|| Arc::clone(&backend));
        let result = catch_unwind(AssertUnwindSafe(|| body(backend)));
        let ending = match &result {
            Ok(Ok(_)) => ThreadEnding::Returned,
            Ok(Err(error)) => ThreadEnding::Failed(error),
            Err(panic) => ThreadEnding::Panicked(panic_message(&**panic)),
        };
        inside.iter().for_each(|thread| thread.exit(ending));
        if let (Some(backend), ThreadEnding::Panicked(message)) = (unwatched, ending) {
            backend.abort(&format!("its thread panicked: {message}"), site);
        }
        Ended { result: Some(result), is_watched: inside.is_some() }
    };
    let thread =
        thread::Builder::new().name(format!("rank {rank}, spawned")).spawn(run).map_err(|cause| {
            let problem = format!("rank {rank} cannot start a thread: {cause}");
            let error = Error::new(ErrorKind::OutOfMemory, problem).with_ranks([rank]);
            watched.iter().for_each(|thread| thread.exit(ThreadEnding::Failed(&error)));
            error
        });
    JoinHandle { thread, watched }
}

impl<T> JoinHandle<T> {
    pub(super) fn is_started(&self) -> bool {
        self.thread.is_ok()
    }

    /// Waits for the thread, and returns its closure's result. If the thread panicked, the panic
    /// resumes here.
    ///
    /// `join` also fails if the thread could not be started, or if the communicator that spawned it
    /// has a time limit that expires.
    #[track_caller]
    pub fn join(self) -> Result<T> {
        let site = Location::caller();
        self.watched.map_or(Ok(()), |thread| thread.join(site))?;
        let result =
            self.thread?.join().and_then(|mut it| it.result.take().expect("it is taken once"));
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}
