//! `ruccl plan`: a file for each subcommand.

mod compose;
mod convert;
mod draw;
mod explain;
mod generate;
mod install;
mod interconnect;
mod list;
mod run;
mod saving;
pub(crate) mod shared;
mod simulate;
mod synthesize;
mod topology;
mod verify;

use std::io::Write;

use clap::Subcommand;

use crate::exit::Outcome;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Prove plan files right, or say what is wrong with them.
    Verify(verify::Args),
    /// Run a plan on real buffers, and compare with the expected result.
    Run(run::Args),
    /// Tell what each chunk id means, and follow one chunk through the steps.
    Explain(explain::Args),
    /// Verify a plan and write it in another format.
    Convert(convert::Args),
    /// List the links of a topology or a machine, draw them, or write them to a file to edit.
    Topology(topology::Args),
    /// Find the best algorithm for a topology.
    Synthesize(synthesize::Args),
    /// Join a reduce-scatter and an all-gather into an all-reduce.
    Compose(compose::Args),
    /// Predict the times of plans on a topology, with a model.
    Simulate(simulate::Args),
    /// Draw a plan as SVG.
    Draw(draw::Args),
    /// Write a built-in algorithm to a file.
    Generate(generate::Args),
    /// Verify plans and put them into RUCCL_CACHE_DIR, or else the user's cache folder.
    Install(install::Args),
    /// List the installed plans.
    List,
}

impl Command {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        match self {
            Self::Verify(args) => args.run(out),
            Self::Run(args) => args.run(out),
            Self::Explain(args) => args.run(out),
            Self::Convert(args) => args.run(out),
            Self::Topology(args) => args.run(out),
            Self::Synthesize(args) => args.run(out),
            Self::Compose(args) => args.run(out),
            Self::Simulate(args) => args.run(out),
            Self::Draw(args) => args.run(out),
            Self::Generate(args) => args.run(out),
            Self::Install(args) => args.run(out),
            Self::List => list::run(out),
        }
    }
}
