//! Having cargo build a mirror of the user's project, with `mpi-sys` patched.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::{env, io};

use fs4::fs_std::FileExt;
use ruccl_mpi_sys::wire::PROGRAM_VARIABLE;

use super::commands::{cargo, output};
use super::lock_file::packages;
use super::metadata::Metadata;
use super::mirror::{Mirror, write_if_changed};
use super::settings::{Settings, Sources};
use super::stand_in::{self, quote};
use super::{Cargo, flags, launcher};
use crate::exit::Failure;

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
    /// The settings of cargo that put the stand-in in the place of each `mpi-sys`.
    patches: Vec<String>,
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

    /// Brings the mirror up to date, and patches it.
    pub(super) fn mirror(&self) -> Result<Mirrored<'_>, Failure> {
        let in_folder = |error| {
            Failure::trouble(format!("cannot prepare {}: {error}", self.folder().display()))
        };
        let mut mirrored = self.write_mirror().map_err(in_folder)?;
        // The last resolution holds until the user's lock file changes, or a manifest needs another patch.
        let original = fs::read_to_string(&mirrored.mirror.own).unwrap_or_default();
        let has_changed = write_if_changed(&mirrored.kept("original.lock"), &original)?;
        if has_changed || !mirrored.lock_file().exists() || mirrored.patch().is_err() {
            mirrored.resolve(&original)?;
            mirrored.patch()?;
        }
        Ok(mirrored)
    }

    fn write_mirror(&self) -> io::Result<Mirrored<'_>> {
        let (Metadata { workspace_root: root, target_directory, .. }, folder) =
            (&self.metadata, self.folder());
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
            own: root.join("Cargo.lock"),
            hidden: vec![target_directory.clone(), root.join(".git")],
        };
        mirror.update(top)?;

        let (launchers, ruccl) = (folder.join("bin"), env::current_exe()?);
        fs::create_dir_all(&launchers)?;
        for link in launcher::NAMES.iter().chain(&["ruccl"]).map(|name| launchers.join(name)) {
            if fs::read_link(&link).ok().as_ref() != Some(&ruccl) {
                let _ = fs::remove_file(&link);
                symlink(&ruccl, &link)?;
            }
        }
        Ok(Mirrored { project: self, mirror, patches: Vec::new(), _lock: lock })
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
        let profile = format!("profile.{}", quote(options.profile()));
        let settings = [
            format!("{profile}.debug = \"line-tables-only\""),
            format!("{profile}.strip = \"none\""),
            // Without lines, its frames are left out of reports.
            format!("{profile}.package.mpi-sys.debug = false"),
        ];
        cargo.args(settings.iter().chain(&self.patches).flat_map(|setting| ["--config", setting]));
        cargo
    }

    fn lock_file(&self) -> PathBuf {
        self.mirror.place_of(&self.mirror.own)
    }

    /// The place of a file that is kept for this workspace. Several may share a target folder.
    fn kept(&self, name: &str) -> PathBuf {
        let root = &self.project.metadata.workspace_root;
        self.project.folder().join("locked").join(root.strip_prefix("/").unwrap_or(root)).join(name)
    }

    /// Has cargo complete the mirror's lock file, and returns that. It changes no version that is there.
    fn update(&self) -> Result<String, Failure> {
        let quiet = flags([("--quiet", !self.project.options.quiet)]);
        output(
            self.cargo("update").arg("--workspace").args(quiet),
            "cargo cannot resolve the project",
        )?;
        Ok(fs::read_to_string(self.lock_file())?)
    }

    /// Resolves the project without a patch, starting from the user's `original` lock file, which may be empty.
    fn resolve(&mut self, original: &str) -> Result<(), Failure> {
        self.patches.clear();
        let _ = fs::remove_file(self.kept("unpatched.lock"));
        self.mirror.write(original)?;
        write_if_changed(&self.kept("unpatched.lock"), &self.update()?)?;
        Ok(())
    }

    /// Patches each `mpi-sys` of the last resolution. It fails if one is left, where cargo would only warn.
    fn patch(&mut self) -> Result<(), Failure> {
        let unpatched = fs::read_to_string(self.kept("unpatched.lock"))?;
        let (real, rsmpi) = (packages(&unpatched, "mpi-sys"), packages(&unpatched, "mpi"));
        if real.is_empty() {
            return Err(Failure::trouble("the project does not depend on the `mpi` crate"));
        }
        self.patches.clear();
        for package in real.iter().filter(|package| package.version.starts_with("0.2.")) {
            let path = stand_in::write(&self.project.folder(), package.version)?;
            // The project may have a patch of its own for the one that `mpi` asks for.
            let asked = rsmpi.iter().filter(|_| real.len() == 1).filter_map(|it| it.patch_table());
            for table in package.patch_table().into_iter().chain(asked) {
                let path = quote(path.to_string_lossy());
                self.patches.push(format!("patch.{}.mpi-sys.path = {path}", quote(table)));
            }
        }
        // Unlike the real one, the stand-in has no dependencies.
        let patched = self.update()?;
        match packages(&patched, "mpi-sys").iter().find(|package| package.has_dependencies) {
            None => Ok(()),
            Some(left) => Err(Failure::trouble(format!(
                "cargo left ruccl's patch unused for mpi-sys {}, which would link the real MPI; \
                 the project must take `mpi` 0.6 to 0.8 from crates.io or from git",
                left.version
            ))),
        }
    }

    /// The folders of the project, which was built with these copies of the `mpi` crate.
    pub(super) fn sources(&self, rsmpi: Vec<PathBuf>) -> io::Result<Sources> {
        let project =
            fs::canonicalize(self.mirror.place_of(&self.project.metadata.workspace_root))?;
        Ok(Sources { mirror: fs::canonicalize(&self.mirror.base)?, project, rsmpi })
    }

    /// The variables that lead the project's programs to ruccl, with these `settings`.
    pub(super) fn variables(
        &self,
        settings: &Settings,
    ) -> Result<Vec<(OsString, OsString)>, Failure> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders =
            [self.project.folder().join("bin")].into_iter().chain(env::split_paths(&path));
        let (name, value) = settings.variable()?;
        Ok(vec![
            ("PATH".into(), env::join_paths(folders).map_err(Failure::trouble)?),
            (PROGRAM_VARIABLE.into(), env::current_exe()?.into()),
            (name.into(), value.into()),
        ])
    }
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
