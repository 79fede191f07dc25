//! `ruccl plan convert`.

use std::io::Write;
use std::path::PathBuf;

use ruccl_plan::formats::{Content, Runtime, WriteOptions};

use super::saving::Saving;
use super::shared::{Expectation, Unchecked};
use crate::exit::Outcome;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan file in any format.
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write. Its name picks the format: .xml, .msccl.json, .mscclpp.json or .ruccl.json.
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    saving: Saving,
    /// Mend a header that contradicts a right schedule.
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    expectation: Expectation,
    #[command(flatten)]
    unchecked: Unchecked,
    /// Write for this runtime, and fail if it passes its limits: msccl, rccl, msccl-executor or mscclpp.
    #[arg(long)]
    runtime: Option<Runtime>,
    /// The node size that the plan is for. MSCCL++ reaches other nodes through port channels.
    #[arg(long, value_name = "G")]
    ranks_per_node: Option<usize>,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let mut options = self.expectation.options()?;
        options.repair = self.repair;
        let mut report = self.unchecked.load(&self.input, &options)?;
        if let Some(size) = self.ranks_per_node {
            let mut schedule = report.plan()?.schedule().clone();
            schedule.spec.ranks_per_node = Some(size);
            report.content = Content::Plan(schedule.verify()?);
        }
        let plan = report.plan()?;
        if let Some(algorithm) = &report.lockstep
            && self.runtime.is_none()
            && algorithm.plan() == plan
        {
            return self.saving.algorithm(&self.output, algorithm, out);
        }
        let mut options = WriteOptions::default();
        options.runtime = self.runtime;
        self.saving.plan(&self.output, plan, |format| report.convert(format, &options), out)
    }
}
