//! What the ranks on one GPU can share.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use ruccl_core::Result;

use crate::driver::{self, StreamExt, in_context};
use crate::kernel::CudaKernels;
use crate::peer::Peers;

/// A context, with the kernels loaded.
pub(crate) struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) kernels: CudaKernels,
    pub(crate) peers: Peers,
    idle_events: Mutex<Vec<CudaEvent>>,
}

impl Gpu {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        driver::check_capability(context)?;
        Ok(Arc::new(Self {
            context: context.clone(),
            kernels: CudaKernels::load(context)?,
            peers: Peers::default(),
            idle_events: Mutex::default(),
        }))
    }

    /// Marks the work queued so far on `stream`, which is one of this GPU's.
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
