//! Work on streams, by raw address.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, sys};
use ruccl_core::Result;

use super::call;

/// What ruccl does with a stream.
pub(crate) trait StreamExt {
    /// Whether the handle names a different stream on each thread.
    fn is_per_thread(&self) -> bool;

    /// Orders later work on this stream after `event`, which may be another GPU's.
    fn follow(&self, event: &CudaEvent) -> Result<()>;

    /// Blocks until the stream is idle.
    fn drain(&self) -> Result<()>;

    /// Copies `bytes` bytes from the host. Memory that is not pinned has been read on return.
    ///
    /// # Safety
    ///
    /// Both ranges are valid, and free of conflicting use, until the stream has done the copy.
    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<()>;

    /// Copies `bytes` bytes to the host, and waits for them.
    ///
    /// # Safety
    ///
    /// Both ranges are valid, and free of conflicting use.
    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()>;

    /// Copies `bytes` bytes between two contexts, which needs no peer access.
    ///
    /// # Safety
    ///
    /// As for [`upload`](Self::upload).
    unsafe fn copy_between(
        &self,
        to: (&CudaContext, u64),
        from: (&CudaContext, u64),
        bytes: usize,
    ) -> Result<()>;
}

impl StreamExt for CudaStream {
    fn is_per_thread(&self) -> bool {
        const CU_STREAM_PER_THREAD: usize = 2;
        self.cu_stream().addr() == CU_STREAM_PER_THREAD
    }

    fn follow(&self, event: &CudaEvent) -> Result<()> {
        call(self.context(), "order a stream after an event", || self.wait(event))
    }

    fn drain(&self) -> Result<()> {
        // Not cudarc's `synchronize`, which skips the wait if it has an old error to report.
        // SAFETY: the borrow keeps the stream alive.
        let wait = || unsafe { result::stream::synchronize(self.cu_stream()) };
        call(self.context(), "finish a stream's work", wait)
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        call(self.context(), format_args!("upload {bytes} bytes"), || {
            // SAFETY: the caller's promise.
            unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.cu_stream()) }.result()
        })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        call(self.context(), format_args!("download {bytes} bytes"), || {
            // SAFETY: the caller's promise, and the wait below.
            unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.cu_stream()) }.result()
        })?;
        self.drain()
    }

    unsafe fn copy_between(
        &self,
        (to_context, to): (&CudaContext, u64),
        (from_context, from): (&CudaContext, u64),
        bytes: usize,
    ) -> Result<()> {
        let (to_context, from_context) = (to_context.cu_ctx(), from_context.cu_ctx());
        // SAFETY: the caller's promise.
        let copy = || unsafe {
            result::memcpy_peer_async(to_context, to, from_context, from, bytes, self.cu_stream())
        };
        call(self.context(), format_args!("copy {bytes} bytes to or from a peer"), copy)
    }
}

/// A stream of ruccl's own, which callers never see.
///
/// cudarc's `new_stream` would turn on event tracking for all of the caller's slices, and wait for
/// the whole GPU.
pub(crate) struct SideStream(Arc<CudaStream>);

impl SideStream {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let handle =
            call(context, "create a stream", || result::stream::create(StreamKind::NonBlocking))?;
        // SAFETY: the stream is this context's, and outlives the scratch that is allocated on it.
        Ok(Self(unsafe { context.wrap_borrowed_stream(handle) }))
    }
}

impl Deref for SideStream {
    type Target = Arc<CudaStream>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again, and the driver lets queued work finish.
        let destroy = || unsafe { result::stream::destroy(self.cu_stream()) };
        let _ = call(self.context(), "destroy a stream", destroy);
    }
}
