//! `ruccl mpi`: building a project with `ruccl-rsmpi` in place of `mpi-sys`, and running it.

mod commands;
mod metadata;
mod mirror;
mod project;
mod stand_in;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process;

use clap::{Args, Subcommand, value_parser};
use ruccl_core::MAX_RANKS;

use self::project::Project;
use crate::exit::{Failure, Outcome, Status};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a program's `main` on several ranks.
    Run(Run),
    /// Run the project's tests. A test puts its body in `ruccl_rsmpi::on_ranks`.
    Test(Test),
}

#[derive(Args)]
pub(crate) struct Run {
    /// The number of ranks.
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=MAX_RANKS as u64))]
    ranks: u64,
    /// Write every call to this file, for Perfetto.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    checks: Checks,
    #[command(flatten)]
    cargo: Cargo,
    /// Arguments for the program.
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct Test {
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    #[command(flatten)]
    checks: Checks,
    #[command(flatten)]
    cargo: Cargo,
    /// Test only the library.
    #[arg(long, help_heading = CARGO)]
    lib: bool,
    /// Test every package of the workspace.
    #[arg(long, help_heading = CARGO)]
    workspace: bool,
    /// Run every test, even after one has failed.
    #[arg(long, help_heading = CARGO)]
    no_fail_fast: bool,
    /// Arguments for the test harness.
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

#[derive(Args)]
struct Checks {
    /// Run one rank at a time, in an order that this number decides.
    #[arg(long, group = "order")]
    seed: Option<u64>,
    /// Run once for each way in which timing can change the result, and fail if that takes more runs than this.
    #[arg(long, group = "order", value_name = "RUNS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1000", value_parser = value_parser!(u64).range(1..))]
    explore: Option<u64>,
    /// Repeat a run that `--explore` found.
    #[arg(long, group = "order")]
    schedule: Option<String>,
    /// Also fail suspect programs, as when a collective comes from different lines.
    #[arg(long)]
    strict: bool,
    /// Let standard sends of up to this size return before they are received [default: 65536].
    #[arg(long, value_name = "BYTES", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "65536")]
    buffer_sends: Option<usize>,
    /// Fail a call that has waited this long, or never if it is 0 [default: 60].
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<u64>,
}

const CARGO: &str = "As for cargo";

#[derive(Args)]
#[command(next_help_heading = CARGO)]
struct Cargo {
    /// This binary.
    #[arg(long, group = "target", value_name = "NAME")]
    bin: Option<String>,
    /// This example.
    #[arg(long, group = "target", value_name = "NAME")]
    example: Option<String>,
    /// This test target. For `run`, it must have `harness = false`.
    #[arg(long, group = "target", value_name = "NAME")]
    test: Option<String>,
    /// The package of the workspace.
    #[arg(short, long)]
    package: Option<String>,
    /// Features to turn on.
    #[arg(short = 'F', long)]
    features: Vec<String>,
    /// Turn on every feature.
    #[arg(long)]
    all_features: bool,
    /// Leave the default features off.
    #[arg(long)]
    no_default_features: bool,
    /// Optimise.
    #[arg(short, long, conflicts_with = "profile")]
    release: bool,
    /// Build with this profile.
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The project's Cargo.toml.
    #[arg(long, value_name = "FILE")]
    manifest_path: Option<PathBuf>,
    /// Do not use the network.
    #[arg(long)]
    offline: bool,
    /// Do not print cargo's progress.
    #[arg(short, long)]
    quiet: bool,
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Run(run) => run.run(),
            Self::Test(test) => test.run(),
        }
    }
}

impl Run {
    fn run(self) -> Outcome {
        let project = Project::open(&self.cargo)?;
        let (package, target) = project.metadata.program(&self.cargo)?;
        let mirrored = project.mirror(Some(&target.src_path))?;
        let mut build = mirrored.cargo("rustc");
        build.args(["--package", &package.name, &format!("--{}", target.kind[0]), &target.name]);
        // The project may forbid the `unsafe` of the entry point that has been added.
        let built = commands::build(build.args(self.cargo.features()), &["--cap-lints", "allow"])?;
        let executable =
            built.executable.as_ref().ok_or_else(|| Failure::trouble("cargo built no program"))?;

        let mut program = process::Command::new(executable);
        program
            .args(&self.arguments)
            .envs(self.checks.variables())
            .envs(mirrored.variables(&built));
        program.env("RUCCL_MPI_RANKS", self.ranks.to_string());
        program.envs(
            self.trace.map(std::path::absolute).transpose()?.map(|file| ("RUCCL_MPI_TRACE", file)),
        );
        drop(mirrored);
        finish(&mut program)
    }
}

impl Test {
    fn run(self) -> Outcome {
        let project = Project::open(&self.cargo)?;
        let mirrored = project.mirror(None)?;
        let cargo = || {
            let Cargo { bin, example, test, package, .. } = &self.cargo;
            let mut cargo = mirrored.cargo("test");
            for (option, name) in
                [("--bin", bin), ("--example", example), ("--test", test), ("--package", package)]
            {
                cargo.args(name.iter().flat_map(|name| [option, name]));
            }
            cargo
                .args(flags([("--lib", self.lib), ("--workspace", self.workspace)]))
                .args(self.cargo.features());
            cargo
        };
        let built = commands::build(cargo().arg("--no-run"), &[])?;
        let mut tests = cargo();
        tests.args(flags([("--no-fail-fast", self.no_fail_fast)]));
        tests.arg("--").args(&self.filter).args(&self.arguments);
        finish(tests.envs(self.checks.variables()).envs(mirrored.variables(&built)))
    }
}

impl Checks {
    /// As `ruccl-rsmpi` reads them.
    fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let values = [
            ("SEED", self.seed.map(|it| it.to_string())),
            ("EXPLORE", self.explore.map(|it| it.to_string())),
            ("SCHEDULE", self.schedule.clone()),
            ("STRICT", Some(self.strict.to_string())),
            ("BUFFER_SENDS", self.buffer_sends.map(|it| it.to_string())),
            ("TIME_LIMIT", self.time_limit.map(|it| it.to_string())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((format!("RUCCL_MPI_{name}"), value?)))
    }
}

impl Cargo {
    fn profile(&self) -> &str {
        self.profile.as_deref().unwrap_or(if self.release { "release" } else { "dev" })
    }

    /// The options that say how to build.
    fn features(&self) -> impl Iterator<Item = &str> {
        let switches = [
            ("--all-features", self.all_features),
            ("--no-default-features", self.no_default_features),
        ];
        let features = self.features.iter().flat_map(|features| ["--features", features]);
        let profile = (self.profile() != "dev").then(|| ["--profile", self.profile()]);
        features.chain(flags(switches)).chain(profile.into_iter().flatten())
    }
}

fn flags<const N: usize>(flags: [(&str, bool); N]) -> impl Iterator<Item = &str> {
    flags.into_iter().filter(|flag| flag.1).map(|flag| flag.0)
}

/// Runs `command`, which prints its own report.
fn finish(command: &mut process::Command) -> Outcome {
    let status = command.status().map_err(|error| commands::cannot_start(command, &error))?;
    Ok(if status.success() { Status::Good } else { Status::Wrong })
}
