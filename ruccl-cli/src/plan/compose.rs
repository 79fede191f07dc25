//! `ruccl plan compose`.

use std::io::Write;
use std::path::PathBuf;

use ruccl_plan::formats::ReadOptions;
use ruccl_plan::lockstep::Algorithm;

use super::saving::Saving;
use super::shared::load;
use crate::exit::Outcome;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A reduce-scatter plan in any format. If both plans come with a topology, the result is
    /// checked against this one's, and keeps it.
    reduce_scatter: PathBuf,
    /// An all-gather plan for as many ranks.
    all_gather: PathBuf,
    /// The file to write. Its name picks the format: .xml, .msccl.json or .ruccl.json.
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    saving: Saving,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let first = load(&self.reduce_scatter, &ReadOptions::default())?;
        let second = load(&self.all_gather, &ReadOptions::default())?;
        let topology =
            second.lockstep.as_ref().and(first.lockstep.as_ref()).map(Algorithm::topology);
        let all_reduce = Algorithm::compose(first.plan()?, second.plan()?, topology)?;
        self.saving.algorithm(&self.output, &all_reduce, out)
    }
}
