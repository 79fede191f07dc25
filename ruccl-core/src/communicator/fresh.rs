//! A buffer that a method allocates for itself.

use crate::{Buffer, BufferMut, Element, InProcessDevice, Loan, LoanMut, Result};

/// A newly allocated buffer, or the error from allocating it. After an error the call still meets
/// its peers, so that it fails on every rank.
pub(super) struct Fresh<T>(pub(super) Result<Vec<T>>);

impl<D: InProcessDevice, T: Element> Buffer<D> for Fresh<T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        Ok(Loan::host(self.0.as_ref().map_err(Clone::clone)?))
    }
}

impl<D: InProcessDevice, T: Element> BufferMut<D> for Fresh<T> {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut::host(self.0.as_mut().map_err(|error| error.clone())?))
    }
}
