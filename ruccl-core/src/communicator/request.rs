//! A non-blocking call, and the buffers that it holds.
//!
//! The buffers move to the heap before they are lent, and are freed only after the call has ended.
//! Forgetting a request therefore leaks them, which is sound for buffers that are owned. Borrowed
//! ones are accepted only by a scope, which keeps its own reference to the call and ends it.

use std::cell::UnsafeCell;
use std::fmt;
use std::panic::{Location, RefUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::Waker;

use smallvec::SmallVec;

use super::dispatch::{InFlight, Start};
use super::thread::spawn;
use crate::backend::{Backend, Detached, Dropped, Line, Loans, Outcome, Participant};
use crate::{CollectiveStats, Comm, Error, ErrorKind, Failed, InProcessDevice, Result};

/// A non-blocking call in progress, which holds buffers of type `B`.
///
/// [`Nonblocking`](crate::Nonblocking) makes requests. A request can be waited for, tested, or
/// awaited as a [future](crate::RequestFuture).
///
/// # Dropping a request
///
/// Dropping a request waits for the call. Inside a scope, the scope waits instead, and returns the
/// call's error. Forgetting a request outside a scope leaks its buffers.
///
/// A `World` fails the run if a dropped request loses an error. Unless its checks are relaxed, it
/// also fails the run if a result is dropped with a buffer that the request owns, or if the request
/// of a collective or a receive is forgotten. A rank that has seen a fatal error since it started
/// the call may drop the request freely.
pub struct Request<'a, B> {
    call: Arc<dyn Holding<'a, B> + 'a>,
    /// Finishes the call in the background. None in a scope, whose calls may borrow.
    detach: Option<Detach<'a>>,
    /// Whether a thread is in `wait_any`, where it may sleep with the call locked.
    is_awaited: AtomicBool,
}

pub(super) type Detach<'a> = fn(Arc<dyn StartedCall<'a> + 'a>);

/// A started call, with the types of its buffers and device erased.
pub(super) trait StartedCall<'a>: Send + Sync + RefUnwindSafe {
    fn state(&self) -> &Mutex<State<'a>>;

    fn lock(&self) -> MutexGuard<'_, State<'a>> {
        self.state().lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the program has already taken or cancelled the call, so that a scope has nothing to
    /// do.
    fn is_settled(&self) -> bool {
        self.state().try_lock().is_ok_and(|state| matches!(*state, State::Taken | State::Cancelled))
    }

    /// Whether the back end says that the call has succeeded.
    fn has_succeeded(&self) -> bool {
        let state = self.state().try_lock();
        state
            .is_ok_and(|mut state| state.in_flight().is_some_and(|it| it.pending().has_succeeded()))
    }

    fn backend(&self) -> &Arc<dyn Backend>;
}

trait Holding<'a, B>: StartedCall<'a> {
    /// Waits for the call, and gives the buffers back.
    fn take(&self) -> (B, Result<CollectiveStats>);
}

/// All that a call needs until it has ended, in one allocation.
struct Started<'a, B, D> {
    state: Mutex<State<'a>>,
    /// Lent while the call is in flight, and used only under the lock afterwards.
    buffers: UnsafeCell<Option<B>>,
    /// Stores with the buffers what else the call reports.
    complete: fn(&mut B, &Outcome),
    backend: Arc<dyn Backend>,
    device: D,
}

// SAFETY: the buffers are reached by one thread at a time, as if they were inside the mutex.
unsafe impl<B: Send, D: Sync> Sync for Started<'_, B, D> {}
impl<B, D> RefUnwindSafe for Started<'_, B, D> {}

pub(super) enum State<'a> {
    /// The call borrows from its `Started`. The flag says whether dropping that loses the result.
    InFlight(InFlight<'a>, bool),
    Ended(Result<Outcome>),
    Cancelled,
    Taken,
}

impl<'a, B: Send + 'a> Request<'a, B> {
    /// Starts the call that `lend` builds from `buffers`. `lend` also returns whether the result
    /// goes to a buffer that owns its elements.
    ///
    /// # Safety
    ///
    /// Either the returned call is finished before `'a` ends, or `'a` is `'static` and there is a
    /// `detach`. `lend` returns what the loans made, and keeps none of the references that it is given.
    pub(super) unsafe fn start<D: InProcessDevice>(
        comm: &Comm<D>,
        detach: Option<Detach<'a>>,
        (buffers, complete): (B, fn(&mut B, &Outcome)),
        lend: impl FnOnce(&mut Loans<'a>, Participant<'a, D>, &'a mut B) -> (Start, bool),
    ) -> (Self, Arc<dyn StartedCall<'a> + 'a>) {
        let (backend, link) = (&comm.backend, comm.link());
        let call = Arc::new(Started {
            state: Mutex::new(State::Taken),
            buffers: UnsafeCell::new(Some(buffers)),
            complete,
            backend: backend.for_requests().unwrap_or_else(|| Arc::clone(backend)),
            device: comm.device.clone(),
        });
        // SAFETY: the allocation outlives the state that borrows from it, because the request or its
        // scope ends the call before letting go. Nothing else uses the buffers until then.
        let (kept, lent) = unsafe { (&*Arc::as_ptr(&call), &mut *call.buffers.get()) };
        let Participant { rank, ranks, .. } = link.participant();
        let (participant, mut loans) =
            (Participant { rank, ranks, device: &kept.device }, Loans::default());
        let (start, is_owned) =
            lend(&mut loans, participant, lent.as_mut().expect("they were just stored"));
        let loses_result = is_owned && start.has_result(rank);
        // SAFETY: `loans` made `start` for `backend`. A scope finishes it within `'a`, and without
        // one it borrows only what would leak with it.
        let in_flight =
            unsafe { InFlight::new((link.backend, link.context), start, loans, &*kept.backend) };
        *call.lock() = State::InFlight(in_flight, loses_result);
        (Self { call: Arc::clone(&call) as _, detach, is_awaited: false.into() }, call)
    }
}

impl<'a, B: 'a> Request<'a, B> {
    /// Returns a request that applies `convert` to the buffers when it gives them back, whether the
    /// call succeeded or failed.
    pub fn map<R: 'a>(self, convert: impl FnOnce(B) -> R + Send + 'a) -> Request<'a, R> {
        self.convert(|buffers, result| (convert(buffers), result))
    }

    /// Returns a request that applies `convert` to the buffers if the call succeeds. If the call or
    /// `convert` fails, the error holds `fallback` in place of the buffers.
    pub fn try_map<R: Send + 'a>(
        self,
        fallback: R,
        convert: impl FnOnce(B) -> Result<R> + Send + 'a,
    ) -> Request<'a, R> {
        self.convert(|buffers, result| {
            match result.and_then(|stats| Ok((convert(buffers)?, stats))) {
                Ok((converted, stats)) => (converted, Ok(stats)),
                Err(error) => (fallback, Err(error)),
            }
        })
    }

    fn convert<R: 'a>(
        mut self,
        convert: impl FnOnce(B, Result<CollectiveStats>) -> (R, Result<CollectiveStats>) + Send + 'a,
    ) -> Request<'a, R> {
        let call = Converted { call: Arc::clone(&self.call), convert: Mutex::new(Some(convert)) };
        // Without its `detach`, the old request is dropped without waiting.
        Request { call: Arc::new(call), detach: self.detach.take(), is_awaited: false.into() }
    }
}

/// A call, and a function to apply to its buffers when it has ended.
struct Converted<'a, B, F> {
    call: Arc<dyn Holding<'a, B> + 'a>,
    convert: Mutex<Option<F>>,
}

impl<'a, B, F: Send> StartedCall<'a> for Converted<'a, B, F> {
    fn state(&self) -> &Mutex<State<'a>> {
        self.call.state()
    }

    fn backend(&self) -> &Arc<dyn Backend> {
        self.call.backend()
    }
}

impl<'a, B, R, F> Holding<'a, R> for Converted<'a, B, F>
where
    F: FnOnce(B, Result<CollectiveStats>) -> (R, Result<CollectiveStats>) + Send,
{
    fn take(&self) -> (R, Result<CollectiveStats>) {
        let (buffers, result) = self.call.take();
        let convert = self.convert.lock().unwrap_or_else(PoisonError::into_inner).take();
        convert.expect("a request is waited for once")(buffers, result)
    }
}

impl<'a, B> Request<'a, B> {
    /// Locks the state, or returns `None` while another thread is in `wait_any`. Blocking on the
    /// lock then would be a wait that no back end can see.
    fn lock_unless_awaited(&self) -> Option<MutexGuard<'_, State<'a>>> {
        loop {
            match self.call.state().try_lock() {
                Ok(state) => return Some(state),
                Err(TryLockError::Poisoned(state)) => return Some(state.into_inner()),
                Err(_) if self.is_awaited.load(Ordering::Relaxed) => return None,
                Err(_) => std::thread::yield_now(),
            }
        }
    }
}

/// Marks a request as awaited until it is dropped.
struct Awaited<'r>(&'r AtomicBool);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

impl<B> Request<'_, B> {
    /// Returns whether the call has ended, so that [`wait`](Self::wait) would return at once.
    ///
    /// A rank that loops on `test` counts as running, so deadlock detection can miss a loop that
    /// never succeeds. A [time limit](crate::Communicator::with_time_limit) catches it, and counts
    /// from the first test.
    #[track_caller]
    pub fn test(&self) -> bool {
        let place = Line::Site(Location::caller()).place();
        let state = self.lock_unless_awaited();
        state.is_some_and(|mut it| it.in_flight().is_none_or(|it| it.pending().test(place)))
    }

    pub(super) fn poll(&self, waker: &Waker) -> bool {
        self.call.lock().in_flight().is_none_or(|it| it.pending().poll(waker))
    }

    /// Waits for the call, and returns its buffers and statistics. If the call failed, the error
    /// holds the buffers. The waiting thread may do some of the call's work.
    pub fn wait(self) -> Result<(B, CollectiveStats), Failed<B>> {
        match self.call.take() {
            (buffers, Ok(stats)) => Ok((buffers, stats)),
            (buffers, Err(error)) => Err(Failed { error, buffers }),
        }
    }

    /// Like [`wait`](Self::wait), but returns only the buffers.
    ///
    /// The error does not hold the buffers, so `?` can convert it to a `Box<dyn Error>` even if
    /// they are borrowed.
    pub fn finish(self) -> Result<B> {
        Ok(self.wait()?.0)
    }

    /// Waits until one of `requests` has ended, and returns its index.
    ///
    /// That request's [`wait`](Self::wait) then returns at once, with the call's error if it
    /// failed. Waiting here is a deadlock only if none of the requests can end. Meanwhile,
    /// [`test`](Self::test) and [`cancel`](Self::cancel) on these requests return `false` in other
    /// threads.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Request, Result};
    /// # fn collect(comm: &impl Communicator) -> Result<()> {
    /// let receive = |worker| comm.nonblocking().recv([0f32], worker, 0);
    /// let mut requests: Vec<_> = (1..comm.world_size()).map(receive).collect();
    /// while !requests.is_empty() {
    ///     let index = Request::wait_any(&requests)?;
    ///     let [loss] = requests.swap_remove(index).finish()?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails only if `requests` is empty, or if another thread is in `wait_any` on one of them.
    pub fn wait_any(requests: &[Self]) -> Result<usize> {
        let none = || Error::new(ErrorKind::InvalidArgument, "wait_any was given no requests");
        let backend = requests.first().ok_or_else(none)?.call.backend();
        let marks = requests.iter().map(|it| {
            let is_first = !it.is_awaited.swap(true, Ordering::Relaxed);
            let problem = "two threads called wait_any on one request";
            is_first
                .then(|| Awaited(&it.is_awaited))
                .ok_or_else(|| Error::new(ErrorKind::ConcurrentUse, problem))
        });
        let _marks: SmallVec<[_; 8]> = marks.collect::<Result<_>>()?;
        let mut states: SmallVec<[_; 8]> = requests.iter().map(|it| it.call.lock()).collect();
        let pending = states
            .iter_mut()
            .enumerate()
            .map(|(index, state)| state.in_flight().map(InFlight::pending).ok_or(index));
        let pending: Result<SmallVec<[_; 8]>, usize> = pending.collect();
        Ok(pending.map_or_else(|ended| ended, |mut pending| backend.wait_any(&mut pending)))
    }

    /// Withdraws a send or a receive that has not been matched, and returns whether it did.
    ///
    /// No peer sees a withdrawn message. [`wait`](Self::wait) gives its buffer back unchanged, with
    /// an error of kind [`Cancelled`](ErrorKind::Cancelled). A matched message or a collective
    /// cannot be cancelled, and continues.
    pub fn cancel(&self) -> bool {
        let Some(mut state) = self.lock_unless_awaited() else { return false };
        if state.in_flight().is_some_and(|it| it.pending().cancel()) {
            state.discard();
        }
        matches!(*state, State::Cancelled)
    }

    /// Lets go of the call without waiting for a peer, and without losing a message.
    pub(super) fn detach(mut self) {
        if self.cancel() {
            return;
        }
        let mut state = self.call.lock();
        let State::InFlight(in_flight, loses_result) = &mut *state else { return };
        // Giving up on a result is what dropping a future is for.
        *loses_result = false;
        if in_flight.give_back() {
            return state.discard();
        }
        if self.detach.is_none() {
            return in_flight.pending().detach();
        }
        drop(state);
        if let Some(detach) = self.detach.take_if(|_| !self.call.has_succeeded()) {
            detach(Arc::clone(&self.call) as _);
        }
    }
}

/// A call whose future has been dropped.
struct Abandoned(Arc<dyn StartedCall<'static>>);

impl Detached for Abandoned {
    fn has_succeeded(&self) -> bool {
        self.0.has_succeeded()
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        self.0.lock().drop_result();
    }
}

/// Leaves `call` to the background thread of its rank. If that cannot be started, the call stays in the
/// backlog until the next attempt.
pub(super) fn finish_in_background(call: Arc<dyn StartedCall<'static>>) {
    let backlog = call.backend().backlog().unwrap_or_default();
    if backlog.push(Box::new(Abandoned(Arc::clone(&call)))) {
        let queue = Arc::clone(&backlog);
        let thread = spawn(&**call.backend(), move |_| {
            queue.drain();
            Ok(())
        });
        if !thread.is_started() {
            backlog.note_no_thread();
            // Dropping the last reference would wait for the call.
            return std::mem::forget(backlog);
        }
    }
    // If the lock is held, the thread is waiting for the call already.
    if let Ok(mut state) = call.state().try_lock() {
        state.in_flight().into_iter().for_each(|it| it.pending().detach());
    }
}

impl<B> Drop for Request<'_, B> {
    fn drop(&mut self) {
        if self.detach.is_some() {
            self.call.lock().drop_result();
        }
    }
}

impl<'a> State<'a> {
    fn in_flight(&mut self) -> Option<&mut InFlight<'a>> {
        if let Self::InFlight(in_flight, _) = self { Some(in_flight) } else { None }
    }

    /// Waits for the call, unless it has ended, and returns its error unless the program has seen it.
    /// The request may still be held, and `is_reported` says whether the error will be passed on.
    pub(super) fn finish(&mut self, is_held: bool, is_reported: bool) -> Result<()> {
        *self = match std::mem::replace(self, Self::Taken) {
            Self::InFlight(in_flight, is_owned) => {
                let dropped =
                    Dropped { loses_error: !is_reported, loses_result: is_owned && !is_held };
                Self::Ended(in_flight.finish(Some(dropped)))
            }
            ended => ended,
        };
        if let Self::Ended(Err(error)) = self { Err(error.clone()) } else { Ok(()) }
    }

    /// Ends a message that the back end has withdrawn or given back.
    fn discard(&mut self) {
        if let Self::InFlight(in_flight, _) = std::mem::replace(self, Self::Cancelled) {
            in_flight.discard();
        }
    }

    /// Finishes the call and discards its result. The back end is told what was lost.
    fn drop_result(&mut self) {
        let _ = self.finish(false, false);
    }
}

impl<'a, B: Send, D: InProcessDevice> StartedCall<'a> for Started<'a, B, D> {
    fn state(&self) -> &Mutex<State<'a>> {
        &self.state
    }

    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }
}

impl<'a, B: Send, D: InProcessDevice> Holding<'a, B> for Started<'a, B, D> {
    fn take(&self) -> (B, Result<CollectiveStats>) {
        let mut state = self.lock();
        let result = match std::mem::replace(&mut *state, State::Taken) {
            State::InFlight(in_flight, _) => in_flight.finish(None),
            State::Ended(result) => result,
            State::Cancelled => Err(Error::new(ErrorKind::Cancelled, "the message was cancelled")),
            State::Taken => Err(Error::other("storing the call's result panicked")),
        };
        // SAFETY: the call and its loans have ended, and this thread holds the lock.
        let buffers = unsafe { (*self.buffers.get()).take() };
        let mut buffers = buffers.expect("a request is waited for once");
        let result = result.inspect(|outcome| (self.complete)(&mut buffers, outcome));
        (buffers, result.map(|outcome| outcome.stats))
    }
}

impl<B> fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
