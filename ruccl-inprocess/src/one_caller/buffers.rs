//! Buffers that span a group, or belong to one rank of it.

use std::fmt;
use std::ops::{Deref, DerefMut};

use ruccl_core::{CpuDevice, DeviceBuffer, Element, InProcessDevice};

/// One [`DeviceBuffer`] for each rank. This type dereferences to a slice, so calls accept it in
/// place of a slice of your own buffers.
pub struct DistributedBuffer<T, D: InProcessDevice = CpuDevice>(pub(super) Vec<DeviceBuffer<T, D>>);

impl<T, D: InProcessDevice> Deref for DistributedBuffer<T, D> {
    type Target = [DeviceBuffer<T, D>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, D: InProcessDevice> DerefMut for DistributedBuffer<T, D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T, D: InProcessDevice> IntoIterator for DistributedBuffer<T, D> {
    type Item = DeviceBuffer<T, D>;
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DistributedBuffer<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DistributedBuffer").field(&self.0).finish()
    }
}

/// A buffer that only the root has: the output of a gather or reduce, or the input of a scatter.
///
/// This type dereferences to the buffer, which may be a [`DeviceBuffer`] or one of your own.
///
/// ```
/// use ruccl_inprocess::{CpuDevice, InProcessCollective, RootedBuffer};
///
/// let group = InProcessCollective::new(vec![CpuDevice::default(); 2])?;
/// let (shares, _) = group.scatter(&RootedBuffer::new([1u8, 2, 3, 4], 0))?;
/// let (whole, _) = group.gather(&shares, 1)?;
/// assert_eq!((whole.root(), whole.download()?), (1, vec![1, 2, 3, 4]));
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootedBuffer<B> {
    pub(super) buffer: B,
    pub(super) root: usize,
}

impl<B> RootedBuffer<B> {
    /// Marks `buffer` as belonging to rank `root`.
    pub fn new(buffer: B, root: usize) -> Self {
        Self { buffer, root }
    }

    /// The rank that has the buffer.
    pub fn root(&self) -> usize {
        self.root
    }

    /// Returns the wrapped buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B> Deref for RootedBuffer<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

impl<B> DerefMut for RootedBuffer<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.buffer
    }
}
