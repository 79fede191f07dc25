//! Work on streams, by raw address.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};
use ruccl_core::Result;

use super::in_context;

/// What ruccl does with a stream.
pub(crate) trait StreamExt {
    /// Whether the handle names a different stream on each thread.
    fn is_per_thread(&self) -> bool;

    /// Fails if the stream is capturing a graph, and leaves the capture valid.
    fn check_not_capturing(&self) -> Result<()>;

    /// Orders later work on this stream after `event`, which may be another GPU's.
    fn wait_for(&self, event: &CudaEvent) -> Result<()>;

    /// Blocks until the stream is idle.
    fn wait_until_idle(&self) -> Result<()>;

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
    /// Both ranges are valid, and free of conflicting use, until the stream has done the copy.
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

    fn check_not_capturing(&self) -> Result<()> {
        in_context(self.context(), "use a stream", || match self.capture_status()? {
            sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)),
        })
    }

    fn wait_for(&self, event: &CudaEvent) -> Result<()> {
        in_context(self.context(), "order a stream after an event", || self.wait(event))
    }

    fn wait_until_idle(&self) -> Result<()> {
        // Not cudarc's `synchronize`, which skips the wait if it has an old error to report.
        // SAFETY: the stream is borrowed, so its handle is valid.
        let wait = || unsafe { result::stream::synchronize(self.cu_stream()) };
        in_context(self.context(), "finish a stream's work", wait)
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        in_context(self.context(), format_args!("upload {bytes} bytes"), || {
            // SAFETY: the caller keeps both ranges valid until the stream has done the copy.
            unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.cu_stream()) }.result()
        })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        in_context(self.context(), format_args!("download {bytes} bytes"), || {
            // SAFETY: both ranges are valid until this returns, and it waits for the copy first.
            unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.cu_stream()) }.result()
        })?;
        self.wait_until_idle()
    }

    unsafe fn copy_between(
        &self,
        (to_context, to): (&CudaContext, u64),
        (from_context, from): (&CudaContext, u64),
        bytes: usize,
    ) -> Result<()> {
        let (to_context, from_context) = (to_context.cu_ctx(), from_context.cu_ctx());
        // SAFETY: the caller keeps both ranges valid until the stream has done the copy.
        let copy = || unsafe {
            result::memcpy_peer_async(to_context, to, from_context, from, bytes, self.cu_stream())
        };
        in_context(self.context(), format_args!("copy {bytes} bytes to or from a peer"), copy)
    }
}

/// A stream of ruccl's own, which callers never see.
///
/// cudarc's `new_stream` would turn on event tracking for all of the caller's slices, and wait for
/// the whole GPU.
pub(crate) struct SideStream(Arc<CudaStream>);

impl SideStream {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let handle = in_context(context, "create a stream", || {
            result::stream::create(StreamKind::NonBlocking)
        })?;
        // SAFETY: the stream was just made in this context. The only clones of the wrapper are in
        // scratch memory, which is dropped before the job or self-test lets go of the stream.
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
        let _ = in_context(self.context(), "destroy a stream", destroy);
    }
}
