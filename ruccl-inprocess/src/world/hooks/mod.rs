//! Where the [test tools](crate::testing) attach to a world.
//!
//! With any tool on, each endpoint is wrapped in a back end that counts, records, schedules
//! and fails its calls. Coroutines need it too, so that a poll gives up its turn. Otherwise there is no
//! wrapper, so the tools cost nothing.

mod backend;
mod explorer;
mod rank;
mod ticket;

use std::sync::Arc;

use ruccl_core::Result;

pub(super) use self::backend::wrap;
use self::explorer::Explorer;
use super::matching::Shared;
use crate::settings::Settings;
use crate::testing::{Choices, Fault, Injector, Log, Recorder, RunObserver};

/// The tools that a world has been asked for.
#[derive(Clone, Default)]
pub(super) struct Tools {
    pub(super) faults: Vec<Fault>,
    pub(super) seed: Option<u64>,
    /// The choices of `explore_all` or of a replayed schedule, which replace a seed.
    pub(super) choices: Option<Choices>,
    pub(super) recorder: Option<Recorder>,
    pub(super) observer: Option<Arc<RunObserver>>,
    /// The fault counters, if `try_every_fault` reads them after the run. Otherwise each run makes its own.
    pub(super) injector: Option<Arc<Injector>>,
}

/// The state of the tools in one run.
pub(super) struct Hooks {
    shared: Arc<Shared>,
    pub(super) injector: Arc<Injector>,
    log: Option<Arc<Log>>,
    observer: Option<Arc<RunObserver>>,
    explorer: Option<Arc<Explorer>>,
    /// False if it is there only for coroutines.
    has_tools: bool,
}

impl Hooks {
    /// The hooks for a new run, if it has a tool or a scheduler.
    pub(super) fn new(
        tools: &Tools,
        shared: &Arc<Shared>,
        settings: &Settings,
        ranks: usize,
    ) -> Result<Option<Arc<Self>>> {
        let Tools { faults, seed, choices, recorder, observer, injector } = tools;
        let is_watched = recorder.is_some() || observer.is_some() || injector.is_some();
        let has_tools = is_watched || !faults.is_empty() || seed.is_some() || choices.is_some();
        if !has_tools && shared.waiting.scheduler.is_none() {
            return Ok(None);
        }
        Ok(Some(Arc::new(Self {
            shared: Arc::clone(shared),
            injector: injector
                .clone()
                .unwrap_or_else(|| Arc::new(Injector::new(faults.clone(), ranks))),
            log: recorder.as_ref().map(|it| it.begin(settings, ranks)).transpose()?,
            observer: observer.clone(),
            explorer: choices
                .as_ref()
                .map(Choices::begin_run)
                .transpose()?
                .map(|it| Explorer::new(shared, it)),
            has_tools,
        })))
    }
}
