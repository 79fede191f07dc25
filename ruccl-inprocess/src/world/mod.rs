//! The interface with a thread for each rank.
//!
//! Below the files of this folder are six layers, each of which uses only those after it: [`hooks`],
//! [`matching`], [`supervision`], [`rendezvous`], [`diagnosis`] and [`waiting`]. `PROTOCOL.md`, beside
//! this file, explains how ranks meet.

mod diagnosis;
mod hooks;
mod matching;
#[cfg(feature = "coroutines")]
mod pool;
mod rendezvous;
mod run;
mod supervision;
mod verdict;
mod waiting;
mod watchdog;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::{
    Comm, Communicator, CpuDevice, Error, ErrorKind, InProcessDevice, MAX_COROUTINE_RANKS,
    MAX_RANKS, Result,
};

use self::hooks::{Hooks, Tools};
use self::matching::{Checks, Endpoint, Mode, Shared};
use self::verdict::{Cause, Ended, Origin};
use self::waiting::Scheduler;
use self::watchdog::Watchdog;
use crate::settings::{Settings, setters};
use crate::testing::{Choices, FallibleDevice, Fault, Injector, Recorder, RunObserver};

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
/// mismatch, a deadlock or a lost rank is an error that names ranks, values and `file:line`. A wait that
/// ruccl cannot see, such as for a mutex, fails only at a [time limit](Self::with_time_limit). Without
/// one, a world in which no call has ended for 60 seconds prints who waits for whom.
///
/// By default a world also fails three things that are usually mistakes, and that
/// [relaxed checks](Self::with_relaxed_checks) allow:
///
/// - A collective that carries data comes from different lines, and has no
///   [label](crate::Communicator::with_label). A root may use another line.
/// - A result is dropped with the request that owns its buffer.
/// - Two threads of a rank use one group, and nothing that ruccl can see fixes their order.
///
/// ```
/// use ruccl_inprocess::{Communicator, ErrorKind, ReduceOp::Sum, World};
///
/// let error = World::cpu(2).run(|comm| {
///     let (mut loss, mut accuracy) = ([0.5f32], [0.9f32]);
///     if comm.rank() == 0 {
///         comm.all_reduce(&mut loss, Sum)?; // rank 1 leaves this out
///     }
///     comm.all_reduce(&mut accuracy, Sum)
/// });
/// assert_eq!(error.unwrap_err().kind(), ErrorKind::Mismatch);
/// ```
///
/// A `World` is only a description. Each run starts afresh, and shares nothing with any other.
#[derive(Clone)]
pub struct World<D = CpuDevice> {
    devices: Vec<D>,
    /// As asked for. Beyond the limit, `devices` is cut short.
    ranks: usize,
    settings: Settings,
    tools: Tools,
    checks: Checks,
    time_limit: Option<Duration>,
    patience: Duration,
    /// Makes the device that one rank uses in one run, if faults can strike devices.
    fallible: Option<WithInjector<D>>,
    /// Present if the ranks are coroutines.
    pool: Option<Arc<Pool>>,
}

#[cfg(feature = "coroutines")]
type Pool = pool::Pool;
#[cfg(not(feature = "coroutines"))]
type Pool = std::convert::Infallible;

/// How long no call may end before a world says so. It is also the time limit of strict checks.
const PATIENCE: Duration = Duration::from_secs(60);

/// A world that has started, with each rank's handle and the counters of its faults.
type Started<D> = (Arc<Shared>, Vec<Comm<D>>, Option<Arc<Injector>>);

/// A run whose ranks have ended.
struct Finished<T, E> {
    ranks: Vec<Ended<T, E>>,
    shared: Arc<Shared>,
    injector: Option<Arc<Injector>>,
}

impl<T, E> Finished<T, E> {
    /// What fails the run although every rank has returned `Ok`.
    fn oversight(&self) -> Option<Error> {
        let succeeded = self.ranks.iter().all(|rank| rank.failure.is_none());
        (succeeded.then(|| self.shared.monitor.unrecovered())?)
            .or_else(|| Some(self.shared.leftover()?.1))
            .or_else(|| self.injector.as_ref()?.unstruck())
    }
}

type WithInjector<D> = fn(&D, &Arc<Injector>, usize) -> D;

impl World {
    /// A world of 1 to [`MAX_RANKS`] ranks on host memory, or up to [`MAX_COROUTINE_RANKS`] on coroutines.
    pub fn cpu(ranks: usize) -> Self {
        Self { ranks, ..Self::new(vec![CpuDevice::default(); ranks.min(MAX_COROUTINE_RANKS)]) }
    }
}

impl<D: InProcessDevice> World<D> {
    /// A world with one rank on each of `devices`, of which there are 1 to [`MAX_RANKS`], or up to
    /// [`MAX_COROUTINE_RANKS`] on coroutines. A device may be given several times.
    pub fn new(devices: impl IntoIterator<Item = D>) -> Self {
        let devices: Vec<D> = devices.into_iter().collect();
        Self {
            ranks: devices.len(),
            devices,
            settings: Settings::new(),
            tools: Tools::default(),
            checks: Checks::Default,
            time_limit: None,
            patience: PATIENCE,
            fallible: None,
            pool: None,
        }
    }

    fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    setters!();

    /// Fails more programs than the [default checks](World) do. It is meant for tests.
    ///
    /// - A barrier without a [label](crate::Communicator::with_label) must come from one line too.
    /// - Ranks must start the collectives of different groups in one order, as NCCL requires.
    /// - Calls on tensors verify that their replicated inputs have the same bits on every rank.
    /// - There is a [time limit](Self::with_time_limit) of 60 seconds, unless another is given.
    #[must_use]
    pub fn with_strict_checks(self) -> Self {
        Self { checks: Checks::Strict, ..self }
    }

    /// Turns off three of the [default checks](World). It allows collectives from different lines, dropped
    /// results, and threads that use a group in no fixed order.
    ///
    /// Mismatches, deadlocks, lost ranks, lost messages and errors that nobody saw still fail.
    #[must_use]
    pub fn with_relaxed_checks(self) -> Self {
        Self { checks: Checks::Relaxed, ..self }
    }

    /// Gives every rank's handle this [time limit](crate::Communicator::with_time_limit), which catches
    /// waits outside ruccl. With a seed or coroutines it also limits, in real time, how long a rank may
    /// keep its turn.
    #[must_use]
    pub fn with_time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// Replaces the 60 seconds after which a stall is reported, so that ruccl's own tests need not wait.
    #[doc(hidden)]
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Adds a fault to every run. [`run`](Self::run) fails if the fault never occurs.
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
            checks: self.checks,
            time_limit: self.time_limit,
            patience: self.patience,
            fallible: Some(FallibleDevice::with_injector),
            pool: self.pool,
        }
    }

    /// Runs one rank at a time, and lets `seed` decide every choice: who runs next, which sender a
    /// wildcard receive gets, and when `test` first succeeds. The same seed, program and version of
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

    /// Runs the ranks as coroutines, which take turns on the caller's thread. It needs the feature
    /// `coroutines`.
    ///
    /// Seeded runs and searches are then much faster, and a world may have [`MAX_COROUTINE_RANKS`] ranks.
    /// Every tool works as it does on threads, and a [seed](Self::with_seed) gives the same schedule. Without
    /// a seed, a rank runs until it has to wait. Delays and time limits use a simulated clock.
    ///
    /// ```
    /// use ruccl_inprocess::{Communicator, ReduceOp, World};
    ///
    /// let counts = World::cpu(3000).with_coroutines().run(|comm| {
    ///     let mut count = 1u32;
    ///     comm.all_reduce(&mut count, ReduceOp::Sum).map(|_| count)
    /// })?;
    /// assert_eq!(counts, [3000; 3000]);
    /// # Ok::<(), ruccl_inprocess::Error>(())
    /// ```
    ///
    /// - A rank that blocks outside ruccl, as on a mutex that another holds, stops them all. It is named on
    ///   standard error after 60 seconds, or soon after the [time limit](Self::with_time_limit).
    /// - [`spawn`](crate::Communicator::spawn) starts another coroutine. [`handles`](Self::handles),
    ///   [`fork`](crate::Communicator::fork) and calls from other threads fail with
    ///   [`ErrorKind::Unsupported`].
    /// - Ranks share thread-locals. So make no call inside a scope that a library keeps in one, such as
    ///   `tokio`'s `block_on`. While a rank waits in a destructor after a panic, [`std::thread::panicking`] is
    ///   true for all.
    /// - A stack has 2 MiB, or `RUST_MIN_STACK` bytes. An overflow hits a guard page, which ends the process.
    ///
    /// The world and its clones keep some stacks and a watchdog thread between runs.
    #[cfg(feature = "coroutines")]
    #[must_use]
    pub fn with_coroutines(mut self) -> Self {
        self.pool.get_or_insert_default();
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

    /// Has `observer` take the observations of its run.
    pub(crate) fn with_observer(mut self, observer: Arc<RunObserver>) -> Self {
        self.tools.observer = Some(observer);
        self
    }

    /// A world of its first device, with its checks and coroutines, and none of its plans or tools.
    pub(crate) fn with_one_rank(&self) -> Self {
        let Self { checks, time_limit, patience, .. } = *self;
        let pool = self.pool.clone();
        Self { checks, time_limit, patience, pool, ..Self::new(self.devices.first().cloned()) }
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
        let (faults, ranks) = (self.tools.faults.clone(), self.devices.len());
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
    /// If ranks fail, this returns the original error, and not the errors that it caused on other ranks.
    /// The program's own error gets its rank, and the report lists other ranks' own errors too. A rank's
    /// panic resumes here, with its own message, once all ranks have ended.
    ///
    /// Even if every rank returns `Ok`, the run fails after:
    /// - an error that the program never saw, such as that of a dropped request;
    /// - a fatal error or an `abort`, with no `shrink` after it;
    /// - a message that nobody received, or a forgotten request that has a result;
    /// - a [fault](Self::with_fault) that never struck.
    pub fn run<T: Send>(&self, program: impl Fn(Comm<D>) -> Result<T> + Sync) -> Result<Vec<T>> {
        let run = self.run_ranks(program, |error| Some(error))?;
        run.oversight().map_or(Ok(()), Err)?;
        verdict::first_cause(run.ranks).map_err(|Cause { error, rank, origin, others, .. }| {
            let is_own = origin != Origin::Echo && error.ranks().is_empty();
            let name =
                |error: Error| error.context(format!("rank {rank} failed")).with_ranks([rank]);
            if is_own { name(error) } else { error }.with_notes(&others)
        })
    }

    /// Like [`run`](Self::run), with the caller's own error type. ruccl cannot add text to such an error,
    /// so it prints the error's rank, and the other ranks' own errors, to standard error.
    pub fn run_with<T, E>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        let run = self.run_ranks(program, |_| None)?;
        run.oversight().map_or(Ok(()), Err)?;
        verdict::first_cause(run.ranks).map_err(|Cause { error, rank, origin, text, others }| {
            if matches!(origin, Origin::Own | Origin::Unclear) || !others.is_empty() {
                eprintln!("ruccl: rank {rank} {text}{others}");
            }
            error
        })
    }

    /// Like [`run`](Self::run), but returns every rank's own result, for programs that expect a fatal
    /// error. The outer error is for a world that cannot start.
    pub fn run_each<T: Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        let Finished { ranks, shared, .. } = self.run_ranks(program, |error| Some(error))?;
        let mut results = verdict::each_result(ranks);
        if let Some((rank, error)) = shared.leftover().filter(|_| results.iter().all(Result::is_ok))
        {
            results[rank] = Err(error);
        }
        Ok(results)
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
        let (shared, handles, _) = self.start(false)?;
        Watchdog::new(self.time_limit(), self.patience).spawn(&shared)?;
        Ok(handles)
    }

    fn time_limit(&self) -> Option<Duration> {
        self.time_limit.or((self.checks == Checks::Strict).then_some(self.patience))
    }

    fn run_ranks<T: Send, E: From<Error> + Display + Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
        as_error: run::AsError<E>,
    ) -> Result<Finished<T, E>> {
        let (shared, handles, injector) = self.start(true)?;
        let engine_of = |comm: &Comm<D>| comm.device().access().engine().cloned();
        handles.iter().filter_map(engine_of).try_for_each(|engine| engine.order_threads())?;
        let program = |comm| {
            let engine = engine_of(&comm);
            let value = program(comm)?;
            engine.map_or(Ok(()), |engine| engine.order_threads())?;
            Ok(value)
        };
        let watchdog = Watchdog::new(self.time_limit(), self.patience);
        let ranks = match &self.pool {
            #[cfg(feature = "coroutines")]
            Some(pool) => run::coroutines((&shared, pool), handles, watchdog, program, as_error),
            _ => run::threads(&shared, handles, watchdog, program, as_error),
        }?;
        run::note_divergences(&shared, &ranks);
        Ok(Finished { ranks, shared, injector })
    }

    /// `is_supervised` promises that the monitor will be told how each rank ends.
    fn start(&self, is_supervised: bool) -> Result<Started<D>> {
        let Self { ranks, settings, tools, .. } = self;
        let has_coroutines = self.pool.is_some();
        settings.check(*ranks, if has_coroutines { MAX_COROUTINE_RANKS } else { MAX_RANKS })?;
        let seed = tools.seed.or(tools.choices.as_ref().map(|_| 0));
        let is_scheduled = seed.is_some() || has_coroutines;
        if is_scheduled && !is_supervised {
            let problem = "a world with a seed or coroutines cannot schedule the caller's threads; use `run`, not `handles`";
            return Err(Error::new(ErrorKind::Unsupported, problem));
        }
        tools.faults.iter().try_for_each(|fault| fault.check(*ranks, self.fallible.is_some()))?;
        let scheduler = is_scheduled.then(|| Scheduler::new(seed, *ranks, has_coroutines));
        let mode =
            Mode { is_supervised, checks: self.checks, holds_receives: tools.choices.is_some() };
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
            .zip(Endpoint::of_world(&shared, self.time_limit()))
            .enumerate()
            .map(handle)
            .collect();
        Ok((shared, handles, hooks.map(|hooks| Arc::clone(&hooks.injector))))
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
