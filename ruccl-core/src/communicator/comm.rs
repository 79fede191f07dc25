//! The one concrete communicator.

use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::{Communicator, CpuDevice, InProcessDevice};

/// A [`Communicator`] on any back end, chosen at run time.
///
/// Threads and MPI both hand out this type, so a model's structs can hold one without being
/// generic. Clones are the same rank; see [`Communicator::fork`] for a second thread.
#[derive(Clone)]
pub struct Comm<D = CpuDevice> {
    backend: Arc<dyn Backend>,
    device: D,
}

impl<D: InProcessDevice> Comm<D> {
    /// A communicator that reaches its peers through `backend`.
    pub fn new(device: D, backend: Arc<dyn Backend>) -> Self {
        Self { backend, device }
    }
}

impl<D: InProcessDevice> Communicator for Comm<D> {
    type Device = D;

    fn device(&self) -> &D {
        &self.device
    }

    fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    fn with_backend(&self, backend: Arc<dyn Backend>) -> Self {
        Self::new(self.device.clone(), backend)
    }
}

impl<D> fmt::Debug for Comm<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Comm").field(&self.backend).finish()
    }
}
