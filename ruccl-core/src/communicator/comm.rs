//! The one concrete communicator.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use super::dispatch::Link;
use crate::backend::Backend;
use crate::{CpuDevice, InProcessDevice};

/// A [`Communicator`](crate::Communicator) on any back end, chosen at run time.
///
/// Threads and MPI both hand out this type, so a model's structs can hold one without being
/// generic. Clones are the same rank; see [`fork`](crate::Communicator::fork) for a second thread.
#[derive(Clone)]
pub struct Comm<D = CpuDevice> {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) device: D,
    pub(super) context: Context,
}

impl<D: InProcessDevice> Comm<D> {
    /// A communicator that reaches its peers through `backend`.
    pub fn new(device: D, backend: Arc<dyn Backend>) -> Self {
        Self { backend, device, context: Context::default() }
    }

    /// The same rank, group and names, with buffers on another `device`.
    pub fn on_device<E: InProcessDevice>(&self, device: E) -> Comm<E> {
        Comm { backend: Arc::clone(&self.backend), device, context: self.context.clone() }
    }

    #[inline]
    pub(super) fn link(&self) -> Link<'_, D> {
        Link { backend: &*self.backend, device: &self.device, context: &self.context }
    }

    /// A handle on the same device, with these parts.
    pub(super) fn sibling(&self, backend: Arc<dyn Backend>, context: Context) -> Self {
        Self { backend, device: self.device.clone(), context }
    }
}

impl<D> fmt::Debug for Comm<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Comm({:?}", self.backend)?;
        self.context.names.group().map_or(Ok(()), |name| write!(f, " named {name:?}"))?;
        self.context.names.label().map_or(Ok(()), |label| write!(f, " labelled {label:?}"))?;
        f.write_str(")")
    }
}
