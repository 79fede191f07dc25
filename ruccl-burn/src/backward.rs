//! Getting an error out of burn's backward pass, whose steps cannot return one.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn_core::tensor::{Gradients, Tensor};
use ruccl_core::{Error, ErrorKind, Result};

thread_local! {
    /// How the [`backward`] that this thread is in has fared. burn runs its steps on that thread.
    static OUTCOME: RefCell<Option<Result<()>>> = const { RefCell::new(None) };
}

/// Puts back the outcome of an enclosing pass, even if burn panics.
struct Restore(Option<Result<()>>);

impl Drop for Restore {
    fn drop(&mut self) {
        OUTCOME.set(self.0.take());
    }
}

/// The panic payload with which a step's fatal error unwinds to [`backward`].
///
/// burn's cleanup after a pass takes its global lock while it still holds the graph's lock. A rank that shares
/// the graph may hold the global lock and wait for the graph's. Unwinding skips the cleanup, and so that deadlock.
struct Escape(Error);

/// `loss.backward()`, but a collective that fails gives its error. burn's own method panics with it.
///
/// The graph is used up either way.
pub fn backward<const D: usize>(loss: &Tensor<D>) -> Result<Gradients> {
    if !loss.is_tracked() {
        let problem = "the loss depends on no tensor that requires a gradient";
        return Err(Error::new(ErrorKind::InvalidArgument, problem));
    }
    let _restore = Restore(OUTCOME.replace(Some(Ok(()))));
    match catch_unwind(AssertUnwindSafe(|| loss.backward())) {
        Ok(gradients) => OUTCOME.take().unwrap_or(Ok(())).map(|()| gradients),
        Err(panic) => Err(panic.downcast::<Escape>().unwrap_or_else(|it| resume_unwind(it)).0),
    }
}

/// Runs a step of a backward pass. It gives nothing if that fails or an earlier one has, and the
/// pass's gradients are then thrown away.
pub(crate) fn fallible_step<T>(step: impl FnOnce() -> Result<T>) -> Option<T> {
    if let Some(Err(_)) = OUTCOME.with_borrow(Clone::clone) {
        return None;
    }
    // Ranks that are coroutines share the thread, and take turns inside the step.
    let outcome = OUTCOME.take();
    let result = step();
    OUTCOME.set(outcome.clone());
    let error = match result {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    assert!(outcome.is_some(), "{error}");
    if error.kind().is_fatal() && cfg!(panic = "unwind") {
        resume_unwind(Box::new(Escape(error)));
    }
    OUTCOME.set(Some(Err(error)));
    None
}
