//! Runs part of a test on a chosen number of ranks, in a project that uses the [`mpi`](https://docs.rs/mpi) crate.
//!
//! `ruccl mpi test -n 3` runs ordinary tests on three ranks, and needs no dependency. Use [`on_ranks`] for a test
//! that chooses its own number of ranks, tries several, or expects a report.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{self, Command, ExitCode, Output, Stdio, Termination};
use std::{env, io, thread};

/// In a rank's process, this variable says which of the test's calls of [`on_ranks`] to run.
const WANTED_CALL: &str = "RUCCL_MPI_CALL";

/// Runs `body` on `ranks` ranks, in a test that `ruccl mpi test` runs.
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
/// Each rank is a new process that runs the test again up to this call, and skips the test's
/// earlier `on_ranks` calls. So `body` may borrow the test's variables, but its changes stay in
/// that process.
///
/// # Panics
///
/// Panics with a report if a rank panics or returns an error, if calls mismatch or deadlock, or if
/// an operation is left incomplete. It also panics under plain `cargo test`, where `mpi` would use
/// the real MPI.
#[track_caller]
pub fn on_ranks<T: Termination>(ranks: usize, body: impl FnOnce() -> T) {
    thread_local! {
        /// How many times this test has called it.
        static CALLS: Cell<usize> = const { Cell::new(0) };
    }
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    if let Some(wanted) = env::var_os(WANTED_CALL) {
        if wanted == *call {
            let code = catch_unwind(AssertUnwindSafe(|| body().report()));
            // By this line, which it does not show, ruccl tells a return from a `process::exit`.
            println!("\ntest result: returned");
            process::exit(i32::from(code.ok() != Some(ExitCode::SUCCESS)));
        }
        return;
    }
    let Some(ruccl) = env::var_os("RUCCL_MPI_PROGRAM") else {
        panic!("`mpi` is linked to the real MPI here; run this test with `ruccl mpi test`");
    };
    let output = match launch(Command::new(ruccl).env(WANTED_CALL, call), ranks) {
        Ok(output) => output,
        Err(error) => panic!("cannot start {ranks} ranks: {error}"),
    };
    // The ranks' output is on standard output, and ruccl's own on standard error.
    let [printed, report] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    print!("{printed}");
    if !output.status.success() {
        let plural = if ranks == 1 { "" } else { "s" };
        panic!("on {ranks} rank{plural}, {}", report.trim_start_matches("error: ").trim_end());
    }
    eprint!("{report}");
}

/// Has `ruccl` run the current test again on `ranks` ranks.
fn launch(ruccl: &mut Command, ranks: usize) -> io::Result<Output> {
    ruccl.args(["mpi", "test-ranks", "-n", &ranks.to_string(), "--"]).arg(env::current_exe()?);
    // The test harness names a test's thread after it. Doctests run on the main one.
    match thread::current().name() {
        Some("main") => ruccl.args(env::args_os().skip(1)),
        Some(test) => ruccl.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]),
        None => return Err(io::Error::other("`on_ranks` must be called on the test's own thread")),
    };
    ruccl.stdin(Stdio::null()).output()
}
