//! The boundary with cudarc: finding the driver, and calling it without side effects.

mod failure;
mod library;
mod stream;

use std::fmt::Display;

use cudarc::driver::{CudaContext, DriverError, result, sys};
use ruccl_core::Result;

pub(crate) use failure::failure;
pub(crate) use library::{check_capability, elapsed, start};
pub(crate) use stream::{SideStream, StreamExt};

/// Runs `work` with `context` current, and says that a failure came while trying to do `action`.
///
/// The thread keeps its context. Leaving another one current would send the caller's own work on
/// default streams, such as the freeing of a slice, to the wrong GPU.
pub(crate) fn call<T>(
    context: &CudaContext,
    action: impl Display,
    work: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T> {
    let attempt = || {
        let caller = KeepContext::new()?;
        if caller.0 != Some(context.cu_ctx()) {
            // SAFETY: the borrow keeps the context alive.
            unsafe { result::ctx::set_current(context.cu_ctx()) }?;
        }
        work()
    };
    attempt().map_err(|error| failure(format!("{action} on GPU {}", context.ordinal()), error))
}

/// When dropped, makes current the context that was so when it was made, if there was one.
pub(crate) struct KeepContext(Option<sys::CUcontext>);

impl KeepContext {
    pub(crate) fn new() -> Result<Self, DriverError> {
        result::ctx::get_current().map(Self)
    }
}

impl Drop for KeepContext {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: the driver gave this handle. It fails only if the context has since been
            // destroyed, and then there is nothing to go back to.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}
