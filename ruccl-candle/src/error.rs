//! Carrying ruccl's errors through candle's.

use ruccl_core::Error;

/// Wraps the error of a call on a communicator, so that `?` works in a function of candle's.
pub fn to_candle_error(error: Error) -> candle_core::Error {
    candle_core::Error::WrappedContext { wrapped: Box::new(error), context: "in ruccl".into() }
}

/// Recovers the ruccl error, with its kind and ranks, that a call or a `backward` failed with.
/// Any other error of candle's becomes one of kind [`Other`](ruccl_core::ErrorKind::Other).
pub fn to_ruccl_error(error: candle_core::Error) -> Error {
    within(&error).cloned().unwrap_or_else(|| Error::other(error))
}

fn within(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, WithBacktrace, WithPath, WrappedContext};
    match error {
        WrappedContext { wrapped, .. } => {
            wrapped.downcast_ref().or_else(|| within(wrapped.downcast_ref()?))
        }
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            within(inner)
        }
        _ => None,
    }
}
