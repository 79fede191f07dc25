//! What one run of a fold is given.

/// The operands of one run of a [`Kernel`](super::Kernel).
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a> {
    /// Where it reads, in the order of the fold.
    pub sources: &'a [*const u8],
    /// Where it writes.
    pub destinations: &'a [*mut u8],
    /// The length of each, in bytes.
    pub bytes: usize,
    /// What a mean divides by.
    pub divisor: usize,
}

/// How one fold of a float mean keeps the partial sums of a plan from overflowing.
///
/// The fold multiplies each source by its weight, adds the products, and divides by this divisor in place
/// of its usual one. A partial sum is then stored divided by a power of two, which is its weight when it is
/// next read. So whatever runs a plan must apply all of its weightings, or none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weighting {
    /// A power of two below 2^32 for each source.
    pub weights: Vec<usize>,
    /// What the sum is divided by.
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
