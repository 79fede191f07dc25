//! How the tensors of a call lie in its two flat buffers.
//!
//! A communicator wants each rank's share in one piece. A single tensor that is cut along its first
//! dimension is like that already. Otherwise the shares are packed, by rank and then by tensor.

use ruccl_core::{ElementType, Error, ErrorKind, ReduceOp, Result};

use crate::step::Flat;
use crate::{Runs, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// The output is this share of the input, and nothing travels.
    Keep(usize),
    Broadcast(usize),
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
    /// Each rank has counts of its own.
    AllToAllV,
}

/// How a tensor is divided into shares: `repeats` times over, a run of each of these lengths.
#[derive(Debug)]
pub(crate) struct Side {
    repeats: usize,
    runs: Vec<usize>,
}

impl Side {
    /// A tensor is cut along `dim` into parts of these extents.
    pub(crate) fn new(dims: &[usize], dim: usize, extents: &[usize]) -> Self {
        let inner: usize = dims[dim + 1..].iter().product();
        let runs = extents.iter().map(|extent| extent * inner).collect();
        Self { repeats: dims[..dim].iter().product(), runs }
    }

    pub(crate) fn whole(dims: &[usize]) -> Self {
        Self { repeats: 1, runs: vec![dims.iter().product()] }
    }
}

/// What a call does with one tensor.
#[derive(Debug)]
pub(crate) struct Part {
    pub(crate) kind: Kind,
    pub(crate) element: ElementType,
    pub(crate) input: Side,
    pub(crate) output: Side,
    pub(crate) output_dims: Vec<usize>,
}

/// How some tensors lie in one flat buffer.
#[derive(Debug)]
pub(crate) struct Packing {
    /// The length of each share.
    counts: Vec<usize>,
    /// For each tensor and share, the copy from the tensor to the buffer.
    copies: Vec<Vec<Runs>>,
}

impl Packing {
    fn new(sides: &[&Side]) -> Self {
        let mut counts = vec![0; sides[0].runs.len()];
        let (mut copies, mut packed) = (vec![Vec::<Runs>::new(); sides.len()], 0);
        let strides = Vec::from_iter(sides.iter().map(|side| side.runs.iter().sum()));
        for (share, total) in counts.iter_mut().enumerate() {
            for ((side, copies), &stride) in sides.iter().zip(&mut copies).zip(&strides) {
                let (count, len) = (side.repeats, side.runs[share]);
                let start = copies.last().map_or(0, |last| last.starts[0] + last.len);
                copies.push(Runs { count, len, starts: [start, packed], strides: [stride, len] });
                packed += count * len;
                *total += count * len;
            }
        }
        Self { counts, copies }
    }

    pub(crate) fn len(&self) -> usize {
        self.counts.iter().sum()
    }

    /// Whether the buffer is just one tensor, in its own order.
    pub(crate) fn is_direct(&self) -> bool {
        matches!(&self.copies[..], [copies] if copies.len() == 1 || copies[0].count <= 1)
    }

    /// The copies that put tensor number `index`, which begins at `start` of its storage, in the buffer.
    pub(crate) fn pack(&self, index: usize, start: usize) -> impl Iterator<Item = Runs> {
        let copies = self.copies[index].iter().filter(|runs| runs.count * runs.len > 0);
        copies.map(move |&runs| Runs { starts: [start + runs.starts[0], runs.starts[1]], ..runs })
    }

    /// The copies that take tensor number `index` out of the buffer.
    pub(crate) fn unpack(&self, index: usize) -> impl Iterator<Item = Runs> {
        let swap = |[a, b]: [usize; 2]| [b, a];
        let copies = self.pack(index, 0);
        copies.map(move |runs| Runs {
            starts: swap(runs.starts),
            strides: swap(runs.strides),
            ..runs
        })
    }

    /// The copy of one `share` of the only tensor to a buffer of its own.
    pub(crate) fn keep(&self, share: usize, start: usize) -> Option<Runs> {
        let runs = self.copies[0][share];
        (runs.count * runs.len > 0).then_some(Runs { starts: [start + runs.starts[0], 0], ..runs })
    }

    fn uneven_counts(&self) -> Option<&[usize]> {
        Some(&self.counts[..]).filter(|counts| counts.iter().any(|&count| count != counts[0]))
    }
}

/// One collective on the flat buffers of one or more tensors.
#[derive(Debug)]
pub(crate) struct Exchange {
    pub(crate) kind: Kind,
    pub(crate) element: ElementType,
    pub(crate) input: Packing,
    pub(crate) output: Packing,
    pub(crate) output_dims: Vec<Vec<usize>>,
}

impl Exchange {
    /// There is at least one of `parts`.
    pub(crate) fn new(parts: Vec<Part>) -> Result<Self> {
        let Part { kind, element, .. } = parts[0];
        let invalid = |problem: String| Err(Error::new(ErrorKind::InvalidArgument, problem));
        if let Some(other) = parts.iter().find(|part| part.element != element) {
            let other = other.element;
            return invalid(format!("one call has one element type, not {element} and {other}"));
        }
        if parts[1..].iter().any(|part| part.kind != kind || matches!(kind, Kind::Keep(_))) {
            return invalid("these operations cannot share a call".into());
        }
        let input = Packing::new(&Vec::from_iter(parts.iter().map(|part| &part.input)));
        let output = Packing::new(&Vec::from_iter(parts.iter().map(|part| &part.output)));
        let output_dims = parts.into_iter().map(|part| part.output_dims).collect();
        Ok(Self { kind, element, input, output, output_dims })
    }

    /// Whether a call on a packed input leaves the output in its place.
    pub(crate) fn is_in_place(&self) -> bool {
        matches!(self.kind, Kind::Broadcast(_) | Kind::AllReduce(_))
    }

    /// The call, whose input has been packed unless it `is_direct`.
    pub(crate) fn step(&self, is_direct: bool) -> Step<'_> {
        Step(match self.kind {
            Kind::Keep(_) => Flat::Barrier,
            Kind::Broadcast(root) => Flat::Broadcast { root },
            Kind::AllReduce(op) if is_direct => Flat::AllReduceInto { op },
            Kind::AllReduce(op) => Flat::AllReduce { op },
            Kind::AllGather => Flat::AllGather { counts: self.output.uneven_counts() },
            Kind::ReduceScatter(op) => {
                Flat::ReduceScatter { op, counts: self.input.uneven_counts() }
            }
            Kind::AllToAll => Flat::AllToAll { counts: None },
            Kind::AllToAllV => {
                Flat::AllToAll { counts: Some([&self.input.counts, &self.output.counts]) }
            }
        })
    }
}
