//! Lists the sources of `ruccl-rsmpi` and the crates under it, which `ruccl mpi` carries so that it can
//! build them into a user's project. In a package from a registry they are absent, and the list is empty.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const CRATES: [&str; 4] = ["ruccl-core", "ruccl-plan", "ruccl-inprocess", "ruccl-rsmpi"];

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("cargo sets it"));
    let root = folder("CARGO_MANIFEST_DIR").join("..");
    let mut files = Vec::new();
    if CRATES.iter().all(|name| root.join(name).is_dir()) {
        for name in CRATES.iter().chain(&["Cargo.toml"]) {
            println!("cargo::rerun-if-changed={}", root.join(name).display());
            collect(&root, Path::new(name), &mut files)?;
        }
    }
    files.sort();
    let mut list = String::new();
    for file in files {
        let _ = writeln!(list, "({file:?}, include_str!({:?})),", root.join(&file));
    }
    println!("cargo::rerun-if-changed=build.rs");
    fs::write(folder("OUT_DIR").join("sources.rs"), format!("&[{list}]"))
}

fn collect(root: &Path, path: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if root.join(path).is_dir() {
        for entry in fs::read_dir(root.join(path))? {
            collect(root, &path.join(entry?.file_name()), files)?;
        }
    } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "toml") {
        files.push(path.to_owned());
    }
    Ok(())
}
