//! For authors of executors: the loop that reduces and copies host memory.
//!
//! The loop makes one pass over its operands. On x86-64 it is compiled twice, portably and for AVX2
//! with F16C, and both versions give the same bits.
//!
//! Every instance of the loop is compiled in this crate, so optimising this crate alone makes a
//! debug build fast. To be tolerable without optimisation, the inner loops call no function, not
//! even an iterator's.

/// A loop over `0..$len` that is many times faster than `for` in an unoptimised build.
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

/// A loop that reduces elements of one type with one operator.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    fold: Fold,
    copy: Fold,
    /// The longest copy that is left to the C library.
    library_bytes: usize,
    streams: bool,
}

/// The length from which the C library may copy with a string instruction. That instruction need
/// not read the cache lines that it overwrites, and so is up to twice as fast as a loop. But it
/// stalls on some processors, and cannot bypass the caches.
const SHORT_COPY: usize = 2048;

impl Kernel {
    /// Returns the fastest kernel for this processor.
    ///
    /// If the type lacks the operator (see [`ReduceOp::check`]), the kernel can still copy. Its
    /// reductions then give valid but meaningless values.
    #[inline(never)]
    pub fn new(element: ElementType, op: ReduceOp) -> Self {
        #[cfg(target_arch = "x86_64")]
        if x86::is_supported() {
            let library_bytes = if x86::stalls_on_strings() { SHORT_COPY } else { usize::MAX };
            return Self { library_bytes, ..Self::of::<x86::Avx2>(element, op) };
        }
        Self::portable(element, op)
    }

    /// Returns the kernel that runs on every processor.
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

    /// Returns a kernel whose writes bypass the caches, where the processor can. For outputs that
    /// are too large to stay cached, this saves reading each cache line before it is overwritten.
    #[must_use]
    pub fn streaming(self) -> Self {
        Self { library_bytes: SHORT_COPY, streams: true, ..self }
    }

    /// Reduces the sources, and writes the result to each destination.
    ///
    /// A single source is copied bit for bit. With several, every NaN in the result is the
    /// canonical NaN. A mean of finite floats is finite.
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

    /// Like [`run`](Self::run), with one weight per source. Only a mean of floats uses the weights,
    /// and they may be empty. They come from a [`Weighting`], whose divisor goes in `operands`.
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

    /// Writes the reduction of sources 0 to `i` to destination `i`, in one pass. Each result has
    /// the bits that [`run`](Self::run) would give. A mean divides by `i + 1`.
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
