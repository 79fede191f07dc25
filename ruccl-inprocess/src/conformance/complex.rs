//! The reference's complex numbers, whose parts each take half of a `u64`.

use ruccl_core::{ElementType, ReduceOp};

use super::arithmetic::mean;

pub(super) fn is_complex(element: ElementType) -> bool {
    matches!(element, ElementType::Complex32 | ElementType::Complex64)
}

/// An `f64` part has only its upper half.
pub(super) fn to_parts(element: ElementType, bits: u64) -> [f64; 2] {
    [bits as u32, (bits >> 32) as u32].map(|half| match element {
        ElementType::Complex32 => f32::from_bits(half).into(),
        _ => f64::from_bits(u64::from(half) << 32),
    })
}

/// The lower half of an `f64` part is mixed into the upper, so that an error in either shows.
pub(super) fn from_parts(element: ElementType, parts: [f64; 2]) -> u64 {
    let [real, imaginary] = parts.map(|part| match element {
        ElementType::Complex32 => (part as f32).to_bits(),
        _ => (part.to_bits() >> 32) as u32 ^ part.to_bits() as u32,
    });
    u64::from(real) | u64::from(imaginary) << 32
}

/// Reduces one or more elements, in the order given.
pub(super) fn reduce(element: ElementType, op: ReduceOp, values: &[u64]) -> u64 {
    let round = |x: f64| if element == ElementType::Complex64 { x } else { f64::from(x as f32) };
    let combine = |[a, b]: [f64; 2], [c, d]: [f64; 2]| match op {
        ReduceOp::Product => [round(a * c) - round(b * d), round(a * d) + round(b * c)].map(round),
        _ => [a + c, b + d].map(round),
    };
    let numbers = values.iter().map(|&bits| to_parts(element, bits));
    let result = match op {
        ReduceOp::Mean => [0, 1].map(|part| mean(numbers.clone().map(|it| it[part]), round)),
        _ => numbers.reduce(combine).unwrap_or_default(),
    };
    from_parts(element, result)
}
