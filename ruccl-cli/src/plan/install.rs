//! `ruccl plan install`.

use std::io::Write;
use std::path::{Path, PathBuf};

use ruccl_plan::formats::Runtime;
use ruccl_plan::{MscclppCache, Plan, PlanStore};

use super::shared::{Expectation, Unchecked, summary};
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
    #[command(flatten)]
    unchecked: Unchecked,
    /// Install the default plans for this runtime instead: mscclpp. They go into MSCCLPP_CACHE_DIR,
    /// or else ~/.cache/mscclpp.
    #[arg(long, conflicts_with = "files")]
    runtime: Option<Runtime>,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        if let Some(runtime) = self.runtime {
            return install_for(runtime, out);
        }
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
        let plan = self.unchecked.load(file, &self.expectation.options()?)?.plan()?.clone();
        let Some(name) = &self.name else { return Ok(plan) };
        let mut schedule = plan.into_schedule();
        schedule.spec.name.clone_from(name);
        Ok(schedule.verify()?)
    }
}

fn install_for(runtime: Runtime, out: &mut dyn Write) -> Outcome {
    if runtime != Runtime::Mscclpp {
        return Err(Failure::trouble(format!(
            "only mscclpp has a cache to install into; for {runtime}, write XML with generate or convert"
        )));
    }
    for (path, plan) in MscclppCache::from_env()?.install_default_plans()? {
        writeln!(out, "installed {}: {}", path.display(), summary(&plan))?;
    }
    writeln!(
        out,
        "MSCCL++ loads the plans for 2 and 4 nodes by itself, and the other by its path."
    )?;
    writeln!(out, "They are verified here, but none has run on a GPU.")?;
    Ok(Status::Good)
}
