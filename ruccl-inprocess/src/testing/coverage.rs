//! What [`explore_all`](super::explore_all) covered, or why it could not cover everything.

use std::fmt;

use ruccl_core::{Error, ErrorKind};

/// A loop on `test` or `try_probe` is tried with every count of failures up to this.
pub(crate) const SHORT_LOOP: usize = 3;

/// A loop whose poll has failed this often is taken to go on until the poll succeeds.
pub(crate) const LONG_LOOP: usize = 100;

/// What a complete search by [`explore_all`](super::explore_all) took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Coverage {
    /// How many times it ran the test.
    pub runs: usize,
    /// Always true, since a search that is not complete is an error.
    pub complete: bool,
    /// Whether the test has a loop that polls 100 times or more. Such a loop has an outcome for every
    /// count of failures, and was tried with 0 to 3 and with 100. A future was tried with 0, 1 and 100.
    pub has_bounded_polls: bool,
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "every schedule in {}, if ranks share nothing outside ruccl", Runs(self.runs))?;
        if self.has_bounded_polls {
            write!(
                f,
                "; in a loop, a poll failed at most {SHORT_LOOP} times, or else {LONG_LOOP}"
            )?;
        }
        Ok(())
    }
}

/// Why [`explore_all`](super::explore_all) could not try every schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Incomplete {
    /// There are more schedules than its limit.
    Limit,
    /// The test passed a run in which a rank failed or was given a fatal error. The search does not
    /// vary the moment at which that strikes.
    FatalError,
    /// The test did not repeat itself under one schedule.
    Unrepeatable,
    /// Two events race, but one comes only after hundreds of failed polls or thousands of calls. The search
    /// does not hold the other back for that long.
    LongRace,
}

impl Incomplete {
    /// The error for a search that made `runs` runs, of which none failed.
    pub(super) fn error(self, runs: usize) -> Error {
        let why = match self {
            Self::Limit => "there are more than its limit",
            Self::FatalError => {
                "the test outlived a failed rank or a fatal error, and the search does not vary when one strikes"
            }
            Self::Unrepeatable => {
                "the test depends on something other than the schedule, such as a clock or an earlier run"
            }
            Self::LongRace => {
                "the test has a race that spans hundreds of failed polls or thousands of calls"
            }
        };
        let kind = if self == Self::Limit { ErrorKind::TooLarge } else { ErrorKind::Unsupported };
        Error::new(kind, format!("the search tried only some schedules, in {}: {why}", Runs(runs)))
    }
}

struct Runs(usize);

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} run{}", self.0, if self.0 == 1 { "" } else { "s" })
    }
}
