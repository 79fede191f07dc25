//! Running the ranks in this process, which ends with their verdict.
//!
//! The first failure ends it at once. A rank cannot be unwound, since the `mpi` crate aborts if that
//! drops a request, and its peers may be waiting for its locks.

use std::io::Write;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::process::{self, ExitCode};
use std::sync::{LazyLock, Mutex};
use std::{fs, io};

use ruccl_core::backend::{RankList, panic_message};
use ruccl_inprocess::testing::{Counterexample, Incomplete, Recorder, explore_all};
use ruccl_inprocess::{Comm, Communicator, World};

use super::supervisor::verdict_file;
use super::{Options, trace};
use crate::handles::lock;
use crate::rank::{Rank, Stage};
use crate::{Error, ErrorKind, Result, invalid};

pub(super) type Program<'a> = &'a (dyn Fn() -> ExitCode + Sync);

static RECORDER: LazyLock<Recorder> = LazyLock::new(Recorder::new);

/// The world that is running, if its schedule is being searched for. Whoever ends the process locks it.
static SEARCHED: Mutex<Option<World>> = Mutex::new(None);

/// Runs `program` on `ranks` ranks. Only a whole program `must_finalize`.
pub(super) fn run(ranks: usize, must_finalize: bool, program: Program<'_>) -> ! {
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        note_panic(panic);
        previous(panic);
    }));
    let run_once = |world: &World| {
        let stages = world.run(|comm| Ok(run_rank(&comm, program)));
        let checked =
            stages.and_then(|stages| if must_finalize { check_finalized(&stages) } else { Ok(()) });
        checked.inspect_err(|error| fail(error))
    };
    let world = configure(World::cpu(ranks), Options::get());
    if let Some(limit) = Options::get().explore {
        let coverage = explore_all(&world, limit, |world| {
            *lock(&SEARCHED) = Some(world.clone());
            run_once(world)
        });
        match coverage {
            Ok(coverage) => eprintln!("ruccl: tried {coverage}"),
            Err(Counterexample { incomplete: Some(reason), error, .. }) => {
                fail_incomplete(reason, &error)
            }
            Err(found) => fail(&found.error),
        }
    } else {
        let _ = run_once(&world);
    }
    end(None)
}

fn configure(mut world: World, options: &Options) -> World {
    // Strict checks would bring a limit of their own.
    world = world.with_time_limit(options.time_limit.unwrap_or(std::time::Duration::MAX));
    // MPI allows what the default checks fail.
    world =
        if options.is_strict { world.with_strict_checks() } else { world.with_relaxed_checks() };
    if let Some(seed) = options.seed {
        world = world.with_seed(seed);
    }
    if let Some(schedule) = &options.schedule {
        world = world.with_schedule(schedule);
    }
    if options.trace.is_some() { world.with_recorder(&RECORDER) } else { world }
}

fn run_rank(comm: &Comm, program: Program<'_>) -> Stage {
    Rank::run(comm.backend().clone(), |rank| {
        let result = match panic::catch_unwind(AssertUnwindSafe(program)) {
            Ok(code) if code == ExitCode::SUCCESS => rank.conclude(),
            Ok(_) => Err(lost(rank, "ended with a failure".to_owned())),
            Err(panic) => Err(rank
                .last_panic()
                .unwrap_or_else(|| lost(rank, format!("panicked: {}", panic_message(&*panic))))),
        };
        result.map_or_else(|error| fail(&error), |()| rank.stage.get())
    })
}

/// The error for a rank's own failure. Calls that were out of step before it may be why.
fn lost(rank: &Rank, how: String) -> Error {
    let held = rank
        .leftovers()
        .map(|list| format!("\n  it had not completed{}", list.replace('\n', "\n  ")));
    let notes = [held, rank.world.divergence()].map(Option::unwrap_or_default).concat();
    Error::new(ErrorKind::RankLost, format!("rank {} {how}{notes}", rank.number))
}

/// The program may catch a panic, so one alone ends nothing. A second that follows it while the rank
/// holds requests comes from their destructors, and would abort the process.
fn note_panic(panic: &PanicHookInfo<'_>) {
    let Some(rank) = Rank::of_this_thread() else { return };
    let place =
        panic.location().map(|it| format!(" at {}:{}", it.file(), it.line())).unwrap_or_default();
    let error = lost(&rank, format!("panicked{place}: {}", panic_message(panic.payload())));
    if let Some(first) = rank.note_panic(error).filter(|_| rank.leftovers().is_some()) {
        fail(&first);
    }
}

/// Ranks that share a `Universe` in a static can never drop it.
fn check_finalized(stages: &[Stage]) -> Result<()> {
    let ranks =
        Vec::from_iter((0..stages.len()).filter(|&rank| stages[rank] == Stage::Initialized));
    match ranks.is_empty() || stages.contains(&Stage::Sharing) {
        true => Ok(()),
        false => Err(invalid(format!("{} ended without MPI_Finalize", RankList(&ranks)))),
    }
}

/// Ends the job with `error`.
pub(crate) fn fail(error: &Error) -> ! {
    let hint = (error.kind() == ErrorKind::TimedOut).then_some(
        "\n  hint: ranks share statics, so one may be waiting for a lock that another holds; \
         if the program is only slow, raise `--time-limit`",
    );
    end(Some(format!("{error}{}", hint.unwrap_or_default())))
}

/// Ends a search that could not try every schedule, although none of its runs failed.
fn fail_incomplete(reason: Incomplete, error: &Error) -> ! {
    // There is no run to see again.
    *lock(&SEARCHED) = None;
    let raise = if reason == Incomplete::Limit { "raise `--explore=RUNS`, or " } else { "" };
    end(Some(format!("{error}\n  hint: {raise}sample schedules with `--seed`")))
}

fn end(mut report: Option<String>) -> ! {
    // It is never unlocked, so that later failures, which may be echoes, stop here.
    let searched = lock(&SEARCHED);
    if let Some((report, schedule)) =
        report.as_mut().zip(searched.as_ref().and_then(World::schedule))
    {
        *report += &format!("\n  to see this run again, use `--schedule {schedule:?}`");
    }
    if let Some(path) = &Options::get().trace {
        let record = RECORDER.record().map_err(io::Error::other);
        if let Err(error) = record.and_then(|record| trace::save(path, &record)) {
            let problem = format!("cannot write {}: {error}", path.display());
            report = Some(Vec::from_iter(report.into_iter().chain([problem])).join("\n"));
        }
    }
    let verdict = report.as_deref().unwrap_or_default();
    if verdict_file().is_none_or(|file| fs::write(file, verdict).is_err()) && report.is_some() {
        let _ = writeln!(io::stderr(), "error: {verdict}");
    }
    process::exit(report.is_some().into())
}
