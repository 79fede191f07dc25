//! Arithmetic on observed values.

use std::ops::Range;

use ruccl_core::ElementType::{self, *};
use ruccl_core::observation::Snapshot;

/// The distance from 1 to the next number, if `element` is made of floats.
pub(super) fn epsilon(element: ElementType) -> Option<f64> {
    let mantissa_bits = match element {
        F64 | Complex64 => 52,
        F32 | Complex32 => 23,
        F16 => 10,
        Bf16 => 7,
        F8E4M3 => 3,
        F8E5M2 => 2,
        _ => return None,
    };
    Some(0.5f64.powi(mantissa_bits))
}

/// The Euclidean norm. It is scaled, so that squares neither overflow nor vanish.
pub(super) fn norm(numbers: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = numbers.clone().fold(0.0, |largest, it| it.abs().max(largest));
    if largest == 0.0 || largest.is_infinite() {
        return largest;
    }
    largest * numbers.map(|it| (it / largest).powi(2)).sum::<f64>().sqrt()
}

pub(super) trait Value: Sized {
    fn is_float(&self) -> bool;
    /// Whether it has numbers, and each is a NaN.
    fn is_all_nan(&self) -> bool;
    fn bytes(&self) -> usize;
    fn number(&self, index: usize) -> f64;
    /// The norm of its finite numbers.
    fn norm(&self) -> f64;
    /// As in `[2, 3] x f32`.
    fn form(&self) -> String;
    fn text(&self, index: usize) -> String;

    /// How far one element is from that of `other`. It is infinite if only one of them is finite.
    fn gap(&self, other: &Self, index: usize) -> f64;
    /// The norm of the gaps. It is infinite if the types or the shapes differ.
    fn distance(&self, other: &Self) -> f64;
    /// Adds `other`, which has its form. Integers wrap as their type does.
    fn add(&mut self, other: &Self);
    /// The part of it that has these indices along `dim`.
    fn slab(&self, dim: usize, range: Range<usize>) -> Self;
    /// `pieces` side by side along `dim`. None if they do not fit.
    fn join(pieces: &[&Self], dim: usize) -> Option<Self>;
}

impl Value for Snapshot {
    fn is_float(&self) -> bool {
        epsilon(self.element).is_some()
    }

    fn is_all_nan(&self) -> bool {
        !self.words.is_empty() && (0..self.words.len()).all(|index| self.number(index).is_nan())
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    fn number(&self, index: usize) -> f64 {
        match (self.words[index], self.element) {
            (word, _) if self.is_float() => f64::from_bits(word),
            (word, U64 | Usize) => word as f64,
            (word, _) => word.cast_signed() as f64,
        }
    }

    fn norm(&self) -> f64 {
        norm((0..self.words.len()).map(|index| self.number(index)).filter(|it| it.is_finite()))
    }

    fn form(&self) -> String {
        format!("{:?} x {}", self.shape, self.element)
    }

    fn text(&self, index: usize) -> String {
        match (self.words[index], self.element) {
            (word, F64 | Complex64) => format!("{:?}", f64::from_bits(word)),
            (word, _) if self.is_float() => format!("{:?}", f64::from_bits(word) as f32),
            (word, U64 | Usize) => word.to_string(),
            (word, _) => word.cast_signed().to_string(),
        }
    }

    fn gap(&self, other: &Self, index: usize) -> f64 {
        let [own, theirs] = [self, other].map(|value| value.number(index));
        if self.words[index] == other.words[index] || own.is_nan() && theirs.is_nan() {
            0.0
        } else if !self.is_float() {
            // Large integers that differ may be one `f64`.
            (own - theirs).abs().max(1.0)
        } else if own.is_finite() && theirs.is_finite() {
            (own - theirs).abs()
        } else {
            f64::INFINITY
        }
    }

    fn distance(&self, other: &Self) -> f64 {
        if (self.element, &self.shape) != (other.element, &other.shape) {
            return f64::INFINITY;
        }
        norm((0..self.words.len()).map(|index| self.gap(other, index)))
    }

    fn add(&mut self, other: &Self) {
        let (element, is_float) = (self.element, self.is_float());
        let spare_bits = 64 - 8 * element.size().min(8);
        for (own, &theirs) in self.words.iter_mut().zip(&other.words) {
            let high = own.wrapping_add(theirs) << spare_bits;
            *own = match element {
                _ if is_float => (f64::from_bits(*own) + f64::from_bits(theirs)).to_bits(),
                I8 | I16 | I32 | I64 | Isize => (high.cast_signed() >> spare_bits).cast_unsigned(),
                _ => high >> spare_bits,
            };
        }
    }

    fn slab(&self, dim: usize, range: Range<usize>) -> Self {
        let inner: usize = self.shape[dim + 1..].iter().product();
        let rows = self.words.chunks((inner * self.shape[dim]).max(1));
        let words =
            rows.flat_map(|row| &row[range.start * inner..range.end * inner]).copied().collect();
        let mut shape = self.shape.clone();
        shape[dim] = range.len();
        Self { element: self.element, shape, words }
    }

    fn join(pieces: &[&Self], dim: usize) -> Option<Self> {
        let without_dim = |piece: &Self| {
            let (before, rest) = piece.shape.split_at_checked(dim)?;
            Some((piece.element, before.to_vec(), rest.get(1..)?.to_vec()))
        };
        let common = without_dim(pieces[0])?;
        if pieces.iter().any(|piece| without_dim(piece).as_ref() != Some(&common)) {
            return None;
        }
        let (mut shape, rows) = (pieces[0].shape.clone(), common.1.iter().product::<usize>());
        shape[dim] = pieces.iter().map(|piece| piece.shape[dim]).sum();
        let mut words = Vec::new();
        for row in 0..rows {
            for piece in pieces {
                let len = piece.words.len() / rows;
                words.extend(&piece.words[row * len..][..len]);
            }
        }
        Some(Self { element: common.0, shape, words })
    }
}
