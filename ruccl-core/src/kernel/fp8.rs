//! The two 8-bit floats of the Open Compute Project, as NVIDIA's GPUs have them.

use std::array;

use super::formats::Format;

/// An 8-bit float with `M` bits of mantissa: 3 for e4m3, and 2 for e5m2, which alone has infinities.
pub(crate) struct Fp8<const M: u32>;

impl<const M: u32> Fp8<M> {
    const HAS_INFINITY: bool = M == 2;
    /// The code of the greatest finite value. Above it come infinity, if there is one, and NaN.
    const GREATEST: u32 = if Self::HAS_INFINITY { 0x7b } else { 0x7e };
    const NAN: u32 = if Self::HAS_INFINITY { 0x7e } else { 0x7f };
    const BIAS: u32 = (1 << (6 - M)) - 1;
    /// The difference between the biases, in place in an `f32`.
    const REBIAS: u32 = (127 - Self::BIAS) << 23;
    const LEAST_NORMAL: f32 = f32::from_bits(Self::REBIAS + (1 << 23));
    /// The `f32` whose last place is worth the least subnormal, so that adding it rounds to those.
    const ROUNDER: f32 = f32::from_bits(Self::LEAST_NORMAL.to_bits() + ((23 - M) << 23));

    #[inline(always)]
    pub(crate) fn to_f32(bits: u8) -> f32 {
        let code = u32::from(bits & 0x7f);
        let magnitude = if code < 1 << M {
            f32::from_bits(Self::ROUNDER.to_bits() + code) - Self::ROUNDER
        } else if code <= Self::GREATEST {
            f32::from_bits((code << (23 - M)) + Self::REBIAS)
        } else if Self::HAS_INFINITY && code == Self::GREATEST + 1 {
            f32::INFINITY
        } else {
            f32::NAN
        };
        f32::from_bits(magnitude.to_bits() | u32::from(bits & 0x80) << 24)
    }

    /// To nearest, ties to even. A finite value that is too large becomes the greatest.
    #[inline(always)]
    pub(crate) fn from_f32(value: f32) -> u8 {
        let magnitude = value.abs();
        let code = if magnitude.is_nan() {
            Self::NAN
        } else if Self::HAS_INFINITY && magnitude.is_infinite() {
            Self::GREATEST + 1
        } else if magnitude < Self::LEAST_NORMAL {
            (magnitude + Self::ROUNDER).to_bits() - Self::ROUNDER.to_bits()
        } else {
            let (bits, dropped) = (magnitude.to_bits() - Self::REBIAS, 23 - M);
            let below_half = (1 << (dropped - 1)) - 1;
            ((bits + below_half + (bits >> dropped & 1)) >> dropped).min(Self::GREATEST)
        };
        (code | value.to_bits() >> 24 & 0x80) as u8
    }
}

impl<const M: u32> Format for Fp8<M> {
    type Stored = u8;
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(block: [u8; N]) -> [f32; N] {
        array::from_fn(|i| Self::to_f32(block[i]))
    }

    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [u8; N] {
        array::from_fn(|i| Self::from_f32(block[i]))
    }
}
