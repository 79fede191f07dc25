//! Allocations.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, DevicePtr};
use ruccl_core::{Error, ErrorKind, Result};

use crate::driver::{StreamExt, in_context};

/// An allocation of a [`CudaDevice`](crate::CudaDevice).
pub struct CudaMemory {
    // Never empty, since not every GPU can allocate nothing, and never on a per-thread stream, so
    // that every thread agrees on the order of its uses.
    pub(crate) slice: ManuallyDrop<CudaSlice<u8>>,
    bytes: usize,
}

impl CudaMemory {
    /// A view of the allocation's bytes, to pass to your own kernels.
    pub fn view(&self) -> CudaView<'_, u8> {
        self.slice.slice(..self.bytes)
    }

    /// Allocates in the order of `stream`. The contents are undefined.
    pub(crate) fn uninitialised(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        in_context(stream.context(), format_args!("allocate {bytes} bytes"), || {
            // SAFETY: every bit pattern is a valid `u8`.
            let slice = unsafe { stream.alloc(bytes.max(1)) }?;
            Ok(Self { slice: ManuallyDrop::new(slice), bytes })
        })
    }

    pub(crate) fn zeroed(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        stream.check_not_capturing()?;
        let mut memory = Self::uninitialised(stream, bytes)?;
        in_context(stream.context(), "clear memory", || stream.memset_zeros(&mut *memory.slice))?;
        Ok(memory)
    }

    /// The stream that orders every use of the memory.
    pub(crate) fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }

    /// The address. Other streams that use it must be joined to its own before it is dropped.
    pub(crate) fn address(&self) -> Result<u64> {
        let stream = self.stream();
        in_context(stream.context(), "use memory", || Ok(self.slice.device_ptr(stream).0))
    }

    /// Copies from the host, and waits, since `from` could be pinned.
    pub(crate) fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        let Some(range) = self.range(offset, from.len())? else { return Ok(()) };
        let stream = self.stream().clone();
        stream.check_not_capturing()?;
        let copy = || stream.memcpy_htod(from, &mut self.slice.slice_mut(range));
        in_context(stream.context(), format_args!("upload {} bytes", from.len()), copy)?;
        stream.wait_until_idle()
    }

    /// Copies to the host, and waits.
    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let Some(range) = self.range(offset, to.len())? else { return Ok(()) };
        let (stream, bytes) = (self.stream(), to.len());
        stream.check_not_capturing()?;
        let copy = || stream.memcpy_dtoh(&self.slice.slice(range), to);
        in_context(stream.context(), format_args!("download {bytes} bytes"), copy)?;
        stream.wait_until_idle()
    }

    /// The `len` bytes at `offset`, unless there are none.
    fn range(&self, offset: usize, len: usize) -> Result<Option<Range<usize>>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.bytes => Ok((len > 0).then_some(offset..end)),
            _ => Err(Error::new(
                ErrorKind::OutOfBounds,
                format!("{len} bytes at offset {offset} lie outside {self:?}"),
            )),
        }
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // cudarc frees in the current context, whichever that is. If this one cannot be made
        // current, leaking is all that is safe.
        let context = self.slice.context().clone();
        let _ = in_context(&context, "free memory", || {
            // SAFETY: this is the destructor, so the slice is not used again.
            unsafe { ManuallyDrop::drop(&mut self.slice) };
            Ok(())
        });
    }
}

impl fmt::Debug for CudaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaMemory({} bytes on GPU {})", self.bytes, self.slice.ordinal())
    }
}
