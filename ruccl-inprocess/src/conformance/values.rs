//! The elements that go into a case. Each is the low bits of a `u64`, whatever its type.

use ruccl_core::{ElementType, ReduceOp};

use super::arithmetic::{from_float, truncate};
use super::case::Case;
use super::complex::{from_parts, is_complex};
use crate::random::hash;

impl Case {
    /// Turns random bits into an element that tests this case's operator.
    pub(super) fn element_from(&self, bits: u64) -> u64 {
        let element = self.element;
        match self.op {
            None => truncate(element, bits),
            Some(op) if is_complex(element) => from_parts(element, self.complex(op, bits)),
            Some(op) if !element.is_float() => truncate(element, self.integer(op, bits)),
            Some(ReduceOp::Min | ReduceOp::Max) => self.edge_case_float(bits),
            Some(_) if self.is_order_sensitive => self.edge_case_float(bits),
            Some(op) => from_float(element, self.exact_float(op, bits)),
        }
    }

    /// Near the unit circle if the order matters, so that a product stays finite.
    fn complex(&self, op: ReduceOp, bits: u64) -> [f64; 2] {
        if !self.is_order_sensitive {
            return [bits, hash(bits, 0)].map(|bits| self.exact_float(op, bits));
        }
        // Both types hold the upper half of an `f64` exactly.
        let shorten = |part: f64| f64::from_bits(part.to_bits() >> 32 << 32);
        let (sine, cosine) = (7.0 * mantissa(bits)).sin_cos();
        [cosine, sine].map(shorten)
    }

    /// Any bits, but leaning away from those that would make nearly every result the same.
    fn integer(&self, op: ReduceOp, bits: u64) -> u64 {
        let sparse = || bits & hash(bits, 0) & hash(bits, 1);
        match op {
            ReduceOp::Product => bits | u64::from(bits >> 61 != 0),
            ReduceOp::BitAnd => !sparse(),
            ReduceOp::BitOr => sparse(),
            _ => bits,
        }
    }

    /// Values whose partial results fit every float type, in any order.
    fn exact_float(&self, op: ReduceOp, bits: u64) -> f64 {
        let sign = if bits >> 63 == 0 { 1.0 } else { -1.0 };
        // An `f16` has 14 powers of two on each side of 1, and a `bf16` counts to 256.
        let magnitude = match op {
            ReduceOp::Product if self.ranks > 14 => 1.0,
            ReduceOp::Product => [0.5, 1.0, 2.0][(bits % 3) as usize],
            _ => (bits % (256 / self.ranks as u64 + 1)) as f64,
        };
        sign * magnitude
    }

    /// Mostly full mantissas of several sizes, with zeros, subnormals, extremes and NaN among them.
    fn edge_case_float(&self, bits: u64) -> u64 {
        let element = self.element;
        let sign = (bits >> 63) << (8 * element.size() - 1);
        let magnitude = match bits % 64 {
            0 => from_float(element, f64::NAN),
            1 => from_float(element, f64::INFINITY),
            2 => from_float(element, f64::INFINITY) - 1,
            3..=6 => 0,
            7..=9 => (bits >> 8) % 100,
            scale => from_float(element, mantissa(bits) * scales(element)[scale as usize % 4]),
        };
        sign | magnitude
    }
}

fn mantissa(bits: u64) -> f64 {
    1.0 + ((bits >> 8) % (1 << 52)) as f64 / (1u64 << 52) as f64
}

fn scales(element: ElementType) -> [f64; 4] {
    if element == ElementType::F16 || element.size() == 1 {
        [0.03, 0.5, 1.0, 40.0]
    } else {
        [1e-4, 0.5, 1.0, 1e4]
    }
}
