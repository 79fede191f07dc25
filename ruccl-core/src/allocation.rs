//! Sizing and allocating host memory, with an error where `vec!` would panic or abort.

use crate::backend::DeclaredType;
use crate::element::checked_bytes;
use crate::{Element, Error, Result};

/// The size of `len` elements in bytes, or an error if no buffer could be that large.
pub(crate) fn bytes_for<T: Element>(len: usize) -> Result<usize> {
    checked_bytes(len, size_of::<T>(), &DeclaredType::of::<T>())
}

/// `len` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let bytes = bytes_for::<T>(len)?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(bytes))
}
