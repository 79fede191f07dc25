//! What `cargo metadata` says of a workspace.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Cargo;
use crate::exit::Failure;

#[derive(Deserialize)]
pub(super) struct Metadata {
    pub(super) workspace_root: PathBuf,
    pub(super) target_directory: PathBuf,
    /// The members.
    packages: Vec<Package>,
    /// Those that a command means if it names none.
    workspace_default_members: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Package {
    pub(super) name: String,
    id: String,
    targets: Vec<Target>,
    dependencies: Vec<Dependency>,
    default_run: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Target {
    pub(super) name: String,
    pub(super) kind: Vec<String>,
    src_path: PathBuf,
}

#[derive(Deserialize)]
struct Dependency {
    path: Option<PathBuf>,
}

impl Metadata {
    /// The files and folders that the members name.
    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        let sources =
            self.packages.iter().flat_map(|package| &package.targets).map(|it| &*it.src_path);
        let dependencies = self.packages.iter().flat_map(|package| &package.dependencies);
        sources.chain(dependencies.filter_map(|dependency| dependency.path.as_deref()))
    }

    /// The program that `cargo run` would choose.
    pub(super) fn program(&self, cargo: &Cargo) -> Result<(&Package, &Target), Failure> {
        let named = [("example", &cargo.example), ("test", &cargo.test)]
            .into_iter()
            .find(|it| it.1.is_some());
        let (kind, name) = named.unwrap_or(("bin", &cargo.bin));
        let is_meant = |package: &&Package| match &cargo.package {
            Some(name) => package.name == *name,
            None => self.workspace_default_members.contains(&package.id),
        };
        let packages = self.packages.iter().filter(is_meant);
        let targets = packages
            .flat_map(|package| package.targets.iter().map(move |target| (package, target)));
        let all = Vec::from_iter(targets.filter(|(_, target)| target.kind == [kind]));
        let fits = |(package, target): &&(&Package, &Target)| {
            name.as_ref().or(package.default_run.as_ref()).is_none_or(|name| target.name == *name)
        };
        let fitting = Vec::from_iter(all.iter().filter(fits));
        let names = || Vec::from_iter(all.iter().map(|(_, target)| &*target.name)).join(", ");
        Err(Failure::trouble(match (&fitting[..], name) {
            ([program], _) => return Ok(**program),
            ([], Some(name)) if !all.is_empty() => {
                format!("there is no {kind} {name:?}, only: {}", names())
            }
            ([], _) => format!(
                "the package has no {kind}; name a program with --bin, --example or --package"
            ),
            (_, Some(name)) => {
                format!("several packages have the {kind} {name:?}; choose one with --package")
            }
            (_, None) => format!("choose one of these with --bin: {}", names()),
        }))
    }
}
