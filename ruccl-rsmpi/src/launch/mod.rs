//! Starting ranks. They get a process to themselves, so that the first failure can end them all.

mod job;
mod options;
mod supervisor;
mod trace;

use std::cell::Cell;
use std::process::{Command, ExitCode, Stdio, Termination};
use std::{env, io, thread};

pub(crate) use self::job::fail;
pub(crate) use self::options::Options;
use self::supervisor::{supervise, verdict_file};

/// Runs `body` on `ranks` ranks, as the body of a test that `ruccl mpi test` runs.
///
/// ```ignore
/// #[test]
/// fn ranks_add_up() {
///     ruccl_rsmpi::on_ranks(3, || {
///         let universe = mpi::initialize().unwrap();
///         let (world, mut sum) = (universe.world(), 0);
///         world.all_reduce_into(&world.rank(), &mut sum, SystemOperation::sum());
///         assert_eq!(sum, 3);
///     });
/// }
/// ```
///
/// The ranks are threads of a process of their own, which runs this test again as far as this call
/// and skips the test's earlier ones. So `body` may borrow, but what it changes stays there.
///
/// # Panics
///
/// With a report, if a rank panics or returns an error, or if ranks mismatch, deadlock or leave
/// something incomplete. Also under a plain `cargo test`, where `mpi` would be the real MPI.
#[track_caller]
pub fn on_ranks<T: Termination>(ranks: usize, body: impl Fn() -> T + Sync) {
    run_test(ranks, &|| body().report());
}

#[track_caller]
fn run_test(ranks: usize, body: job::Program<'_>) {
    thread_local! {
        /// How many times this test has called it.
        static CALLS: Cell<usize> = const { Cell::new(0) };
    }
    if cfg!(not(feature = "patched")) {
        panic!("`mpi` is linked to the real MPI here; run this test with `ruccl mpi test`");
    }
    let call = CALLS.replace(CALLS.get() + 1);
    match options::parse::<usize>("CALL") {
        Some(wanted) if wanted == call => job::run(ranks, false, body),
        Some(_) => return,
        None => {}
    }
    let run = |command: &mut Command| {
        // The test harness names a test's thread after it. Doctests run on the main one.
        match thread::current().name() {
            Some("main") => command.args(env::args_os().skip(1)),
            Some(test) => {
                command.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
            }
            None => {
                return Err(io::Error::other("`on_ranks` must be called on the test's own thread"));
            }
        };
        let output =
            command.env("RUCCL_MPI_CALL", call.to_string()).stdin(Stdio::null()).output()?;
        // Printed here, it is held back unless the test fails.
        print!("{}", String::from_utf8_lossy(&output.stdout).replacen("\nrunning 1 test\n", "", 1));
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        Ok(output.status)
    };
    if let Err(report) = supervise(run) {
        panic!("on {ranks} ranks, {report}");
    }
}

/// What `ruccl mpi run` calls in place of a program's `main`. It returns the exit status.
#[doc(hidden)]
pub fn run_main(main: fn() -> ExitCode) -> i32 {
    if verdict_file().is_some() {
        job::run(Options::get().ranks, true, &main);
    }
    let ended = supervise(|command| command.args(env::args_os().skip(1)).status());
    ended.inspect_err(|report| eprintln!("error: {report}")).is_err().into()
}
