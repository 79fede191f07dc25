//! Carrying ruccl's errors through candle's.

use ruccl_core::Error;

/// Wraps the error of a call on a communicator, so that `?` works in a function of candle's.
pub fn to_candle_error(error: Error) -> candle_core::Error {
    // Of candle's variants, only this one both keeps an error's type and prints it unchanged.
    std::io::Error::other(error).into()
}

/// Recovers the ruccl error, with its kind and ranks, that a call or a `backward` failed with.
/// Any other error of candle's becomes one of kind [`Other`](ruccl_core::ErrorKind::Other).
pub fn to_ruccl_error(error: candle_core::Error) -> Error {
    within(&error).cloned().unwrap_or_else(|| Error::other(error))
}

fn within(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, Io, WithBacktrace, WithPath, WrappedContext};
    match error {
        Io(error) => error.get_ref()?.downcast_ref(),
        WrappedContext { wrapped, .. } => {
            wrapped.downcast_ref().or_else(|| within(wrapped.downcast_ref()?))
        }
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            within(inner)
        }
        _ => None,
    }
}
