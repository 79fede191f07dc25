//! The files of `World` import each other one way only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 4] = ["waiting", "diagnosis", "matching", "hooks"];

fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| match fs::read_to_string(&path) {
        Ok(text) => vec![(path, text)],
        Err(_) => sources(&path),
    };
    entries.flat_map(read).collect()
}

fn layer(name: &str) -> Vec<(PathBuf, String)> {
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../ruccl-inprocess/src/world").join(name))
}

#[test]
fn no_layer_names_one_above_it() {
    for (index, name) in LAYERS.into_iter().enumerate() {
        let above = LAYERS[index + 1..].iter().map(|it| format!("{it}::"));
        let tools = (name != "hooks").then(|| "testing::".to_owned());
        for forbidden in above.chain(tools).chain(["world::World".to_owned()]) {
            for (path, text) in layer(name) {
                assert!(!text.contains(&forbidden), "{} names {forbidden}", path.display());
            }
        }
    }
}

#[test]
fn the_files_of_matching_form_no_cycle() {
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let words = |text: &str| {
        let imports = text.lines().filter_map(|line| line.strip_prefix("use super::"));
        let paths =
            imports.flat_map(|it| it.split("::").next().unwrap().split(['{', '}', ',', ' ', ';']));
        BTreeSet::from_iter(paths.map(str::to_owned))
    };
    let mut imports: BTreeMap<_, _> =
        layer("matching").iter().map(|(path, text)| (stem(path), words(text))).collect();
    assert!(imports["endpoint"].contains("caller"));
    while let Some(leaf) =
        imports.iter().find(|(_, used)| used.iter().all(|it| !imports.contains_key(it)))
    {
        imports.remove(&leaf.0.clone());
    }
    assert!(imports.is_empty(), "{:?}", imports.keys());
}
