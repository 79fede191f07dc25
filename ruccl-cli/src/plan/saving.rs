//! Writing the files that `-o` names.

use std::io::Write;
use std::path::Path;

use ruccl_plan::Plan;
use ruccl_plan::formats::{
    self, Export, Format, FormatError, FormatErrorKind, Overwrite, WriteOptions,
};
use ruccl_plan::lockstep::Algorithm;

use super::shared::{summary, warn};
use crate::exit::{Failure, Outcome, Status};

/// How a command treats a file that is in its way.
#[derive(clap::Args)]
pub(super) struct Saving {
    /// Replace a file even if it is not of the kind that is written.
    #[arg(long)]
    force: bool,
}

impl Saving {
    pub(super) fn text(&self, path: &Path, text: &str) -> Result<(), Failure> {
        let overwrite = if self.force { Overwrite::Anything } else { Overwrite::SameKind };
        formats::save(path, text, overwrite).map_err(|error| match error.kind() {
            FormatErrorKind::Occupied => {
                Failure::trouble(format!("{error}; choose another name, or give --force"))
            }
            _ => error.into(),
        })
    }

    /// Writes what `export` makes of `plan` in the format that `path` picks, and prints the
    /// warnings and what was written.
    pub(super) fn plan(
        &self,
        path: &Path,
        plan: &Plan,
        export: impl FnOnce(Format) -> Result<Export, FormatError>,
        out: &mut dyn Write,
    ) -> Outcome {
        let export = Format::for_path(path).and_then(export).map_err(|error| {
            Failure::new(Status::from(&error), format_args!("{}: {error}", path.display()))
        })?;
        self.text(path, &export.text)?;
        warn(path, &export.warnings);
        writeln!(out, "wrote {}: {}", path.display(), summary(plan))?;
        Ok(Status::Good)
    }

    /// Like [`Self::plan`], but MSCCL JSON keeps the algorithm's own topology and rounds.
    pub(super) fn algorithm(
        &self,
        path: &Path,
        algorithm: &Algorithm,
        out: &mut dyn Write,
    ) -> Outcome {
        let export = |format| match format {
            Format::MscclJson => Ok(Export::from(algorithm)),
            _ => formats::write(algorithm.plan(), format, &WriteOptions::default()),
        };
        self.plan(path, algorithm.plan(), export, out)
    }
}
