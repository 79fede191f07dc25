//! The code that goes into a user's build: a package named `mpi-sys`, and a caller for `main`.

use std::io;
use std::path::{Path, PathBuf};

use super::metadata::Dependency;
use super::mirror::write_if_changed;

/// The sources of `ruccl-rsmpi` and the crates under it, by path.
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Cargo patches a package only with one of the same name, which cannot be published.
const LIBRARY: &str = "\
pub use ruccl_rsmpi::sys::*;

#[unsafe(no_mangle)]
fn ruccl_rsmpi_run_main(main: fn() -> std::process::ExitCode) -> i32 {
    ruccl_rsmpi::run_main(main)
}
";

/// It links by name, since the program may use `mpi` only through a library.
const ENTRY_POINT: &str = r#"
const _: () = {
    unsafe extern "Rust" {
        fn ruccl_rsmpi_run_main(main: fn() -> ::std::process::ExitCode) -> i32;
    }

    #[unsafe(export_name = "main")]
    extern "C" fn entry_point(_: i32, _: *const *const u8) -> i32 {
        unsafe { ruccl_rsmpi_run_main(|| ::std::process::Termination::report(crate::main())) }
    }
};
"#;

/// Writes the package in `folder`, and returns its path. If the project has a `dependency` on
/// `ruccl-rsmpi`, it must use that very crate, whose ranks the project's tests start.
pub(super) fn write(
    folder: &Path,
    version: &str,
    dependency: Option<&Dependency>,
) -> io::Result<PathBuf> {
    let source = match dependency {
        Some(dependency) => source_of(dependency),
        None if SOURCES.is_empty() => format!("version = \"={}\"", env!("CARGO_PKG_VERSION")),
        None => format!("path = {}", quote(unpack(&folder.join("ruccl"))?.to_string_lossy())),
    };
    let manifest = format!(
        "[package]\nname = \"mpi-sys\"\nversion = \"{version}\"\nedition = \"2024\"\n\n[workspace]\n\n\
         [dependencies]\nruccl-rsmpi = {{ {source}, features = [\"patched\"] }}\n"
    );
    let package = folder.join("mpi-sys");
    write_if_changed(&package.join("Cargo.toml"), &manifest)?;
    write_if_changed(&package.join("src/lib.rs"), LIBRARY)?;
    Ok(package)
}

fn unpack(folder: &Path) -> io::Result<PathBuf> {
    for (path, text) in SOURCES {
        // The workspace's own members are not here.
        let shared = text.find("[workspace.package]").filter(|_| *path == "Cargo.toml");
        let text =
            shared.map_or((*text).to_owned(), |start| format!("[workspace]\n\n{}", &text[start..]));
        write_if_changed(&folder.join(path), &text)?;
    }
    Ok(folder.join("ruccl-rsmpi"))
}

/// The keys of a manifest that name the same source as `dependency`.
fn source_of(Dependency { req, source, path, .. }: &Dependency) -> String {
    let git = source.as_deref().and_then(|source| source.strip_prefix("git+"));
    match (path, git.map(|git| git.split_once('?').unwrap_or((git, "")))) {
        (Some(path), _) => format!("path = {}", quote(path.to_string_lossy())),
        (_, Some((url, query))) => {
            let reference =
                query.split_once('=').map(|(key, name)| format!(", {key} = {}", quote(name)));
            format!("git = {}{}", quote(url), reference.unwrap_or_default())
        }
        _ => format!("version = {}", quote(req)),
    }
}

/// A string of TOML, which has JSON's escapes.
pub(super) fn quote(text: impl Into<String>) -> String {
    serde_json::Value::String(text.into()).to_string()
}

/// The root `source` of a program, with every rank running its `main`. Its lines stay where they are.
pub(super) fn with_entry_point(source: &str) -> String {
    let source = source.trim_start_matches('\u{feff}');
    let is_shebang =
        source.strip_prefix("#!").is_some_and(|rest| !rest.trim_start().starts_with('['));
    format!("#![no_main] {}{source}\n{ENTRY_POINT}", if is_shebang { "//" } else { "" })
}
