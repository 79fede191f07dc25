//! Joining the job, and leaving it.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use mpi::environment::{self, Threading, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives as _, Root as _};
use ruccl_core::backend::catch_panic;
use ruccl_core::{
    Comm, Communicator as _, CpuDevice, Error, ErrorKind, InProcessDevice, MAX_RANKS, Result,
};
use ruccl_plan::selection::Preferences;
use ruccl_plan::{Plan, Registry, Strategy};

use crate::agreement::hash;
use crate::backend::MpiBackend;
use crate::context::GRACE;
use crate::group::{Group, Membership};
use crate::packet::{Departure, GroupId};
use crate::plans::Contents;
use crate::process::Process;
use crate::raw::{self, RawComm};
use crate::unseen::print_error;
use crate::watch::PATIENCE;

/// The processes that `mpirun` started, a rank each. Without `mpirun` it is one rank.
///
/// ```
/// use ruccl_mpi::{Communicator, MpiWorld};
///
/// let ranks = MpiWorld::cpu().run(|comm| comm.all_gather_vec(&[comm.rank() as u32]))?;
/// assert_eq!(ranks[0], [0]);
/// # Ok::<(), ruccl_mpi::Error>(())
/// ```
///
/// Every process gives the same settings.
#[must_use = "a world does nothing until it is run"]
pub struct MpiWorld<D = CpuDevice> {
    device: Box<dyn FnOnce(usize) -> Result<D>>,
    /// None for `MPI_COMM_WORLD`.
    communicator: Option<SimpleCommunicator>,
    settings: Settings,
}

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) mismatch_check: bool,
    pub(crate) relaxed_checks: bool,
    pub(crate) native_reduction: bool,
    ranks_per_node: Option<usize>,
    pub(crate) preferences: Preferences,
    pub(crate) patience: Duration,
}

impl MpiWorld {
    /// Ranks that keep their buffers in host memory.
    pub fn cpu() -> Self {
        Self::new(|_| Ok(CpuDevice::default()))
    }
}

impl<D: InProcessDevice> MpiWorld<D> {
    /// Ranks on any device, whose buffers travel through the host.
    ///
    /// `device` is given this process's number among those on its machine, from 0, which is the
    /// usual way to choose a GPU. `CudaDevice::for_local_rank` does so however many it can see.
    pub fn new(device: impl FnOnce(usize) -> Result<D> + 'static) -> Self {
        let settings = Settings { mismatch_check: true, patience: PATIENCE, ..Settings::default() };
        Self { device: Box::new(device), communicator: None, settings }
    }

    /// Makes the world of the processes of `communicator`, in its order, in place of all. Only they
    /// call [`run`](Self::run), and the program's own messages never meet ruccl's.
    ///
    /// ```
    /// use mpi::traits::Communicator as _;
    /// use ruccl_mpi::{Communicator as _, MpiWorld};
    ///
    /// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    /// let solvers = universe.world().duplicate();
    /// let world = MpiWorld::cpu().with_communicator(solvers.duplicate());
    /// assert_eq!(world.run(|comm| Ok(comm.rank()))?, solvers.rank() as usize);
    /// # Ok::<(), ruccl_mpi::Error>(())
    /// ```
    pub fn with_communicator(mut self, communicator: SimpleCommunicator) -> Self {
        self.communicator = Some(communicator);
        self
    }

    /// Chooses the family of algorithms. The default is [`Strategy::Auto`].
    pub fn with_strategy(mut self, strategy: Strategy) -> Self {
        self.settings.preferences.strategy = strategy;
        self
    }

    /// Makes every call of this plan's collective run it, whatever the strategy, or fail. A subgroup
    /// of another size is exempt. Give one plan for each root that is used.
    ///
    /// A plan for a custom collective is called by its name, with `custom`.
    pub fn with_plan(mut self, plan: Plan) -> Self {
        self.settings.preferences.plans.push(plan);
        self
    }

    /// Gives [`Strategy::Auto`] plans to choose from.
    pub fn with_registry(mut self, registry: Registry) -> Self {
        self.settings.preferences.registry = registry.into();
        self
    }

    /// Groups consecutive ranks into nodes, for plans and statistics. By default the nodes are the
    /// real machines. A size that does not divide the world is an error of [`run`](Self::run).
    pub fn with_ranks_per_node(mut self, ranks_per_node: usize) -> Self {
        self.settings.ranks_per_node = Some(ranks_per_node);
        self
    }

    /// Whether ranks compare their calls before each collective, as they do unless told otherwise.
    ///
    /// Turning it off saves a large call a few short messages. A call that one rank refuses, or whose
    /// data does not fit its receiver's call, then ends the group with [`ErrorKind::Aborted`]. Other
    /// mismatches may go unnoticed or wait for ever, but never write outside a buffer.
    pub fn with_mismatch_check(mut self, check: bool) -> Self {
        self.settings.mismatch_check = check;
        self
    }

    /// Allows three things that are usually mistakes. Collectives without a label may meet from different
    /// lines. A request that owns the buffer for its result may be dropped. The threads of different ranks
    /// may take turns on one group in different orders.
    pub fn with_relaxed_checks(mut self) -> Self {
        self.settings.relaxed_checks = true;
        self
    }

    /// Sets how long the job is stalled before the first notice, for tests of that notice.
    #[doc(hidden)]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.settings.patience = patience;
        self
    }

    /// Whether MPI does the reducing, where it has the type and operator.
    ///
    /// It folds in an order of its own, so floats may then differ in their last bits from those of
    /// threads. Such calls report [`Native`](crate::CollectiveAlgorithm::Native), and are always
    /// checked for mismatches. A group made while a member is in 512 such groups is reduced by ruccl.
    /// So is a call that a strategy or a plan serves, or that chooses from a registry.
    pub fn with_native_reduction(mut self, native: bool) -> Self {
        self.settings.native_reduction = native;
        self
    }

    /// Runs `body` as this process's rank, waits for its spawned threads and for the other ranks,
    /// and returns its value.
    ///
    /// It initialises MPI and finalises it, which a process can do only once. A program that wants
    /// several runs, or MPI calls of its own, initialises MPI itself, with `Threading::Multiple`.
    ///
    /// # Errors
    ///
    /// Those of `body`. One that no call of ruccl's gave it also goes to standard error at once, with
    /// the rank, since the launcher may end this process as soon as another has failed.
    ///
    /// If `body` returns `Ok`, this still fails when:
    /// - an error was known only to a dropped request, or to a thread that nobody joined;
    /// - a request was dropped with the buffer for its result, unless checks are relaxed;
    /// - a message was never received;
    /// - the rank aborted or was given a fatal error, and no `shrink` followed, with it or without it.
    ///
    /// When this rank fails or panics, ranks that wait for it get
    /// [`ErrorKind::RankLost`]. If they have not all finished ten seconds later, this returns
    /// without finalising MPI, and `mpirun` ends the job when the process exits. If the program
    /// initialised MPI, this instead prints the error and ends the job itself.
    pub fn run<R>(self, body: impl FnOnce(Comm<D>) -> Result<R>) -> Result<R> {
        let mut failed_rank = None;
        let result = self.run_with(|comm| {
            let rank = comm.rank();
            body(comm).inspect_err(|_| failed_rank = Some(rank))
        });
        // A note leaves the error equal to the one that the body returned.
        match (result, failed_rank) {
            (Err(error), Some(rank)) if error.ranks().is_empty() => {
                Err(error.with_notes(&format!("\n  returned by rank {rank}")))
            }
            (result, _) => result,
        }
    }

    /// Like [`run`](Self::run), with an error type of the caller's own.
    pub fn run_with<R, E: From<Error> + Display>(
        self,
        body: impl FnOnce(Comm<D>) -> Result<R, E>,
    ) -> Result<R, E> {
        let universe = initialize()?;
        let (group, local_rank) =
            join(self.communicator.unwrap_or_else(SimpleCommunicator::world), self.settings)?;
        let process = Arc::clone(&group.process);
        let Process { progress, rank, .. } = &*process;
        let backend = Arc::new(MpiBackend::new(group));

        let (result, all_left) = thread::scope(|scope| {
            let result = catch_unwind(AssertUnwindSafe(|| -> Result<R, E> {
                let background = thread::Builder::new().name("ruccl-mpi".into());
                background
                    .spawn_scoped(scope, || progress.run_background())
                    .map_err(Error::other)?;
                let value = body(Comm::new((self.device)(local_rank)?, backend))?;
                // A value that is not returned may hold requests, which must not wait for peers.
                let fail = |error: Error| {
                    progress.depart(Departure::Failed(failed(&error)));
                    Err(error.into())
                };
                process.settle().map_or(Ok(()), fail).map(|()| value)
            }));
            let all_left = match &result {
                Ok(Ok(_)) => process.close(Departure::Returned, None),
                Ok(Err(error)) => {
                    let how = failed(error);
                    if !process.unseen.is_passed_on_by(&how) {
                        print_error(&format_args!("rank {rank} {how}"));
                    }
                    process.close(Departure::Failed(how), Some(GRACE))
                }
                Err(_) => process.close(Departure::Failed("panicked".into()), Some(GRACE)),
            };
            (result, all_left)
        });
        if !all_left && universe.is_none() {
            // The program would finalise MPI before it showed the error, and wait there for ever.
            let how = progress.endpoint().departure(*rank).map(|it| it.text().to_owned());
            let how = how.unwrap_or_default();
            raw::end_job(&format!(
                "rank {rank} {how}\nother ranks have not finished after {GRACE:?}"
            ));
        } else if !all_left {
            // Finalising would wait for the others, and the error would never be seen.
            std::mem::forget(universe);
        }
        let value = result.unwrap_or_else(|panic| resume_unwind(panic))?;
        // Only now that all have left is it known whether others went on without this rank.
        let Some(error) = progress.endpoint().failures.unrecovered().cloned() else {
            return Ok(value);
        };
        Err(error.context(format!("rank {rank} returned Ok with no shrink after this")).into())
    }
}

fn failed(error: &dyn Display) -> String {
    // A `Display` that unwound would leave the background thread running.
    catch_panic(|| format!("failed: {error}")).unwrap_or_else(|_| "failed".into())
}

/// Starts MPI, unless the program has.
fn initialize() -> Result<Option<Universe>> {
    let unsupported = |problem: String| Err(Error::new(ErrorKind::Unsupported, problem));
    if environment::is_finalized() {
        return unsupported(
            "MPI has been finalised, and cannot start again; for several runs, call \
             mpi::initialize_with_threading(Threading::Multiple) first and keep its result"
                .into(),
        );
    }
    let universe = mpi::initialize_with_threading(Threading::Multiple);
    match environment::threading_support() {
        Threading::Multiple => Ok(universe.map(|(universe, _)| universe)),
        level => {
            unsupported(format!("MPI runs with Threading::{level:?}, and ruccl needs Multiple"))
        }
    }
}

/// Under another MPI's launcher each process is a world of one, and would do the whole job alone.
fn check_launcher() -> Result<()> {
    // Open MPI's, MPICH's and Slurm's, in that order, since `mpirun` may itself run under `srun`.
    let sizes = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    let size = |name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?));
    let Some((name, size @ 2..)) = sizes.into_iter().find_map(size) else { return Ok(()) };
    let problem = format!(
        "a launcher started {size} processes ({name}={size}), but MPI sees only this one; use the \
         launcher of the MPI that the program was built with, or unset {name} to run alone"
    );
    Err(Error::new(ErrorKind::Unsupported, problem))
}

/// The first call that needs every process. If one keeps it waiting for `patience`, it says so.
fn meet(original: &SimpleCommunicator, patience: Duration) -> Result<SimpleCommunicator> {
    let (rank, (met, meeting)) = (original.rank(), mpsc::channel::<()>());
    let give_notice = move || {
        if meeting.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            print_error(&format_args!(
                "rank {rank} has waited {patience:?} for every process to call `MpiWorld::run`"
            ));
        }
    };
    thread::scope(move |scope| {
        // Without the thread, only the notice is lost.
        let _ = thread::Builder::new().spawn_scoped(scope, give_notice);
        let _met = met;
        // SAFETY: `initialize` has found MPI running.
        unsafe { raw::copy(original) }
    })
}

/// The group of all processes, and this one's number among those on its machine.
fn join(original: SimpleCommunicator, settings: Settings) -> Result<(Group, usize)> {
    let world = meet(&original, settings.patience)?;
    let (rank, ranks) = (world.rank() as usize, world.size() as usize);
    if SimpleCommunicator::world().size() == 1 {
        check_launcher()?;
    }
    let machine = world.split_shared(0);
    let mut node = rank;
    machine.process_at_rank(0).broadcast_into(&mut node);

    let Settings { mismatch_check, relaxed_checks, native_reduction, ranks_per_node, .. } =
        settings;
    let switches = [mismatch_check, relaxed_checks, native_reduction];
    let digest = hash((switches, ranks_per_node, Contents(&settings.preferences)));
    let own = [node, digest as usize];
    let mut all = vec![0; own.len() * ranks];
    world.all_gather_into(&own[..], &mut all[..]);
    let all: Vec<&[usize]> = all.chunks(own.len()).collect();
    if let Some(other) = all.iter().position(|theirs| theirs[1..] != all[0][1..]) {
        let problem =
            format!("ranks 0 and {other} gave their MpiWorld different settings or plans");
        return Err(Error::new(ErrorKind::InvalidArgument, problem).with_ranks([0, other]));
    }
    let nodes = match ranks_per_node {
        _ if ranks > MAX_RANKS => {
            let problem = format!("a world has at most {MAX_RANKS} ranks, and this has {ranks}");
            return Err(Error::new(ErrorKind::TooLarge, problem));
        }
        None => all.iter().map(|theirs| theirs[0]).collect(),
        Some(size) if ranks.is_multiple_of(size) => (0..ranks).map(|rank| rank / size).collect(),
        Some(size) => {
            let problem = format!("{ranks} ranks do not divide into nodes of {size}");
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
    };

    // SAFETY: errors of `world` are fatal, and MPI runs with `Threading::Multiple` until the process,
    // which guards every use, is closed.
    let comm = || unsafe { RawComm::copy_of(&world) };
    let process = Arc::new(Process::new(rank, nodes, settings, comm));
    let everyone =
        Membership { id: GroupId::default(), members: (0..ranks).collect(), may_be_native: true };
    let group = Group::new(&process, everyone, None);
    Ok((group, machine.rank() as usize))
}

impl<D> fmt::Debug for MpiWorld<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { mismatch_check, relaxed_checks, native_reduction, ranks_per_node, .. } =
            &self.settings;
        f.debug_struct("MpiWorld")
            .field("mismatch_check", mismatch_check)
            .field("relaxed_checks", relaxed_checks)
            .field("native_reduction", native_reduction)
            .field("ranks_per_node", ranks_per_node)
            .field("strategy", &self.settings.preferences.strategy)
            .finish_non_exhaustive()
    }
}
