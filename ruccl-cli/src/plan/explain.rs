//! `ruccl plan explain`.

use std::io::Write;
use std::path::PathBuf;

use ruccl_plan::formats;

use super::shared::{Expectation, load, summary};
use crate::exit::{Outcome, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan file in any format.
    file: PathBuf,
    /// The id of the chunk to follow.
    #[arg(long, value_name = "ID", default_value_t = 0)]
    chunk: usize,
    #[command(flatten)]
    expectation: Expectation,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let options = self.expectation.options()?;
        // Those whose header contradicts its schedule need the explanation most.
        let (report, status) = match load(&self.file, &options) {
            Ok(report) => (report, Status::Good),
            Err(failure) => match formats::read_file(&self.file, &options.with_repair()) {
                Ok(repaired) => (repaired, failure.report()),
                Err(_) => return Err(failure),
            },
        };
        let plan = report.plan()?;
        let explanation = plan.explain(self.chunk)?;
        let preface = if status == Status::Good { "" } else { "With its header repaired: " };
        write!(out, "{preface}{}.\n{explanation}", summary(plan))?;
        Ok(status)
    }
}
