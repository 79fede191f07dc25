//! Typed memory on any device.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::time::Duration;

use super::device_view::check_fits;
use super::{Buffer, BufferMut, DeviceChunk, DeviceView, DeviceViewMut, Loan, LoanMut};
use crate::{CpuDevice, Element, Error, ErrorKind, Failed, InProcessDevice, Result};

/// A buffer of elements in a device's memory.
///
/// ```
/// use ruccl_core::{CpuDevice, DeviceBuffer};
///
/// let mut buffer = DeviceBuffer::upload(&CpuDevice::default(), &[0.0f32; 2])?;
/// buffer.overwrite(&[1.5, 2.5])?;
/// assert!(buffer.overwrite(&[9.0]).is_err());
/// assert_eq!(buffer.download()?, [1.5, 2.5]);
/// # Ok::<(), ruccl_core::Error>(())
/// ```
pub struct DeviceBuffer<T, D: InProcessDevice = CpuDevice> {
    // Dropped before the device that allocated it.
    memory: D::Memory,
    device: D,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element, D: InProcessDevice> DeviceBuffer<T, D> {
    /// Allocates `len` elements on `device`. They are zero on ruccl's own devices.
    pub fn allocate(device: &D, len: usize) -> Result<Self> {
        Ok(Self {
            memory: device.allocate(T::TYPE.bytes(len)?)?,
            device: device.clone(),
            len,
            element: PhantomData,
        })
    }

    /// Copies `values` to `device`.
    pub fn upload(device: &D, values: &[T]) -> Result<Self> {
        let mut buffer = Self::allocate(device, values.len())?;
        buffer.overwrite(values)?;
        Ok(buffer)
    }

    /// Wraps an allocation that `device` made as a buffer of its first `len` elements, without
    /// copying.
    ///
    /// Fails if `memory` is too small, if it belongs to another device, or if the device cannot
    /// report [its size](InProcessDevice::allocation_bytes). The error gives `memory` back.
    ///
    /// ```
    /// use ruccl_core::{CpuDevice, DeviceBuffer};
    ///
    /// let device = CpuDevice::default();
    /// let memory = DeviceBuffer::upload(&device, &[1.0f32, 2.0])?.into_memory();
    /// let bits = DeviceBuffer::<u32>::from_memory(&device, memory, 1)?;
    /// assert_eq!(bits.download()?, [1.0f32.to_bits()]);
    /// # Ok::<(), ruccl_core::Error>(())
    /// ```
    pub fn from_memory(
        device: &D,
        memory: D::Memory,
        len: usize,
    ) -> Result<Self, Failed<D::Memory>> {
        match check_fits::<T, D>(device, &memory, &(0..len)) {
            Ok(()) => Ok(Self { memory, device: device.clone(), len, element: PhantomData }),
            Err(error) => Err(Failed { error, buffers: memory }),
        }
    }

    /// Returns the underlying allocation, with the elements in it.
    pub fn into_memory(self) -> D::Memory {
        self.memory
    }

    /// Returns a view of the elements in `range`, for use as an input.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T, D>> {
        Ok(self.view(self.resolve(range)?))
    }

    /// Returns a view of the elements in `range`, for use as an input or an output. Calls leave the
    /// other elements alone.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T, D>> {
        Ok(self.view_mut(self.resolve(range)?))
    }

    /// Splits the buffer into chunks of `len` elements, of which the last may be shorter.
    ///
    /// The rank that has the buffer's [device](Self::device) can use the chunks in several calls at
    /// once.
    ///
    /// ```
    /// use ruccl_core::{Communicator, DeviceBuffer, ReduceOp, Result};
    ///
    /// fn average<C: Communicator>(comm: &C, flat: &mut DeviceBuffer<f32, C::Device>) -> Result<()> {
    ///     comm.scope(|scope| {
    ///         for bucket in flat.chunks_mut(1 << 20)? {
    ///             scope.all_reduce(bucket, ReduceOp::Mean);
    ///         }
    ///         Ok(())
    ///     })
    /// }
    /// ```
    pub fn chunks_mut(
        &mut self,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = DeviceChunk<'_, T, D>> + DoubleEndedIterator> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidLength, "a chunk needs at least one element"));
        }
        Ok(DeviceChunk::cut((&self.device, &mut self.memory), self.len, len))
    }

    /// Replaces the elements with `values`, which must have the same length.
    pub fn overwrite(&mut self, values: &[T]) -> Result<()> {
        self.view_mut(0..self.len).overwrite(values)
    }

    /// Copies the elements to the host.
    pub fn download(&self) -> Result<Vec<T>> {
        self.view(0..self.len).download()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The underlying allocation, for use in your own kernels.
    pub fn memory(&self) -> &D::Memory {
        &self.memory
    }

    /// Queues an overwrite that happens after `delay`. This is for the conformance suite, which
    /// cannot assume that a device supports `from_memory`.
    #[doc(hidden)]
    pub fn overwrite_later(&mut self, values: &[T], delay: Duration) -> Result<()> {
        assert_eq!(values.len(), self.len);
        self.device.queue_delayed_copy(&mut self.memory, bytemuck::cast_slice(values), delay)
    }

    fn view(&self, range: Range<usize>) -> DeviceView<'_, T, D> {
        DeviceView::new(&self.device, &self.memory, range)
    }

    fn view_mut(&mut self, range: Range<usize>) -> DeviceViewMut<'_, T, D> {
        DeviceViewMut::new(&self.device, &mut self.memory, range)
    }

    fn resolve(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start <= end && end <= self.len as u128 {
            return Ok(start as usize..end as usize);
        }
        let problem = format!("{start}..{end} is not a range of a buffer of {} elements", self.len);
        Err(Error::new(ErrorKind::OutOfBounds, problem))
    }
}

impl<T: Element, D: InProcessDevice> Buffer<D> for DeviceBuffer<T, D> {
    type Element = T;

    #[inline]
    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        self.view(0..self.len).into_loan(device)
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for DeviceBuffer<T, D> {
    #[inline]
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        self.view_mut(0..self.len).into_loan(device)
    }

    fn owns_elements(&self) -> bool {
        true
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DeviceBuffer<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} x {})", self.len, T::TYPE)
    }
}
