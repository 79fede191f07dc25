//! The buffer traits, through which calls borrow elements.

#[cfg(feature = "ndarray")]
mod array;
mod device_buffer;
mod device_chunk;
mod device_view;
mod loan;
mod loans;
mod region;

pub use device_buffer::DeviceBuffer;
pub use device_chunk::DeviceChunk;
pub use device_view::{DeviceView, DeviceViewMut};
pub(crate) use loan::Shape;
pub use loan::{Loan, LoanMut, Resident};
pub(crate) use loans::Lender;
pub use loans::Loans;
pub use region::Region;

use crate::{Element, InProcessDevice, Result};

/// A buffer that a call on device `D` can read.
///
/// Host memory is a buffer on every device: slices, arrays, `Vec`, single numbers, and ndarray's
/// arrays with the feature `ndarray`. A [`DeviceBuffer`] is a buffer only on its own device.
///
/// To make your own type a buffer, lend the elements that it holds:
///
/// ```
/// use ruccl_core::{Buffer, InProcessDevice, Loan, Result};
///
/// struct Embedding(Vec<f32>);
///
/// impl<D: InProcessDevice> Buffer<D> for Embedding {
///     type Element = f32;
///
///     fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, f32>> {
///         self.0.lend(device)
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that ruccl can read",
    label = "not a slice, array, `Vec`, `DeviceBuffer` or number",
    note = "for one `Plain` struct, write `std::slice::from_ref(&value)`",
    note = "for text, write `text.as_bytes()`; collect an iterator or another collection into a `Vec`",
    note = "ndarray's arrays need ruccl's feature `ndarray`, and a `DeviceBuffer` a rank on its own type of device"
)]
pub trait Buffer<D: InProcessDevice> {
    /// The type of the elements.
    type Element: Element;

    /// Lends the elements, in logical order, to a call on `device`.
    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, Self::Element>>;
}

/// A buffer that a call on device `D` can read and write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that ruccl can write to",
    label = "not a mutable slice, array, `Vec`, `DeviceBuffer` or number",
    note = "for one `Plain` struct, write `std::slice::from_mut(&mut value)`",
    note = "a shared reference or an `Arc` can only be an input, and text cannot be an output; give a `Vec`, or a `&mut` to one",
    note = "ndarray's arrays need ruccl's feature `ndarray`, and a `DeviceBuffer` a rank on its own type of device"
)]
pub trait BufferMut<D: InProcessDevice>: Buffer<D> {
    /// Lends the elements, in logical order, to a call on `device` that may change them.
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, Self::Element>>;

    /// Whether dropping this value drops the elements. If so, ruccl knows that dropping a request
    /// that holds the value loses the call's result.
    fn owns_elements(&self) -> bool {
        false
    }
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        impl<D: InProcessDevice, T: Element, $($generics)*> Buffer<D> for $buffer {
            type Element = T;

            #[inline]
            fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
                Ok(Loan::host(self))
            }
        }

        impl<D: InProcessDevice, T: Element, $($generics)*> BufferMut<D> for $buffer {
            #[inline]
            fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
                Ok(LoanMut::host(self))
            }

            fn owns_elements(&self) -> bool {
                true
            }
        }
    )*};
}

host_buffers!([] [T], [] Vec<T>, [const N: usize] [T; N]);

/// Makes a number a buffer of one. An impl for every `Element` would overlap those for pointers.
macro_rules! scalar_buffer {
    ($scalar:ty) => {
        impl<D: crate::InProcessDevice> crate::Buffer<D> for $scalar {
            type Element = Self;

            #[inline]
            fn lend<'a>(&'a self, _: &'a D) -> crate::Result<crate::Loan<'a, Self>> {
                Ok(crate::Loan::host(std::slice::from_ref(self)))
            }
        }

        impl<D: crate::InProcessDevice> crate::BufferMut<D> for $scalar {
            #[inline]
            fn lend_mut<'a>(&'a mut self, _: &'a D) -> crate::Result<crate::LoanMut<'a, Self>> {
                Ok(crate::LoanMut::host(std::slice::from_mut(self)))
            }

            fn owns_elements(&self) -> bool {
                true
            }
        }
    };
}
pub(crate) use scalar_buffer;

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<D: InProcessDevice, B: Buffer<D> + ?Sized> Buffer<D> for $pointer {
            type Element = B::Element;

            #[inline]
            fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, B::Element>> {
                B::lend(self, device)
            }
        }
    )*};
}

pointers!(&B, &mut B, Box<B>, std::sync::Arc<B>);

impl<D: InProcessDevice, B: BufferMut<D> + ?Sized> BufferMut<D> for &mut B {
    #[inline]
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, B::Element>> {
        B::lend_mut(self, device)
    }
}

impl<D: InProcessDevice, B: BufferMut<D> + ?Sized> BufferMut<D> for Box<B> {
    #[inline]
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, B::Element>> {
        B::lend_mut(self, device)
    }

    fn owns_elements(&self) -> bool {
        B::owns_elements(self)
    }
}
