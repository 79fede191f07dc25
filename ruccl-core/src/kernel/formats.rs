//! How stored elements become accumulators, and back.

use std::array;
use std::marker::PhantomData;

use half::f16;

/// A stored type and its accumulator. `widen` may permute a block, if `narrow` undoes that.
pub(super) trait Format {
    type Stored: Copy;
    type Wide: Copy;

    fn widen<const N: usize>(block: [Self::Stored; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(block: [Self::Wide; N]) -> [Self::Stored; N];
}

/// A type that is its own accumulator.
pub(super) struct Plain<T>(PhantomData<T>);

impl<T: Copy> Format for Plain<T> {
    type Stored = T;
    type Wide = T;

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

    #[inline(always)]
    fn widen<const N: usize>(block: [u16; N]) -> [f32; N] {
        let mut words = [0u32; N];
        bytemuck::bytes_of_mut(&mut words)[..2 * N].copy_from_slice(bytemuck::bytes_of(&block));
        let mut wide = [(block[N - 1] as u32) << 16; N];
        for_index!(pair < N / 2 => {
            wide[pair] = words[pair] << 16;
            wide[N / 2 + pair] = words[pair] & 0xffff_0000;
        });
        bytemuck::cast(wide)
    }

    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [u16; N] {
        let mut bits: [u32; N] = bytemuck::cast(block);
        // To nearest, ties to even. The only NaN here is the canonical one, which cannot carry.
        for_index!(i < N => bits[i] = bits[i].wrapping_add(0x7fff + (bits[i] >> 16 & 1)));
        let (mut words, mut stored) = ([0u32; N], [(bits[N - 1] >> 16) as u16; N]);
        for_index!(pair < N / 2 => words[pair] = bits[pair] >> 16 | bits[N / 2 + pair] & 0xffff_0000);
        let paired = N / 2 * 4;
        bytemuck::bytes_of_mut(&mut stored)[..paired]
            .copy_from_slice(&bytemuck::bytes_of(&words)[..paired]);
        stored
    }
}
