//! The plug for devices.

use crate::Result;
use crate::engine::Access;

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
}
