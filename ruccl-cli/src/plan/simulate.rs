//! `ruccl plan simulate`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use ruccl_plan::formats::ReadOptions;
use ruccl_plan::{Collective, Cost, Plan, PlanError, Topology};

use super::generate::Algorithm;
use super::interconnect::{Interconnect, name_or_file};
use super::shared::{counted, load, with_root};
use crate::bench::sizes;
use crate::exit::{Failure, Outcome, Status};
use crate::output::complain;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    interconnect: Interconnect,
    /// Plan files in any format. A collective, such as all-reduce, stands for its built-in plans.
    #[arg(required = true, value_name = "FILE|COLLECTIVE")]
    plans: Vec<PathBuf>,
    /// The built-in algorithms to take [default: all that exist for the collective].
    #[arg(long = "algorithm", value_delimiter = ',', value_name = "NAME")]
    algorithms: Vec<Algorithm>,
    /// The root of the built-in plans [default: 0].
    #[arg(long)]
    root: Option<usize>,
    /// Message sizes, in bytes of a rank's larger buffer.
    #[arg(long, value_delimiter = ',', default_value = "1KiB,32KiB,1MiB,32MiB,1GiB", value_parser = sizes::parse)]
    sizes: Vec<usize>,
    /// What a bandwidth of 1 stands for, in GB/s [default: the topology's].
    #[arg(long, value_name = "GB/S")]
    bandwidth: Option<f64>,
    /// The latency of every link, in microseconds [default: the topology's].
    #[arg(long, value_name = "US")]
    latency: Option<f64>,
}

/// A plan's name, what it computes, and its cost.
type Row = (String, String, Cost);

fn row(name: String, plan: &Plan, topology: &Topology) -> Result<Row, Failure> {
    Ok((name, plan.spec().goal.to_string(), Cost::of(plan, topology).map_err(Failure::trouble)?))
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let topology = self.topology()?;
        let mut rows = Vec::new();
        for text in &self.plans {
            match name_or_file(text, |name| name.parse().map(Some), |_| Ok(None))? {
                Some(collective) => rows.extend(self.built_in(collective, &topology)?),
                None => rows.push(file(text, &topology)?),
            }
        }
        if let Some((name, goal, _)) = rows.iter().find(|row| row.1 != rows[0].1) {
            let (first, its_goal, _) = &rows[0];
            complain("warning", format_args!("{first} is {its_goal}, but {name} is {goal}"));
        }
        writeln!(out, "Times from a latency-bandwidth model, not from a measurement.")?;
        writeln!(
            out,
            "{}: {}; a bandwidth of 1 is {} GB/s.\n",
            topology.name().escape_debug(),
            counted(topology.ranks(), "rank"),
            topology.unit_bandwidth() / 1e9
        )?;
        print_times(&rows, &self.sizes, out)?;
        if rows.len() > 1 {
            print_winners(&rows, out)?;
        }
        Ok(Status::Good)
    }

    fn topology(&self) -> Result<Topology, Failure> {
        let (mut topology, _) = self.interconnect.load()?;
        if let Some(gigabytes) = self.bandwidth {
            topology.set_unit_bandwidth(gigabytes * 1e9).map_err(Failure::trouble)?;
        }
        if let Some(microseconds) = self.latency {
            let latency = Duration::try_from_secs_f64(microseconds / 1e6)
                .map_err(|error| Failure::trouble(format!("--latency {microseconds}: {error}")))?;
            topology.set_latency(latency).map_err(Failure::trouble)?;
        }
        Ok(topology)
    }

    /// An algorithm that was asked for by name must exist. Of the others, any may be left out.
    fn built_in(&self, collective: Collective, topology: &Topology) -> Result<Vec<Row>, Failure> {
        let (collective, takes_any) =
            (with_root(collective, self.root)?, self.algorithms.is_empty());
        let size = topology.ranks_per_node().unwrap_or(topology.ranks());
        let (nodes, mut rows) = (topology.ranks() / size, Vec::new());
        for algorithm in if takes_any { Algorithm::value_variants() } else { &self.algorithms } {
            // In one node these are the same as others.
            if takes_any
                && nodes == 1
                && matches!(algorithm, Algorithm::Hierarchical | Algorithm::TwoStep)
            {
                continue;
            }
            match algorithm.plan(collective, nodes, size) {
                Ok(plan) => rows.push(row(plan.spec().name.clone(), &plan, topology)?),
                Err(PlanError::Unsupported(_)) if takes_any => {}
                Err(error @ PlanError::TooLarge { .. }) if takes_any => {
                    let name = algorithm.to_possible_value().unwrap_or_default();
                    complain("warning", format_args!("{} is left out: {error}", name.get_name()));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(rows)
    }
}

fn file(path: &Path, topology: &Topology) -> Result<Row, Failure> {
    row(path.display().to_string(), load(path, &ReadOptions::default())?.plan()?, topology)
}

fn print_times(rows: &[Row], sizes: &[usize], out: &mut dyn Write) -> io::Result<()> {
    let width = rows.iter().map(|row| row.0.chars().count()).fold(4, usize::max);
    write!(out, "{:width$}  steps", "plan")?;
    sizes.iter().try_for_each(|&size| write!(out, " {:>10}", name_size(size as u64)))?;
    for (name, _, cost) in rows {
        write!(out, "\n{name:width$}  {:5}", cost.steps())?;
        sizes.iter().try_for_each(|&size| write!(out, " {:>10.1?}", cost.time(size as u64)))?;
    }
    writeln!(out)
}

fn print_winners(rows: &[Row], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nFastest:")?;
    for (sizes, winner) in Cost::fastest(&rows.iter().map(|row| row.2).collect::<Vec<_>>()) {
        let sizes = match sizes.into_inner() {
            (0, u64::MAX) => "at every size".to_owned(),
            (0, last) => format!("below {}", name_size(last + 1)),
            (first, _) => format!("from {}", name_size(first)),
        };
        writeln!(out, "  {sizes:16} {}", rows[winner].0)?;
    }
    Ok(())
}

fn name_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let amount = bytes as f64 / 1024f64.powi(power as i32);
    format!("{} {}", (amount * 10.0).round() / 10.0, UNITS[power])
}
