//! A schedule that has been proved.

use std::sync::Arc;

use crate::layout::Layout;
use crate::{PlanError, Schedule, Spec, verify};

/// A verified [`Schedule`]: the only kind that can run. Clones share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan(Arc<Schedule>);

impl Plan {
    pub(crate) fn new(schedule: Schedule) -> Result<Self, PlanError> {
        verify::verify(&schedule)?;
        Ok(Self(Arc::new(schedule)))
    }

    /// What it computes, and which calls it is meant for.
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    /// Its steps.
    pub fn schedule(&self) -> &Schedule {
        &self.0
    }

    /// Gives up the proof, so that the steps can be changed.
    pub fn into_schedule(self) -> Schedule {
        Arc::unwrap_or_clone(self.0)
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout::of(&self.0).expect("the layout was checked when the plan was verified")
    }
}
