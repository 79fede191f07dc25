//! Keeping panics from unwinding through code that has lent or borrowed memory.

use std::any::Any;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Returns the message of a panic's payload.
#[doc(hidden)]
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("(not a string)")
}

/// Runs `work`, which may be a user's code. If it panics, returns the panic's message instead of
/// unwinding.
#[doc(hidden)]
#[inline]
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic_message(&*panic).to_owned();
        // The payload is the user's too, and its destructor may panic in turn.
        if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(panic))) {
            std::mem::forget(second);
        }
        message
    })
}

/// Runs `call`, and aborts the process if it panics while `is_lending`. Unwinding would free memory
/// that other ranks may still write.
#[doc(hidden)]
#[inline(always)]
pub fn abort_on_unwind<R>(is_lending: bool, call: impl FnOnce() -> R) -> R {
    struct Guard(bool);
    impl Drop for Guard {
        #[cold]
        fn drop(&mut self) {
            if self.0 {
                // Not `eprintln!`, whose output a test harness would capture and then lose.
                let note = b"ruccl: a back end panicked while it held a call's buffers; aborting\n";
                let _ = std::io::stderr().write_all(note);
                std::process::abort();
            }
        }
    }
    let guard = Guard(is_lending);
    let result = call();
    std::mem::forget(guard);
    result
}
