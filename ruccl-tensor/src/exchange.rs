//! A collective along a dimension, as calls on flat buffers.
//!
//! A communicator wants each rank's share in one piece. Along the first dimension it is, and the
//! call goes straight from the input to the output. Along a later one, that holds for each *row*,
//! which is one index of the dimensions in front. Long rows go one at a time, still with no copy,
//! and short ones go a block at a time, regrouped by rank in a small buffer.

use std::ops::Range;

use ruccl_core::{Communicator, ElementType, ReduceOp, Result};

use crate::{Runs, Step, Storage};

/// The most bytes of short rows that are regrouped for one call.
const BLOCK: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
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
#[derive(Debug)]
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
    /// From a tensor whose rows begin at `start`, to a buffer in which they are regrouped.
    fn group(&self, start: usize) -> Runs {
        let &Self { count, run, stride, offset, grouped } = self;
        Runs { count, len: run, starts: [start + offset, grouped], strides: [stride, run] }
    }

    /// The reverse of [`group`](Self::group).
    fn spread(&self, start: usize) -> Runs {
        let &Self { count, run, stride, offset, grouped } = self;
        Runs { count, len: run, starts: [grouped, start + offset], strides: [run, stride] }
    }
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub(crate) kind: Kind,
    pub(crate) uneven: bool,
    pub(crate) rows: usize,
    pub(crate) input: Side,
    pub(crate) output: Side,
    pub(crate) element: ElementType,
    pub(crate) output_dims: Vec<usize>,
}

impl Exchange {
    /// A call whose output is shaped like its input.
    pub(crate) fn element_wise(kind: Kind, element: ElementType, dims: &[usize]) -> Self {
        let side = || Side::whole(dims.iter().product());
        let (input, output, output_dims) = (side(), side(), dims.to_vec());
        Self { kind, uneven: false, rows: 1, input, output, element, output_dims }
    }

    /// The input is contiguous, from `start` on.
    pub(crate) fn run<A, S: Storage<A>>(
        &self,
        comm: &impl Communicator,
        input: &S,
        start: usize,
    ) -> Result<S> {
        let mut output = input.new_zeros(self.output_dims.iter().product())?;
        let kept = match self.kind {
            Kind::Keep(share) => self.input.shares(self.rows).nth(share),
            Kind::Broadcast(root) if root == comm.rank() => self.input.shares(self.rows).next(),
            _ => None,
        };
        if let Some(share) = kept {
            input.copy_runs(&mut output, Share { grouped: 0, ..share }.group(start))?;
        }
        let per_call = self.rows_per_call();
        for first in (0..self.rows).step_by(per_call) {
            let rows = first..self.rows.min(first + per_call);
            self.run_block(comm, (input, start), &mut output, rows)?;
        }
        Ok(output)
    }

    /// It is the same on every rank.
    fn rows_per_call(&self) -> usize {
        // The lengths of its rows differ from rank to rank.
        if self.kind == Kind::AllToAll && self.uneven {
            return self.rows.max(1);
        }
        let row = self.input.row_len().max(self.output.row_len()) * self.element.size();
        (BLOCK / row.max(1)).max(1)
    }

    fn run_block<A, S: Storage<A>>(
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
            grouped = input.new_zeros(from.len())?;
            for share in self.input.shares(rows.len()) {
                input.copy_runs(&mut grouped, share.group(from.start))?;
            }
            source = (&grouped, 0..from.len());
        }
        if !self.output.is_interleaved(rows.len()) {
            return S::lend(comm, step, source, (output, to));
        }
        let mut result = input.new_zeros(to.len())?;
        S::lend(comm, step, source, (&mut result, 0..to.len()))?;
        self.output
            .shares(rows.len())
            .try_for_each(|share| result.copy_runs(output, share.spread(to.start)))
    }

    fn step<'a>(&self, sent: &'a [usize], received: &'a [usize]) -> Option<Step<'a>> {
        Some(match self.kind {
            Kind::Keep(_) => return None,
            Kind::Broadcast(root) => Step::Broadcast { root },
            Kind::AllReduce(op) => Step::AllReduce { op },
            Kind::AllGather => Step::AllGather { counts: self.uneven.then_some(received) },
            Kind::ReduceScatter(op) => {
                Step::ReduceScatter { op, counts: self.uneven.then_some(sent) }
            }
            Kind::AllToAll => Step::AllToAll { counts: self.uneven.then_some([sent, received]) },
        })
    }
}
