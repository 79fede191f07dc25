//! What each rank's buffers hold before a case, and what its output must hold after. Nothing here
//! knows of plans, chunks or kernels.

use std::ops::Range;

use ruccl_core::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scan, Scatter,
};

use super::arithmetic;
use super::case::CaseOperation::{CopyRange, Even, Shift, Uneven};
use super::case::{CallStyle, Case, Choice};
use crate::PointToPointTransfer;
use crate::random::hash;

/// A range is copied from here to [`RANGE_TO`], in buffers with [`RANGE_SLACK`] elements to spare.
const RANGE_FROM: usize = 1;
const RANGE_TO: usize = 2;
const RANGE_SLACK: usize = 3;

/// One rank's buffers. A call in place has only an output.
#[derive(Debug, Hash)]
pub(super) struct Contents {
    pub(super) input: Vec<u64>,
    pub(super) output: Vec<u64>,
}

impl Case {
    pub(super) fn before(&self, rank: usize) -> Contents {
        let input = self.values(rank, 0..self.input_len(rank)).collect();
        match self.style {
            CallStyle::InPlace => Contents { input: Vec::new(), output: input },
            CallStyle::Into => Contents { input, output: self.initial_output(rank) },
            CallStyle::Allocating => Contents { input, output: Vec::new() },
        }
    }

    /// The range that one caller copies.
    pub(super) fn transfer(&self) -> PointToPointTransfer {
        let range = RANGE_FROM..RANGE_FROM + self.len;
        PointToPointTransfer::new(self.root(), range, self.peer(), RANGE_TO)
    }

    /// The output of `rank`, which held `before`.
    pub(super) fn expected(&self, rank: usize, before: &[u64]) -> Vec<u64> {
        let (root, len, in_place) = (self.root(), self.len, self.style == CallStyle::InPlace);
        let all = 0..self.ranks;
        let collective = match self.operation {
            Even(collective) | Uneven(collective) => collective,
            Shift => return self.values((rank + self.ranks - 1) % self.ranks, 0..len).collect(),
            CopyRange if rank != self.peer() => return before.to_vec(),
            CopyRange => {
                return patch(before, RANGE_TO, self.values(root, RANGE_FROM..RANGE_FROM + len));
            }
        };
        match collective {
            Reduce { .. } | Gather { .. } if rank != root => before.to_vec(),
            Broadcast { .. } => self.values(root, 0..len).collect(),
            Reduce { .. } | AllReduce => self.reduced(all, 0..len),
            Scan if self.is_exclusive && rank == 0 => {
                vec![arithmetic::identity(self.element, self.op); len]
            }
            Scan if self.is_exclusive => self.reduced(0..rank, 0..len),
            Scan => self.reduced(0..rank + 1, 0..len),
            AllGather if in_place => all.flat_map(|q| self.values(q, self.share(q, q))).collect(),
            Gather { .. } | AllGather => {
                all.flat_map(|q| self.values(q, 0..self.count(q, rank))).collect()
            }
            Scatter { .. } => self.values(root, self.share(root, rank)).collect(),
            ReduceScatter if in_place => {
                patch(before, rank * len, self.reduced(all, self.share(rank, rank)))
            }
            ReduceScatter => self.reduced(all, self.share(rank, rank)),
            AllToAll => all.flat_map(|q| self.values(q, self.share(q, rank))).collect(),
            _ => unreachable!("the reference lacks {collective}"),
        }
    }

    /// The length of the input of `rank`, or of its one buffer.
    fn input_len(&self, rank: usize) -> usize {
        let all_shares = self.share(rank, self.ranks - 1).end;
        match self.operation {
            Even(it) | Uneven(it) => match it {
                Scatter { .. } if rank != self.root() => 0,
                AllGather if self.style == CallStyle::InPlace => all_shares,
                Scatter { .. } | ReduceScatter | AllToAll => all_shares,
                _ => self.count(rank, rank),
            },
            CopyRange => self.len + RANGE_SLACK,
            Shift => self.len,
        }
    }

    /// What a separate output starts with, so that an element left unwritten shows.
    fn initial_output(&self, rank: usize) -> Vec<u64> {
        let len = match self.operation {
            Even(it) | Uneven(it) => match it {
                Reduce { .. } | Gather { .. } if rank != self.root() => 0,
                Gather { .. } | AllGather | AllToAll => self.counts(|q| (q, rank)).iter().sum(),
                _ => self.count(rank, rank),
            },
            CopyRange | Shift => self.input_len(rank),
        };
        let seed = self.random(Choice::InitialOutput, rank);
        (0..len).map(|index| arithmetic::truncate(self.element, hash(seed, index))).collect()
    }

    /// Where the share for `to` lies in the input of `from`.
    fn share(&self, from: usize, to: usize) -> Range<usize> {
        let start = (0..to).map(|earlier| self.count(from, earlier)).sum();
        start..start + self.count(from, to)
    }

    fn values(&self, rank: usize, range: Range<usize>) -> impl Iterator<Item = u64> {
        let seed = self.random(Choice::Input, rank);
        range.map(move |index| self.element_from(hash(seed, index)))
    }

    fn reduced(&self, ranks: Range<usize>, range: Range<usize>) -> Vec<u64> {
        let mut inputs: Vec<_> = ranks.map(|rank| self.values(rank, range.clone())).collect();
        let mut column = Vec::new();
        let reduce_next = |_| {
            column.clear();
            column.extend(inputs.iter_mut().filter_map(Iterator::next));
            match self.op {
                Some(op) => arithmetic::reduce(self.element, op, &column),
                None => column.iter().copied().reduce(arithmetic::own_operator).unwrap_or_default(),
            }
        };
        range.map(reduce_next).collect()
    }
}

fn patch(before: &[u64], offset: usize, values: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut after = before.to_vec();
    after[offset..].iter_mut().zip(values).for_each(|(old, new)| *old = new);
    after
}
