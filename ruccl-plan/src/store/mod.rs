//! Plans kept in a folder, from which a [`Registry`] is loaded.

mod defaults;
mod lock;
mod mscclpp;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use lock::FolderLock;
pub use mscclpp::MscclppCache;
use serde::Deserialize;

use crate::formats::{
    self, Export, Format, FormatError, FormatErrorKind, Overwrite, ReadOptions, WriteOptions,
};
use crate::{Plan, Quoted, Registry};

type Result<T> = std::result::Result<T, FormatError>;

const ENDING: &str = ".ruccl.json";

/// The line that marks a file as the store's own. No other file is ever replaced.
const MARK: &str = "  \"installed\": true,\n";

#[derive(Deserialize)]
struct Marked {
    installed: bool,
}

/// A folder of installed plans, as `*.ruccl.json` files.
///
/// ruccl never reads the folder automatically. Call [`registry`](Self::registry) to load the plans.
///
/// ```
/// use ruccl_plan::{Collective, PlanStore, algorithms};
///
/// # let folder = tempfile::tempdir()?;
/// let store = PlanStore::new(folder.path());
/// store.install(&[algorithms::ring(Collective::AllReduce, 4)?])?;
/// assert_eq!(store.registry()?.get("ring all-reduce")?.spec().ranks, 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct PlanStore {
    folder: PathBuf,
}

impl PlanStore {
    /// The store in `folder`, which need not exist yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// The store in `RUCCL_CACHE_DIR`, or else in `ruccl` within the user's cache folder.
    pub fn from_env() -> Result<Self> {
        if let Some(folder) = env_folder("RUCCL_CACHE_DIR") {
            return Ok(Self::new(folder));
        }
        let folders = etcetera::base_strategy::choose_native_strategy().map_err(|error| {
            FormatError::new(FormatErrorKind::Io, format!("{error}; set RUCCL_CACHE_DIR"))
        })?;
        Ok(Self::new(folders.cache_dir().join("ruccl")))
    }

    /// The store's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a file for each plan, and returns their paths.
    ///
    /// A plan replaces an installed plan that has the same name and matches the same calls. If it
    /// would replace any other file, the call fails and writes nothing.
    ///
    /// Each file is written atomically. A lock serialises installs into one folder, even between
    /// processes.
    pub fn install(&self, plans: &[Plan]) -> Result<Vec<PathBuf>> {
        let mut files: Vec<(PathBuf, Export)> = Vec::new();
        for plan in plans {
            let path = self.folder.join(file_name(&plan.spec().name));
            if files.iter().any(|(other, _)| *other == path) {
                return Err(name_taken(plan, "another of these plans"));
            }
            files.push((path, marked(plan, Format::RucclJson)?));
        }
        install_files(&self.folder, files, |index, path| check_same_calls(path, &plans[index]))
    }

    /// The paths of the store's plan files, sorted by name.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<std::io::Result<Vec<_>>>),
        };
        let mut files: Vec<_> =
            entries.map_err(|it| self.io_error(it))?.iter().map(|it| it.path()).collect();
        files.retain(|path| Format::for_path(path) == Ok(Format::RucclJson));
        files.sort();
        Ok(files)
    }

    /// Reads and verifies every plan. Fails if a plan is wrong, or if two plans have the same name.
    pub fn registry(&self) -> Result<Registry> {
        let mut registry = Registry::new();
        for path in self.files()? {
            if let Some(other) = registry.insert(read(&path)?) {
                return Err(name_taken(&other, "another file of the folder").in_file(&path));
            }
        }
        Ok(registry)
    }

    fn io_error(&self, error: std::io::Error) -> FormatError {
        FormatError::from(error).in_file(&self.folder)
    }
}

fn read(path: &Path) -> Result<Plan> {
    let report = formats::read_file(path, &ReadOptions::default())?;
    report.plan().cloned().map_err(|error| error.in_file(path))
}

fn name_taken(plan: &Plan, holder: &str) -> FormatError {
    let name = Quoted(&plan.spec().name);
    FormatError::unsupported(format!(
        "{holder} is also called {name}; give one of them another name"
    ))
}

fn env_folder(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from)
}

/// `plan` in one of the JSON formats, marked as installed.
fn marked(plan: &Plan, format: Format) -> Result<Export> {
    let mut export = formats::write(plan, format, &WriteOptions::default())?;
    export.text.insert_str("{\n".len(), MARK);
    Ok(export)
}

/// Writes `files` into `folder`, or nothing if that would replace a file that ruccl did not
/// install. An installed file is replaced if `may_replace` accepts its index and path.
fn install_files(
    folder: &Path,
    files: Vec<(PathBuf, Export)>,
    may_replace: impl Fn(usize, &Path) -> Result<()>,
) -> Result<Vec<PathBuf>> {
    let _lock = FolderLock::acquire(folder)?;
    for (index, (path, _)) in files.iter().enumerate() {
        if is_installed(path).map_err(|error| error.in_file(path))? {
            may_replace(index, path).map_err(|error| error.in_file(path))?;
        }
    }
    let save = |(path, export): (PathBuf, Export)| {
        formats::save(&path, &export.text, Overwrite::Anything).map(|()| path)
    };
    files.into_iter().map(save).collect()
}

/// Whether there is a file at `path`. One that ruccl did not install is an error.
fn is_installed(path: &Path) -> Result<bool> {
    let is_marked = || {
        let marked = formats::file::read(path).ok().and_then(|it| serde_json::from_slice(&it).ok());
        matches!(marked, Some(Marked { installed: true }))
    };
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error.into()),
        Ok(metadata) if metadata.is_file() && is_marked() => Ok(true),
        Ok(_) => {
            let problem =
                "this file was not installed by ruccl, so it is not replaced; move it away";
            Err(FormatError::new(FormatErrorKind::Io, problem))
        }
    }
}

fn check_same_calls(path: &Path, plan: &Plan) -> Result<()> {
    let calls = |plan: &Plan| {
        let spec = plan.spec().clone();
        (spec.name, spec.goal, spec.ranks, spec.ranks_per_node, spec.in_place, spec.bytes)
    };
    // A damaged file of the store's own is simply mended.
    match read(path) {
        Ok(old) if calls(&old) != calls(plan) => Err(name_taken(plan, "a plan for other calls")),
        _ => Ok(()),
    }
}

/// A name that is safe on every file system, and different for every plan name.
fn file_name(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let readable: String = name.chars().map(safe).take(64).collect();
    let mut checksum = flate2::Crc::new();
    checksum.update(name.as_bytes());
    format!("{}_{:08x}{ENDING}", readable.trim_matches('-'), checksum.sum())
}
