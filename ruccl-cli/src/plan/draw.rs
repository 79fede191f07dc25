//! `ruccl plan draw`.

use std::io::Write;
use std::path::PathBuf;

use super::saving::Saving;
use super::shared::{Expectation, load, summary};
use crate::exit::{Failure, Outcome, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan file in any format.
    file: PathBuf,
    /// The picture to write.
    #[arg(short, long, value_name = "OUT.svg")]
    output: PathBuf,
    #[command(flatten)]
    saving: Saving,
    /// Set nodes of this size apart, whatever the file says.
    #[arg(long, value_name = "G")]
    ranks_per_node: Option<usize>,
    #[command(flatten)]
    expectation: Expectation,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        if !self.output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg")) {
            return Err(Failure::trouble(format!(
                "{}: the picture is SVG, so its name must end in .svg",
                self.output.display()
            )));
        }
        let mut plan = load(&self.file, &self.expectation.options()?)?.plan()?.clone();
        if self.ranks_per_node.is_some() {
            let mut schedule = plan.into_schedule();
            schedule.spec.ranks_per_node = self.ranks_per_node;
            plan = schedule.verify()?;
        }
        self.saving.text(&self.output, &plan.to_svg()?)?;
        writeln!(out, "wrote {}: {}", self.output.display(), summary(&plan))?;
        Ok(Status::Good)
    }
}
