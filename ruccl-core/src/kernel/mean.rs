//! The mean of floats, which is finite if its inputs are.
//!
//! A block is summed and divided as usual. If one of its totals is not finite, the block is summed
//! again, with a scaled-down copy of each total. Only totals that are not finite are replaced by
//! their copies, so no result depends on its neighbours.

use std::array;
use std::marker::PhantomData;

use super::Operands;
use super::block::{self, Operator};
use super::formats::Format;
use super::operators::Mean;
use super::store::{Cached, Store};

/// The mean that the kernel runs for floats. Its own `finish` is for finite totals, and so has no NaN
/// to replace.
pub(super) struct FiniteMean;

/// A total, and a second total of the same terms, scaled down so that it cannot overflow.
#[derive(Clone, Copy)]
struct Guarded<T> {
    plain: T,
    scaled: T,
}

/// The format `F`, with [`Guarded`] totals.
struct Guarding<F, T>(PhantomData<(F, T)>);

macro_rules! finite_mean {
    ($($float:ident),+) => {$(const _: () = {
        /// 2^-32, which leaves room for any number of terms.
        const SCALE: $float = 1.0 / (1u64 << 32) as $float;

        /// Checks the totals by adding them up in one vector, which is cheaper than testing each.
        /// It may return false for finite totals that are large.
        #[inline(always)]
        fn are_surely_finite<const N: usize>(mut totals: [$float; N]) -> bool {
            const LANES: usize = 32 / size_of::<$float>();
            let mut lanes = [-0.0; LANES];
            for_total!(totals; i => lanes[i % LANES] += totals[i]);
            let mut finite = true;
            for_index!(lane < LANES => finite &= lanes[lane] * 0.0 == 0.0);
            finite
        }

        impl Operator<$float> for FiniteMean {
            const FINISHES: bool = true;
            const WEIGHS: bool = true;

            #[inline(always)]
            fn apply(a: $float, b: $float) -> $float {
                a + b
            }

            #[inline(always)]
            fn weigh(term: $float, weight: usize) -> $float {
                term * weight as u32 as $float
            }

            #[inline(always)]
            fn finish(total: $float, divisor: usize) -> $float {
                total / divisor as $float
            }

            #[inline(always)]
            unsafe fn fold_block<F: Format<Wide = $float>, S: Store, const N: usize>(
                operands: Operands<'_>,
                weights: &[usize],
                offset: usize,
                streams: bool,
            ) {
                // SAFETY: the block lies within every operand, and is read before it is written.
                unsafe {
                    let totals = block::totals::<F, Self, N>(operands.sources, weights, offset);
                    if are_surely_finite(totals) {
                        block::write::<F, Self, S, N>(totals, &operands, offset, streams);
                    } else if F::CAN_OVERFLOW {
                        fold_rare::<Guarding<F, $float>, N>(operands, weights, offset);
                    } else {
                        block::write::<F, Mean, S, N>(totals, &operands, offset, streams);
                    }
                }
            }

            #[inline(always)]
            unsafe fn scan_block<F: Format<Wide = $float>, S: Store, const N: usize>(
                operands: Operands<'_>,
                offset: usize,
                streams: bool,
            ) {
                let sources = operands.sources;
                // SAFETY: the operands are valid for a scan, and the block lies within them.
                unsafe {
                    // A scan may overwrite its sources, so it tests first. If the last total is finite,
                    // every earlier one is.
                    if !F::CAN_OVERFLOW {
                        block::scan::<F, Mean, S, N>(&operands, offset, streams);
                    } else if are_surely_finite(block::totals::<F, Self, N>(sources, &[], offset)) {
                        block::scan::<F, Self, S, N>(&operands, offset, streams);
                    } else {
                        scan_rare::<Guarding<F, $float>, N>(operands, offset);
                    }
                }
            }
        }

        impl<F: Format<Wide = $float>> Format for Guarding<F, $float> {
            type Stored = F::Stored;
            type Wide = Guarded<$float>;

            #[inline(always)]
            fn widen<const N: usize>(block: [F::Stored; N]) -> [Self::Wide; N] {
                let wide = F::widen(block);
                array::from_fn(|i| Guarded { plain: wide[i], scaled: wide[i] * SCALE })
            }

            #[inline(always)]
            fn narrow<const N: usize>(block: [Self::Wide; N]) -> [F::Stored; N] {
                F::narrow(array::from_fn(|i| block[i].plain))
            }
        }

        impl Operator<Guarded<$float>> for Mean {
            const FINISHES: bool = true;
            const WEIGHS: bool = true;

            #[inline(always)]
            fn apply(a: Guarded<$float>, b: Guarded<$float>) -> Guarded<$float> {
                Guarded { plain: a.plain + b.plain, scaled: a.scaled + b.scaled }
            }

            #[inline(always)]
            fn weigh(term: Guarded<$float>, weight: usize) -> Guarded<$float> {
                let weight = FiniteMean::weigh(1.0 as $float, weight);
                Guarded { plain: term.plain * weight, scaled: term.scaled * weight }
            }

            #[inline(always)]
            fn finish(totals: Guarded<$float>, divisor: usize) -> Guarded<$float> {
                let Guarded { plain, scaled } = totals;
                let (total, scale) = if plain.is_finite() { (plain, 1.0) } else { (scaled, SCALE) };
                let mean = total / (divisor as $float * scale);
                Guarded { plain: if mean.is_nan() { $float::NAN } else { mean }, scaled }
            }
        }
    };)+};
}

finite_mean!(f32, f64);

/// # Safety
///
/// As for [`Operator::fold_block`].
#[cold]
#[inline(never)]
unsafe fn fold_rare<F: Format, const N: usize>(
    operands: Operands<'_>,
    weights: &[usize],
    offset: usize,
) where
    Mean: Operator<F::Wide>,
{
    // SAFETY: the operands are valid, and the block lies within them.
    unsafe { Mean::fold_block::<F, Cached, N>(operands, weights, offset, false) }
}

/// # Safety
///
/// As for [`Operator::scan_block`].
#[cold]
#[inline(never)]
unsafe fn scan_rare<F: Format, const N: usize>(operands: Operands<'_>, offset: usize)
where
    Mean: Operator<F::Wide>,
{
    // SAFETY: the operands are valid for a scan, and the block lies within them.
    unsafe { Mean::scan_block::<F, Cached, N>(operands, offset, false) }
}
