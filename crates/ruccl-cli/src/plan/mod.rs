//! `ruccl plan`: a file for each subcommand.

mod compose;
mod convert;
mod draw;
mod interconnect;
mod shared;
mod simulate;
mod synthesize;

use std::io::Write;

use clap::Subcommand;

use crate::exit::Outcome;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Verify a plan and write it in another format.
    Convert(convert::Args),
    /// Find the best algorithm for a topology.
    Synthesize(synthesize::Args),
    /// Join a reduce-scatter and an all-gather into an all-reduce.
    Compose(compose::Args),
    /// Predict the times of plans on a topology, with a model.
    Simulate(simulate::Args),
    /// Draw a plan as SVG.
    Draw(draw::Args),
}

impl Command {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        match self {
            Self::Convert(args) => args.run(out),
            Self::Synthesize(args) => args.run(out),
            Self::Compose(args) => args.run(out),
            Self::Simulate(args) => args.run(out),
            Self::Draw(args) => args.run(out),
        }
    }
}
