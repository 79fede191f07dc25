//! A tensor's type and shape, in no framework's terms.

use ruccl_core::{ElementType, Error, ErrorKind, Result};

/// What ranks compare of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    /// The framework's name for the type of its elements.
    pub dtype: &'static str,
    /// That type, unless it cannot travel.
    pub element: Option<ElementType>,
    /// Its dimensions.
    pub dims: Vec<usize>,
}

impl TensorType {
    /// The type of its elements, or the reason to refuse it.
    pub fn element(&self) -> Result<ElementType> {
        self.element.ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("{} tensors cannot travel", self.dtype))
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.dims.iter().product::<usize>() * self.element.map_or(0, ElementType::size)
    }
}

/// Frameworks abort the process if they cannot allocate, so this refuses what no machine could hold.
pub(crate) fn check_size(element: ElementType, dims: &[usize]) -> Result<()> {
    const LIMIT: u128 = 1 << 44;
    let size = element.size() as u128;
    if dims.iter().fold(size, |bytes, &dim| bytes.saturating_mul(dim.max(1) as u128)) <= LIMIT {
        return Ok(());
    }
    Err(Error::new(ErrorKind::TooLarge, format!("an output of shape {dims:?} passes 16 TiB")))
}
