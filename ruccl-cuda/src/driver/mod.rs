//! The boundary with cudarc: finding the driver, and calling it without side effects.

mod error;
mod library;
mod stream;

use std::fmt::Display;

use cudarc::driver::{CudaContext, DriverError, result, sys};
use ruccl_core::Result;

pub(crate) use error::driver_error;
pub(crate) use library::{check_capability, elapsed, start};
pub(crate) use stream::{SideStream, StreamExt};

/// Runs `work` with `context` current. An error names `action` as what was being attempted.
///
/// The thread's previous context is restored. Otherwise the caller's own work on default streams,
/// such as freeing a slice, would go to the wrong GPU.
pub(crate) fn in_context<T>(
    context: &CudaContext,
    action: impl Display,
    work: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T> {
    let attempt = || {
        let previous = ContextGuard::new()?;
        if previous.0 != Some(context.cu_ctx()) {
            // SAFETY: `context` is borrowed, so its handle is valid.
            unsafe { result::ctx::set_current(context.cu_ctx()) }?;
        }
        work()
    };
    attempt().map_err(|error| driver_error(format!("{action} on GPU {}", context.ordinal()), error))
}

/// Restores this thread's current context when dropped, if it had one.
pub(crate) struct ContextGuard(Option<sys::CUcontext>);

impl ContextGuard {
    pub(crate) fn new() -> Result<Self, DriverError> {
        result::ctx::get_current().map(Self)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: the context was current on this thread when the guard was made, and a
            // thread's current context must be kept alive.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}
