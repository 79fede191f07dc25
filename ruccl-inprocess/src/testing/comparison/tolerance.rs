//! How far a value may be from one rank's.

use ruccl_core::observation::Snapshot;

use super::value::Value;

/// How many times the tolerance a single element may be off. One element is noisier than the norm of many.
const ELEMENT_SLACK: f64 = 10.0;

#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    /// The part of `scale` by which values may differ in norm.
    pub(super) relative: f64,
    pub(super) scale: f64,
    /// Whether single elements are judged too. A tolerance that the user has set is only for the norm.
    pub(super) is_default: bool,
}

impl Tolerance {
    pub(super) fn admits(self, found: &Snapshot, due: &Snapshot) -> bool {
        self.admits_norm(found.distance(due)) && self.outlier(found, due).is_none()
    }

    pub(super) fn admits_norm(self, distance: f64) -> bool {
        distance.is_finite() && distance <= self.relative * self.scale
    }

    /// The first element that is too far off by itself, in two values of one form.
    ///
    /// The norm misses that beside huge elements, such as a mask's -1e9. An element may be all rounding, so it counts
    /// as no smaller than 1, or than the median of those that differ.
    pub(super) fn outlier(self, found: &Snapshot, due: &Snapshot) -> Option<usize> {
        let indices = (0..due.words.len()).filter(|_| self.is_default);
        let is_off = |index: usize, least: f64| {
            found.gap(due, index)
                > ELEMENT_SLACK * self.relative * due.number(index).abs().max(least)
        };
        indices.clone().find(|&index| is_off(index, 1.0))?;
        let differing = indices.clone().filter(|&index| found.gap(due, index) > 0.0);
        let mut sizes = Vec::from_iter(differing.map(|index| due.number(index).abs()));
        let middle = (sizes.len() - 1) / 2;
        let median = *sizes.select_nth_unstable_by(middle, f64::total_cmp).1;
        indices.into_iter().find(|&index| is_off(index, median.max(1.0)))
    }
}
