//! What `ruccl mpi` asks for, through variables of the environment.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

/// It catches a rank that waits for a lock in a static, which another rank holds.
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Options {
    /// For a program. A test gives its own.
    pub(super) ranks: usize,
    pub(super) seed: Option<u64>,
    pub(super) schedule: Option<String>,
    /// The most runs of a search through the schedules.
    pub(super) explore: Option<usize>,
    pub(crate) is_strict: bool,
    pub(super) trace: Option<PathBuf>,
    /// The largest standard send, in bytes, that does not wait for its receive.
    pub(crate) buffer_sends: Option<usize>,
    pub(crate) time_limit: Option<Duration>,
    /// The folder that reports give files relative to.
    pub(crate) project: PathBuf,
    /// The folder of the `mpi` crate.
    pub(crate) rsmpi: Option<PathBuf>,
}

impl Options {
    pub(crate) fn get() -> &'static Self {
        static OPTIONS: LazyLock<Options> = LazyLock::new(Options::read);
        &OPTIONS
    }

    fn read() -> Self {
        let path = |name| env::var_os(format!("RUCCL_MPI_{name}")).map(PathBuf::from);
        let limit = parse("TIME_LIMIT").map_or(DEFAULT_TIME_LIMIT, Duration::from_secs);
        Self {
            ranks: parse("RANKS").unwrap_or(1),
            seed: parse("SEED"),
            schedule: parse("SCHEDULE"),
            explore: parse("EXPLORE"),
            is_strict: parse("STRICT").unwrap_or(false),
            trace: path("TRACE"),
            buffer_sends: parse("BUFFER_SENDS"),
            time_limit: Some(limit).filter(|limit| !limit.is_zero()),
            project: path("PROJECT").or_else(|| env::current_dir().ok()).unwrap_or_default(),
            rsmpi: path("RSMPI"),
        }
    }

    /// Whether the world follows a schedule, as it does in a search.
    pub(crate) fn is_searching(&self) -> bool {
        self.explore.is_some() || self.schedule.is_some()
    }
}

pub(super) fn parse<T: FromStr>(name: &str) -> Option<T> {
    let name = format!("RUCCL_MPI_{name}");
    let text = env::var(&name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}
