//! Running this executable again as the ranks' process, and learning how the ranks ended.

use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{env, fs, io};

/// Names the file in which the ranks' process leaves its report, which is empty if all went well.
const VERDICT: &str = "RUCCL_MPI_VERDICT";

/// What a main thread gets on most systems, and so what each rank may count on.
const STACK_BYTES: usize = 8 << 20;

/// The file for the verdict, if this is the ranks' process.
pub(super) fn verdict_file() -> Option<PathBuf> {
    env::var_os(VERDICT).map(PathBuf::from)
}

/// Has `run` complete a command and run it. The error is a report.
pub(super) fn supervise(
    run: impl FnOnce(&mut Command) -> io::Result<ExitStatus>,
) -> Result<(), String> {
    let outcome = || {
        let (folder, mut command) = (tempfile::tempdir()?, Command::new(env::current_exe()?));
        let file = folder.path().join("verdict");
        if env::var_os("RUST_MIN_STACK").is_none() {
            command.env("RUST_MIN_STACK", STACK_BYTES.to_string());
        }
        io::Result::Ok((run(command.env(VERDICT, &file))?, fs::read_to_string(&file).ok()))
    };
    match outcome().map_err(|error| format!("cannot start the ranks' process: {error}"))? {
        (_, Some(report)) if !report.is_empty() => Err(report),
        (status, Some(_)) if status.success() => Ok(()),
        (status, _) if status.code().is_none() => {
            Err(format!("the ranks' process crashed, with {status}"))
        }
        (status, _) => Err(format!(
            "the process ended, with {status}, before all of its ranks had\n  \
             hint: ranks are threads, so `process::exit` ends them all; return from `main` instead"
        )),
    }
}
