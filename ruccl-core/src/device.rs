//! The plug for devices.

use std::time::Duration;

use crate::engine::{Access, Route};
use crate::{Error, ErrorKind, Result};

/// A place where a rank's buffers live.
///
/// With the three required methods alone every collective works, staged through the host.
///
/// ```
/// use ruccl_core::{DeviceBuffer, InProcessDevice, Result};
///
/// #[derive(Clone)]
/// struct Notebook;
///
/// impl InProcessDevice for Notebook {
///     type Memory = Vec<u8>;
///
///     fn allocate(&self, bytes: usize) -> Result<Vec<u8>> {
///         Ok(vec![0; bytes])
///     }
///
///     fn copy_to_device(&self, to: &mut Vec<u8>, offset: usize, from: &[u8]) -> Result<()> {
///         to[offset..][..from.len()].copy_from_slice(from);
///         Ok(())
///     }
///
///     fn copy_from_device(&self, from: &Vec<u8>, offset: usize, to: &mut [u8]) -> Result<()> {
///         to.copy_from_slice(&from[offset..][..to.len()]);
///         Ok(())
///     }
/// }
///
/// assert_eq!(DeviceBuffer::upload(&Notebook, &[1u32, 2])?.download()?, [1, 2]);
/// # Ok::<(), ruccl_core::Error>(())
/// ```
pub trait InProcessDevice: Clone + Send + Sync + 'static {
    /// One allocation on the device.
    type Memory: Send + Sync + 'static;

    /// Allocates `bytes` bytes, which may be none, and which should be zero.
    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;

    /// Copies `from` into `to`, starting `offset` bytes in. ruccl stays within the allocation.
    fn copy_to_device(&self, to: &mut Self::Memory, offset: usize, from: &[u8]) -> Result<()>;

    /// Fills `to` from `from`, starting `offset` bytes in. ruccl stays within the allocation.
    fn copy_from_device(&self, from: &Self::Memory, offset: usize, to: &mut [u8]) -> Result<()>;

    /// Whether this device can use `memory`, which a device of the same type allocated. A call
    /// that is given memory that its device does not own fails with
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice).
    fn owns(&self, memory: &Self::Memory) -> bool {
        let _ = memory;
        true
    }

    /// The hook through which a device takes over the running of transfers; see
    /// [`engine`](crate::engine).
    fn access(&self) -> Access<'_, Self::Memory> {
        Access::staged()
    }

    /// The size of `memory` in bytes, which
    /// [`DeviceBuffer::from_memory`](crate::DeviceBuffer::from_memory) checks a length against. By
    /// default it is what [`access`](Self::access) shows, and `Unsupported` for a staged device.
    fn allocation_bytes(&self, memory: &Self::Memory) -> Result<usize> {
        match self.access().0 {
            Route::Staged => Err(unsupported("allocation_bytes")),
            Route::Host(bytes, _) => Ok(bytes(memory).len()),
            Route::Engine(engine) => Ok(engine.lend(memory)?.bytes()),
        }
    }

    /// For the conformance suite: queues a pause of `delay` and then a copy of `from` to the start of
    /// `to`, and returns without waiting for either. It stands for a slow kernel of the program's.
    ///
    /// By default it is `Unsupported`, and the suite cannot check that calls wait for such work.
    fn queue_delayed_copy(
        &self,
        to: &mut Self::Memory,
        from: &[u8],
        delay: Duration,
    ) -> Result<()> {
        let _ = (to, from, delay);
        Err(unsupported("queue_delayed_copy"))
    }
}

fn unsupported(method: &str) -> Error {
    let problem = format!("the device does not implement `InProcessDevice::{method}`");
    Error::new(ErrorKind::Unsupported, problem)
}
