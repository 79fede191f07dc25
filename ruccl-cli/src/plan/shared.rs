//! The arguments and the printing that several subcommands share.

use std::path::Path;

use ruccl_plan::formats::{self, ReadOptions, Report};
use ruccl_plan::{Collective, Plan, Quoted};

use crate::exit::Failure;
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

/// Whether a plan may pass although its result cannot be checked.
#[derive(clap::Args)]
pub(super) struct Unchecked {
    /// Accept a plan that does not say what it should compute, without checking its result.
    #[arg(long)]
    allow_unchecked: bool,
}

impl Unchecked {
    pub(super) const ADVICE: &str =
        "to check the result, give --collective and --root; to do without, give --allow-unchecked";

    pub(super) fn admits(&self, plan: &Plan) -> bool {
        self.allow_unchecked || plan.spec().goal.has_result()
    }

    /// Like [`load`], but the file must hold a plan that is admitted.
    pub(super) fn load(&self, path: &Path, options: &ReadOptions) -> Result<Report, Failure> {
        let report = load(path, options)?;
        if !self.admits(report.plan()?) {
            let problem = format!("{}: the plan is unchecked; {}", path.display(), Self::ADVICE);
            return Err(Failure::trouble(problem));
        }
        Ok(report)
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

pub(crate) fn warn(path: &Path, warnings: &[String]) {
    for warning in warnings {
        complain("warning", format_args!("{}: {warning}", path.display()));
    }
}

/// A plan in one line.
pub(crate) fn summary(plan: &Plan) -> String {
    let (spec, schedule) = (plan.spec(), plan.schedule());
    format!(
        "{}, {} on {}, {}, {} a share, {}",
        Quoted(&spec.name),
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
