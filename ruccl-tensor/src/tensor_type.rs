//! A tensor's type and shape, in no framework's terms.

use std::fmt;

use ruccl_core::{ElementType, Error, ErrorKind, Result};

/// What ranks compare of a tensor. It prints as in `[2, 3] x f32`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    /// The type of its elements, or the framework's name for a type that cannot travel.
    pub element: Result<ElementType, &'static str>,
    /// Its dimensions.
    pub dims: Vec<usize>,
}

impl TensorType {
    /// The type of its elements, or the reason to refuse it.
    pub fn element(&self) -> Result<ElementType> {
        self.element.map_err(|name| {
            Error::new(ErrorKind::Unsupported, format!("{name} tensors cannot travel"))
        })
    }

    pub(crate) fn element_name(&self) -> String {
        self.element.map_or_else(str::to_owned, |element| element.to_string())
    }

    pub(crate) fn len(&self) -> usize {
        self.dims.iter().product()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.element.map_or(0, ElementType::size)
    }

    /// The code of its element type, and then its dimensions.
    pub(crate) fn to_words(&self) -> Vec<u64> {
        let code = self.element.ok().and_then(ElementType::code).map_or(u64::MAX, u64::from);
        std::iter::once(code).chain(self.dims.iter().map(|&dim| dim as u64)).collect()
    }

    /// The reverse of [`to_words`](Self::to_words).
    pub(crate) fn from_words(words: &[u64]) -> Option<Self> {
        let (&code, dims) = words.split_first()?;
        let element = ElementType::from_code(code.try_into().ok()?)?;
        let dims = dims.iter().map(|&dim| dim.try_into().ok()).collect::<Option<_>>()?;
        Some(Self { element: Ok(element), dims })
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} x {}", self.dims, self.element_name())
    }
}

/// Frameworks abort the process if they cannot allocate, so this refuses what no machine could hold.
pub(crate) fn check_size(element: ElementType, dims: &[usize]) -> Result<()> {
    const LIMIT: u128 = 1 << 44;
    let size = element.size() as u128;
    if dims.iter().fold(size, |bytes, &dim| bytes.saturating_mul(dim.max(1) as u128)) <= LIMIT {
        return Ok(());
    }
    Err(Error::new(ErrorKind::TooLarge, format!("a tensor of shape {dims:?} passes 16 TiB")))
}
