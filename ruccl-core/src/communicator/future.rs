//! A request as a future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::Request;
use crate::{CollectiveStats, Failed};

/// What `request.await` waits on. It works under any executor, which it wakes when the call ends.
///
/// It is safe to drop, as `select!` and time-outs do, and that never waits for a peer's program. A
/// message that has not been matched is withdrawn. A receive that has been matched puts its message
/// back, so that the next receive gets it. Anything else finishes in the background, or in its scope.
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
