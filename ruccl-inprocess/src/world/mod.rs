//! The interface with a thread for each rank.
//!
//! Below this file, `run.rs` and `watchdog.rs` are four layers, each of which uses only those after it: [`hooks`],
//! [`matching`], [`diagnosis`] and [`waiting`]. `PROTOCOL.md`, beside this file, explains how ranks
//! meet.

mod diagnosis;
mod hooks;
mod matching;
mod run;
mod waiting;
mod watchdog;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::{
    Comm, Communicator, CpuDevice, Error, ErrorKind, InProcessDevice, MAX_RANKS, Result,
};

use self::hooks::{Hooks, Tools};
use self::matching::{Endpoint, Mode, Shared};
use self::waiting::Scheduler;
use crate::settings::{Settings, setters};
use crate::testing::{Choices, FallibleDevice, Fault, Injector, Recorder};

/// Ranks that run as threads of this process.
///
/// ```
/// use ruccl_inprocess::{Communicator, ErrorKind, World};
///
/// let error = World::cpu(2)
///     .run(|comm| {
///         let peer = 1 - comm.rank();
///         comm.send(&[1u8], peer, 0)?; // both send first
///         comm.recv(&mut [0u8], peer, 0)
///     })
///     .unwrap_err();
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
/// ```
///
/// Every call is checked against its peers'. Once every member has arrived, blocked or gone, a
/// mismatch, a deadlock or a lost rank is an error that names ranks, values and `file:line`. No
/// clock decides this, so a slow rank is never blamed. Waits that ruccl cannot see, such as for a
/// mutex, are caught only by a [time limit](Self::with_time_limit). Tests should ask for
/// [strict checks](Self::with_strict_checks).
///
/// A `World` is only a description. Each run starts afresh, and shares nothing with any other.
#[derive(Clone)]
pub struct World<D = CpuDevice> {
    devices: Vec<D>,
    /// As asked for. Beyond the limit, `devices` is cut short.
    ranks: usize,
    settings: Settings,
    tools: Tools,
    time_limit: Option<Duration>,
    /// Makes the device that one rank uses in one run, if faults can strike devices.
    fallible: Option<WithInjector<D>>,
}

/// The time limit of a world with strict checks, unless it is given another.
const STRICT_TIME_LIMIT: Duration = Duration::from_secs(60);

type WithInjector<D> = fn(&D, &Arc<Injector>, usize) -> D;

impl World {
    /// A world of 1 to [`MAX_RANKS`] ranks on host memory.
    pub fn cpu(ranks: usize) -> Self {
        Self { ranks, ..Self::new(vec![CpuDevice::default(); ranks.min(MAX_RANKS)]) }
    }
}

impl<D: InProcessDevice> World<D> {
    /// A world with one rank on each of `devices`, of which there are 1 to [`MAX_RANKS`]. A device
    /// may be given several times.
    pub fn new(devices: impl IntoIterator<Item = D>) -> Self {
        let devices: Vec<D> = devices.into_iter().collect();
        let (settings, tools) = (Settings::new(), Tools::default());
        Self { ranks: devices.len(), devices, settings, tools, time_limit: None, fallible: None }
    }

    fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    setters!();

    /// Fails programs that are suspect as well as those that are wrong. It is meant for tests.
    ///
    /// - A collective without a [label](crate::Communicator::with_label) must come from one line on all
    ///   ranks, though a root may use another.
    /// - A result must not be dropped with a request that owns its buffer.
    /// - Two threads of a rank must use a group in an order that ruccl can see to be fixed.
    /// - There is a [time limit](Self::with_time_limit) of 60 seconds, unless another is given.
    ///
    /// ```
    /// use ruccl_inprocess::{Communicator, ErrorKind, ReduceOp::Sum, World};
    ///
    /// let error = World::cpu(2).with_strict_checks().run(|comm| {
    ///     let (mut loss, mut accuracy) = ([0.5f32], [0.9f32]);
    ///     if comm.rank() == 0 {
    ///         comm.all_reduce(&mut loss, Sum)?; // rank 1 leaves this out
    ///     }
    ///     comm.all_reduce(&mut accuracy, Sum)
    /// });
    /// assert_eq!(error.unwrap_err().kind(), ErrorKind::Mismatch);
    /// ```
    #[must_use]
    pub fn with_strict_checks(mut self) -> Self {
        self.tools.is_strict = true;
        self.time_limit.get_or_insert(STRICT_TIME_LIMIT);
        self
    }

    /// Gives every rank's handle this [time limit](crate::Communicator::with_time_limit), which catches
    /// waits outside ruccl. In a seeded world it also limits, in real time, how long a rank may keep
    /// its turn.
    #[must_use]
    pub fn with_time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// Adds a fault to every run. One whose number the rank never reaches does nothing.
    #[must_use]
    pub fn with_fault(mut self, fault: Fault) -> Self {
        self.tools.faults.push(fault);
        self
    }

    /// Wraps each device in one whose allocations and copies a [`Fault`] can fail.
    pub fn with_fallible_devices(self) -> World<FallibleDevice<D>> {
        World {
            devices: self.devices.into_iter().map(FallibleDevice::new).collect(),
            ranks: self.ranks,
            settings: self.settings,
            tools: self.tools,
            time_limit: self.time_limit,
            fallible: Some(FallibleDevice::with_injector),
        }
    }

    /// Runs one rank at a time, and lets `seed` decide every choice: who runs next, which sender a
    /// receive from any gets, and when `test` first succeeds. The same seed, program and version of
    /// ruccl give the same run. Delays and time limits use a simulated clock.
    ///
    /// Ranks take turns only inside ruccl's calls, so a rank must not wait for another in any other
    /// way, such as on a channel. Threads from [`spawn`](crate::Communicator::spawn) take turns
    /// too, but threads that ruccl does not start cannot be scheduled:
    /// [`handles`](Self::handles) is refused, and a rank that calls
    /// [`fork`](crate::Communicator::fork) fails, both with [`ErrorKind::Unsupported`].
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        (self.tools.seed, self.tools.choices) = (Some(seed), None);
        self
    }

    /// Replays a run of [`explore_all`](crate::testing::explore_all), from the `schedule` that it gave
    /// for the same program and version of ruccl. Otherwise it is like a seeded world.
    #[must_use]
    pub fn with_schedule(self, schedule: &str) -> Self {
        self.with_choices(Choices::replaying(schedule))
    }

    pub(crate) fn with_choices(mut self, choices: Choices) -> Self {
        (self.tools.seed, self.tools.choices) = (None, Some(choices));
        self
    }

    /// The schedule so far, if this world is being explored, for a program that ends at its first failure.
    #[doc(hidden)]
    pub fn schedule(&self) -> Option<String> {
        self.tools.choices.as_ref().map(Choices::schedule)
    }

    /// Writes every call to `recorder`.
    #[must_use]
    pub fn with_recorder(mut self, recorder: &Recorder) -> Self {
        self.tools.recorder = Some(recorder.clone());
        self
    }

    /// Makes runs count their events in `injector`, which it returns with whether there are faults.
    pub(crate) fn with_counters(mut self) -> (Self, Arc<Injector>, bool) {
        let (faults, ranks) = (self.tools.faults.clone(), self.ranks.min(MAX_RANKS));
        let has_faults = !faults.is_empty();
        let injector =
            Arc::clone(self.tools.injector.insert(Arc::new(Injector::new(faults, ranks))));
        (self, injector, has_faults)
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.ranks
    }

    /// Runs `program` on a thread for each rank, and returns their values in rank order.
    ///
    /// If ranks fail, the error is the first cause, and not what the others were told about it. A
    /// rank that returns `Ok` fails all the same if it never looked at an error, as of a request that it
    /// dropped. A rank's panic resumes here, with its own message, once all ranks have ended.
    pub fn run<T: Send>(&self, program: impl Fn(Comm<D>) -> Result<T> + Sync) -> Result<Vec<T>> {
        run::first_cause(self.run_threads(program, Error::eq)?)
    }

    /// Like [`run`](Self::run), with the caller's own error type.
    pub fn run_with<T, E>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        run::first_cause(self.run_threads(program, |_, _| false)?)
    }

    /// Like [`run`](Self::run), but returns every rank's own result, for programs that outlive a
    /// failure. The outer error is for a world that cannot start.
    pub fn run_each<T: Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        Ok(run::each_result(self.run_threads(program, Error::eq)?))
    }

    /// Each rank's handle, for callers who own their threads. A rank is gone once all of its
    /// handles are dropped.
    ///
    /// ```
    /// use ruccl_inprocess::{Communicator, World};
    ///
    /// let spawn = |comm: ruccl_inprocess::Comm| std::thread::spawn(move || comm.barrier());
    /// let threads: Vec<_> = World::cpu(3).handles()?.into_iter().map(spawn).collect();
    /// for thread in threads {
    ///     thread.join().unwrap()?;
    /// }
    /// # Ok::<(), ruccl_inprocess::Error>(())
    /// ```
    pub fn handles(&self) -> Result<Vec<Comm<D>>> {
        Ok(self.start(false)?.1)
    }

    fn run_threads<T: Send, E: From<Error> + Display + Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
        is_same: fn(&E, &Error) -> bool,
    ) -> Result<Vec<run::Ended<T, E>>> {
        let (shared, handles) = self.start(true)?;
        let engine_of = |comm: &Comm<D>| comm.device().access().engine().cloned();
        handles.iter().filter_map(engine_of).try_for_each(|engine| engine.order_threads())?;
        let program = |comm| {
            let engine = engine_of(&comm);
            let value = program(comm)?;
            engine.map_or(Ok(()), |engine| engine.order_threads())?;
            Ok(value)
        };
        run::threads(&shared, handles, self.time_limit, program, is_same)
    }

    /// `is_supervised` promises that the monitor will be told how each rank ends.
    fn start(&self, is_supervised: bool) -> Result<(Arc<Shared>, Vec<Comm<D>>)> {
        let Self { ranks, settings, tools, .. } = self;
        settings.check(*ranks)?;
        let seed = tools.seed.or(tools.choices.as_ref().map(|_| 0));
        if seed.is_some() && !is_supervised {
            let problem =
                "a seeded world cannot schedule the caller's threads; use `run`, not `handles`";
            return Err(Error::new(ErrorKind::Unsupported, problem));
        }
        tools.faults.iter().try_for_each(|fault| fault.check(*ranks, self.fallible.is_some()))?;
        let scheduler = seed.map(|seed| Scheduler::new(seed, *ranks));
        let mode = Mode {
            is_supervised,
            is_strict: tools.is_strict,
            holds_receives: tools.choices.is_some(),
        };
        let shared = Arc::new(Shared::new(settings.clone(), *ranks, scheduler, mode));
        let hooks = Hooks::new(tools, &shared, settings, *ranks)?;
        let handle = |(rank, (device, endpoint)): (usize, (&D, Endpoint))| {
            let Some(hooks) = &hooks else { return Comm::new(device.clone(), Arc::new(endpoint)) };
            let device = self
                .fallible
                .map_or_else(|| device.clone(), |it| it(device, &hooks.injector, rank));
            Comm::new(device, hooks::wrap(hooks, endpoint))
        };
        let handles = self
            .devices
            .iter()
            .zip(Endpoint::of_world(&shared, self.time_limit))
            .enumerate()
            .map(handle)
            .collect();
        Ok((shared, handles))
    }
}

impl<D> fmt::Debug for World<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("ranks", &self.ranks)
            .field("strategy", &self.settings.preferences.strategy)
            .field("ranks_per_node", &self.settings.ranks_per_node)
            .finish_non_exhaustive()
    }
}
