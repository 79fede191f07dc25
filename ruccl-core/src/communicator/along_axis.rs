//! Gathering and scattering ndarray's arrays along any axis.
//!
//! Shares are runs in row-major order, so each call swaps its axis with the first in both views.

use ndarray::{ArrayRef, Axis, Dimension};

use super::phases::Phases;
use crate::backend::Summary;
use crate::{Collective, CollectiveStats, Element, Error, ErrorKind, Result};

/// Runs `collective`, which is a gather, an all-gather or a scatter.
pub(super) fn run<T: Element, I: Dimension>(
    phases: Phases<'_>,
    collective: Collective,
    input: &ArrayRef<T, I>,
    output: &mut ArrayRef<T, I>,
    Axis(axis): Axis,
) -> Result<CollectiveStats> {
    let phases = phases.with_root(collective.root());
    let (part, whole) = match collective {
        Collective::Scatter { .. } => (output.shape(), input.shape()),
        _ => (input.shape(), output.shape()),
    };
    let has_whole = collective.root().is_none_or(|root| root == phases.rank());
    phases.all_or_none(check_shapes(part, has_whole.then_some(whole), axis, phases.ranks()))?;
    let element = T::TYPE;
    let summary = Summary::default()
        .with("operation", axis)
        .with("element type", element)
        .with("shape", part);
    phases.agree(summary, &format!("{part:?} x {element}, axis {axis}"))?;

    let (mut input, mut output) = (input.view().into_dyn(), output.view_mut().into_dyn());
    // An array that the call ignores may have any number of axes.
    if axis < input.ndim() {
        input.swap_axes(0, axis);
    }
    if axis < output.ndim() {
        output.swap_axes(0, axis);
    }
    phases.on_host().out_of_place(phases.form(collective), &input, &mut output)
}

fn check_shapes(part: &[usize], whole: Option<&[usize]>, axis: usize, ranks: usize) -> Result<()> {
    let mut joined = part.to_vec();
    let len = joined.get_mut(axis).ok_or_else(|| {
        let problem = format!("an array of shape {part:?} has no axis {axis}");
        Error::new(ErrorKind::OutOfBounds, problem)
    })?;
    *len = len.saturating_mul(ranks);
    whole.filter(|&whole| whole != joined).map_or(Ok(()), |whole| {
        let problem = format!(
            "{ranks} arrays of shape {part:?} make {joined:?} along axis {axis}, and not {whole:?}"
        );
        Err(Error::new(ErrorKind::InvalidLength, problem))
    })
}
