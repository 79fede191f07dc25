//! Ranges of a [`DeviceBuffer`](super::DeviceBuffer), and how each kind of device lends them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::checked;

use super::loan::wrong_device;
use super::{Buffer, BufferMut, Loan, LoanMut};
use crate::allocation::zeroed_vec;
use crate::engine::Route;
use crate::{CpuDevice, Element, ElementType, Error, ErrorKind, InProcessDevice, Result};

/// A range of a buffer's elements, from [`DeviceBuffer::slice`](crate::DeviceBuffer::slice).
pub struct DeviceView<'a, T, D: InProcessDevice = CpuDevice> {
    device: &'a D,
    memory: &'a D::Memory,
    range: Range<usize>,
    element: PhantomData<T>,
}

/// A range of a buffer's elements that calls may write, from
/// [`DeviceBuffer::slice_mut`](crate::DeviceBuffer::slice_mut).
pub struct DeviceViewMut<'a, T, D: InProcessDevice = CpuDevice> {
    device: &'a D,
    memory: &'a mut D::Memory,
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<'a, T: Element, D: InProcessDevice> DeviceView<'a, T, D> {
    /// `range` lies within `memory`, which is `device`'s.
    pub(super) fn new(device: &'a D, memory: &'a D::Memory, range: Range<usize>) -> Self {
        Self { device, memory, range, element: PhantomData }
    }

    /// Returns a view of the elements in `range` of an allocation that `device` made.
    ///
    /// Fails if `memory` is too small, if it belongs to another device, or if the device cannot
    /// report [its size](InProcessDevice::allocation_bytes).
    pub fn of_memory(device: &'a D, memory: &'a D::Memory, range: Range<usize>) -> Result<Self> {
        check_fits::<T, D>(device, memory, &range).map(|()| Self::new(device, memory, range))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Copies the elements to the host.
    pub fn download(&self) -> Result<Vec<T>> {
        let (mut values, offset) = (zeroed_vec::<T>(self.len())?, self.bytes().start);
        if T::TYPE == ElementType::Bool {
            // A device may return any byte, and only 0 and 1 are a `bool`.
            let mut bytes = zeroed_vec::<u8>(self.len())?;
            self.device.copy_from_device(self.memory, offset, &mut bytes)?;
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            values.copy_from_slice(checked::cast_slice(&bytes));
        } else {
            // SAFETY: the bytes are those of `values`, and only `bool` has invalid bit patterns.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(&*values))
            };
            self.device.copy_from_device(self.memory, offset, bytes)?;
        }
        Ok(values)
    }

    fn bytes(&self) -> Range<usize> {
        self.range.start * size_of::<T>()..self.range.end * size_of::<T>()
    }

    /// How a call on `device` reaches the elements.
    #[inline]
    pub(super) fn route<'d>(&self, device: &'d D) -> Result<Route<'d, D::Memory>> {
        device.owns(self.memory).then_some(()).ok_or_else(wrong_device)?;
        Ok(match device.access().0 {
            // Devices align memory only for the basic types.
            _ if align_of::<T>() > align_of::<u64>() => Route::Staged,
            Route::Host(all, _) if !all(self.memory).as_ptr().cast::<T>().is_aligned() => {
                Route::Staged
            }
            route => route,
        })
    }

    /// Like [`Buffer::lend`], but consumes the view. Use it to implement `lend` through a temporary
    /// view.
    #[inline]
    pub fn into_loan(self, device: &'a D) -> Result<Loan<'a, T>> {
        Ok(match self.route(device)? {
            Route::Staged => Loan::staged(self.download()?),
            Route::Host(all, _) => {
                let bytes = all(self.memory).get(self.bytes()).ok_or_else(too_short)?;
                Loan::host(checked::try_cast_slice(bytes).map_err(invalid_elements)?)
            }
            Route::Engine(engine) => {
                Loan::resident(engine.lend(self.memory)?.slice(self.bytes()).ok_or_else(too_short)?)
            }
        })
    }
}

impl<'a, T: Element, D: InProcessDevice> DeviceViewMut<'a, T, D> {
    /// `range` lies within `memory`, which is `device`'s.
    pub(super) fn new(device: &'a D, memory: &'a mut D::Memory, range: Range<usize>) -> Self {
        Self { device, memory, range, element: PhantomData }
    }

    /// Like [`DeviceView::of_memory`], for elements that calls may write.
    pub fn of_memory(
        device: &'a D,
        memory: &'a mut D::Memory,
        range: Range<usize>,
    ) -> Result<Self> {
        check_fits::<T, D>(device, memory, &range).map(|()| Self::new(device, memory, range))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Copies the elements to the host.
    pub fn download(&self) -> Result<Vec<T>> {
        self.as_view().download()
    }

    /// Replaces the elements with `values`, which must have the same length.
    pub fn overwrite(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            let problem = format!("{} values cannot replace {} elements", values.len(), self.len());
            return Err(Error::new(ErrorKind::InvalidLength, problem));
        }
        let offset = self.as_view().bytes().start;
        self.device.copy_to_device(self.memory, offset, bytemuck::cast_slice(values))
    }

    fn as_view(&self) -> DeviceView<'_, T, D> {
        DeviceView::new(self.device, self.memory, self.range.clone())
    }

    /// Like [`BufferMut::lend_mut`], but consumes the view. Use it to implement `lend_mut` through
    /// a temporary view.
    #[inline]
    pub fn into_loan(mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        let bytes = self.as_view().bytes();
        match self.as_view().route(device)? {
            Route::Staged => {
                Ok(LoanMut::staged(self.download()?, move |values| self.overwrite(values)))
            }
            Route::Host(_, all) => {
                let bytes = all(self.memory).get_mut(bytes).ok_or_else(too_short)?;
                Ok(LoanMut::host(checked::try_cast_slice_mut(bytes).map_err(invalid_elements)?))
            }
            Route::Engine(engine) => {
                LoanMut::resident(engine.lend_mut(self.memory)?.slice(bytes).ok_or_else(too_short)?)
            }
        }
    }
}

/// Checks that `memory` is `device`'s, and has the elements in `range`.
pub(super) fn check_fits<T: Element, D: InProcessDevice>(
    device: &D,
    memory: &D::Memory,
    range: &Range<usize>,
) -> Result<()> {
    device.owns(memory).then_some(()).ok_or_else(wrong_device)?;
    if range.start > range.end {
        return Err(Error::new(ErrorKind::OutOfBounds, format!("{range:?} ends before it starts")));
    }
    let (bytes, len) = (device.allocation_bytes(memory)?, range.end);
    if T::TYPE.bytes(len)? <= bytes {
        return Ok(());
    }
    let problem = format!("{len} x {} do not fit in an allocation of {bytes} bytes", T::TYPE);
    Err(Error::new(ErrorKind::InvalidLength, problem))
}

pub(super) fn invalid_elements(error: checked::CheckedCastError) -> Error {
    Error::device(format!("its memory does not hold valid elements ({error})"))
}

pub(super) fn too_short() -> Error {
    Error::device("it lent fewer bytes than it had allocated")
}

impl<T: Element, D: InProcessDevice> Buffer<D> for DeviceView<'_, T, D> {
    type Element = T;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        DeviceView::new(self.device, self.memory, self.range.clone()).into_loan(device)
    }
}

impl<T: Element, D: InProcessDevice> Buffer<D> for DeviceViewMut<'_, T, D> {
    type Element = T;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        self.as_view().into_loan(device)
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for DeviceViewMut<'_, T, D> {
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        DeviceViewMut::new(self.device, self.memory, self.range.clone()).into_loan(device)
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DeviceView<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceView({:?} x {})", self.range, T::TYPE)
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DeviceViewMut<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceViewMut({:?} x {})", self.range, T::TYPE)
    }
}
