//! A back end's handles on started calls and spawned threads, and what they report.

use std::any::Any;
use std::task::Waker;
use std::time::Duration;

use super::{Claim, Header, Site};
use crate::{CollectiveStats, Error, Result};

/// A call or message that has been started.
pub trait Pending: Send {
    /// Whether [`wait`](Self::wait) would return at once.
    ///
    /// `place` is a number that only tests from one place in the program share, or 0. A back end that
    /// explores schedules recognises a loop by it.
    fn test(&mut self, place: usize) -> bool;

    /// Blocks until nothing uses the regions any more. It is called once, perhaps while unwinding.
    fn wait(self: Box<Self>) -> Result<Outcome>;

    /// [`test`](Self::test) for a task. If the answer is no, `waker` is woken when it may have
    /// changed. By default that is at once, so the task polls in a loop.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.test(0) || {
            waker.wake_by_ref();
            false
        }
    }

    /// Withdraws a message that has not been matched, and returns whether it did. No peer then sees
    /// it, and `wait`, which is still called, returns at once. By default nothing is withdrawn.
    fn cancel(&mut self) -> bool {
        false
    }

    /// Whether `wait` would return `Ok` at once. ruccl asks this about dropped requests, to free their
    /// buffers early. By default the answer is always no.
    fn has_succeeded(&mut self) -> bool {
        false
    }

    /// Puts back the message that this receive has taken, and returns whether it did. It is called when
    /// the receive's future is dropped and [`cancel`](Self::cancel) has come too late.
    ///
    /// It may wait for a transfer that is under way. The next receive that fits must then get the
    /// [`Returned`](super::Returned) message, before any that its sender sent later. `wait` is still
    /// called. By default nothing is put back, and a message that is lost in this way aborts the world.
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

/// What a finished call or message reports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The traffic.
    pub stats: CollectiveStats,
    /// For a receive or a probe, the rank that sends.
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

/// What is lost with a request that the program dropped.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Dropped {
    /// Whether the request's error is lost. It is not lost if a scope will return it.
    pub loses_error: bool,
    /// Whether the result goes to a buffer that is dropped with the request.
    pub loses_result: bool,
}

/// A thread from [`spawn`](crate::Communicator::spawn), as its back end sees it.
pub trait SpawnedThread: Send + Sync {
    /// Called on the thread, before its closure.
    fn enter(&self);

    /// Called last on the thread, or by the spawner if it could not be started.
    fn exit(&self, ending: ThreadEnding<'_>);

    /// Waits until `exit` has been called. If it succeeds, the program learns how the thread ended.
    fn join(&self, site: Site) -> Result<()>;
}

/// How a spawned thread's closure ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ThreadEnding<'a> {
    /// With a value.
    Returned,
    /// With this error.
    Failed(&'a Error),
    /// With a panic that had this message.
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
