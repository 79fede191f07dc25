//! The operands of the kernel.

/// The operands of one run of a [`Kernel`](super::Kernel).
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a> {
    /// The addresses to read, in the order of the reduction.
    pub sources: &'a [*const u8],
    /// The addresses to write.
    pub destinations: &'a [*mut u8],
    /// The length of each source and destination, in bytes.
    pub bytes: usize,
    /// The divisor of a mean.
    pub divisor: usize,
}

/// The weights for one step of a float mean, which keep a plan's partial sums from overflowing.
///
/// The step multiplies each source by its weight, adds the products, and divides by `divisor` in
/// place of the usual divisor. So a partial sum is stored divided by a power of two, and that power
/// is its weight in the next step. An executor must therefore apply all of a plan's weightings, or
/// none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weighting {
    /// A power of two below 2^32 for each source.
    pub weights: Vec<usize>,
    /// The divisor of the weighted sum.
    pub divisor: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Mode<'a> {
    /// Whether to write past the caches, where the processor can.
    pub(super) streams: bool,
    /// Whether each destination gets the fold of the sources up to its own.
    pub(super) scans: bool,
    /// One for each source of a weighted mean, and otherwise none.
    pub(super) weights: &'a [usize],
}

pub(super) type Fold = unsafe fn(&Operands<'_>, Mode<'_>);
