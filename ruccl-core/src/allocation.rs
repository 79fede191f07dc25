//! Allocating host memory, with an error where `vec!` would panic or abort.

use crate::{Element, Error, Result};

pub(crate) fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let bytes = T::TYPE.bytes(len)?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::out_of_memory(bytes))
}
