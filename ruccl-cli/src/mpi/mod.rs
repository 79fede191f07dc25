//! `ruccl mpi`: building a project with `ruccl-mpi-sys` in place of `mpi-sys`, and checking its ranks.
//!
//! ```text
//! rank 0: program + mpi + ruccl-mpi-sys --socket--+
//! rank 1: the same, in its own process  --socket--+-- ruccl: a World, with a proxy thread for each rank
//! ```
//!
//! An MPI program assumes that statics, threads and `exit` are its rank's own, so each rank is a process. The stand-in
//! depends on `std` alone, so it cannot conflict with a lock file. It checks arguments, packs buffers, runs callbacks, and
//! sends each call with its return addresses. A rank inherits its socket, so nobody else can connect.
//!
//! The *checker*, in this module, does all matching and diagnosis. Every collective becomes one non-blocking call:
//! the standard collective if its parts are even, and otherwise an uneven all-to-all. The call carries its *original*, with
//! MPI's names, datatypes and the caller's stack. The world compares originals where it compares calls, and reports print them.
//!
//! The first failure ends the checker and kills the ranks. Unwinding is no option: the `mpi` crate aborts if that drops a
//! request. A shell leads the ranks' process group, and kills it when a pipe from the checker closes.

mod checker;
mod commands;
mod guardian;
mod harness;
pub(crate) mod launcher;
mod lock_file;
mod metadata;
mod mirror;
mod project;
mod settings;
mod stand_in;
mod system;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Subcommand};
use ruccl_core::MAX_RANKS;

use self::checker::{Job, Kind, Program};
use self::guardian::Guardian;
use self::project::Project;
use self::settings::{Checks, Settings};
use self::stand_in::quote;
use crate::exit::{Failure, Outcome, Status};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a program on several ranks.
    Run(Run),
    /// Run the project's tests. Each that initializes MPI runs on several ranks.
    Test(Test),
    /// What cargo runs in place of each test executable.
    #[command(hide = true)]
    TestRunner(Ranks),
    /// Run one test on several ranks. `ruccl_rsmpi::on_ranks` uses this too.
    #[command(hide = true)]
    TestRanks {
        /// Start the other ranks only if the first initializes MPI.
        #[arg(long)]
        if_initialized: bool,
        #[command(flatten)]
        ranks: Ranks,
    },
    /// Check the process at the other end of standard input, as a world of one rank.
    #[command(hide = true)]
    Serve,
}

#[derive(Args)]
pub(crate) struct Ranks {
    #[arg(short = 'n', value_parser = rank_counts())]
    count: usize,
    /// The executable, and then its arguments.
    #[arg(last = true, required = true)]
    words: Vec<OsString>,
}

fn rank_counts() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS as u64)
}

#[derive(Args)]
pub(crate) struct Run {
    /// The number of ranks.
    #[arg(short = 'n', long, value_parser = rank_counts())]
    ranks: usize,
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
    /// The number of ranks for each test that initializes MPI.
    #[arg(short = 'n', long, default_value_t = 1, value_parser = rank_counts())]
    ranks: usize,
    #[command(flatten)]
    checks: Checks,
    #[command(flatten)]
    cargo: Cargo,
    /// Test only the library.
    #[arg(long, help_heading = CARGO)]
    lib: bool,
    /// Test only the documentation.
    #[arg(long, help_heading = CARGO, conflicts_with_all = ["lib", "target"])]
    doc: bool,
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
            Self::TestRunner(Ranks { count, words }) => harness::run(count, &words),
            Self::TestRanks { if_initialized, ranks: Ranks { count, words } } => {
                let kind = if if_initialized { Kind::ListedTest } else { Kind::TestBody };
                let programs = vec![Program { words, ..Program::default() }; count];
                Job::new(kind, programs, Settings::inherited()?, None)?.run()
            }
            Self::Serve => {
                Job::serve(Settings::inherited()?, io::stdin().as_fd().try_clone_to_owned()?.into())
            }
        }
    }
}

impl Run {
    fn run(self) -> Outcome {
        let project = Project::open(&self.cargo)?;
        let (package, target) = project.metadata.program(&self.cargo)?;
        let mirrored = project.mirror()?;
        let mut build = mirrored.cargo("build");
        build.args(["--package", &package.name, &format!("--{}", target.kind[0]), &target.name]);
        let built = commands::build(build.args(self.cargo.features()))?;
        let mut executables = built.executables.into_iter();
        let executable =
            executables.find(|(it, _)| (&it.name, &it.kind) == (&target.name, &target.kind));
        let (_, executable) =
            executable.ok_or_else(|| Failure::trouble("cargo built no program"))?;

        let settings = Settings { checks: self.checks, sources: mirrored.sources(built.rsmpi)? };
        let words = [executable.into()].into_iter().chain(self.arguments).collect();
        let program = Program { words, variables: mirrored.variables(&settings)?, folder: None };
        drop(mirrored);
        Job::new(Kind::Program, vec![program; self.ranks], settings, self.trace)?.run()
    }
}

impl Test {
    fn run(self) -> Outcome {
        let project = Project::open(&self.cargo)?;
        let mirrored = project.mirror()?;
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
        // Cargo cannot build doctests apart. Their library shows where the `mpi` crate is.
        let built = commands::build(cargo().arg("--no-run").args(flags([("--lib", self.doc)])))?;
        let settings = Settings { checks: self.checks, sources: mirrored.sources(built.rsmpi)? };

        let runner = format!("ruccl mpi test-runner -n {} --", self.ranks);
        let (mut tests, guardian) = (cargo(), Guardian::start()?);
        // The first is for any target. The second replaces a runner that the user has for the host.
        tests.args(["--config", &format!("target.'cfg(all())'.runner = {}", quote(&runner))]);
        let host = commands::host()?.to_uppercase().replace(['-', '.'], "_");
        tests.env(format!("CARGO_TARGET_{host}_RUNNER"), runner);
        tests.args(flags([("--doc", self.doc), ("--no-fail-fast", self.no_fail_fast)]));
        tests.arg("--").args(&self.filter).args(&self.arguments);
        tests.envs(mirrored.variables(&settings)?).process_group(guardian.group());
        // Outside the terminal's group, a test that read it would be stopped.
        if io::stdin().is_terminal() {
            tests.stdin(Stdio::null());
        }
        let status = tests.status().map_err(|error| commands::cannot_start(&tests, &error))?;
        Ok(if status.success() { Status::Good } else { Status::Wrong })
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
