//! A collective along a dimension, as calls on flat buffers.
//!
//! A communicator wants each rank's share in one piece. Along the first dimension it is, and the
//! call goes straight from the input to the output. Along a later one, that holds for each *row*,
//! which is one index of the dimensions in front. Long rows go one at a time, still with no copy,
//! and short ones go a block at a time, regrouped by rank in a small buffer.

use std::ops::Range;

use candle_core::Shape;
use ruccl_core::{Communicator, ReduceOp, Result};

use crate::storage::{Lendable, Step};
use crate::to_ruccl_error;

/// The most bytes of short rows that are regrouped for one call.
const BLOCK: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The output is this share of the input, and nothing travels.
    Keep(usize),
    Broadcast(usize),
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
}

/// How one row of a tensor is divided: `repeats` times over, a run of each of these lengths.
pub(crate) struct Side {
    repeats: usize,
    runs: Vec<usize>,
}

impl Side {
    /// A row, which starts at dimension `first`, is cut along `dim` into parts of these extents.
    pub(crate) fn new(dims: &[usize], first: usize, dim: usize, extents: &[usize]) -> Self {
        let inner: usize = dims[dim + 1..].iter().product();
        let runs = extents.iter().map(|extent| extent * inner).collect();
        Self { repeats: dims[first..dim].iter().product(), runs }
    }

    fn whole(len: usize) -> Self {
        Self { repeats: 1, runs: vec![len] }
    }

    fn row_len(&self) -> usize {
        self.repeats * self.runs.iter().sum::<usize>()
    }

    fn counts(&self, rows: usize) -> Vec<usize> {
        self.runs.iter().map(|run| run * self.repeats * rows).collect()
    }

    fn is_interleaved(&self, rows: usize) -> bool {
        self.runs.len() > 1 && self.repeats * rows > 1
    }

    /// For each share of `rows` rows, where its elements lie in the tensor and when regrouped.
    fn shares(&self, rows: usize) -> impl Iterator<Item = Share> {
        let (count, stride) = (self.repeats * rows, self.runs.iter().sum());
        let place = move |start: &mut usize, &run: &usize| {
            let offset = std::mem::replace(start, *start + run);
            Some(Share { count, run, stride, offset, grouped: offset * count })
        };
        self.runs.iter().scan(0, place).filter(|share| share.count * share.run > 0)
    }
}

/// `count` runs, which lie `stride` apart from `offset` on, or end to end from `grouped` on.
struct Share {
    count: usize,
    run: usize,
    stride: usize,
    offset: usize,
    grouped: usize,
}

impl Share {
    fn group<S: Lendable>(&self, (tensor, start): (&S, usize), buffer: &mut S) -> Result<()> {
        let &Self { count, run, stride, offset, grouped } = self;
        tensor
            .copy2d(buffer, count, run, stride, run, start + offset, grouped)
            .map_err(to_ruccl_error)
    }

    fn spread<S: Lendable>(&self, buffer: &S, (tensor, start): (&mut S, usize)) -> Result<()> {
        let &Self { count, run, stride, offset, grouped } = self;
        buffer
            .copy2d(tensor, count, run, run, stride, grouped, start + offset)
            .map_err(to_ruccl_error)
    }
}

pub(crate) struct Exchange {
    pub(crate) kind: Kind,
    pub(crate) uneven: bool,
    pub(crate) rows: usize,
    pub(crate) input: Side,
    pub(crate) output: Side,
    pub(crate) shape: Shape,
}

impl Exchange {
    /// A call whose output is shaped like its input.
    pub(crate) fn element_wise(kind: Kind, dims: &[usize]) -> Self {
        let side = || Side::whole(dims.iter().product());
        Self { kind, uneven: false, rows: 1, input: side(), output: side(), shape: dims.into() }
    }

    /// The input is contiguous, from `start` on.
    pub(crate) fn run<S: Lendable>(
        &self,
        comm: &impl Communicator,
        input: &S,
        start: usize,
    ) -> Result<S> {
        let mut output = input.zeros(self.shape.elem_count())?;
        let kept = match self.kind {
            Kind::Keep(share) => self.input.shares(self.rows).nth(share),
            Kind::Broadcast(root) if root == comm.rank() => self.input.shares(self.rows).next(),
            _ => None,
        };
        if let Some(share) = kept {
            Share { grouped: 0, ..share }.group((input, start), &mut output)?;
        }
        let per_call = self.rows_per_call(input.dtype().size_in_bytes());
        for first in (0..self.rows).step_by(per_call) {
            let rows = first..self.rows.min(first + per_call);
            self.run_block(comm, (input, start), &mut output, rows)?;
        }
        Ok(output)
    }

    /// It is the same on every rank.
    fn rows_per_call(&self, element_size: usize) -> usize {
        // The lengths of its rows differ from rank to rank.
        if self.kind == Kind::AllToAll && self.uneven {
            return self.rows.max(1);
        }
        let row = self.input.row_len().max(self.output.row_len()) * element_size;
        (BLOCK / row.max(1)).max(1)
    }

    fn run_block<S: Lendable>(
        &self,
        comm: &impl Communicator,
        (input, start): (&S, usize),
        output: &mut S,
        rows: Range<usize>,
    ) -> Result<()> {
        let (sent, received) = (self.input.counts(rows.len()), self.output.counts(rows.len()));
        let Some(step) = self.step(&sent, &received) else { return Ok(()) };
        let span = |side: &Side, start| {
            start + rows.start * side.row_len()..start + rows.end * side.row_len()
        };
        let (from, to) = (span(&self.input, start), span(&self.output, 0));

        let mut grouped;
        let mut source = (input, from.clone());
        if self.input.is_interleaved(rows.len()) {
            grouped = input.zeros(from.len())?;
            for share in self.input.shares(rows.len()) {
                share.group((input, from.start), &mut grouped)?;
            }
            source = (&grouped, 0..from.len());
        }
        if !self.output.is_interleaved(rows.len()) {
            return S::lend(comm, step, source, (output, to));
        }
        let mut result = input.zeros(to.len())?;
        S::lend(comm, step, source, (&mut result, 0..to.len()))?;
        self.output
            .shares(rows.len())
            .try_for_each(|share| share.spread(&result, (output, to.start)))
    }

    fn step<'a>(&self, sent: &'a [usize], received: &'a [usize]) -> Option<Step<'a>> {
        Some(match self.kind {
            Kind::Keep(_) => return None,
            Kind::Broadcast(root) => Step::Broadcast(root),
            Kind::AllReduce(op) => Step::AllReduce(op),
            Kind::AllGather => Step::AllGather(self.uneven.then_some(received)),
            Kind::ReduceScatter(op) => Step::ReduceScatter(op, self.uneven.then_some(sent)),
            Kind::AllToAll => Step::AllToAll(self.uneven.then_some([sent, received])),
        })
    }
}
