//! Spawning a thread that the back end tracks as part of a rank.

use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io, thread};

use crate::backend::{Backend, SpawnedThread, ThreadEnding, catch_panic, panic_message};
use crate::{Error, ErrorKind, Result};

/// A handle on a thread from [`Communicator::spawn`](crate::Communicator::spawn). The thread keeps
/// running if the handle is dropped.
pub struct JoinHandle<T> {
    /// None if the back end runs it without a thread of the system.
    thread: Result<Option<thread::JoinHandle<()>>>,
    ended: Arc<Ended<T>>,
    watched: Option<Arc<dyn SpawnedThread>>,
}

/// The result of a thread's closure.
struct Ended<T> {
    result: Mutex<Option<thread::Result<Result<T>>>>,
    /// Whether the back end will report an error that nobody takes.
    is_watched: bool,
}

impl<T> Ended<T> {
    fn replace(
        &self,
        result: Option<thread::Result<Result<T>>>,
    ) -> Option<thread::Result<Result<T>>> {
        std::mem::replace(&mut self.result.lock().unwrap_or_else(PoisonError::into_inner), result)
    }
}

impl<T> Drop for Ended<T> {
    fn drop(&mut self) {
        if let (Some(Ok(Err(error))), false) = (self.replace(None), self.is_watched) {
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
    let ended = Arc::new(Ended { result: Mutex::new(None), is_watched: watched.is_some() });
    let (inside, place) = (watched.clone(), Arc::clone(&ended));
    let run = Box::new(move || {
        inside.iter().for_each(|thread| thread.enter());
        // A back end that watches the thread must be able to tell whether its handles outlive it.
        let unwatched = inside.is_none().then(|| Arc::clone(&backend));
        let result = catch_unwind(AssertUnwindSafe(|| body(backend)));
        let error = result.as_ref().ok().and_then(|it| it.as_ref().err().cloned());
        let panic = result.as_ref().err().map(|panic| panic_message(&**panic).to_owned());
        place.replace(Some(result));
        // A value that nobody will take is dropped before the thread exits, since its destructor may wait.
        let panic = panic.or(catch_panic(|| drop(place)).err());
        let ending = match (&panic, &error) {
            (Some(message), _) => ThreadEnding::Panicked(message),
            (_, Some(error)) => ThreadEnding::Failed(error),
            _ => ThreadEnding::Returned,
        };
        inside.iter().for_each(|thread| thread.exit(ending));
        if let (Some(backend), ThreadEnding::Panicked(message)) = (unwatched, ending) {
            backend.abort(&format!("its thread panicked: {message}"), site);
        }
        // The error's source is the user's, and a coroutine must not unwind out of its body.
        let _ = catch_panic(|| drop(error));
    });
    let builder = thread::Builder::new().name(format!("rank {rank}, spawned"));
    let thread = match &watched {
        Some(thread) => thread.start(builder, run),
        None => builder.spawn(run).map(Some),
    };
    let thread = thread.map_err(|cause| {
        let is_unsupported = cause.kind() == io::ErrorKind::Unsupported;
        let kind = if is_unsupported { ErrorKind::Unsupported } else { ErrorKind::OutOfMemory };
        let problem = format!("rank {rank} cannot start a thread: {cause}");
        let error = Error::new(kind, problem).with_ranks([rank]);
        watched.iter().for_each(|thread| thread.exit(ThreadEnding::Failed(&error)));
        error
    });
    JoinHandle { thread, ended, watched }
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
        let joined = self.thread?.map_or(Ok(()), thread::JoinHandle::join);
        let early = || Ok(Err(Error::other("the back end joined a thread that had not ended")));
        let result = joined.and_then(|()| self.ended.replace(None).unwrap_or_else(early));
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}
