//! Measures ruccl, four MPIs and the machine's limit, interleaved in one run, and prints Markdown.
//!
//! It needs Linux, a C compiler, `unshare`, `taskset` and `ip`. `install-peers`, beside this crate's
//! manifest, installs the MPIs.

mod cell;
mod checks;
mod data;
mod extras;
mod grid;
mod growth;
mod interfaces;
mod limit;
mod peers;
mod plot;
mod tables;
mod timing;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};

use crate::cell::Work;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn within(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// Measures ruccl, four MPIs and the machine's limit, interleaved in one run.
#[derive(Debug, Parser)]
struct Options {
    /// What to measure. With no value, it only prints the tables of the data file
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "cells,checks,variants,load,growth")]
    only: Vec<Part>,
    /// The work of the cells
    #[arg(long, value_delimiter = ',', default_values_t = Work::all())]
    work: Vec<Work>,
    /// Their world sizes
    #[arg(long, value_delimiter = ',', value_parser = within(2..=64), default_values_t = [2, 4, 8])]
    ranks: Vec<usize>,
    /// The sizes of a rank's largest buffer
    #[arg(long, value_delimiter = ',', value_parser = within(4..=1 << 30),
        default_values_t = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20])]
    bytes: Vec<usize>,
    /// How many turns each contender gets in each cell
    #[arg(long, value_parser = within(1..=1000), default_value_t = 7)]
    rounds: usize,
    /// Where `install-peers` put the MPIs [default: ~/.cache/ruccl/peers]
    #[arg(long)]
    peers: Option<PathBuf>,
    /// Keep the cells in this CSV file. Those that it has and that are not measured again count too
    #[arg(long)]
    data: Option<PathBuf>,
    /// Draw the speed-ups to this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Be the background load, busy for this many milliseconds in ten
    #[arg(long, hide = true)]
    be_busy: Option<u64>,
    /// Run this case of growth
    #[arg(long, hide = true)]
    case: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The grid, against the MPIs and the memory limit
    Cells,
    /// Small calls with strict checks, a label or other types, against plain ones
    Checks,
    /// Other strategies and types, against direct f32
    Variants,
    /// Small calls beside other processes
    Load,
    /// Large worlds, many messages and seeded runs
    Growth,
}

impl Options {
    fn peers_folder(&self) -> PathBuf {
        let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        self.peers.clone().unwrap_or_else(|| cache.unwrap_or_default().join("ruccl/peers"))
    }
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
    if let Some(millis) = options.be_busy {
        extras::be_busy(millis);
        return Ok(());
    }
    if let Some(name) = &options.case {
        return growth::run_case(name);
    }
    if cfg!(debug_assertions) {
        return Err("build this with --release".into());
    }
    let has = |part| options.only.contains(&part);
    let mut rows = if has(Part::Cells) { grid::measure(options)? } else { Vec::new() };
    if let Some(path) = &options.data {
        rows = data::update(path, rows)?;
    }
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::svg(&rows)?)?;
    }
    if !rows.is_empty() {
        tables::print_speed_ups(&rows);
    }
    if has(Part::Checks) {
        checks::print_table(options)?;
    }
    println!("| What | Measured |\n|---|--:|");
    tables::print_limits(&rows);
    if has(Part::Variants) {
        extras::print_variants(options)?;
    }
    if has(Part::Load) {
        extras::print_load()?;
    }
    if has(Part::Growth) {
        growth::print_table()?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
