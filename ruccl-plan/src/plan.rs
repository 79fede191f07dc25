//! A verified schedule.

use std::sync::Arc;

use crate::layout::Layout;
use crate::limits::{MAX_EXPANDED, within};
use crate::{Area, PlanError, Schedule, Spec, verify};

/// A verified [`Schedule`]. Only verified schedules can run. Cloning a plan is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan(Arc<Schedule>);

impl Plan {
    pub(crate) fn new(schedule: Schedule) -> Result<Self, PlanError> {
        verify::verify(&schedule)?;
        Ok(Self(Arc::new(schedule)))
    }

    /// What the plan computes, and which calls it is meant for.
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    /// The plan's steps.
    pub fn schedule(&self) -> &Schedule {
        &self.0
    }

    /// Converts the plan into a schedule that can be edited and verified again.
    pub fn into_schedule(self) -> Schedule {
        Arc::unwrap_or_clone(self.0)
    }

    /// Returns an error if the plan exceeds [`MAX_EXPANDED`]. Only the `ruccl` program should use
    /// this; it may change in any release.
    #[doc(hidden)]
    pub fn check_expandable(&self) -> Result<(), PlanError> {
        let layout = self.layout();
        let chunks: usize =
            [Area::Input, Area::Output, Area::Scratch].map(|area| layout.len(area)).iter().sum();
        within("chunks to follow one by one", layout.ranks * chunks, MAX_EXPANDED)?;
        within("chunk accesses to follow one by one", self.0.accesses(), MAX_EXPANDED).map(drop)
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout::of(&self.0).expect("the layout was checked when the plan was verified")
    }
}
