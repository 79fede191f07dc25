//! What the ranks on one GPU can share.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use ruccl_core::Result;

use crate::driver::{self, StreamExt, call};
use crate::kernel::Kernels;
use crate::peer::Peers;

/// A context, with the kernels loaded.
pub(crate) struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) kernels: Kernels,
    pub(crate) peers: Peers,
    idle_events: Mutex<Vec<CudaEvent>>,
}

impl Gpu {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        driver::check_capability(context)?;
        Ok(Arc::new(Self {
            context: context.clone(),
            kernels: Kernels::load(context)?,
            peers: Peers::default(),
            idle_events: Mutex::default(),
        }))
    }

    /// Marks the work queued so far on `stream`, which is one of this GPU's.
    pub(crate) fn mark(self: &Arc<Self>, stream: &CudaStream) -> Result<Mark> {
        let idle = lock(&self.idle_events).pop();
        call(&self.context, "record an event", || {
            let event = idle.map_or_else(|| self.context.new_event(None), Ok)?;
            event.record(stream)?;
            Ok(Mark { event: Some(event), gpu: self.clone() })
        })
    }

    /// Orders later work on `second` after the work so far on `first`, one of this GPU's streams.
    pub(crate) fn order(self: &Arc<Self>, first: &CudaStream, second: &CudaStream) -> Result<()> {
        if first == second { Ok(()) } else { second.follow(&*self.mark(first)?) }
    }
}

/// A recorded event. Dropping it frees it for reuse, which does not disturb waits already queued.
pub(crate) struct Mark {
    event: Option<CudaEvent>,
    gpu: Arc<Gpu>,
}

impl Deref for Mark {
    type Target = CudaEvent;

    fn deref(&self) -> &CudaEvent {
        self.event.as_ref().expect("only `drop` takes the event")
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        lock(&self.gpu.idle_events).extend(self.event.take());
    }
}

/// Locks a mutex whose contents no panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
