//! Keeping the partial sums of a mean within the range of its inputs.

use ruccl_core::kernel::Weighting;

/// The power of two that divides a partial sum of a mean while it is stored. It is 1 for inputs and
/// results.
///
/// Dividing by a power of two is exact except for subnormal numbers. So scaling changes the bits of
/// a mean only if subnormal numbers occur or the plain sum overflows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scale {
    exponent: u8,
}

impl Scale {
    /// The least scale that makes a sum of `terms` inputs no larger than the largest of them.
    pub(super) fn of_sum(terms: u32) -> Self {
        Self { exponent: terms.min(1 << 31).next_power_of_two().ilog2() as u8 }
    }

    /// The power of two.
    #[inline]
    pub fn factor(self) -> usize {
        1 << self.exponent
    }
}

/// The weighting of a fold with these scales and this usual divisor, unless it would change nothing.
pub(crate) fn weighting(
    sources: impl ExactSizeIterator<Item = Scale> + Clone,
    result: Scale,
    divisor: usize,
) -> Option<Weighting> {
    let is_copy = sources.len() == 1;
    let is_scaled = sources.clone().chain([result]).any(|scale| scale != Scale::default());
    (is_scaled && !is_copy).then(|| Weighting {
        weights: sources.map(Scale::factor).collect(),
        divisor: divisor * result.factor(),
    })
}
