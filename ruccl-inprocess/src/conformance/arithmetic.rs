//! The reference's arithmetic: one element at a time, as the documentation words it.

use ruccl_core::ElementType::{self, Bf16, Bool, F16, F32, F64, I8, I16, I32, I64, Isize};
use ruccl_core::{ReduceOp, bf16, f16};

use super::buffer::STRUCT;
use super::complex::{self, is_complex};

/// The operator for the suite's struct. It neither commutes nor associates.
pub(super) fn own_operator(a: u64, b: u64) -> u64 {
    truncate(STRUCT, a.wrapping_mul(31).wrapping_add(b))
}

/// What rank 0 gets from an exclusive scan.
pub(super) fn identity(element: ElementType, op: Option<ReduceOp>) -> u64 {
    let all_ones = truncate(element, u64::MAX);
    let sign = if to_integer(element, all_ones) < 0 { all_ones ^ all_ones >> 1 } else { 0 };
    match op {
        None | Some(ReduceOp::BitAnd) => all_ones,
        Some(ReduceOp::Product) if is_complex(element) => complex::from_parts(element, [1.0, 0.0]),
        Some(ReduceOp::Product) if element.is_float() => from_float(element, 1.0),
        Some(ReduceOp::Min) if element.is_float() => from_float(element, f64::INFINITY),
        Some(ReduceOp::Max) if element.is_float() => from_float(element, f64::NEG_INFINITY),
        Some(ReduceOp::Product) => 1,
        Some(ReduceOp::Min) => all_ones ^ sign,
        Some(ReduceOp::Max) => sign,
        Some(_) => 0,
    }
}

/// Reduces one or more elements, in the order given.
pub(super) fn reduce(element: ElementType, op: ReduceOp, values: &[u64]) -> u64 {
    if is_complex(element) {
        complex::reduce(element, op, values)
    } else if element.is_float() {
        // An `f64` has over twice the digits of an `f32`, so rounding twice is rounding once.
        let round = |x: f64| if element == F64 { x } else { f64::from(x as f32) };
        let floats = values.iter().map(|&bits| to_float(element, bits));
        let result = match op {
            ReduceOp::Mean => mean(floats, round),
            _ => floats.reduce(|a, b| round(combine_floats(op, a, b))).unwrap_or_default(),
        };
        from_float(element, result)
    } else {
        let integers = values.iter().map(|&bits| to_integer(element, bits));
        let total = integers.reduce(|a, b| combine_integers(op, a, b)).unwrap_or_default();
        let result = if op == ReduceOp::Mean { total / values.len() as i128 } else { total };
        truncate(element, result as u64)
    }
}

/// The sum divided. If the sum is not finite, the terms and the divisor are first multiplied by 2^-32.
pub(super) fn mean(
    terms: impl ExactSizeIterator<Item = f64> + Clone,
    round: impl Fn(f64) -> f64,
) -> f64 {
    let sum = |scale: f64| {
        let scaled = terms.clone().map(|term| round(term * scale));
        scaled.reduce(|a, b| round(a + b)).unwrap_or_default()
    };
    let scale = if sum(1.0).is_finite() { 1.0 } else { 1.0 / (1u64 << 32) as f64 };
    round(sum(scale) / (terms.len() as f64 * scale))
}

fn combine_floats(op: ReduceOp, a: f64, b: f64) -> f64 {
    match op {
        ReduceOp::Sum => a + b,
        ReduceOp::Product => a * b,
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => unreachable!("the grid has no {op} of floats"),
    }
}

fn combine_integers(op: ReduceOp, a: i128, b: i128) -> i128 {
    match op {
        ReduceOp::Sum | ReduceOp::Mean => a + b,
        ReduceOp::Product => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => unreachable!("the reference lacks {op}"),
    }
}

/// The bits that an element of this type keeps.
pub(super) fn truncate(element: ElementType, bits: u64) -> u64 {
    let kept = match element {
        Bool => 1,
        _ => 64.min(8 * element.size()),
    };
    bits & (u64::MAX >> (64 - kept))
}

fn to_integer(element: ElementType, bits: u64) -> i128 {
    match element {
        I8 => (bits as i8).into(),
        I16 => (bits as i16).into(),
        I32 => (bits as i32).into(),
        I64 => (bits as i64).into(),
        Isize => bits as isize as i128,
        _ => bits.into(),
    }
}

fn to_float(element: ElementType, bits: u64) -> f64 {
    match element {
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        Bf16 => bf16::from_bits(bits as u16).to_f64_const(),
        F32 => f32::from_bits(bits as u32).into(),
        #[cfg(feature = "float8")]
        ElementType::F8E4M3 => float8::F8E4M3::from_bits(bits as u8).to_f64(),
        #[cfg(feature = "float8")]
        ElementType::F8E5M2 => float8::F8E5M2::from_bits(bits as u8).to_f64(),
        _ => f64::from_bits(bits),
    }
}

pub(super) fn from_float(element: ElementType, value: f64) -> u64 {
    match element {
        F16 => f16::from_f32_const(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32_const(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        // The crate would make it finite. The type is the upper half of an `f16`.
        ElementType::F8E5M2 if value.is_infinite() => from_float(F16, value) >> 8,
        #[cfg(feature = "float8")]
        ElementType::F8E4M3 => float8::F8E4M3::from_f64(value).to_bits().into(),
        #[cfg(feature = "float8")]
        ElementType::F8E5M2 => float8::F8E5M2::from_f64(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

pub(super) fn is_nan(element: ElementType, bits: u64) -> bool {
    element.is_float() && to_float(element, bits).is_nan()
}

pub(super) fn is_finite_float(element: ElementType, bits: u64) -> bool {
    element.is_float() && to_float(element, bits).is_finite()
}

pub(super) fn show(element: ElementType, bits: u64) -> String {
    if is_complex(element) {
        format!("{:?} ({bits:#x})", complex::to_parts(element, bits))
    } else if element.is_float() {
        format!("{:?} ({bits:#x})", to_float(element, bits))
    } else {
        to_integer(element, bits).to_string()
    }
}
