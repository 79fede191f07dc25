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

    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [u16; N] {
        let mut stored = [(round(block[N - 1]) >> 16) as u16; N];
        let pairs: &mut [Pair] = bytemuck::cast_slice_mut(&mut stored[..N / 2 * 2]);
        for_index!(pair < N / 2 => {
            let word = round(block[pair]) >> 16 | round(block[N / 2 + pair]) & 0xffff_0000;
            pairs[pair] = word.to_ne_bytes();
        });
        stored
    }
}

/// The bytes of two elements.
type Pair = [u8; 4];

/// Rounds to the upper half, to nearest with ties to even. The only NaN here is the canonical one, which
/// cannot carry.
#[inline(always)]
fn round(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}
