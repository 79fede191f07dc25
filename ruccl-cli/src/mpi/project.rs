//! Having cargo build a mirror of the user's project, with `mpi-sys` patched.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use fs4::fs_std::FileExt;

use super::commands::{Built, cargo, output};
use super::metadata::Metadata;
use super::mirror::{Mirror, write_if_changed};
use super::stand_in::{self, quote};
use super::{Cargo, flags};
use crate::exit::Failure;

/// The stand-in's version where no lock file asks for one. It must be above the registry's.
const VERSION: &str = "0.2.999";

pub(super) struct Project<'a> {
    options: &'a Cargo,
    pub(super) metadata: Metadata,
    /// The manifest that cargo starts from, which may be a member's.
    manifest: PathBuf,
}

/// A project that is ready to be built, and that no other `ruccl mpi` changes meanwhile.
pub(super) struct Mirrored<'a> {
    project: &'a Project<'a>,
    mirror: Mirror,
    stand_in: PathBuf,
    _lock: File,
}

impl<'a> Project<'a> {
    pub(super) fn open(options: &'a Cargo) -> Result<Self, Failure> {
        let ask = |arguments: &[&str]| {
            let manifest = options
                .manifest_path
                .iter()
                .flat_map(|it| [OsStr::new("--manifest-path"), it.as_ref()]);
            output(cargo().args(arguments).args(manifest), "cargo cannot read the project")
        };
        let manifest = ask(&["locate-project", "--message-format", "plain"])?;
        let manifest = normalize(Path::new(String::from_utf8_lossy(&manifest).trim_end()));
        let metadata =
            serde_json::from_slice(&ask(&["metadata", "--no-deps", "--format-version", "1"])?);
        Ok(Self { options, metadata: metadata.map_err(Failure::trouble)?, manifest })
    }

    /// Everything that `ruccl mpi` writes is in here.
    fn folder(&self) -> PathBuf {
        self.metadata.target_directory.join("ruccl-mpi")
    }

    /// Brings the mirror up to date. In it, the ranks run the `main` of the file `program`.
    pub(super) fn mirror(&self, program: Option<&Path>) -> Result<Mirrored<'_>, Failure> {
        let in_folder = |error| {
            Failure::trouble(format!("cannot prepare {}: {error}", self.folder().display()))
        };
        let mirrored = self.write_mirror(program.map(normalize)).map_err(in_folder)?;
        mirrored.check_patch()?;
        Ok(mirrored)
    }

    fn write_mirror(&self, program: Option<PathBuf>) -> io::Result<Mirrored<'_>> {
        let Metadata { workspace_root: root, target_directory, .. } = &self.metadata;
        let (folder, lock_file) = (self.folder(), root.join("Cargo.lock"));
        fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join("lock"))?;
        lock.lock_exclusive()?;

        // A relative path that leaves the workspace must lead somewhere in the mirror too.
        let reaches_outside = self.metadata.paths().any(|path| !normalize(path).starts_with(root))
            || fs::read_to_string(root.join("Cargo.toml"))?.contains("../");
        let top = if reaches_outside { root.ancestors().last().unwrap_or(root) } else { root };
        let mirror = Mirror {
            // Cargo's search for a workspace stops at a folder of this name.
            base: folder.join("target/package"),
            own: [lock_file.clone()].into_iter().chain(program.clone()).collect(),
            hidden: vec![target_directory.clone(), root.join(".git")],
        };
        mirror.update(top)?;
        if let Some(program) = &program {
            mirror.write(program, &stand_in::with_entry_point(&fs::read_to_string(program)?))?;
        }

        // The mirror's lock file starts as the user's, and starts again when that changes.
        let locked = fs::read_to_string(&lock_file).unwrap_or_default();
        let original = mirror
            .place_of(root)
            .strip_prefix(&mirror.base)
            .map(|it| folder.join("locked").join(it));
        let has_changed =
            write_if_changed(&original.map_err(io::Error::other)?.join("Cargo.lock"), &locked)?;
        if !locked.is_empty() && (has_changed || !mirror.place_of(&lock_file).exists()) {
            mirror.write(&lock_file, &locked)?;
        }
        // Cargo would pass over a patch with any other version than the locked one.
        let version = packages(&locked)
            .filter_map(|it| it.version.filter(|it| it.starts_with("0.2.")))
            .next();
        let mut dependency =
            self.metadata.dependencies().find(|it| it.name == "ruccl-rsmpi").cloned();
        if let Some(path) = dependency.as_mut().and_then(|it| it.path.as_mut()) {
            *path = self.as_seen_from(&mirror, path)?;
        }
        let stand_in = stand_in::write(&folder, version.unwrap_or(VERSION), dependency.as_ref())?;
        Ok(Mirrored { project: self, mirror, stand_in, _lock: lock })
    }

    /// Where the mirror's manifests find `ruccl-rsmpi`, which is `path` only if they give it whole.
    fn as_seen_from(&self, mirror: &Mirror, path: &Path) -> io::Result<PathBuf> {
        let mut ask = cargo();
        ask.args(["metadata", "--no-deps", "--format-version", "1", "--manifest-path"]);
        let mirrored: Metadata =
            serde_json::from_slice(&ask.arg(mirror.place_of(&self.manifest)).output()?.stdout)?;
        let seen = mirrored
            .dependencies()
            .find(|it| it.name == "ruccl-rsmpi")
            .and_then(|it| it.path.clone());
        Ok(seen.unwrap_or_else(|| path.to_owned()))
    }
}

impl Mirrored<'_> {
    /// The cargo `command` for the mirror.
    pub(super) fn cargo(&self, command: &str) -> Command {
        let (Project { options, manifest, .. }, mut cargo) = (self.project, cargo());
        cargo.arg(command).arg("--manifest-path").arg(self.mirror.place_of(manifest));
        cargo.args(flags([("--offline", options.offline), ("--quiet", options.quiet)]));
        // Its programs must never be mistaken for those that are linked to MPI.
        cargo.env("CARGO_TARGET_DIR", self.project.folder().join("build"));
        let profile = quote(options.profile());
        let settings = [
            format!("patch.crates-io.mpi-sys.path = {}", quote(self.stand_in.to_string_lossy())),
            format!("profile.{profile}.debug = \"line-tables-only\""),
            format!("profile.{profile}.strip = \"none\""),
        ];
        cargo.args(settings.iter().flat_map(|setting| ["--config", setting]));
        cargo
    }

    /// Fails unless every `mpi-sys` in the project is the stand-in. Cargo itself would only warn.
    fn check_patch(&self) -> Result<(), Failure> {
        let mut resolve = self.cargo("update");
        let quiet = flags([("--quiet", !self.project.options.quiet)]);
        output(
            resolve.arg("--workspace").args(quiet),
            "cargo cannot resolve the project with ruccl's `mpi-sys`",
        )?;
        let root = &self.project.metadata.workspace_root;
        let locked = fs::read_to_string(self.mirror.place_of(&root.join("Cargo.lock")))?;
        let (ours, others): (Vec<_>, Vec<_>) = packages(&locked).partition(|it| it.is_stand_in);
        Err(Failure::trouble(match (&ours[..], &others[..]) {
            ([_], []) => return Ok(()),
            (_, []) => "the project does not depend on the `mpi` crate".to_owned(),
            (_, [real, ..]) => format!(
                "cargo left ruccl's patch unused for mpi-sys {}, which would link the real MPI; \
                 the project must take `mpi` 0.8 from crates.io, and allow any mpi-sys 0.2",
                real.version.unwrap_or_default()
            ),
        }))
    }

    /// What lets reports tell the project's own files from the `mpi` crate's.
    pub(super) fn variables(
        &self,
        built: &Built,
    ) -> impl Iterator<Item = (&'static str, PathBuf)> + use<> {
        let root = self.mirror.place_of(&self.project.metadata.workspace_root);
        let folders = [
            ("RUCCL_MPI_PROJECT", fs::canonicalize(root).ok()),
            ("RUCCL_MPI_RSMPI", built.rsmpi.clone()),
        ];
        folders.into_iter().filter_map(|(name, folder)| Some((name, folder?)))
    }
}

/// An `mpi-sys` in a lock file.
struct Locked<'a> {
    version: Option<&'a str>,
    is_stand_in: bool,
}

fn packages(lock_file: &str) -> impl Iterator<Item = Locked<'_>> {
    let entries = lock_file.split("[[").filter(|entry| entry.starts_with("package]]"));
    entries.filter(|entry| entry.contains("name = \"mpi-sys\"")).map(|entry| Locked {
        version: entry
            .lines()
            .find_map(|line| line.strip_prefix("version = "))
            .map(|it| it.trim_matches('"')),
        is_stand_in: entry.contains("\"ruccl-rsmpi"),
    })
}

/// Resolves `..` without following links, as cargo does.
fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = normal.pop(),
            other => normal.push(other),
        }
    }
    normal
}
