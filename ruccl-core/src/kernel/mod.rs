//! For executors: the loop that folds and copies host memory.
//!
//! It makes one pass over its operands. The same code is compiled twice on x86-64, portably and
//! for AVX2 with F16C, and the two give the same bits.
//!
//! Every instance of the loop is compiled in this crate, so optimising it alone is enough for a fast
//! debug build. Without that, the loops over a block call no function, not even an iterator's.

/// A `for` loop over `0..$len`, which is many times faster than that when it is not optimised.
macro_rules! for_index {
    ($index:ident < $len:expr => $body:expr) => {{
        let mut $index = 0;
        while $index < $len {
            $body;
            $index += 1;
        }
    }};
}

/// Runs `$body` for each index of the `N` totals, and of a block beside them. Floats go eight at a time,
/// since fixed indices need no check even where nothing is optimised.
macro_rules! for_total {
    ($totals:ident $(, $block:ident)?; $i:ident => $body:expr) => {
        if const { N == 32 || N == 64 } {
            let $totals = $totals.as_chunks_mut::<8>().0;
            $(let $block = $block.as_chunks::<8>().0;)?
            for_index!(eight < N / 8 => {
                let $totals = &mut $totals[eight];
                $(let $block = &$block[eight];)?
                for_total!(@at 0 1 2 3 4 5 6 7, $i => $body);
            });
        } else {
            for_index!($i < N => $body);
        }
    };
    (@at $($index:literal)*, $i:ident => $body:expr) => {$({
        #[allow(non_upper_case_globals)]
        const $i: usize = $index;
        $body;
    })*};
}

mod block;
mod fold;
mod formats;
mod fp8;
mod mean;
mod operands;
mod operators;
mod store;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use fp8::Fp8;
use operands::{Fold, Mode};
pub use operands::{Operands, Weighting};

use crate::{ElementType, ReduceOp};

/// Folds elements of one type with one operator.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    fold: Fold,
    copy: Fold,
    /// The longest copy that is left to the C library.
    library_bytes: usize,
    streams: bool,
}

/// From about here the C library may copy with a string instruction. That need not read the lines that it
/// overwrites, and so is up to twice as fast as a loop, but it stalls on some processors and cannot stream.
const SHORT_COPY: usize = 2048;

impl Kernel {
    /// The fastest kernel that this processor runs. For an operator that the type lacks (see
    /// [`ReduceOp::check`]) it can copy, and what it folds is valid but meaningless.
    #[inline(never)]
    pub fn new(element: ElementType, op: ReduceOp) -> Self {
        #[cfg(target_arch = "x86_64")]
        if x86::is_supported() {
            let library_bytes = if x86::stalls_on_strings() { SHORT_COPY } else { usize::MAX };
            return Self { library_bytes, ..Self::of::<x86::Avx2>(element, op) };
        }
        Self::portable(element, op)
    }

    /// The kernel that every processor runs.
    #[inline(never)]
    pub fn portable(element: ElementType, op: ReduceOp) -> Self {
        Self::of::<fold::Portable>(element, op)
    }

    #[inline]
    fn of<S: fold::InstructionSet>(element: ElementType, op: ReduceOp) -> Self {
        // Or-ing one source is a copy, which reads each block once for all the destinations.
        Self {
            fold: fold::select::<S>(op.folded_type(element), op),
            copy: fold::select::<S>(ElementType::U8, ReduceOp::BitOr),
            library_bytes: SHORT_COPY,
            streams: false,
        }
    }

    /// The same kernel, writing past the caches where the processor can. For outputs that are too
    /// large to stay cached, this saves reading each line before it is overwritten.
    #[must_use]
    pub fn streaming(self) -> Self {
        Self { library_bytes: SHORT_COPY, streams: true, ..self }
    }

    /// Folds the sources and writes the result to each destination. One source is copied bit for
    /// bit. With more, every NaN in the result is the canonical one. A mean of finite floats is finite.
    ///
    /// # Safety
    ///
    /// There is at least one source. Each operand points to `bytes` bytes, a whole number of
    /// elements, that no other thread writes, or reads if it is a destination. The sources are
    /// initialised. A destination is either exactly a source or overlaps none.
    #[inline]
    pub unsafe fn run(self, operands: &Operands<'_>) {
        // SAFETY: the operands are valid.
        unsafe { self.run_weighted(operands, &[]) }
    }

    /// [`run`](Self::run) with a weight for each source, or with none. The weights come from a [`Weighting`],
    /// whose divisor goes in `operands`. Only a mean of floats uses them.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_weighted(self, operands: &Operands<'_>, weights: &[usize]) {
        let mode = Mode { streams: self.streams, scans: false, weights };
        match *operands.sources {
            // SAFETY: the operands are valid.
            [source] if operands.bytes <= self.library_bytes => unsafe {
                copy_by_library(source, operands)
            },
            // SAFETY: the operands are valid, and the processor was checked when the loop was chosen.
            [_] => unsafe { (self.copy)(operands, mode) },
            // SAFETY: the operands are valid, and the processor was checked when the loop was chosen.
            _ => unsafe { (self.fold)(operands, mode) },
        }
    }

    /// Writes to each destination what [`run`](Self::run) makes of the sources up to the one at its own
    /// index, in one pass. A mean divides by their number.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run). There are as many destinations as sources, and none is a later source.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn scan(self, operands: &Operands<'_>) {
        let mode = Mode { streams: self.streams, scans: true, weights: &[] };
        // SAFETY: the operands are valid, and the processor was checked when the loop was chosen.
        unsafe { (self.fold)(operands, mode) }
    }
}

/// Copies `source` to each destination, in pieces that stay in the first cache for them all.
///
/// # Safety
///
/// As for [`Kernel::run`].
#[inline]
unsafe fn copy_by_library(source: *const u8, &Operands { destinations, bytes, .. }: &Operands<'_>) {
    let piece = if destinations.len() > 1 { 16 << 10 } else { bytes };
    let mut start = 0;
    while start < bytes {
        let len = piece.min(bytes - start);
        for &destination in destinations.iter().filter(|&&to| source != to) {
            // SAFETY: the piece is within both, and they differ, so they do not overlap.
            unsafe { destination.add(start).copy_from_nonoverlapping(source.add(start), len) };
        }
        start += len;
    }
}
