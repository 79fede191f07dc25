//! Measures ruccl, Open MPI and the machine's limit, interleaved in one run, and prints Markdown.
//!
//! It needs Linux, with Open MPI's `mpicc` and `mpirun`.

mod cell;
mod extras;
mod grid;
mod interfaces;
mod limit;
mod open_mpi;
mod plot;
mod targets;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use ruccl_inprocess::Collective;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn within(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// Measures ruccl, Open MPI and the machine's limit, interleaved in one run.
#[derive(Debug, Parser)]
struct Options {
    /// The operations to measure
    #[arg(long, value_delimiter = ',', default_values_t = Collective::ALL.to_vec())]
    operations: Vec<Collective>,
    /// The world sizes
    #[arg(long, value_delimiter = ',', value_parser = within(2..=64), default_values_t = [2, 4, 8])]
    ranks: Vec<usize>,
    /// The sizes of a rank's largest buffer
    #[arg(long, value_delimiter = ',', value_parser = within(4..=1 << 30),
        default_values_t = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20])]
    bytes: Vec<usize>,
    /// How many turns each contender gets in each cell
    #[arg(long, value_parser = within(1..=1000), default_value_t = 7)]
    rounds: usize,
    /// Skip the measurements that are not cells of the grid
    #[arg(long)]
    grid_only: bool,
    /// Draw the speed-ups to this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
    #[arg(long, hide = true)]
    probe: Option<extras::Probe>,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Writes a number to three significant digits, or whole if it is longer.
fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

fn run(options: &Options) -> Result<()> {
    if let Some(probe) = options.probe {
        return probe.run();
    }
    if cfg!(debug_assertions) {
        return Err("build this with --release".into());
    }
    println!("Microseconds a call, on {} cores.\n", cores());
    let rows = grid::measure(options)?;
    println!("\nAgainst Open MPI {}:\n", open_mpi::OpenMpi::version()?);
    targets::print_table(&rows, options)?;
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::svg(&rows, options)?)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
