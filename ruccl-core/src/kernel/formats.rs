//! How stored elements become accumulators, and back.

use std::array;
use std::marker::PhantomData;

use half::f16;

/// A stored type and its accumulator. `widen` may permute a block, if `narrow` undoes that.
pub(super) trait Format {
    type Stored: Copy;
    type Wide: Copy;

    /// For a float, whether a sum of finite elements can overflow the accumulator.
    const CAN_OVERFLOW: bool = false;

    fn widen<const N: usize>(block: [Self::Stored; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(block: [Self::Wide; N]) -> [Self::Stored; N];

    /// False only if no total is a NaN.
    #[inline(always)]
    fn may_hold_nan<const N: usize>(_block: &[Self::Wide; N]) -> bool {
        true
    }
}

/// A type that is its own accumulator.
pub(super) struct Plain<T>(PhantomData<T>);

impl<T: Copy> Format for Plain<T> {
    type Stored = T;
    type Wide = T;

    const CAN_OVERFLOW: bool = true;

    #[inline(always)]
    fn widen<const N: usize>(block: [T; N]) -> [T; N] {
        block
    }

    #[inline(always)]
    fn narrow<const N: usize>(block: [T; N]) -> [T; N] {
        block
    }
}

/// An integer with an accumulator that holds its exact sum over the largest world.
pub(super) struct Exact<T>(PhantomData<T>);

macro_rules! exact {
    ($($stored:ident in $wide:ident),*) => {$(
        impl Format for Exact<$stored> {
            type Stored = $stored;
            type Wide = $wide;

            #[inline(always)]
            fn widen<const N: usize>(block: [$stored; N]) -> [$wide; N] {
                array::from_fn(|i| block[i].into())
            }

            #[inline(always)]
            fn narrow<const N: usize>(block: [$wide; N]) -> [$stored; N] {
                array::from_fn(|i| block[i] as $stored)
            }
        }
    )*};
}

exact!(
    i8 in i32, u8 in i32, i16 in i32, u16 in i32,
    i32 in i64, u32 in i64, i64 in i128, u64 in i128
);

/// `f16` through the `half` crate.
pub(super) struct Half;

impl Format for Half {
    type Stored = f16;
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(block: [f16; N]) -> [f32; N] {
        use half::slice::HalfFloatSliceExt;
        let mut wide = [0.0; N];
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [f16; N] {
        use half::slice::HalfFloatSliceExt;
        let mut stored = [f16::ZERO; N];
        stored.convert_from_f32_slice(&block);
        stored
    }
}

/// `bf16`, which is the upper half of an `f32`. Elements are taken in pairs, as one 32-bit word
/// that is shifted or masked, so that vector code needs no shuffles.
pub(super) struct Brain;

impl Format for Brain {
    type Stored = u16;
    type Wide = f32;

    const CAN_OVERFLOW: bool = true;

    #[inline(always)]
    fn widen<const N: usize>(block: [u16; N]) -> [f32; N] {
        let mut wide = [f32::from_bits(u32::from(block[N - 1]) << 16); N];
        let pairs: &[Pair] = bytemuck::cast_slice(&block[..N / 2 * 2]);
        for_index!(pair < N / 2 => {
            let word = u32::from_ne_bytes(pairs[pair]);
            wide[pair] = f32::from_bits(word << 16);
            wide[N / 2 + pair] = f32::from_bits(word & 0xffff_0000);
        });
        wide
    }

    /// Rounds to nearest, with ties to even. The only NaN here is the canonical one, which cannot carry.
    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [u16; N] {
        let last = add_half(block[N - 1]);
        let (mut upper, mut lower) = ([(last >> 16) as u16; N], [last as u16; N]);
        let uppers: &mut [Pair] = bytemuck::cast_slice_mut(&mut upper[..N / 2 * 2]);
        let lowers: &mut [Pair] = bytemuck::cast_slice_mut(&mut lower[..N / 2 * 2]);
        for_index!(pair < N / 2 => {
            let (first, second) = (add_half(block[pair]), add_half(block[N / 2 + pair]));
            uppers[pair] = (first >> 16 | second & 0xffff_0000).to_ne_bytes();
            lowers[pair] = (first & 0xffff | second << 16).to_ne_bytes();
        });
        // Only a tie leaves a lower half of zero. It has been rounded up, and clearing the last bit makes
        // it even. This works on 16 bits, so it takes half as many vectors as the totals do.
        for_index!(i < N => upper[i] &= lower[i].saturating_add(0xfffe));
        upper
    }

    /// Arithmetic is what limits this format, and adding up a full block costs less than a choice for each
    /// total. A NaN survives any sum.
    #[inline(always)]
    fn may_hold_nan<const N: usize>(block: &[f32; N]) -> bool {
        let ([a, b, c, d], []) = block.as_chunks::<16>() else { return true };
        let (mut sums, mut found) = ([0.0; 16], false);
        for_index!(i < 16 => sums[i] = (a[i] + b[i]) + (c[i] + d[i]));
        for_index!(i < 8 => found |= sums[i].is_nan() | sums[i + 8].is_nan());
        found
    }
}

/// The bytes of two elements.
type Pair = [u8; 4];

/// The bits of `value`, with half of the last place of a `bf16` added to its magnitude.
#[inline(always)]
fn add_half(value: f32) -> u32 {
    value.to_bits().wrapping_add(0x8000)
}
