//! A back end's handles on started calls and spawned threads, and what they report.

use std::any::Any;
use std::task::Waker;
use std::time::Duration;
use std::{io, thread};

use super::{Claim, Header, Site};
use crate::{CollectiveStats, Error, Result};

/// A call or message that has been started.
pub trait Pending: Send {
    /// Whether [`wait`](Self::wait) would return at once.
    ///
    /// `place` identifies the place in the program that makes the test, or is 0. A back end that
    /// explores schedules uses it to recognise a polling loop.
    fn test(&mut self, place: usize) -> bool;

    /// Blocks until nothing uses the call's regions any more. ruccl calls this once, perhaps while
    /// unwinding.
    fn wait(self: Box<Self>) -> Result<Outcome>;

    /// Like [`test`](Self::test), for an async task. After returning false, the back end must wake
    /// `waker` when the answer may have changed. The default wakes it at once, so the task polls in
    /// a loop.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.test(0) || {
            waker.wake_by_ref();
            false
        }
    }

    /// Withdraws a message that has not been matched, and returns whether it did.
    ///
    /// No peer sees a withdrawn message. `wait` is still called, and must return at once. By
    /// default nothing is withdrawn.
    fn cancel(&mut self) -> bool {
        false
    }

    /// Whether `wait` would return `Ok` at once. ruccl asks this about dropped requests, to free their
    /// buffers early. By default the answer is always no.
    fn has_succeeded(&mut self) -> bool {
        false
    }

    /// Puts back the message that this receive has taken, and returns whether it did.
    ///
    /// ruccl calls this when the receive's future is dropped too late to [`cancel`](Self::cancel).
    /// The method may wait for a transfer that is under way. The next matching receive must then
    /// get the [`Returned`](super::Returned) message, before any later one from the same sender.
    /// `wait` is still called.
    ///
    /// By default nothing is put back, and losing the message aborts the world.
    fn give_back(&mut self) -> bool {
        false
    }

    /// Called when the future is dropped. A scope or a background thread will wait for the call.
    fn detach(&mut self) {}

    /// Called in place of [`wait`](Self::wait) for a request that the program dropped.
    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        let _ = dropped;
        self.wait()
    }

    /// Lets [`wait_any`](super::Backend::wait_any) downcast this to the back end's own request type.
    fn as_any(&mut self) -> Option<&mut dyn Any> {
        None
    }
}

/// A call that finished as soon as it started.
impl Pending for Result<Outcome> {
    fn test(&mut self, _: usize) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        *self
    }
}

/// The result of a finished call or message.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The call's statistics.
    pub stats: CollectiveStats,
    /// For a receive or a probe, the sender's rank.
    pub sender: usize,
    /// For a probe, and a receive that may be shorter, the number of elements that are being sent.
    pub len: usize,
    /// For a probe, and a receive that may be shorter, the tag of the send.
    pub tag: u32,
    /// For a probe that [claims](super::Message::claims) its send, the claim to give the receive.
    pub claim: Option<Claim>,
    /// For a probe, the [header](super::Names::header) of the send.
    pub header: Option<Header>,
}

/// The things that are lost when the program drops a request.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Dropped {
    /// Whether the request's error is lost. It is not lost if a scope will return it.
    pub loses_error: bool,
    /// Whether the result goes to a buffer that is dropped with the request.
    pub loses_result: bool,
}

/// All that a spawned thread runs, from [`SpawnedThread::enter`] to [`SpawnedThread::exit`].
pub type ThreadBody = Box<dyn FnOnce() + Send>;

/// Hooks through which a back end tracks a thread from [`spawn`](crate::Communicator::spawn).
pub trait SpawnedThread: Send + Sync {
    /// Starts the thread, by default with `builder`. A back end that runs `body` by other means, such as a
    /// coroutine, returns `None`.
    fn start(
        &self,
        builder: thread::Builder,
        body: ThreadBody,
    ) -> io::Result<Option<thread::JoinHandle<()>>> {
        builder.spawn(body).map(Some)
    }

    /// Called on the thread, before its closure.
    fn enter(&self);

    /// Called on the thread after its closure, or by the spawner if the thread could not be
    /// started.
    fn exit(&self, ending: ThreadEnding<'_>);

    /// Waits until `exit` has been called. If this returns `Ok`, the program learns how the thread
    /// ended.
    fn join(&self, site: Site) -> Result<()>;
}

/// How a spawned thread's closure ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ThreadEnding<'a> {
    /// The closure returned `Ok`.
    Returned,
    /// The closure returned this error.
    Failed(&'a Error),
    /// The closure panicked with this message.
    Panicked(&'a str),
}

/// Tests each of `pending` until one has ended, pausing for longer and longer, and returns its index.
#[doc(hidden)]
pub fn poll_any(pending: &mut [&mut dyn Pending]) -> usize {
    const LONGEST_PAUSE: Duration = Duration::from_millis(1);
    let mut pause = Duration::ZERO;
    loop {
        if let Some(index) = pending.iter_mut().position(|pending| pending.test(0)) {
            return index;
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + Duration::from_micros(10));
    }
}
