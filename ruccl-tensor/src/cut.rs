//! Cutting a tensor along a dimension, and the checks on that.

use std::ops::Range;

use ruccl_core::{ElementType, Error, ErrorKind, Result};

use crate::exchange::{Kind, Part, Side};
use crate::tensor_type::check_size;

/// A tensor's dimensions, with one of them chosen.
#[derive(Clone, Copy)]
pub(crate) struct Cut<'a> {
    pub(crate) element: ElementType,
    pub(crate) dims: &'a [usize],
    /// It is out of range if the caller's was.
    pub(crate) dim: usize,
    pub(crate) ranks: usize,
}

impl Cut<'_> {
    pub(crate) fn extent(self) -> Result<usize> {
        self.dims.get(self.dim).copied().ok_or_else(|| {
            let problem = format!("shape {:?} has no dimension {}", self.dims, self.dim as isize);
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

    /// `counts`, if there is one for each rank, and `part` of them makes up the dimension.
    pub(crate) fn checked(self, counts: &[usize], part: Range<usize>) -> Result<Vec<usize>> {
        let (extent, dim) = (self.extent()?, self.dim);
        self.check_ranks(counts)?;
        let needed: u128 = counts[part].iter().map(|&count| count as u128).sum();
        if needed != extent as u128 {
            return Err(invalid_length(format!(
                "dimension {dim} has {extent} entries, but the counts {counts:?} need {needed}"
            )));
        }
        Ok(counts.to_vec())
    }

    pub(crate) fn check_ranks(self, counts: &[usize]) -> Result<()> {
        if counts.len() == self.ranks {
            return Ok(());
        }
        Err(invalid_length(format!("there are {} counts for {} ranks", counts.len(), self.ranks)))
    }

    /// Cuts the input into parts of extents `sent`, and joins parts of extents `received` along
    /// `joined`. All but that of an all-to-all have a single part on one side.
    pub(crate) fn part(
        self,
        kind: Kind,
        sent: &[usize],
        (joined, received): (Self, &[usize]),
    ) -> Result<Part> {
        let mut output_dims = self.dims.to_vec();
        output_dims[self.dim] = sent[0];
        output_dims[joined.dim] = received.iter().copied().fold(0, usize::saturating_add);
        check_size(self.element, &output_dims)?;
        let input = Side::new(self.dims, self.dim, sent);
        let output = Side::new(&output_dims, joined.dim, received);
        Ok(Part { kind, element: self.element, input, output, output_dims })
    }
}

fn invalid_length(problem: String) -> Error {
    Error::new(ErrorKind::InvalidLength, problem)
}
