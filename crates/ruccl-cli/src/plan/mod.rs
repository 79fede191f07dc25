//! `ruccl plan`: a file for each subcommand.

mod convert;
mod shared;

use std::io::Write;

use clap::Subcommand;

use crate::exit::Outcome;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Verify a plan and write it in another format.
    Convert(convert::Args),
}

impl Command {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        match self {
            Self::Convert(args) => args.run(out),
        }
    }
}
