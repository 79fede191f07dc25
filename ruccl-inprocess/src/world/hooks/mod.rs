//! Where the [test tools](crate::testing) attach to a world.
//!
//! With any tool on, each endpoint is wrapped in one that counts, records and fails its calls. With
//! none there is no wrapper, and the rest of the world looks for tools only when it sleeps or fails.

mod baton;
mod failing;
mod watched;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ruccl_core::{Comm, Error, ErrorKind, InProcessDevice, MAX_RANKS, Result};

pub(super) use self::baton::{Baton, Stopwatch};
pub(super) use self::watched::watch;
use super::World;
use super::group::Group;
use super::state::WorldState;
use crate::settings::Settings;
use crate::sync::Mutex;
use crate::testing::{FallibleDevice, Fault, GroupId, Injector, Log, Recorder};

/// Makes the device that one rank uses in one run.
type Arm<D> = fn(&D, &Arc<Injector>, usize) -> D;

/// The tools that a world has been asked for.
#[derive(Clone, Default)]
pub(super) struct Wishes {
    faults: Vec<Fault>,
    seed: Option<u64>,
    recorder: Option<Recorder>,
    /// Counters that someone will read after the run. Otherwise each run makes its own.
    injector: Option<Arc<Injector>>,
}

/// The wishes, and how to apply them to a device.
#[derive(Clone)]
pub(super) struct Kit<D> {
    wishes: Wishes,
    arm: Option<Arm<D>>,
}

/// The tools of one run.
pub(super) struct Tools {
    injector: Arc<Injector>,
    log: Option<Arc<Log>>,
    /// Keeping a weak reference to each group keeps its address, which names it, from being reused.
    groups: Mutex<Vec<std::sync::Weak<Group>>>,
    /// Whether a buffer has refused a call with an error that passes for an injected one.
    has_impostor: AtomicBool,
}

impl<D: InProcessDevice> World<D> {
    /// Adds a fault to every run. One whose number the rank never reaches does nothing.
    #[must_use]
    pub fn with_fault(mut self, fault: Fault) -> Self {
        self.kit.wishes.faults.push(fault);
        self
    }

    /// Wraps each device in one whose allocations and copies a [`Fault`] can fail.
    pub fn with_fallible_devices(self) -> World<FallibleDevice<D>> {
        World {
            devices: self.devices.into_iter().map(FallibleDevice::new).collect(),
            ranks: self.ranks,
            settings: self.settings,
            kit: Kit { wishes: self.kit.wishes, arm: Some(FallibleDevice::armed) },
        }
    }

    /// Runs one rank at a time, and lets `seed` decide every choice: who runs next, which sender a
    /// receive from any gets, and when `test` first succeeds. The same seed, program and version of
    /// ruccl give the same run. Delays and time limits use a simulated clock.
    ///
    /// Ranks take turns only inside ruccl's calls, so a rank must not wait for another in any other
    /// way, such as on a channel. Threads that ruccl does not start cannot be scheduled:
    /// [`handles`](Self::handles) is refused, and a rank that calls
    /// [`fork`](crate::Communicator::fork) fails, both with [`ErrorKind::Unsupported`].
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.kit.wishes.seed = Some(seed);
        self
    }

    /// Writes every call to `recorder`. Reports of mismatches, deadlocks and ranks that never
    /// arrive then end with each rank's last few calls.
    #[must_use]
    pub fn with_recorder(mut self, recorder: &Recorder) -> Self {
        self.kit.wishes.recorder = Some(recorder.clone());
        self
    }

    /// Runs `program` to count what each rank does. Only the world's own faults may fail it.
    pub(crate) fn count_events<T: Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T> + Sync,
    ) -> Result<Arc<Injector>> {
        let mut world = self.clone();
        let Wishes { faults, injector, .. } = &mut world.kit.wishes;
        let counts = Arc::new(Injector::new(faults.clone(), self.ranks.min(MAX_RANKS)));
        *injector = Some(Arc::clone(&counts));
        if faults.is_empty() {
            world.run(program).map(drop)
        } else {
            world.run_each(program).map(drop)
        }?;
        Ok(counts)
    }
}

impl<D: InProcessDevice> Kit<D> {
    pub(super) fn empty() -> Self {
        Self { wishes: Wishes::default(), arm: None }
    }

    /// The tools for a new run, if any are on.
    pub(super) fn tools(&self, settings: &Settings, ranks: usize) -> Result<Option<Tools>> {
        let Wishes { faults, seed, recorder, injector } = &self.wishes;
        if faults.is_empty() && seed.is_none() && recorder.is_none() && injector.is_none() {
            return Ok(None);
        }
        faults.iter().try_for_each(|fault| fault.check(ranks, self.arm.is_some()))?;
        let fresh = || Arc::new(Injector::new(faults.clone(), ranks));
        Ok(Some(Tools {
            injector: injector.clone().unwrap_or_else(fresh),
            log: recorder.as_ref().map(|it| it.begin(settings, ranks)).transpose()?,
            groups: Mutex::default(),
            has_impostor: AtomicBool::new(false),
        }))
    }

    /// The baton for a new run, if it is seeded. It needs threads that are `supervised`.
    pub(super) fn baton(&self, ranks: usize, supervised: bool) -> Result<Option<Baton>> {
        if self.wishes.seed.is_some() && !supervised {
            let problem =
                "a seeded world cannot schedule the caller's threads; use `run`, not `handles`";
            return Err(Error::new(ErrorKind::Unsupported, problem));
        }
        Ok(self.wishes.seed.map(|seed| Baton::new(seed, ranks)))
    }

    /// The device that `rank` uses in the run of `world`.
    pub(super) fn device(&self, device: &D, world: &WorldState, rank: usize) -> D {
        match (self.arm, &world.tools) {
            (Some(arm), Some(tools)) => arm(device, &tools.injector, rank),
            _ => device.clone(),
        }
    }
}

impl Tools {
    fn name(&self, group: &Arc<Group>) -> GroupId {
        if self.log.is_some() {
            self.groups.lock().push(Arc::downgrade(group));
        }
        Arc::as_ptr(group).addr()
    }
}

impl WorldState {
    /// Lines for a report with the last few calls of `ranks`, if they are being recorded.
    pub(super) fn history(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        let log = self.tools.as_ref().and_then(|tools| tools.log.as_ref());
        log.map(|log| log.history(ranks)).unwrap_or_default()
    }
}
