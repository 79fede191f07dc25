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

/// A world with one rank for each process that `mpirun` started. Without `mpirun` it has one rank.
///
/// ```
/// use ruccl_mpi::{Communicator, MpiWorld};
///
/// let ranks = MpiWorld::cpu().run(|comm| comm.all_gather_vec(&[comm.rank() as u32]))?;
/// assert_eq!(ranks[0], [0]);
/// # Ok::<(), ruccl_mpi::Error>(())
/// ```
///
/// Every process must give the same settings and plans, or [`run`](Self::run) fails.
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
    /// Ranks on any device. A call copies its input to host memory when it starts, and copies its
    /// output back when it is waited for.
    ///
    /// `device` receives this process's index on its machine, counted from 0, and can use it to
    /// choose a GPU. `CudaDevice::for_local_rank` is such a function.
    pub fn new(device: impl FnOnce(usize) -> Result<D> + 'static) -> Self {
        let settings = Settings { mismatch_check: true, patience: PATIENCE, ..Settings::default() };
        Self { device: Box::new(device), communicator: None, settings }
    }

    /// Builds the world from the processes of `communicator`, in its rank order, instead of from
    /// all processes. Only those processes call [`run`](Self::run).
    ///
    /// ruccl uses copies of the communicator, so its messages never mix with the program's, and the
    /// program may make MPI calls inside `run`. The index given to [`new`](Self::new)'s closure
    /// counts only this communicator's processes. So two such worlds on one machine both start from
    /// the same GPU.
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

    /// Makes every call of the plan's collective run this plan, whatever the strategy. A call that
    /// the plan cannot serve fails, except in a subgroup of another size. For a rooted collective,
    /// give one plan for each root that the program uses.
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
    /// real machines. [`run`](Self::run) fails if the size does not divide the number of ranks.
    pub fn with_ranks_per_node(mut self, ranks_per_node: usize) -> Self {
        self.settings.ranks_per_node = Some(ranks_per_node);
        self
    }

    /// Sets whether ranks compare their calls before each collective. The default is true. A
    /// mismatch, or one rank's invalid arguments, then fails the call on every rank with the report
    /// that threads give. No buffer changes, and the group stays usable.
    ///
    /// Turning the check off saves a large call a few short messages. Mistakes then have these
    /// effects:
    ///
    /// - Invalid arguments on one rank end the group. Every rank gets [`ErrorKind::Aborted`] with
    ///   the reason, in that call or a later one.
    /// - So does data that does not fit the receiver's call or label.
    /// - Different shapes, source lines or group names go unnoticed.
    /// - Two ranks that each wait for the other hang.
    ///
    /// No mismatch writes outside a buffer. Some calls are always checked: sends, receives,
    /// barriers, new groups, `all_to_all_v`, native reductions, and calls that choose from a
    /// registry.
    pub fn with_mismatch_check(mut self, check: bool) -> Self {
        self.settings.mismatch_check = check;
        self
    }

    /// Allows three things that are usually mistakes:
    ///
    /// - Ranks may call an unlabelled collective from different source lines.
    /// - A request that owns its result buffer may be dropped.
    /// - Threads may *cross*: the threads of different ranks may use one group in different orders.
    ///
    /// To detect crossing, ruccl identifies a thread by the line that spawned it, or as a fork.
    /// Threads that share one handle count as one thread.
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

    /// Sets whether MPI's own reductions are used where possible. The default is false.
    ///
    /// MPI reduces in its own order, so floats may differ from those of threads in their last bits.
    /// Such calls report [`Native`](crate::CollectiveAlgorithm::Native), count no bytes, and are
    /// always checked for mismatches.
    ///
    /// MPI reduces `f32` and `f64` by sum, product and mean, and 32- and 64-bit integers by every
    /// operator except mean. ruccl still does the reduction itself in these cases:
    ///
    /// - Any other type or operator, which MPI lacks or for which it would not keep ruccl's rules.
    /// - A call that runs an algorithm other than direct, or that chooses from a registry.
    /// - A group that was created while one of its members was in 512 others. Each group needs an
    ///   MPI communicator, and MPI has a limited number of those.
    pub fn with_native_reduction(mut self, native: bool) -> Self {
        self.settings.native_reduction = native;
        self
    }

    /// Runs `body` as this process's rank, and returns its value. Before it returns, it waits for
    /// the rank's spawned threads and for the other ranks.
    ///
    /// It initialises and finalises MPI, which a process can do only once. A program that needs
    /// several runs, or its own MPI calls, must initialise MPI itself with `Threading::Multiple`.
    ///
    /// # Errors
    ///
    /// It returns the error of `body`. If that error did not come from a ruccl call, it is also
    /// printed to standard error at once, as in `ruccl-mpi: rank 2 failed: the shard is corrupt`.
    /// The launcher may kill this process as soon as another has failed.
    ///
    /// If `body` returns `Ok`, `run` still fails in these cases:
    ///
    /// | The rank | Unless |
    /// |---|---|
    /// | Aborted, or received a fatal error | A `shrink` followed, even one that left this rank out |
    /// | Dropped a request that failed | The rank had received a fatal error since it started the request |
    /// | Dropped a request that owns its result buffer | The same, or checks are relaxed |
    /// | Never joined a thread that failed | |
    /// | Left a send that no receive had matched | The group had ended |
    /// | Dropped the future of a matched receive, and never received that message again | The group had ended |
    ///
    /// An error that is lost after `run` has returned goes to standard error. A panic in a spawned
    /// thread counts as a lost rank.
    ///
    /// When this rank fails or panics, ranks that wait for it get [`ErrorKind::RankLost`]. If they
    /// have not all finished ten seconds later, `run` returns without finalising MPI, and `mpirun`
    /// ends the job when the process exits. If the program initialised MPI itself, `run` instead
    /// prints the error and ends the job at once.
    ///
    /// Under the launcher of a different MPI, each process would be a world of one rank. So `run`
    /// refuses a world of one if `OMPI_COMM_WORLD_SIZE`, `PMI_SIZE` or `SLURM_STEP_NUM_TASKS` says
    /// that there are more processes.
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

/// Copies `original`, which is the first call that needs every process. Prints a notice if that
/// takes longer than `patience`.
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
