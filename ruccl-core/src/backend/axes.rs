//! Rejecting arrays that a call would split in the middle of a row, or whose shapes imply a split
//! along a later axis.
//!
//! A share is a contiguous run of elements, so such a call would scramble the array.

use super::{Call, Shares};
use crate::{Collective, Error, ErrorKind, Result};

impl Call<'_> {
    /// Checks that equal shares of an `input` of this shape are whole rows, if the call cuts it.
    pub(super) fn check_rows(&self, input: &[usize], ranks: usize) -> Result<()> {
        use Collective::{AllToAll, ReduceScatter, Scatter};
        let is_cut =
            matches!(self.form.collective(), Some(Scatter { .. } | ReduceScatter | AllToAll))
                && self.form.shares == Shares::Even
                && !self.input.is_empty();
        match input.iter().find(|&&len| len != 1) {
            Some(rows) if is_cut && !rows.is_multiple_of(ranks) => {
                let problem = format!(
                    "the {rows} rows of shape {input:?} do not divide among {ranks} ranks; \
                     to cut within a row, pass a flat view"
                );
                Err(Error::new(ErrorKind::InvalidLength, problem))
            }
            _ => Ok(()),
        }
    }

    /// Checks the shapes of the input and output of a call whose lengths fit.
    pub(super) fn check_axis(&self, input: &[usize], output: &[usize], ranks: usize) -> Result<()> {
        let (part, whole, other_call) = match self.form.collective() {
            _ if self.input.is_empty() || self.output.is_empty() || ranks == 1 => return Ok(()),
            Some(Collective::AllGather) => (input, output, Some("all_gather_along")),
            Some(Collective::Gather { .. }) => (input, output, Some("gather_along")),
            Some(Collective::Scatter { .. }) => (output, input, Some("scatter_along")),
            Some(Collective::ReduceScatter) => (output, input, None),
            _ => return Ok(()),
        };
        let (axis, is_new) = match (joined_along(part, whole), stacked_along(part, whole, ranks)) {
            (Some(axis), _) => (axis, false),
            (_, Some(axis)) => (axis, true),
            _ => return Ok(()),
        };
        if part[..axis].iter().all(|&len| len == 1) {
            return Ok(());
        }
        let first = if is_new { "give the smaller that axis with insert_axis, and " } else { "" };
        let cure = match other_call.filter(|_| self.form.shares == Shares::Even) {
            Some(call) => format!("use {call} with Axis({axis})"),
            None => format!("pass views on which swap_axes(0, {axis}) has been called"),
        };
        let problem = format!(
            "the shapes {input:?} and {output:?} differ along axis {axis}, but shares lie along \
             the first; {first}{cure}"
        );
        Err(Error::new(ErrorKind::InvalidLength, problem))
    }
}

/// The one axis on which the shapes differ.
fn joined_along(part: &[usize], whole: &[usize]) -> Option<usize> {
    let axis = part.iter().zip(whole).position(|(part, whole)| part != whole)?;
    (part[axis + 1..] == whole[axis + 1..]).then_some(axis)
}

/// The first axis at which `whole` is `part` with a new dimension of `ranks` inserted.
fn stacked_along(part: &[usize], whole: &[usize], ranks: usize) -> Option<usize> {
    (0..=part.len()).find(|&axis| whole == [&part[..axis], &[ranks], &part[axis..]].concat())
}
