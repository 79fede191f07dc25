//! Running cargo, and reading what it built.

use std::io::{self, BufRead};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::metadata::Target;
use crate::exit::Failure;

/// What a build made.
#[derive(Default)]
pub(super) struct Built {
    /// Each executable, with its target.
    pub(super) executables: Vec<(Target, PathBuf)>,
    /// The folder of each version of the `mpi` crate.
    pub(super) rsmpi: Vec<PathBuf>,
}

/// Runs the build that `cargo` describes.
pub(super) fn build(cargo: &mut Command) -> Result<Built, Failure> {
    #[derive(Deserialize)]
    struct Artifact {
        manifest_path: PathBuf,
        target: Target,
        executable: Option<PathBuf>,
    }
    cargo.args(["--message-format", "json-render-diagnostics"]);
    let problem =
        "the project does not build; if an `MPI_` name was not found, ruccl lacks that call";
    let mut built = Built::default();
    for line in output(cargo, problem)?.lines() {
        let Ok(Artifact { manifest_path, target, executable }) = serde_json::from_str(&line?)
        else {
            continue;
        };
        if target.name == "mpi" && target.kind == ["lib"] {
            built.rsmpi.extend(manifest_path.parent().map(Path::to_owned));
        }
        built.executables.extend(executable.map(|path| (target, path)));
    }
    Ok(built)
}

/// The target that cargo builds for by default.
pub(super) fn host() -> Result<String, Failure> {
    let problem = "cargo does not name its host";
    let version = output(cargo().arg("-vV"), problem)?;
    let host = version.lines().find_map(|line| Some(line.ok()?.strip_prefix("host: ")?.to_owned()));
    host.ok_or_else(|| Failure::trouble(problem))
}

pub(super) fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// What `command` prints. If it fails, it has said why, and the error is `problem`.
pub(super) fn output(command: &mut Command, problem: &str) -> Result<Vec<u8>, Failure> {
    let output =
        command.stderr(Stdio::inherit()).output().map_err(|error| cannot_start(command, &error))?;
    if output.status.success() { Ok(output.stdout) } else { Err(Failure::trouble(problem)) }
}

pub(super) fn cannot_start(command: &Command, error: &io::Error) -> Failure {
    Failure::trouble(format!("cannot start {}: {error}", command.get_program().display()))
}
