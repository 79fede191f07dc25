//! The operators on accumulators, written without branches so that they vectorise.

use super::block::Operator;

pub(super) struct Sum;
pub(super) struct Product;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct Mean;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

macro_rules! operator {
    ($operator:ident for $($type:ident),+: |$a:ident, $b:ident| $apply:expr $(, |$total:ident, $divisor:ident| $finish:expr)?) => {
        operator!(@each $operator [$($type)+] {
            #[inline(always)]
            fn apply($a: Number, $b: Number) -> Number {
                $apply
            }
            $(
                const FINISHES: bool = true;

                #[inline(always)]
                fn finish($total: Number, $divisor: usize) -> Number {
                    $finish
                }
            )?
        });
    };
    ($operator:ident for floats |$a:ident, $b:ident| $apply:expr) => {
        operator!(@each $operator [f32 f64] {
            const FINISHES: bool = true;
            const FINISHES_ONLY_NANS: bool = true;

            #[inline(always)]
            fn apply($a: Number, $b: Number) -> Number {
                $apply
            }

            #[inline(always)]
            fn finish(total: Number, _: usize) -> Number {
                canonical!(total)
            }
        });
    };
    (@each $operator:ident [$($type:ident)+] $body:tt) => {$(
        const _: () = {
            type Number = $type;
            impl Operator<Number> for $operator $body
        };
    )+};
}

/// Replaces any NaN with the canonical one. Which of two NaNs survives an addition depends on how
/// the compiler orders the operands, so results would otherwise differ between a vector loop and
/// its tail.
macro_rules! canonical {
    ($value:expr) => {{
        let value = $value;
        // `is_nan` is a call when it is not optimised.
        if value != value { Number::NAN } else { value }
    }};
}

/// Takes the minimum in both orders and merges the bits, which keeps a NaN and prefers -0 to +0.
macro_rules! minimum {
    ($a:expr, $b:expr) => {{
        let (a, b) = ($a, $b);
        Number::from_bits(
            (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits(),
        )
    }};
}

operator!(Sum for floats |a, b| a + b);
operator!(Product for floats |a, b| a * b);
operator!(Min for floats |a, b| minimum!(a, b));
operator!(Max for floats |a, b| -minimum!(-a, -b));
operator!(Mean for f32, f64: |a, b| a + b, |total, divisor| canonical!(total / divisor as Number));

/// The product of complex numbers, each a real and an imaginary part.
macro_rules! complex_product {
    ($($type:ident),+) => {$(
        impl Operator<[$type; 2]> for Product {
            const FINISHES: bool = true;

            #[inline(always)]
            fn apply([a, b]: [$type; 2], [c, d]: [$type; 2]) -> [$type; 2] {
                [a * c - b * d, a * d + b * c]
            }

            #[inline(always)]
            fn finish([real, imaginary]: [$type; 2], _: usize) -> [$type; 2] {
                type Number = $type;
                [canonical!(real), canonical!(imaginary)]
            }
        }
    )+};
}

complex_product!(f32, f64);

// Signed integers wrap to the same bits as unsigned ones.
operator!(Sum for u8, u16, u32, u64: |a, b| a.wrapping_add(b));
operator!(Product for u8, u16, u32, u64: |a, b| a.wrapping_mul(b));
operator!(Min for i8, i16, i32, i64, u8, u16, u32, u64: |a, b| a.min(b));
operator!(Max for i8, i16, i32, i64, u8, u16, u32, u64: |a, b| a.max(b));
operator!(Mean for i32, i64, i128: |a, b| a.wrapping_add(b), |total, divisor| total / divisor.max(1) as Number);

operator!(And for u8: |a, b| a & b);
operator!(Or for u8: |a, b| a | b);
operator!(Xor for u8: |a, b| a ^ b);
