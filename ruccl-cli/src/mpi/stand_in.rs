//! The package named `mpi-sys` that goes into a user's build.

use std::io;
use std::path::{Path, PathBuf};

use ruccl_mpi_sys::SOURCES;

use super::mirror::write_if_changed;

/// Writes the package under `folder`, and returns its path. Cargo would pass over a patch with any other
/// `version` than the locked one.
pub(super) fn write(folder: &Path, version: &str) -> io::Result<PathBuf> {
    let manifest = format!(
        "[package]\nname = \"mpi-sys\"\nversion = {}\nedition = \"2024\"\n\n\
         [lib]\ntest = false\ndoctest = false\n\n[features]\nchecker = []\n\n[workspace]\n",
        quote(version)
    );
    let package = folder.join(format!("mpi-sys-{}", version.replace(['/', '\\'], "_")));
    write_if_changed(&package.join("Cargo.toml"), &manifest)?;
    for (path, text) in SOURCES {
        write_if_changed(&package.join("src").join(path), text)?;
    }
    Ok(package)
}

/// A string of TOML, which has JSON's escapes.
pub(super) fn quote(text: impl Into<String>) -> String {
    serde_json::Value::String(text.into()).to_string()
}
