//! The settings shared by all checkers of one `ruccl mpi` command. Tests start their own checkers,
//! so the settings are passed in an environment variable.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use serde::{Deserialize, Serialize};

use crate::exit::Failure;

const VARIABLE: &str = "RUCCL_MPI_SETTINGS";

/// It ends a wait for a rank that is stuck outside MPI, or that polls for what never comes.
const DEFAULT_TIME_LIMIT: u64 = 60;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) checks: Checks,
    pub(super) sources: Sources,
}

#[derive(Args, Default, Serialize, Deserialize)]
pub(super) struct Checks {
    /// Run one rank at a time, in an order that this number decides.
    #[arg(long, group = "order")]
    pub(super) seed: Option<u64>,
    /// Run once for each way in which timing can change the result, and fail if that takes more runs than this.
    #[arg(long, group = "order", value_name = "RUNS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1000", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub(super) explore: Option<usize>,
    /// Repeat a run that `--explore` found.
    #[arg(long, group = "order")]
    pub(super) schedule: Option<String>,
    /// Also fail suspect programs, as when a collective comes from different lines or a handle leaks.
    #[arg(long)]
    pub(super) strict: bool,
    /// Let standard sends of up to this size return before they are received [default: 65536].
    #[arg(long, value_name = "BYTES", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "65536")]
    pub(super) buffer_sends: Option<usize>,
    /// Fail a call that has waited this long, or never if it is 0 [default: 60].
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<u64>,
    /// Start each line that a rank prints with its number.
    #[arg(long)]
    pub(super) tag_output: bool,
}

/// The folders by which reports tell the project's own files from others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sources {
    /// What stands for the root of the file system in the mirror.
    pub(super) mirror: PathBuf,
    /// The workspace, in the mirror.
    pub(super) project: PathBuf,
    /// Each version of the `mpi` crate.
    pub(super) rsmpi: Vec<PathBuf>,
}

impl Settings {
    /// Those of the `ruccl mpi` command that this process descends from, if any.
    pub(super) fn inherited() -> Result<Self, Failure> {
        let Ok(text) = env::var(VARIABLE) else { return Ok(Self::default()) };
        serde_json::from_str(&text)
            .map_err(|error| Failure::trouble(format!("{VARIABLE}: {error}")))
    }

    /// The variable that passes them on.
    pub(super) fn variable(&self) -> Result<(&'static str, String), Failure> {
        Ok((VARIABLE, serde_json::to_string(self).map_err(Failure::trouble)?))
    }
}

impl Checks {
    pub(super) fn time_limit(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.time_limit.unwrap_or(DEFAULT_TIME_LIMIT)))
            .filter(|it| !it.is_zero())
    }

    /// Whether the world follows a schedule, as it does in a search.
    pub(super) fn is_searching(&self) -> bool {
        self.explore.is_some() || self.schedule.is_some()
    }
}
