//! `ruccl plan install`.

use std::io::Write;
use std::path::{Path, PathBuf};

use ruccl_plan::{Plan, PlanStore};

use super::shared::{Expectation, load, summary};
use crate::exit::{Failure, Outcome, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Plan files in any format [default: all-reduce for 2, 4 and 8 nodes of 8 ranks].
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Install the one file under this name.
    #[arg(long, requires = "files")]
    name: Option<String>,
    #[command(flatten)]
    expectation: Expectation,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let store = PlanStore::from_env()?;
        let plans = match &self.files[..] {
            [] => PlanStore::default_plans()?,
            files => files.iter().map(|file| self.read(file)).collect::<Result<_, _>>()?,
        };
        for (plan, path) in plans.iter().zip(store.install(&plans)?) {
            writeln!(out, "installed {}: {}", path.display(), summary(plan))?;
        }
        Ok(Status::Good)
    }

    fn read(&self, file: &Path) -> Result<Plan, Failure> {
        let plan = load(file, &self.expectation.options()?)?.plan()?.clone();
        let Some(name) = &self.name else { return Ok(plan) };
        let mut schedule = plan.into_schedule();
        schedule.spec.name.clone_from(name);
        Ok(schedule.verify()?)
    }
}
