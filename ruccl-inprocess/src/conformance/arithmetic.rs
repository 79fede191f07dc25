//! The reference's arithmetic: one element at a time, as the documentation words it.

use ruccl_core::ElementType::{self, Bf16, Bool, F16, F32, F64, I8, I16, I32, I64};
use ruccl_core::{ReduceOp, bf16, f16};

/// Reduces one or more elements, in the order given.
pub(super) fn reduce(element: ElementType, op: ReduceOp, values: &[u64]) -> u64 {
    if element.is_float() {
        // An `f64` has over twice the digits of an `f32`, so rounding twice is rounding once.
        let round = |x: f64| if element == F64 { x } else { f64::from(x as f32) };
        let floats = values.iter().map(|&bits| to_float(element, bits));
        let total = floats.reduce(|a, b| round(combine_floats(op, a, b))).unwrap_or_default();
        let divisor = if op == ReduceOp::Mean { values.len() } else { 1 };
        from_float(element, round(total / divisor as f64))
    } else {
        let integers = values.iter().map(|&bits| to_integer(element, bits));
        let total = integers.reduce(|a, b| combine_integers(op, a, b)).unwrap_or_default();
        let result = if op == ReduceOp::Mean { total / values.len() as i128 } else { total };
        truncate(element, result as u64)
    }
}

fn combine_floats(op: ReduceOp, a: f64, b: f64) -> f64 {
    match op {
        ReduceOp::Sum | ReduceOp::Mean => a + b,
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
    if element == Bool { bits & 1 } else { bits & (u64::MAX >> (64 - 8 * element.size())) }
}

fn to_integer(element: ElementType, bits: u64) -> i128 {
    match element {
        I8 => (bits as i8).into(),
        I16 => (bits as i16).into(),
        I32 => (bits as i32).into(),
        I64 => (bits as i64).into(),
        _ => bits.into(),
    }
}

fn to_float(element: ElementType, bits: u64) -> f64 {
    match element {
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        Bf16 => bf16::from_bits(bits as u16).to_f64_const(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub(super) fn from_float(element: ElementType, value: f64) -> u64 {
    match element {
        F16 => f16::from_f32_const(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32_const(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

pub(super) fn is_nan(element: ElementType, bits: u64) -> bool {
    element.is_float() && to_float(element, bits).is_nan()
}

pub(super) fn show(element: ElementType, bits: u64) -> String {
    if element.is_float() {
        format!("{:?} ({bits:#x})", to_float(element, bits))
    } else {
        to_integer(element, bits).to_string()
    }
}
