//! Folding and scanning one block of `N` elements, whose totals stay in registers.

use super::Operands;
use super::formats::Format;
use super::store::Store;

/// Combines accumulators of type `A`.
pub(super) trait Operator<A>: Sized {
    /// Whether [`finish`](Self::finish) does anything.
    const FINISHES: bool = false;
    /// Whether it changes only NaNs.
    const FINISHES_ONLY_NANS: bool = false;
    /// Whether [`weigh`](Self::weigh) does anything.
    const WEIGHS: bool = false;

    fn apply(a: A, b: A) -> A;

    /// The first thing done to each term of a weighted fold.
    #[inline(always)]
    fn weigh(term: A, _weight: usize) -> A {
        term
    }

    /// The last thing done to each total.
    #[inline(always)]
    fn finish(total: A, _divisor: usize) -> A {
        total
    }

    /// Folds the block of `N` elements at `offset`.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::run`](super::Kernel::run), with the block within the length.
    #[inline(always)]
    unsafe fn fold_block<F: Format<Wide = A>, S: Store, const N: usize>(
        operands: Operands<'_>,
        weights: &[usize],
        offset: usize,
        streams: bool,
    ) {
        // SAFETY: the block lies within every operand, and is read before it is written.
        unsafe {
            let totals = totals::<F, Self, N>(operands.sources, weights, offset);
            write::<F, Self, S, N>(totals, &operands, offset, streams);
        }
    }

    /// Scans the block of `N` elements at `offset`.
    ///
    /// # Safety
    ///
    /// As for [`scan`].
    #[inline(always)]
    unsafe fn scan_block<F: Format<Wide = A>, S: Store, const N: usize>(
        operands: Operands<'_>,
        offset: usize,
        streams: bool,
    ) {
        // SAFETY: the operands are valid for a scan, and the block lies within them.
        unsafe { scan::<F, Self, S, N>(&operands, offset, streams) }
    }
}

/// Folds the block at `offset` of every source, and leaves the totals unfinished.
///
/// # Safety
///
/// The block lies within every source, and is initialised.
#[inline(always)]
pub(super) unsafe fn totals<F: Format, O: Operator<F::Wide>, const N: usize>(
    sources: &[*const u8],
    weights: &[usize],
    offset: usize,
) -> [F::Wide; N] {
    // SAFETY: the block lies within the source.
    let mut totals = F::widen::<N>(unsafe { read(sources[0], offset) });
    if O::WEIGHS && weights.len() == sources.len() {
        weigh::<F, O, N>(&mut totals, weights[0]);
        for index in 1..sources.len() {
            // SAFETY: the block lies within the source.
            let mut block = F::widen::<N>(unsafe { read(sources[index], offset) });
            weigh::<F, O, N>(&mut block, weights[index]);
            for_total!(totals, block; i => totals[i] = O::apply(totals[i], block[i]));
        }
    } else {
        for &source in &sources[1..] {
            // SAFETY: the block lies within the source.
            let block = F::widen::<N>(unsafe { read(source, offset) });
            for_total!(totals, block; i => totals[i] = O::apply(totals[i], block[i]));
        }
    }
    totals
}

#[inline(always)]
fn weigh<F: Format, O: Operator<F::Wide>, const N: usize>(block: &mut [F::Wide; N], weight: usize) {
    if weight != 1 {
        for_total!(block; i => block[i] = O::weigh(block[i], weight));
    }
}

/// Finishes the totals, and writes them at `offset` of each destination.
///
/// # Safety
///
/// The block lies within every destination, and every source of it has been read.
#[inline(always)]
pub(super) unsafe fn write<F: Format, O: Operator<F::Wide>, S: Store, const N: usize>(
    totals: [F::Wide; N],
    &Operands { destinations, divisor, .. }: &Operands<'_>,
    offset: usize,
    streams: bool,
) {
    let result = finish::<F, O, N>(totals, divisor);
    for &destination in destinations {
        // SAFETY: the block lies within the destination.
        unsafe { S::store(destination.add(offset).cast(), result, streams) };
    }
}

#[inline(always)]
fn finish<F: Format, O: Operator<F::Wide>, const N: usize>(
    mut totals: [F::Wide; N],
    divisor: usize,
) -> [F::Stored; N] {
    if O::FINISHES && (!O::FINISHES_ONLY_NANS || F::may_hold_nan(&totals)) {
        for_total!(totals; i => totals[i] = O::finish(totals[i], divisor));
    }
    F::narrow(totals)
}

/// Writes the running totals after each source. The totals carry on unrounded, so each result has
/// the same bits as a separate fold.
///
/// # Safety
///
/// As for [`Kernel::scan`](super::Kernel::scan), with the block within the length.
#[inline(always)]
pub(super) unsafe fn scan<F: Format, O: Operator<F::Wide>, S: Store, const N: usize>(
    &Operands { sources, destinations, .. }: &Operands<'_>,
    offset: usize,
    streams: bool,
) {
    // SAFETY: the block lies within every operand, and is read from each source before it is written to
    // the destination that may be the same.
    unsafe {
        let first = read(sources[0], offset);
        let mut totals = F::widen::<N>(first);
        S::store(destinations[0].add(offset).cast(), first, streams);
        for index in 1..sources.len() {
            let block = F::widen::<N>(read(sources[index], offset));
            for_total!(totals, block; i => totals[i] = O::apply(totals[i], block[i]));
            let result = finish::<F, O, N>(totals, index + 1);
            S::store(destinations[index].add(offset).cast(), result, streams);
        }
    }
}

/// Reads unaligned data without `read_unaligned`, whose debug assertions keep a block out of
/// registers.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
///
/// There is an initialised `T` at `offset` bytes from `source`.
#[inline(always)]
unsafe fn read<T: Copy>(source: *const u8, offset: usize) -> T {
    // SAFETY: there is an initialised `T` at that offset, and this needs no alignment.
    unsafe { (*source.wrapping_add(offset).cast::<Unaligned<T>>()).0 }
}
