//! Running jobs on GPUs.
//!
//! A job has one *part* for each CUDA context among its ranks. A part uses one stream, and makes
//! one launch for each step. Only events order the work, so neither the host nor a kernel waits for
//! a peer. An event is always recorded before a stream is told to wait for it, so the streams
//! cannot deadlock.
//!
//! ```text
//! rank's stream  ── enter ─┐                                  ┌─ exit ──
//! part's stream            └─ join ─ step ─ join ─ step ─ join ┘
//! ```
//!
//! In a *join*, the first part waits for all the others, and they then wait for the first. A part
//! uses the stream of its first rank, or that rank's side stream for a non-blocking call.

mod layout;
mod route;
mod run;
mod staging;

use std::sync::Arc;

use cudarc::driver::CudaStream;
use ruccl_core::engine::{Engine, Fence, Job};
use ruccl_core::{Error, ErrorKind, Result};

use crate::driver::{SideStream, StreamExt};
use crate::gpu::{Gpu, RecordedEvent};

/// One rank's view of its GPU.
#[derive(Clone)]
pub(crate) struct CudaEngine {
    pub(crate) gpu: Arc<Gpu>,
    /// Never a per-thread stream.
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) peer_access: bool,
    side: Arc<SideStream>,
}

/// The fence that `enter` makes.
struct EntryFence {
    engine: CudaEngine,
    ready: RecordedEvent,
}

impl CudaEngine {
    pub(crate) fn new(gpu: Arc<Gpu>, stream: &Arc<CudaStream>) -> Result<Self> {
        let stream = gpu.on_any_thread(stream);
        let side = Arc::new(SideStream::new(&gpu.context)?);
        Ok(Self { gpu, stream, peer_access: true, side })
    }

    /// The stream for `job`, if this rank is the first of its part.
    fn stream_for(&self, job: &Job) -> &Arc<CudaStream> {
        if job.background { &self.side } else { &self.stream }
    }
}

// SAFETY: `run::launch` touches only what the job's transfers name. It waits for its streams if any
// region is on the host, or if it fails; otherwise `exit` orders the rank after its last join.
// Staged `bool`s are normalised, nothing panics, and `downcast` refuses foreign fences.
unsafe impl Engine for CudaEngine {
    fn enter(&self) -> Result<Fence> {
        self.stream.check_not_capturing()?;
        Ok(Arc::new(EntryFence { engine: self.clone(), ready: self.gpu.record(&self.stream)? }))
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        let members = job.members.iter().map(|member| downcast(&member.entered));
        let members = members.collect::<Result<Vec<&EntryFence>>>()?;
        if members.is_empty() {
            return Ok(Arc::new(self.gpu.record(&self.stream)?));
        }
        // SAFETY: the caller keeps the regions lent until each member exits, and `members` are the
        // job's own fences.
        Ok(Arc::new(unsafe { run::launch(job, &members) }?))
    }

    fn exit(&self, done: &Fence) -> Result<()> {
        let done: &RecordedEvent = downcast(done)?;
        self.stream.wait_for(done).map_err(|error| {
            // The rank is about to get its buffers back, so the job must be over.
            let _ = done.wait_on_host();
            fatal(error)
        })
    }

    fn applies_weightings(&self) -> bool {
        true
    }

    /// CUDA orders an event on the default stream with the work of every thread's own stream.
    fn order_threads(&self) -> Result<()> {
        let is_default = self.stream.cu_stream().is_null();
        if is_default { self.enter().map(drop) } else { Ok(()) }
    }
}

/// Converts `error` to kind `Device`, the only kind allowed here once buffers may have changed.
fn fatal(error: Error) -> Error {
    if error.kind() == ErrorKind::Device { error } else { Error::device(error) }
}

fn downcast<T: 'static>(fence: &Fence) -> Result<&T> {
    fence.downcast_ref().ok_or_else(|| {
        Error::new(ErrorKind::WrongDevice, "one call cannot mix CUDA devices with other engines")
    })
}
