//! Host memory as a device.

use std::fmt;
use std::ops::Range;

use crate::engine::Access;
use crate::{Error, ErrorKind, InProcessDevice, Result};

/// The device for host memory. Collectives use its buffers directly, without staging copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuDevice {}

/// An allocation of a [`CpuDevice`].
pub struct HostMemory {
    // Words, so that the bytes are aligned for every element type.
    words: Box<[u64]>,
    len: usize,
}

impl HostMemory {
    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(offset..end),
            _ => Err(Error::new(
                ErrorKind::OutOfBounds,
                format!(
                    "{len} bytes at offset {offset} do not fit in an allocation of {}",
                    self.len
                ),
            )),
        }
    }
}

impl fmt::Debug for HostMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostMemory({} bytes)", self.len)
    }
}

impl InProcessDevice for CpuDevice {
    type Memory = HostMemory;

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        let words = bytemuck::allocation::try_zeroed_slice_box(bytes.div_ceil(size_of::<u64>()))
            .map_err(|()| Error::out_of_memory(bytes))?;
        let mut memory = HostMemory { words, len: bytes };
        prefer_huge_pages(memory.bytes_mut());
        Ok(memory)
    }

    fn copy_to_device(&self, to: &mut HostMemory, offset: usize, from: &[u8]) -> Result<()> {
        let range = to.range(offset, from.len())?;
        to.bytes_mut()[range].copy_from_slice(from);
        Ok(())
    }

    fn copy_from_device(&self, from: &HostMemory, offset: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&from.bytes()[from.range(offset, to.len())?]);
        Ok(())
    }

    fn access(&self) -> Access<'_, HostMemory> {
        Access::host(HostMemory::bytes, HostMemory::bytes_mut)
    }
}

/// Asks for huge pages. Faulting in fresh small pages costs several times as much as the copy that
/// fills them.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE);
    if let Some(aligned) = bytes.get_mut(skip..).filter(|rest| rest.len() >= HUGE_PAGE) {
        let len = aligned.len() - aligned.len() % HUGE_PAGE;
        // SAFETY: the range is borrowed mutably, and this advice does not change its contents.
        // A kernel without huge pages refuses it, which is harmless.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: &mut [u8]) {}
