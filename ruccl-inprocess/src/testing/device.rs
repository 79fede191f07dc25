//! A device that fails when it is told to.

use std::sync::Arc;

use ruccl_core::{CpuDevice, InProcessDevice, Result};

use super::{Event, Injector};

/// A device whose allocations and copies a [`Fault`](super::Fault) can fail; see
/// [`World::with_fallible_devices`](crate::World::with_fallible_devices).
///
/// Calls stage its buffers through the host, so each makes copies: one from the device for every
/// buffer before it meets its peers, and one back for every output afterwards.
#[derive(Clone, Debug)]
pub struct FallibleDevice<D = CpuDevice> {
    inner: D,
    /// The run and the rank that it serves, once it serves one.
    injector: Option<(Arc<Injector>, usize)>,
}

impl<D: InProcessDevice> FallibleDevice<D> {
    pub(crate) fn new(inner: D) -> Self {
        Self { inner, injector: None }
    }

    /// This device, for one rank of one run.
    pub(crate) fn with_injector(&self, injector: &Arc<Injector>, rank: usize) -> Self {
        Self { inner: self.inner.clone(), injector: Some((Arc::clone(injector), rank)) }
    }

    /// The device that holds the memory.
    pub fn inner(&self) -> &D {
        &self.inner
    }

    fn attempt(&self, event: Event) -> Result<()> {
        let due = self
            .injector
            .as_ref()
            .and_then(|(injector, rank)| injector.count(*rank, event).1.next());
        due.map_or(Ok(()), |fault| Err(fault.error()))
    }
}

impl<D: InProcessDevice> InProcessDevice for FallibleDevice<D> {
    type Memory = D::Memory;

    fn allocate(&self, bytes: usize) -> Result<D::Memory> {
        self.attempt(Event::Allocation)?;
        self.inner.allocate(bytes)
    }

    fn copy_to_device(&self, to: &mut D::Memory, offset: usize, from: &[u8]) -> Result<()> {
        self.attempt(Event::Copy)?;
        self.inner.copy_to_device(to, offset, from)
    }

    fn copy_from_device(&self, from: &D::Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        self.attempt(Event::Copy)?;
        self.inner.copy_from_device(from, offset, to)
    }

    fn owns(&self, memory: &D::Memory) -> bool {
        self.inner.owns(memory)
    }

    fn allocation_bytes(&self, memory: &D::Memory) -> Result<usize> {
        self.inner.allocation_bytes(memory)
    }
}
