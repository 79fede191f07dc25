//! A non-blocking call, and the buffers that it holds.
//!
//! The buffers move to the heap before they are lent, and are freed only after the call has ended.
//! Forgetting a request therefore leaks them, which is sound for buffers that are owned. Borrowed
//! ones are accepted only by a scope, which keeps its own reference to the call and ends it.

use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::dispatch::{InFlight, Link, Start};
use crate::backend::{Loans, Seat};
use crate::{CollectiveStats, Comm, Error, InProcessDevice, Result};

/// A non-blocking call that holds buffers of type `B`; see [`Nonblocking`](crate::Nonblocking).
///
/// Outside a scope, dropping it waits for the call and discards the result. Inside one, dropping
/// it leaves the waiting to the scope.
pub struct Request<'a, B>(Arc<Flight<'a, B>>);

/// A non-blocking call's error, with its buffers. `?` turns it into the [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffers that it was given.
    pub buffers: B,
}

/// A call as its scope sees it.
pub(super) trait Landing: Send + Sync {
    /// Waits for the call, and returns its error unless `Request::wait` has reported it.
    fn land(&self) -> Result<()>;
}

struct Flight<'a, B>(Mutex<State<'a, B>>);

struct State<'a, B> {
    // Borrows from the two fields below, so it comes first and is dropped first.
    in_flight: Option<InFlight<'a>>,
    buffers: Option<Lent<B>>,
    _comm: Arc<dyn Send + Sync>,
    result: Result<CollectiveStats>,
}

/// A box that may be moved while its contents are borrowed, which a `Box` may not.
struct Lent<B>(NonNull<B>);

// SAFETY: it owns its contents, as a `Box` does.
unsafe impl<B: Send> Send for Lent<B> {}

impl<B> Lent<B> {
    fn into_inner(self) -> B {
        let address = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: it came from a box, and the destructor that would also free it will not run.
        *unsafe { Box::from_raw(address.as_ptr()) }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<'a, B: Send + 'a> Request<'a, B> {
    /// Starts what `lend` makes of `buffers`.
    ///
    /// # Safety
    ///
    /// Either `'a` is `'static`, or the returned `Landing` is landed before `'a` ends. `lend`
    /// returns what the loans made, and keeps none of the references that it is given.
    pub(super) unsafe fn start<'f, D: InProcessDevice>(
        comm: &Arc<Comm<D>>,
        buffers: B,
        lend: impl FnOnce(&mut Loans<'a>, Seat<'a, D>, &'a mut B) -> Start<'f>,
    ) -> (Self, Arc<dyn Landing + 'a>) {
        let mut buffers = Lent(NonNull::from(Box::leak(Box::new(buffers))));
        // SAFETY: both live on the heap until after `in_flight`, their only user, is gone.
        let (link, lent) = unsafe { (Link::of(&*Arc::as_ptr(comm)), buffers.0.as_mut()) };
        let mut loans = Loans::default();
        let start = lend(&mut loans, link.seat(), lent);
        let flight = Arc::new(Flight(Mutex::new(State {
            // SAFETY: it is landed in time, or else it borrows only what leaks with this state.
            in_flight: Some(unsafe { InFlight::new(link.backend, start, loans) }),
            buffers: Some(buffers),
            _comm: Arc::clone(comm) as _,
            result: Ok(CollectiveStats::default()),
        })));
        (Self(Arc::clone(&flight)), flight)
    }
}

impl<B> Request<'_, B> {
    /// Whether the call has ended, so that [`wait`](Self::wait) would return at once.
    ///
    /// A rank that polls counts as running, so a loop on this is never reported as a deadlock.
    pub fn test(&self) -> bool {
        self.0.lock().in_flight.as_mut().is_none_or(InFlight::test)
    }

    /// Waits for the call, helping with its work, and gives the buffers back.
    pub fn wait(self) -> Result<(B, CollectiveStats), Failed<B>> {
        let mut state = self.0.lock();
        state.finish();
        let buffers = state.buffers.take().expect("a request is waited for once").into_inner();
        match std::mem::replace(&mut state.result, Ok(CollectiveStats::default())) {
            Ok(stats) => Ok((buffers, stats)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<'a, B> Flight<'a, B> {
    fn lock(&self) -> MutexGuard<'_, State<'a, B>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B> State<'_, B> {
    fn finish(&mut self) {
        if let Some(in_flight) = self.in_flight.take() {
            self.result = in_flight.finish().map(|outcome| outcome.stats);
        }
    }
}

impl<B: Send> Landing for Flight<'_, B> {
    fn land(&self) -> Result<()> {
        let mut state = self.lock();
        state.finish();
        state.result.clone().map(drop)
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
