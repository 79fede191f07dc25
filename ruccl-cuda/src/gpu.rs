//! State that the ranks on one GPU share.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};
use ruccl_core::Result;

use crate::driver::{self, StreamExt, in_context};
use crate::kernel::CudaKernels;
use crate::peer::Peers;

/// A context, with the kernels loaded.
pub(crate) struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) kernels: CudaKernels,
    pub(crate) peers: Peers,
    default_stream: Arc<CudaStream>,
    idle_events: Mutex<Vec<CudaEvent>>,
}

impl Gpu {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        driver::check_capability(context)?;
        Ok(Arc::new(Self {
            context: context.clone(),
            kernels: CudaKernels::load(context)?,
            peers: Peers::default(),
            default_stream: context.default_stream(),
            idle_events: Mutex::default(),
        }))
    }

    /// The stream to use for `stream`, which is the same on every thread.
    ///
    /// A per-thread stream is replaced by the default stream. CUDA orders that after the earlier
    /// work of every thread's own stream, and before their later work, so a slice may be filled on
    /// one thread, used in a call on a second, and read on a third.
    pub(crate) fn on_any_thread(&self, stream: &Arc<CudaStream>) -> Arc<CudaStream> {
        if stream.is_per_thread() { &self.default_stream } else { stream }.clone()
    }

    /// Records an event after the work queued so far on `stream`, which is one of this GPU's.
    pub(crate) fn record(self: &Arc<Self>, stream: &CudaStream) -> Result<RecordedEvent> {
        let idle = lock(&self.idle_events).pop();
        in_context(&self.context, "record an event", || {
            let event = idle.map_or_else(|| self.context.new_event(None), Ok)?;
            event.record(stream)?;
            Ok(RecordedEvent { event: Some(event), gpu: self.clone() })
        })
    }

    /// Orders later work on `second` after the work so far on `first`, one of this GPU's streams.
    pub(crate) fn order(self: &Arc<Self>, first: &CudaStream, second: &CudaStream) -> Result<()> {
        if first == second { Ok(()) } else { second.wait_for(&*self.record(first)?) }
    }
}

/// A recorded event. Dropping it frees it for reuse, which does not disturb waits already queued.
pub(crate) struct RecordedEvent {
    event: Option<CudaEvent>,
    gpu: Arc<Gpu>,
}

impl RecordedEvent {
    /// Blocks until the event has happened.
    pub(crate) fn wait_on_host(&self) -> Result<()> {
        // Not cudarc's `synchronize`, which skips the wait if it has an old error to report.
        // SAFETY: the event is borrowed, so its handle is valid.
        let wait = || unsafe { result::event::synchronize(self.cu_event()) };
        in_context(&self.gpu.context, "wait for an event", wait)
    }
}

impl Deref for RecordedEvent {
    type Target = CudaEvent;

    fn deref(&self) -> &CudaEvent {
        self.event.as_ref().expect("only `drop` takes the event")
    }
}

impl Drop for RecordedEvent {
    fn drop(&mut self) {
        lock(&self.gpu.idle_events).extend(self.event.take());
    }
}

/// Locks a mutex whose contents no panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
