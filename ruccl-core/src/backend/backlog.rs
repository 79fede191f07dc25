//! The calls of one rank whose futures were dropped before they ended.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A call that nobody is going to wait for. Dropping it waits, and then frees its buffers.
pub(crate) trait Detached: Send {
    /// Whether the call has succeeded, so that dropping it would return at once.
    fn has_succeeded(&self) -> bool;
}

/// The calls whose futures were dropped, which one background thread of the rank finishes, oldest
/// first.
///
/// A back end only has to store the backlog; see [`Backend::backlog`](super::Backend::backlog).
#[derive(Default)]
pub struct Backlog(Mutex<State>);

#[derive(Default)]
struct State {
    calls: VecDeque<Box<dyn Detached>>,
    has_thread: bool,
}

impl Backlog {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `call`. If this returns true, the caller must start a thread that calls
    /// [`drain`](Self::drain), or else call [`note_no_thread`](Self::note_no_thread).
    pub(crate) fn push(&self, call: Box<dyn Detached>) -> bool {
        let (mut state, mut done) = (self.lock(), VecDeque::new());
        // The thread may wait long for one call, so those behind it that have ended are freed here.
        // Doing that only when the queue is about to grow keeps this constant on average.
        if state.calls.len() == state.calls.capacity() {
            (done, state.calls) = state.calls.drain(..).partition(|call| call.has_succeeded());
            let open = state.calls.len();
            state.calls.reserve(open);
        }
        state.calls.push_back(call);
        let needs_thread = !std::mem::replace(&mut state.has_thread, true);
        // The destructors of buffers are the user's code, and must not run under the lock.
        drop(state);
        done.into_iter().for_each(|call| _ = super::catch_panic(|| drop(call)));
        needs_thread
    }

    /// Lets the next [`push`](Self::push) ask for a thread again.
    pub(crate) fn note_no_thread(&self) {
        self.lock().has_thread = false;
    }

    /// Waits for each call in turn, until none is left. The first panic of a destructor resumes then.
    pub(crate) fn drain(&self) {
        let next = || {
            let mut state = self.lock();
            state.has_thread = !state.calls.is_empty();
            state.calls.pop_front()
        };
        let finish = |call| super::catch_panic(|| drop(call));
        if let Err(message) = std::iter::from_fn(next).map(finish).fold(Ok(()), Result::and) {
            std::panic::resume_unwind(Box::new(message));
        }
    }
}

impl fmt::Debug for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backlog").finish_non_exhaustive()
    }
}
