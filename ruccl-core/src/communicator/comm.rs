//! The concrete communicator type.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use super::dispatch::Link;
use crate::backend::Backend;
use crate::{CpuDevice, InProcessDevice};

/// The concrete [`Communicator`](crate::Communicator) type, whose back end is chosen at run time.
///
/// A `World` and MPI both hand out this type, so a struct can hold one without being generic. A
/// clone counts as the same thread of the same rank; use [`fork`](crate::Communicator::fork) for
/// another thread.
#[derive(Clone)]
pub struct Comm<D = CpuDevice> {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) device: D,
    pub(super) context: Context,
}

impl<D: InProcessDevice> Comm<D> {
    /// Creates a communicator that reaches its peers through `backend`.
    pub fn new(device: D, backend: Arc<dyn Backend>) -> Self {
        Self { backend, device, context: Context::default() }
    }

    /// Returns a handle with the same rank, group and names, for buffers on another `device`.
    pub fn on_device<E: InProcessDevice>(&self, device: E) -> Comm<E> {
        Comm { backend: Arc::clone(&self.backend), device, context: self.context.clone() }
    }

    #[inline]
    pub(super) fn link(&self) -> Link<'_, D> {
        Link { backend: &*self.backend, device: &self.device, context: &self.context }
    }

    /// Returns a handle on the same device, with this `backend` and `context`.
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
