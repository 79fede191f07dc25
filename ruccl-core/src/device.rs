//! The trait that devices implement.

use std::time::Duration;

use crate::engine::{Access, Route};
use crate::{Error, ErrorKind, Result};

/// A device that holds a rank's buffers, such as the CPU or a GPU.
///
/// The three required methods are enough for every collective. ruccl then copies buffers to the
/// host and back. To avoid those copies, also implement [`access`](Self::access).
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

    /// Allocates `bytes` bytes. They must be initialised, but need not be zero. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;

    /// Copies `from` into the allocation `to`, at byte `offset`. The range is always within the
    /// allocation.
    fn copy_to_device(&self, to: &mut Self::Memory, offset: usize, from: &[u8]) -> Result<()>;

    /// Fills `to` from the allocation `from`, at byte `offset`. The range is always within the
    /// allocation.
    fn copy_from_device(&self, from: &Self::Memory, offset: usize, to: &mut [u8]) -> Result<()>;

    /// Whether this device can use `memory`, which a device of the same type allocated. If not, a
    /// call that is given the memory fails with [`WrongDevice`](crate::ErrorKind::WrongDevice).
    fn owns(&self, memory: &Self::Memory) -> bool {
        let _ = memory;
        true
    }

    /// Says how ruccl reaches this device's memory: by staging it through the host, directly as
    /// host memory, or through an [`engine`](crate::engine) that runs the transfers. The default is
    /// staging.
    fn access(&self) -> Access<'_, Self::Memory> {
        Access::staged()
    }

    /// Returns the size of `memory` in bytes, so that
    /// [`DeviceBuffer::from_memory`](crate::DeviceBuffer::from_memory) can check a length.
    ///
    /// By default the size comes from [`access`](Self::access). For a staged device, the default
    /// fails with `Unsupported`.
    fn allocation_bytes(&self, memory: &Self::Memory) -> Result<usize> {
        match self.access().0 {
            Route::Staged => Err(unsupported("allocation_bytes")),
            Route::Host(bytes, _) => Ok(bytes(memory).len()),
            Route::Engine(engine) => Ok(engine.lend(memory)?.bytes()),
        }
    }

    /// Queues a pause of `delay` and then a copy of `from` to the start of `to`, and returns
    /// without waiting.
    ///
    /// The conformance suite uses this to imitate a slow kernel, and checks that calls wait for it.
    /// The default fails with `Unsupported`, and the suite then cannot make that check.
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
