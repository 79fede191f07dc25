//! The call to time, its inputs and its expected outputs.
//!
//! Every value and partial result is an integer below 128. So every element type holds it exactly,
//! and the order of reduction does not matter. Each share repeats a short pattern, which keeps
//! checking fast.

use std::ops::Range;

use ruccl_inprocess::{Collective, Element, ElementType, Error, ReduceOp, Result, bf16, f16};

/// A prime, so that a chunk in the wrong place is out of phase.
const PERIOD: usize = 251;

#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) collective: Collective,
    pub(super) ranks: usize,
    pub(super) element: ElementType,
    pub(super) op: Option<ReduceOp>,
    pub(super) in_place: bool,
    /// The number of elements in a share.
    pub(super) len: usize,
}

pub(super) trait Sample: Element {
    /// Integers drop the fraction, as their mean does.
    fn from_f64(value: f64) -> Self;
}

macro_rules! samples {
    ($($($type:ty)* => |$value:ident| $convert:expr),*) => {$($(
        impl Sample for $type {
            fn from_f64($value: f64) -> Self {
                $convert
            }
        }
    )*)*};
}

samples! {
    f32 f64 i8 i16 i32 i64 u8 u16 u32 u64 => |value| value as _,
    f16 bf16 => |value| Self::from_f32(value as f32),
    bool => |value| value as u8 % 2 == 1
}

impl Work {
    pub(super) fn root(&self) -> usize {
        self.collective.root().unwrap_or(0)
    }

    /// The size of the largest buffer that a rank has.
    pub(super) fn bytes(&self) -> usize {
        let [inputs, outputs] = self.shares(self.root());
        inputs.max(outputs) * self.len * self.element.size()
    }

    /// The size of all ranks' buffers.
    pub(super) fn total_bytes(&self) -> u128 {
        let shares: usize = (0..self.ranks).flat_map(|rank| self.shares(rank)).sum();
        shares as u128 * (self.len * self.element.size()) as u128
    }

    /// The bytes of its buffers that a call must read and write for `rank`.
    pub(super) fn traffic(&self, rank: usize) -> usize {
        let Self { collective, ranks, .. } = *self;
        let shares = collective.input_shares(rank, ranks) + collective.output_shares(rank, ranks);
        // The root of a broadcast already holds its output.
        let kept = usize::from(collective == Collective::Broadcast { root: rank } && ranks > 1);
        (shares - kept) * self.len * self.element.size()
    }

    /// The shares in the input and the output of `rank`. A call in place has only an output.
    fn shares(&self, rank: usize) -> [usize; 2] {
        let inputs = if self.in_place { 0 } else { self.collective.input_shares(rank, self.ranks) };
        [inputs, self.collective.output_shares(rank, self.ranks)]
    }

    /// What the input and the output of `rank` start with.
    pub(super) fn buffers<T: Sample>(&self, rank: usize) -> Result<[Vec<T>; 2]> {
        let [inputs, outputs] = self.shares(rank);
        let own = |share| self.pattern(rank..rank + 1, share);
        // No result is as large as this, so an element left unwritten shows.
        let litter = |_| vec![127.0; PERIOD.min(self.len)];
        let output: &dyn Fn(usize) -> Vec<f64> = if self.in_place { &own } else { &litter };
        Ok([self.fill(inputs, &own)?, self.fill(outputs, output)?])
    }

    fn fill<T: Sample>(
        &self,
        shares: usize,
        pattern: &dyn Fn(usize) -> Vec<f64>,
    ) -> Result<Vec<T>> {
        let mut values = Vec::new();
        values.try_reserve_exact(shares * self.len).map_err(Error::other)?;
        for share in 0..shares {
            let (pattern, end) = (convert::<T>(pattern(share)), values.len() + self.len);
            while values.len() < end {
                values.extend_from_slice(&pattern[..pattern.len().min(end - values.len())]);
            }
        }
        Ok(values)
    }

    /// The number of wrong elements in the output of `rank`, after one call.
    pub(super) fn count_wrong<T: Sample>(&self, rank: usize, output: &[T]) -> usize {
        let wrong_in = |(share, found): (usize, &[T])| -> usize {
            let (ranks, share) = self.sources(rank, share);
            let expected = convert::<T>(self.pattern(ranks, share));
            let wrong = |run: &[T]| run.iter().zip(&expected).filter(|(a, b)| a != b).count();
            found.chunks(PERIOD).map(wrong).sum()
        };
        output.chunks(self.len).enumerate().map(wrong_in).sum()
    }

    /// The ranks, and the share of their inputs, that make output `share` of `rank`.
    fn sources(&self, rank: usize, share: usize) -> (Range<usize>, usize) {
        match self.collective {
            Collective::Broadcast { root } => (root..root + 1, 0),
            Collective::Scatter { root } => (root..root + 1, rank),
            Collective::Gather { .. } | Collective::AllGather => (share..share + 1, 0),
            Collective::AllToAll => (share..share + 1, rank),
            Collective::ReduceScatter => (0..self.ranks, rank),
            Collective::Scan => (0..rank + 1, 0),
            _ => (0..self.ranks, 0),
        }
    }

    /// One period of the reduction of `share` over `ranks`.
    fn pattern(&self, ranks: Range<usize>, share: usize) -> Vec<f64> {
        let reduce = |offset| {
            let values = ranks.clone().map(|rank| self.value(rank, share, offset));
            let total = values.reduce(|a, b| match self.op {
                Some(ReduceOp::Product) => a * b,
                Some(ReduceOp::Min) => a.min(b),
                Some(ReduceOp::Max) => a.max(b),
                Some(ReduceOp::BitAnd) => a & b,
                Some(ReduceOp::BitOr) => a | b,
                Some(ReduceOp::BitXor) => a ^ b,
                _ => a + b,
            });
            let divisor = if self.op == Some(ReduceOp::Mean) { ranks.len() } else { 1 };
            f64::from(total.unwrap_or(0)) / divisor as f64
        };
        (0..PERIOD.min(self.len)).map(reduce).collect()
    }

    fn value(&self, rank: usize, share: usize, offset: usize) -> u8 {
        let place = ((rank * self.ranks + share) * PERIOD + offset + 1) as u64;
        let spread = place.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let noise = ((spread ^ (spread >> 29)).wrapping_mul(spread) >> 56) as u8;
        // In a large world, ranks take turns to give anything but the operator's identity.
        let turn = (rank + offset) % self.ranks;
        match self.op {
            Some(ReduceOp::Sum | ReduceOp::Mean) => u8::from(turn < 16) * (1 + noise % 7),
            Some(ReduceOp::Product) => 1 + u8::from(turn < 6) * (noise % 2),
            _ => noise % 64,
        }
    }
}

fn convert<T: Sample>(values: Vec<f64>) -> Vec<T> {
    values.into_iter().map(T::from_f64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_exactly_the_elements_that_are_wrong() -> Result<()> {
        let (collective, element, op) =
            (Collective::AllReduce, ElementType::F32, Some(ReduceOp::Sum));
        let work = Work { collective, ranks: 2, element, op, in_place: false, len: 600 };
        let ([first, untouched], [second, _]) = (work.buffers::<f32>(0)?, work.buffers::<f32>(1)?);
        let mut sum: Vec<f32> = first.iter().zip(second).map(|(a, b)| a + b).collect();
        assert_eq!(work.count_wrong(0, &sum), 0);
        (sum[0], sum[599]) = (f32::NAN, 0.0);
        assert_eq!(work.count_wrong(0, &sum), 2);
        assert_eq!(work.count_wrong(0, &untouched), 600);
        assert_eq!(work.count_wrong(0, &first), 600);
        Ok(())
    }
}
