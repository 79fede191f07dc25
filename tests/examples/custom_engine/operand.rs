//! Finding the memory that a transfer names.

use ruccl_inprocess::engine::{Area, Job, Place};
use ruccl_inprocess::{ElementType, Error, ErrorKind, Result};

use super::driver::Block;

/// Where a transfer reads or writes.
pub(crate) enum Operand {
    /// An allocation, and an offset in bytes.
    Device(Block, usize),
    Host(*mut u8),
}

// SAFETY: host memory that is lent to a job may be used from any thread.
unsafe impl Send for Operand {}

impl Operand {
    /// `scratch` has an allocation for each member.
    ///
    /// # Safety
    ///
    /// `job` is being launched.
    pub(crate) unsafe fn locate(job: &Job, scratch: &[Block], place: &Place) -> Result<Self> {
        let (member, offset) = (&job.members[place.member], place.offset * job.element.size());
        let region = match place.area {
            Area::Input => member.input,
            Area::Output => member.output,
            Area::Scratch => return Ok(Self::Device(scratch[place.member].clone(), offset)),
        };
        if !region.on_device() {
            return Ok(Self::Host(region.address().wrapping_add(offset)));
        }
        // SAFETY: the regions of a job are lent while it is launched.
        let (block, start) = unsafe { region.handle::<Block>() }.ok_or_else(foreign)?;
        Ok(Self::Device(block.clone(), start + offset))
    }

    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self, Self::Host(_))
    }

    /// # Safety
    ///
    /// On the host, that many bytes are still lent.
    pub(crate) unsafe fn read(&self, bytes: usize) -> Vec<u8> {
        match *self {
            Self::Device(ref block, offset) => block.read(offset, bytes),
            // SAFETY: the bytes are lent, and hold elements.
            Self::Host(start) => unsafe { std::slice::from_raw_parts(start, bytes) }.to_vec(),
        }
    }

    /// # Safety
    ///
    /// On the host, as many bytes as `from` has are still lent, for writing.
    pub(crate) unsafe fn write(&self, element: ElementType, from: &[u8]) {
        match *self {
            Self::Device(ref block, offset) => block.write(offset, from),
            Self::Host(start) => {
                // SAFETY: the bytes are lent for writing, and the queue runs one transfer at a time.
                let to = unsafe { std::slice::from_raw_parts_mut(start, from.len()) };
                // A device may hold any byte, and only 0 and 1 are a `bool`.
                let most = if element == ElementType::Bool { 1 } else { u8::MAX };
                to.iter_mut().zip(from).for_each(|(to, &byte)| *to = byte.min(most));
            }
        }
    }
}

pub(crate) fn foreign() -> Error {
    Error::new(ErrorKind::WrongDevice, "one call cannot mix accelerators with other devices")
}
