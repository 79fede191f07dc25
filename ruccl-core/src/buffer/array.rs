//! ndarray's arrays and views as buffers.
//!
//! Elements are always lent in logical order, since ranks may disagree on memory order. An array
//! in standard layout is lent where it lies; any other is copied, and copied back.

use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

use super::{Buffer, BufferMut, Loan, LoanMut};
use crate::allocation::zeroed_vec;
use crate::{Element, InProcessDevice, Result};

fn in_logical_order<T: Element, I: Dimension>(array: &ArrayRef<T, I>) -> Result<Vec<T>> {
    // A broadcast view can be far larger than its memory, so this allocation may well fail.
    let mut values = zeroed_vec(array.len())?;
    values.iter_mut().zip(array).for_each(|(to, from)| *to = *from);
    Ok(values)
}

impl<D: InProcessDevice, T: Element, I: Dimension> Buffer<D> for ArrayRef<T, I> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        let loan = match self.as_slice() {
            Some(values) => Loan::host(values),
            None => Loan::staged(in_logical_order(self)?),
        };
        Ok(loan.with_shape(self.shape()))
    }
}

impl<D: InProcessDevice, T: Element, I: Dimension> BufferMut<D> for ArrayRef<T, I> {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
        let shape = self.raw_dim();
        let loan = if self.is_standard_layout() {
            LoanMut::host(self.as_slice_mut().expect("standard layout is one slice"))
        } else {
            let values = in_logical_order(self)?;
            let mut view = self.view_mut();
            LoanMut::staged(values, move |values| {
                view.iter_mut().zip(values).for_each(|(to, from)| *to = *from);
                Ok(())
            })
        };
        Ok(loan.with_shape(shape.slice()))
    }
}

impl<D: InProcessDevice, T: Element, S: Data<Elem = T>, I: Dimension> Buffer<D>
    for ArrayBase<S, I>
{
    type Element = T;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        <ArrayRef<T, I>>::lend(self, device)
    }
}

impl<D: InProcessDevice, T: Element, S: DataMut<Elem = T>, I: Dimension> BufferMut<D>
    for ArrayBase<S, I>
{
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        <ArrayRef<T, I>>::lend_mut(self, device)
    }

    /// Tells an owned array from a view by the size of its storage, which is zero only for a view.
    fn owns_elements(&self) -> bool {
        size_of::<S>() > 0
    }
}
