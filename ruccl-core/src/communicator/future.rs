//! A request as a future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::Request;
use crate::{CollectiveStats, Failed};

/// The future of a [`Request`], which `request.await` creates. It works under any executor.
///
/// The future is safe to drop, as `select!` and time-outs do. Dropping it never waits for a peer to
/// make a call:
///
/// - A message that has not been matched is withdrawn.
/// - A receive that has been matched puts its message back, in its old place in the order, for the
///   next receive.
/// - Any other call finishes on a background thread of the rank, or in its scope. So the ranks stay
///   in step when one abandons a collective.
///
/// A task that awaits counts as running. So a `World` reports tasks that wait for each other as a
/// stall, not as a deadlock. Mismatches, lost ranks and time limits still fail their calls.
///
/// ```
/// # use ruccl_core::{Communicator, ReduceOp, Result};
/// async fn total(comm: &impl Communicator, own: f64) -> Result<f64> {
///     let (sum, _stats) = comm.nonblocking().all_reduce([own], ReduceOp::Sum).await?;
///     Ok(sum[0])
/// }
/// ```
#[must_use = "a future does nothing until it is awaited"]
pub struct RequestFuture<'a, B>(Option<Request<'a, B>>);

impl<'a, B> IntoFuture for Request<'a, B> {
    type Output = Result<(B, CollectiveStats), Failed<B>>;
    type IntoFuture = RequestFuture<'a, B>;

    fn into_future(self) -> Self::IntoFuture {
        RequestFuture(Some(self))
    }
}

impl<B> Future for RequestFuture<'_, B> {
    type Output = Result<(B, CollectiveStats), Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let ended = self.0.take_if(|request| request.poll(context.waker()));
        ended.map_or(Poll::Pending, |request| Poll::Ready(request.wait()))
    }
}

impl<B> Drop for RequestFuture<'_, B> {
    fn drop(&mut self) {
        if let Some(request) = self.0.take() {
            request.detach();
        }
    }
}

impl<B> fmt::Debug for RequestFuture<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestFuture").finish_non_exhaustive()
    }
}
