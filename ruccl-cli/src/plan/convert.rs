//! `ruccl plan convert`.

use std::io::Write;
use std::path::PathBuf;

use ruccl_plan::formats::Runtime;

use super::shared::{Expectation, load, save, save_algorithm};
use crate::exit::Outcome;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan file in any format.
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write. Its name picks the format: .xml, .msccl.json or .ruccl.json.
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Mend a header that contradicts a right schedule.
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    expectation: Expectation,
    /// Write XML for this runtime, and fail if it passes its limits: msccl or rccl.
    #[arg(long)]
    runtime: Option<Runtime>,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let mut options = self.expectation.options()?;
        options.repair = self.repair;
        let report = load(&self.input, &options)?;
        match &report.lockstep {
            Some(algorithm) if self.runtime.is_none() && algorithm.plan() == report.plan()? => {
                save_algorithm(&self.output, algorithm, out)
            }
            _ => save(&self.output, report.plan()?, self.runtime, out),
        }
    }
}
