//! Cutting a tensor along a dimension, and the checks on that.

use candle_core::Tensor;
use candle_core::shape::Dim;
use ruccl_core::{Error, ErrorKind, Result};

use crate::agreement::Terms;
use crate::exchange::{Exchange, Kind, Side};

/// A tensor's dimensions, with one of them chosen.
#[derive(Clone, Copy)]
pub(crate) struct Cut<'a> {
    tensor: &'a Tensor,
    /// It is out of range if the caller's was.
    pub(crate) dim: usize,
    ranks: usize,
}

impl<'a> Cut<'a> {
    pub(crate) fn new(tensor: &'a Tensor, dim: impl Dim, ranks: usize) -> Self {
        let dim =
            dim.to_index(tensor.shape(), "a collective").unwrap_or_else(|error| asked(&error));
        Self { tensor, dim, ranks }
    }

    pub(crate) fn extent(self) -> Result<usize> {
        self.tensor.dims().get(self.dim).copied().ok_or_else(|| {
            let problem =
                format!("shape {:?} has no dimension {}", self.tensor.dims(), self.dim as isize);
            Error::new(ErrorKind::OutOfBounds, problem)
        })
    }

    /// The extents of equal shares. `instead` is what a caller with unequal ones can use.
    pub(crate) fn evenly(self, instead: &str) -> Result<Vec<usize>> {
        let (extent, Self { dim, ranks, .. }) = (self.extent()?, self);
        if !extent.is_multiple_of(ranks) {
            return Err(invalid_length(format!(
                "the {extent} entries of dimension {dim} do not divide among {ranks} ranks; \
                 {instead} takes uneven shares"
            )));
        }
        Ok(vec![extent / ranks; ranks])
    }

    /// Checks that there is a count for each rank, and that `part` of them makes up the dimension.
    pub(crate) fn check(self, counts: &[usize], part: std::ops::Range<usize>) -> Result<()> {
        let (extent, dim) = (self.extent()?, self.dim);
        self.check_ranks(counts)?;
        let needed: u128 = counts[part].iter().map(|&count| count as u128).sum();
        if needed != extent as u128 {
            return Err(invalid_length(format!(
                "dimension {dim} has {extent} entries, but the counts {counts:?} need {needed}"
            )));
        }
        Ok(())
    }

    fn check_ranks(self, counts: &[usize]) -> Result<()> {
        if counts.len() == self.ranks {
            return Ok(());
        }
        Err(invalid_length(format!("there are {} counts for {} ranks", counts.len(), self.ranks)))
    }

    /// Cuts the input into parts of extents `sent`, and joins parts of extents `received` along
    /// `joined`. All but that of an all-to-all have a single part on one side.
    pub(crate) fn exchange(
        self,
        (kind, uneven): (Kind, bool),
        sent: &[usize],
        (joined, received): (Self, &[usize]),
    ) -> Result<Exchange> {
        if kind == Kind::AllToAll {
            self.check_ranks(received)?;
        }
        let (input, first) = (self.tensor.dims(), self.dim.min(joined.dim));
        let mut output = input.to_vec();
        output[self.dim] = sent[0];
        output[joined.dim] = received.iter().copied().fold(0, usize::saturating_add);
        self.check_size(&output)?;
        Ok(Exchange {
            kind,
            uneven,
            rows: input[..first].iter().product(),
            input: Side::new(input, first, self.dim, sent),
            output: Side::new(&output, first, joined.dim, received),
            shape: output.into(),
        })
    }

    /// candle aborts the process if it cannot allocate, so this refuses what no machine could hold.
    fn check_size(self, dims: &[usize]) -> Result<()> {
        const LIMIT: u128 = 1 << 44;
        let size = self.tensor.dtype().size_in_bytes() as u128;
        if dims.iter().fold(size, |bytes, &dim| bytes.saturating_mul(dim.max(1) as u128)) <= LIMIT {
            return Ok(());
        }
        Err(Error::new(ErrorKind::TooLarge, format!("an output of shape {dims:?} passes 16 TiB")))
    }

    /// The terms of a call on tensors that have the same shape on every rank.
    #[track_caller]
    pub(crate) fn terms(self, name: &'static str, arguments: impl std::fmt::Display) -> Terms {
        Terms::new(name, self.tensor, format!(", dim {}{arguments}", self.dim as isize))
    }

    /// The terms of a call on tensors that may differ in this dimension.
    #[track_caller]
    pub(crate) fn loose_terms(
        self,
        name: &'static str,
        arguments: impl std::fmt::Display,
    ) -> Terms {
        let mut terms = self.terms(name, arguments);
        if let Some(extent) = terms.shape.get_mut(self.dim) {
            *extent = None;
        }
        terms
    }
}

/// The dimension that candle found out of range. One counted from the end is negative.
fn asked(error: &candle_core::Error) -> usize {
    match error {
        candle_core::Error::WithBacktrace { inner, .. } => asked(inner),
        candle_core::Error::DimOutOfRange { dim, shape, .. } if *dim as usize >= shape.rank() => {
            *dim as usize
        }
        _ => usize::MAX,
    }
}

fn invalid_length(problem: String) -> Error {
    Error::new(ErrorKind::InvalidLength, problem)
}
