//! The arguments and the printing that several subcommands share.

use std::io::Write;
use std::path::Path;

use ruccl_plan::formats::{self, Export, Format, ReadOptions, Report, Runtime, WriteOptions};
use ruccl_plan::lockstep::Algorithm;
use ruccl_plan::{Collective, Plan};

use crate::exit::{Failure, Outcome, Status};
use crate::output::complain;

/// What a file should compute.
#[derive(clap::Args)]
pub(crate) struct Expectation {
    /// What the plan should compute, where the file does not say: all-reduce, gather, ...
    #[arg(long)]
    collective: Option<Collective>,
    /// The root of that collective [default: 0].
    #[arg(long, requires = "collective")]
    root: Option<usize>,
}

impl Expectation {
    pub(crate) fn options(&self) -> Result<ReadOptions, Failure> {
        let mut options = ReadOptions::default();
        options.collective = self.collective.map(|it| with_root(it, self.root)).transpose()?;
        Ok(options)
    }
}

/// Applies `--root`, which only a rooted collective takes.
pub(crate) fn with_root(
    collective: Collective,
    root: Option<usize>,
) -> Result<Collective, Failure> {
    match (root, collective.root()) {
        (Some(_), None) => Err(Failure::trouble(format!("{collective} has no root"))),
        (root, _) => Ok(collective.with_root(root.unwrap_or(0))),
    }
}

/// Reads a file, and prints its warnings.
pub(crate) fn load(path: &Path, options: &ReadOptions) -> Result<Report, Failure> {
    let report = formats::read_file(path, options)?;
    warn(path, &report.warnings);
    Ok(report)
}

/// Writes a file, and prints its warnings and what was written.
pub(crate) fn save(
    path: &Path,
    plan: &Plan,
    runtime: Option<Runtime>,
    out: &mut dyn Write,
) -> Outcome {
    let mut options = WriteOptions::default();
    options.runtime = runtime;
    warn(path, &formats::write_file(path, plan, &options)?.warnings);
    writeln!(out, "wrote {}: {}", path.display(), summary(plan))?;
    Ok(Status::Good)
}

/// Like [`save`], but MSCCL JSON keeps the algorithm's own topology and rounds.
pub(crate) fn save_algorithm(path: &Path, algorithm: &Algorithm, out: &mut dyn Write) -> Outcome {
    if Format::for_path(path) != Ok(Format::MscclJson) {
        return save(path, algorithm.plan(), None, out);
    }
    Export::from(algorithm).save(path)?;
    writeln!(out, "wrote {}: {}", path.display(), summary(algorithm.plan()))?;
    Ok(Status::Good)
}

pub(crate) fn warn(path: &Path, warnings: &[String]) {
    for warning in warnings {
        complain("warning", format_args!("{}: {warning}", path.display()));
    }
}

/// A plan in one line.
pub(crate) fn summary(plan: &Plan) -> String {
    let (spec, schedule) = (plan.spec(), plan.schedule());
    format!(
        "{:?}, {} on {}, {}, {} a share, {}",
        spec.name,
        spec.goal,
        counted(spec.ranks, "rank"),
        if spec.in_place { "in place" } else { "out of place" },
        counted(schedule.chunks_per_share, "chunk"),
        counted(schedule.steps.len(), "step"),
    )
}

/// `1 rank`, `2 ranks`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
