//! Typed memory on any device.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::checked;

use super::loan::wrong_device;
use super::{Buffer, BufferMut, Loan, LoanMut};
use crate::backend::DeclaredType;
use crate::element::{bytes_for, zeroed_vec};
use crate::engine::Route;
use crate::{CpuDevice, Element, ElementType, Error, ErrorKind, InProcessDevice, Result};

/// Elements that live on a device.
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
            memory: device.allocate(bytes_for::<T>(len)?)?,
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

    /// Replaces the elements with `values`, which must be as many.
    pub fn overwrite(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            let problem = format!("{} values cannot replace {} elements", values.len(), self.len);
            return Err(Error::new(ErrorKind::InvalidLength, problem));
        }
        self.device.copy_to_device(&mut self.memory, 0, bytemuck::cast_slice(values))
    }

    /// Copies the elements to the host.
    pub fn download(&self) -> Result<Vec<T>> {
        let mut values = zeroed_vec::<T>(self.len)?;
        if T::TYPE == ElementType::Bool {
            // A device may return any byte, and only 0 and 1 are a `bool`.
            let mut bytes = zeroed_vec::<u8>(self.len)?;
            self.device.copy_from_device(&self.memory, 0, &mut bytes)?;
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            values.copy_from_slice(checked::cast_slice(&bytes));
        } else {
            // SAFETY: the bytes are those of `values`, and only `bool` has invalid bit patterns.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(&*values))
            };
            self.device.copy_from_device(&self.memory, 0, bytes)?;
        }
        Ok(values)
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

    /// The device's own allocation, for its own kernels.
    pub fn memory(&self) -> &D::Memory {
        &self.memory
    }

    /// How a call on `device` reaches the elements.
    fn route<'a>(&self, device: &'a D) -> Result<Route<'a, D::Memory>> {
        device.owns(&self.memory).then_some(()).ok_or_else(wrong_device)?;
        // Devices align memory only for the basic types.
        Ok(if align_of::<T>() > align_of::<u64>() { Route::Staged } else { device.access().0 })
    }
}

fn invalid_elements(error: checked::CheckedCastError) -> Error {
    Error::device(format!("its memory does not hold valid elements ({error})"))
}

impl<T: Element, D: InProcessDevice> Buffer<D> for DeviceBuffer<T, D> {
    type Element = T;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        let loan = match self.route(device)? {
            Route::Staged => Loan::staged(self.download()?),
            Route::Host(bytes, _) => {
                Loan::host(checked::try_cast_slice(bytes(&self.memory)).map_err(invalid_elements)?)
            }
            Route::Engine(engine) => Loan::resident(engine.lend(&self.memory)?),
        };
        Ok(loan.truncate(self.len))
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for DeviceBuffer<T, D> {
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        let len = self.len;
        let loan = match self.route(device)? {
            Route::Staged => LoanMut::staged(self.download()?, |values| self.overwrite(values)),
            Route::Host(_, bytes) => LoanMut::host(
                checked::try_cast_slice_mut(bytes(&mut self.memory)).map_err(invalid_elements)?,
            ),
            Route::Engine(engine) => LoanMut::resident(engine.lend_mut(&mut self.memory)?)?,
        };
        Ok(loan.truncate(len))
    }

    fn owns_elements(&self) -> bool {
        true
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DeviceBuffer<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} x {})", self.len, DeclaredType::of::<T>())
    }
}
