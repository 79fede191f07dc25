//! The checker: a [`World`] in which each rank is a proxy for one process.
//!
//! Each process is built with `ruccl-mpi-sys`, which sends its MPI calls over a socket. The proxy
//! repeats the calls on the world, which provides matching, deadlock detection, seeds and schedule
//! searches. The first failure ends the checker and every rank's process.

mod buffered;
mod description;
mod notes;
mod output;
mod process;
mod proxy;
mod request;
mod signature;
mod stack;
mod threads;
mod trace;
mod transfer;

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ruccl_inprocess::testing::{Counterexample, Incomplete, Recorder, explore_all};
use ruccl_inprocess::{Communicator, Error, ErrorKind, Result, World};

pub(super) use self::notes::NOTE;
use self::notes::Notes;
use self::process::Process;
use self::stack::Symbols;
use super::guardian::Guardian;
use super::settings::Settings;
use super::system;
use crate::exit::{Outcome, Status};
use crate::output::complain;

/// How the checker of a test says, on standard error, that the test has initialized MPI.
pub(super) const STARTED: &str = "ruccl: the test uses MPI\n";

/// How long a failure waits for ranks to end. One that has finalized may be about to give the cause.
const GRACE: Duration = Duration::from_secs(2);

/// What one rank runs.
#[derive(Clone, Default)]
pub(super) struct Program {
    /// The executable, and then its arguments.
    pub(super) words: Vec<OsString>,
    pub(super) variables: Vec<(OsString, OsString)>,
    pub(super) folder: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// As `mpirun` starts it. Each rank must finalize.
    Program,
    /// The body of `on_ranks`.
    TestBody,
    /// One test of the standard harness.
    ListedTest,
    /// A test with a `main` of its own.
    WholeTest,
}

impl Kind {
    /// Whether the other ranks start only if the first initializes MPI.
    fn is_conditional(self) -> bool {
        matches!(self, Self::ListedTest | Self::WholeTest)
    }

    /// Whether the caller collects the output. All that the ranks print then goes to standard output.
    fn is_captured(self) -> bool {
        matches!(self, Self::TestBody | Self::ListedTest)
    }
}

pub(super) struct Job {
    kind: Kind,
    programs: Vec<Program>,
    settings: Settings,
    trace: Option<(PathBuf, Recorder)>,
    guardian: Guardian,
    symbols: Symbols,
    notes: Notes,
    /// Whoever ends the job locks this for good. Later failures, which may be echoes, stop there.
    run: Mutex<Run>,
}

/// One run of the job. A search makes many.
#[derive(Default)]
struct Run {
    /// The world, if its schedule is being searched for.
    searched: Option<World>,
    processes: Vec<Arc<Process>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Job {
    /// A job with a rank for each of `programs`. It lasts as long as this process.
    pub(super) fn new(
        kind: Kind,
        programs: Vec<Program>,
        settings: Settings,
        trace: Option<PathBuf>,
    ) -> io::Result<&'static Self> {
        system::allow_many_descriptors();
        Ok(Box::leak(Box::new(Self {
            kind,
            programs,
            trace: trace.map(|path| (path, Recorder::new())),
            guardian: Guardian::start()?,
            symbols: Symbols::new(settings.sources.clone()),
            settings,
            notes: Notes::default(),
            run: Mutex::default(),
        })))
    }

    /// Serves a process that has started by itself, as a world of one rank.
    pub(super) fn serve(mut settings: Settings, socket: UnixStream) -> Outcome {
        // It cannot be started again.
        settings.checks.explore = None;
        let job = Self::new(Kind::WholeTest, vec![Program::default()], settings, None)?;
        lock(&job.run).processes.push(Process::attach(job, socket)?);
        job.run()
    }

    pub(super) fn run(&'static self) -> Outcome {
        if self.kind.is_conditional() {
            let first = self.process(0);
            if first.hello().is_none() {
                return Ok(if first.wait_for_success() { Status::Good } else { Status::Wrong });
            }
            if self.kind.is_captured() {
                eprint!("{STARTED}");
            }
        }
        let world = self.world();
        let Some(limit) = self.settings.checks.explore else {
            self.run_once(&world);
            self.end(lock(&self.run), None)
        };
        let coverage = explore_all(&world, limit, |world| {
            lock(&self.run).searched = Some(world.clone());
            self.run_once(world);
            Result::<()>::Ok(())
        });
        match coverage {
            Ok(coverage) => complain("ruccl", format_args!("tried {coverage}")),
            Err(Counterexample { incomplete: Some(reason), error, .. }) => {
                let raise =
                    if reason == Incomplete::Limit { "raise `--explore=RUNS`, or " } else { "" };
                let report = format!("{error}\n  hint: {raise}sample schedules with `--seed`");
                self.end(lock(&self.run), Some(report))
            }
            Err(found) => self.fail(&found.error),
        }
        self.end(lock(&self.run), None)
    }

    fn world(&self) -> World {
        let checks = &self.settings.checks;
        // Strict checks would bring a limit of their own.
        let mut world = World::cpu(self.programs.len())
            .with_time_limit(checks.time_limit().unwrap_or(Duration::MAX));
        // MPI allows what the default checks fail.
        world =
            if checks.strict { world.with_strict_checks() } else { world.with_relaxed_checks() };
        if let Some(seed) = checks.seed {
            world = world.with_seed(seed);
        }
        if let Some(schedule) = &checks.schedule {
            world = world.with_schedule(schedule);
        }
        match &self.trace {
            Some((_, recorder)) => world.with_recorder(recorder),
            None => world,
        }
    }

    /// Returns only if all went well.
    fn run_once(&'static self, world: &World) {
        let served = world.run(|comm| {
            // A proxy starts its own process, so that under a seed that runs only in the proxy's turn.
            let process = self.process(comm.rank());
            proxy::run(self, &process, comm).inspect_err(|error| self.fail(error))
        });
        served.unwrap_or_else(|error| self.fail(&error));
        let processes = lock(&self.run).processes.clone();
        processes.iter().for_each(|process| process.release());
        let is_initialized = processes.iter().any(|process| process.hello().is_some());
        for process in &processes {
            if !process.wait_for_success() || is_initialized && process.hello().is_none() {
                self.fail(&Error::other(format!("rank {} ended without MPI_Init", process.rank)));
            }
        }
        *lock(&self.run) = Run::default();
    }

    /// The process of `rank` in this run, which is started if need be.
    fn process(&'static self, rank: usize) -> Arc<Process> {
        let mut run = lock(&self.run);
        if let Some(process) = run.processes.iter().find(|process| process.rank == rank) {
            return Arc::clone(process);
        }
        match Process::start(self, rank) {
            Ok(process) => {
                run.processes.push(Arc::clone(&process));
                process
            }
            Err(error) => {
                let program = self.programs[rank].words[0].display();
                self.end(run, Some(format!("cannot start {program} as rank {rank}: {error}")))
            }
        }
    }

    /// Ends the job with `error`. If a rank has failed by itself, that is probably the cause, and comes first.
    fn fail(&self, error: &Error) -> ! {
        let run = lock(&self.run);
        let own_failure = || run.processes.iter().find_map(|process| process.own_failure());
        if own_failure().is_none() {
            let deadline = Instant::now() + GRACE;
            let finalized = Vec::from_iter(run.processes.iter().filter(|it| it.is_finalized()));
            finalized.iter().for_each(|process| process.release());
            finalized.iter().for_each(|process| process.wait_until(deadline));
        }
        let mut report = match own_failure() {
            // This kind is that of a rank's own failure.
            Some(own) if error.kind() == ErrorKind::Other => own + &self.notes.in_report(),
            Some(own) => {
                format!("{own}\n  after that: {}", error.to_string().replace('\n', "\n  "))
            }
            None if error.kind() == ErrorKind::TimedOut => {
                format!("{error}\n  hint: if the program is only slow, raise `--time-limit`")
            }
            None => error.to_string(),
        };
        if let Some(schedule) = run.searched.as_ref().and_then(World::schedule) {
            report += &format!("\n  to see this run again, use `--schedule {schedule:?}`");
        }
        self.end(run, Some(report))
    }

    /// Ends the ranks, and then this process.
    fn end(&self, run: MutexGuard<'_, Run>, mut report: Option<String>) -> ! {
        self.guardian.kill();
        let deadline = Instant::now() + GRACE;
        run.processes.iter().for_each(|process| process.stop(deadline));
        if let Some((path, recorder)) = &self.trace {
            let record = recorder.record().map_err(io::Error::other);
            if let Err(error) = record.and_then(|record| trace::save(path, &record)) {
                let problem = format!("cannot write {}: {error}", path.display());
                report = Some(Vec::from_iter(report.into_iter().chain([problem])).join("\n"));
            }
        }
        let _silence = output::silence();
        match &report {
            Some(report) => complain("error", report),
            None => self.notes.print(),
        }
        std::process::exit(report.is_some().into())
    }
}
