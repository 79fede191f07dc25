//! Getting an error out of burn's backward pass, whose steps cannot return one.

use std::cell::RefCell;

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

/// `loss.backward()`, but a collective that fails gives its error. burn's own method panics with it.
///
/// The graph is used up either way.
pub fn backward<const D: usize>(loss: &Tensor<D>) -> Result<Gradients> {
    if !loss.is_tracked() {
        let problem = "the loss depends on no tensor that requires a gradient";
        return Err(Error::new(ErrorKind::InvalidArgument, problem));
    }
    let _restore = Restore(OUTCOME.replace(Some(Ok(()))));
    let gradients = loss.backward();
    OUTCOME.take().unwrap_or(Ok(())).map(|()| gradients)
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
        Err(error) if error.kind() == ErrorKind::TimedOut => error.context(
            "in burn's backward pass, which locks out any rank that shares a tracked tensor with it",
        ),
        Err(error) => error,
    };
    assert!(outcome.is_some(), "{error}");
    OUTCOME.set(Some(Err(error)));
    None
}
