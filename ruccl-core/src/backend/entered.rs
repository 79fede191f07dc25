//! The beginning of a call on a device that has an engine.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::engine::{Engine, Fence};

/// A device's engine, after a call has entered it. The code that launches the call's job must call
/// `exit`.
#[derive(Clone)]
pub struct Entered {
    /// The engine. Nothing else can access the call's regions on the device.
    pub engine: Arc<dyn Engine>,
    /// The fence that the engine's `enter` returned.
    pub fence: Fence,
}

impl fmt::Debug for Entered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entered").finish_non_exhaustive()
    }
}

/// Enters the device's engine, if it has one. The buffers must have been lent already.
#[inline]
pub(super) fn enter(engine: Option<&Arc<dyn Engine>>) -> Result<Option<Entered>> {
    let enter = |engine: &Arc<dyn Engine>| {
        Ok(Entered { fence: engine.enter()?, engine: Arc::clone(engine) })
    };
    engine.map(enter).transpose()
}
