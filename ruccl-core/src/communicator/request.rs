//! A non-blocking call, and the buffers that it holds.
//!
//! The buffers move to the heap before they are lent, and are freed only after the call has ended.
//! Forgetting a request therefore leaks them, which is sound for buffers that are owned. Borrowed
//! ones are accepted only by a scope, which keeps its own reference to the call and ends it.

use std::cell::UnsafeCell;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::dispatch::{InFlight, Link, Start};
use crate::backend::{Loans, Seat};
use crate::{CollectiveStats, Comm, Error, InProcessDevice, Result};

/// A non-blocking call that holds buffers of type `B`; see [`Nonblocking`](crate::Nonblocking).
///
/// Outside a scope, dropping it waits for the call and discards the result. Inside one, dropping
/// it leaves the waiting to the scope.
pub struct Request<'a, B> {
    call: Arc<Started<'a, B, dyn Send + Sync>>,
    is_scoped: bool,
}

/// A non-blocking call's error, with its buffers. `?` turns it into the [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffers that it was given.
    pub buffers: B,
}

/// A call as its scope sees it.
pub(super) trait ScopedCall: Send + Sync {
    /// Waits for the call, and returns its error unless `Request::wait` has reported it.
    fn finish(&self) -> Result<()>;

    /// Whether `Request::wait` has ended it, which leaves the scope nothing to do.
    fn is_taken(&self) -> bool;
}

/// All that a call needs until it has ended, in one allocation.
struct Started<'a, B, C: ?Sized> {
    state: Mutex<State<'a>>,
    /// Lent while the call is in flight, and used only under the lock afterwards.
    buffers: UnsafeCell<Option<B>>,
    comm: C,
}

// SAFETY: the buffers are reached by one thread at a time, as if they were inside the mutex.
unsafe impl<B: Send, C: Sync + ?Sized> Sync for Started<'_, B, C> {}
impl<B, C: ?Sized> RefUnwindSafe for Started<'_, B, C> {}

enum State<'a> {
    /// It borrows the other two fields of its `Started`.
    InFlight(InFlight<'a>),
    Ended(Result<CollectiveStats>),
    Taken,
}

impl<'a, B: Send + 'a> Request<'a, B> {
    /// Starts what `lend` makes of `buffers`.
    ///
    /// # Safety
    ///
    /// Either `is_scoped` and the returned call is finished before `'a` ends, or `'a` is `'static`.
    /// `lend` returns what the loans made, and keeps none of the references that it is given.
    pub(super) unsafe fn start<'f, D: InProcessDevice>(
        comm: &Comm<D>,
        is_scoped: bool,
        buffers: B,
        lend: impl FnOnce(&mut Loans<'a>, Seat<'a, D>, &'a mut B) -> Start<'f>,
    ) -> (Self, Arc<dyn ScopedCall + 'a>) {
        let call = Arc::new(Started {
            state: Mutex::new(State::Taken),
            buffers: UnsafeCell::new(Some(buffers)),
            comm: comm.clone(),
        });
        // SAFETY: the allocation outlives the state that borrows from it, because the request or its
        // scope ends the call before letting go. Nothing else uses the buffers until then.
        let (link, lent) =
            unsafe { (Link::of(&(*Arc::as_ptr(&call)).comm), &mut *call.buffers.get()) };
        let mut loans = Loans::default();
        let start = lend(&mut loans, link.seat(), lent.as_mut().expect("they were just stored"));
        // SAFETY: `loans` made `start`. A scope finishes it within `'a`, and without one it borrows
        // only what would leak with it.
        *call.lock() = State::InFlight(unsafe { InFlight::new(link.backend, start, loans) });
        (Self { call: Arc::clone(&call) as _, is_scoped }, call)
    }
}

impl<B> Request<'_, B> {
    /// Whether the call has ended, so that [`wait`](Self::wait) would return at once.
    ///
    /// A rank that polls counts as running, so a loop on this is never reported as a deadlock.
    pub fn test(&self) -> bool {
        match &mut *self.call.lock() {
            State::InFlight(in_flight) => in_flight.test(),
            _ => true,
        }
    }

    /// Waits for the call, helping with its work, and gives the buffers back.
    pub fn wait(self) -> Result<(B, CollectiveStats), Failed<B>> {
        let mut state = self.call.lock();
        let result = state.take();
        // SAFETY: the call and its loans have ended, and this thread holds the lock.
        let buffers = unsafe { (*self.call.buffers.get()).take() };
        let buffers = buffers.expect("a request is waited for once");
        match result {
            Ok(stats) => Ok((buffers, stats)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B> Drop for Request<'_, B> {
    fn drop(&mut self) {
        if !self.is_scoped {
            let _ = self.call.lock().take();
        }
    }
}

impl<'a, B, C: ?Sized> Started<'a, B, C> {
    fn lock(&self) -> MutexGuard<'_, State<'a>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State<'_> {
    /// Waits for the call, unless it has ended, and takes its result.
    fn take(&mut self) -> Result<CollectiveStats> {
        match std::mem::replace(self, Self::Taken) {
            Self::InFlight(in_flight) => in_flight.finish().map(|outcome| outcome.stats),
            Self::Ended(result) => result,
            Self::Taken => Ok(CollectiveStats::default()),
        }
    }
}

impl<B: Send, C: Send + Sync> ScopedCall for Started<'_, B, C> {
    fn finish(&self) -> Result<()> {
        let mut state = self.lock();
        let result = state.take();
        *state = State::Ended(result.clone());
        result.map(drop)
    }

    fn is_taken(&self) -> bool {
        self.state.try_lock().is_ok_and(|state| matches!(*state, State::Taken))
    }
}

impl<B> fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
