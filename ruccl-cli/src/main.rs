//! The `ruccl` program. Most commands only parse arguments, call the libraries and print. The
//! exception is `mpi`, whose logic lives here.

mod bench;
mod devices;
mod exit;
mod memory;
#[cfg(unix)]
mod mpi;
mod output;
mod plan;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use exit::Outcome;

/// Collective communication in one process.
#[derive(Parser)]
#[command(name = "ruccl", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time an operation over a range of sizes, and check its results.
    Bench(bench::Args),
    /// List the CPU and the GPUs, and test peer access between the GPUs.
    Devices,
    /// Run or test a project that uses the `mpi` crate, with no MPI installed.
    #[cfg(unix)]
    #[command(subcommand)]
    Mpi(mpi::Command),
    /// Verify, run, explain, convert and make collective algorithms.
    #[command(subcommand)]
    Plan(plan::Command),
}

impl Command {
    fn run(self) -> Outcome {
        match self {
            Self::Bench(args) => args.run(&mut output::stdout()),
            Self::Devices => devices::run(&mut output::stdout_or_nowhere()),
            #[cfg(unix)]
            Self::Mpi(command) => command.run(),
            Self::Plan(command) => command.run(&mut output::stdout_or_nowhere()),
        }
    }
}

fn main() -> ExitCode {
    memory::watch();
    #[cfg(unix)]
    if let [name, arguments @ ..] = &Vec::from_iter(std::env::args_os())[..]
        && mpi::launcher::is_launcher(name)
    {
        return exit::code(mpi::launcher::launch(arguments));
    }
    exit::code(Cli::parse().command.run())
}
