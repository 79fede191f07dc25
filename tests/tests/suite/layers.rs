//! The files of `World` and of `ruccl-core` import each other one way only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 6] =
    ["waiting", "diagnosis", "rendezvous", "supervision", "matching", "hooks"];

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
fn the_files_of_the_protocol_form_no_cycle() {
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let words = |text: &str| {
        let imports = text.lines().filter_map(|line| line.strip_prefix("use super::"));
        let paths =
            imports.flat_map(|it| it.split("::").next().unwrap().split(['{', '}', ',', ' ', ';']));
        BTreeSet::from_iter(paths.map(str::to_owned))
    };
    let imports: BTreeMap<_, _> = LAYERS[2..5]
        .iter()
        .flat_map(|name| layer(name))
        .map(|(path, text)| (stem(&path), words(&text)))
        .collect();
    assert!(imports["endpoint"].contains("caller"));
    assert_no_cycle(imports);
}

/// `imports` has the files that each file uses.
fn assert_no_cycle(mut imports: BTreeMap<String, BTreeSet<String>>) {
    while let Some(leaf) =
        imports.iter().find(|(_, used)| used.iter().all(|it| !imports.contains_key(it)))
    {
        imports.remove(&leaf.0.clone());
    }
    assert!(imports.is_empty(), "these files are in a cycle, or use one: {:?}", imports.keys());
}

fn identifiers(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The name of the item that `line` makes visible outside its file, if it does.
fn exported(line: &str) -> Option<&str> {
    let mut words = identifiers(line.strip_prefix("pub")?).take(5);
    words.find(|word| ["struct", "enum", "trait", "type", "fn"].contains(word))?;
    words.next()
}

/// The names that `text` takes from other files of its crate, and uses outside comments, strings and tests.
fn imported(text: &str) -> BTreeSet<String> {
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    let without_comments = lines.map(|line| line.split("//").next().unwrap());
    let without_strings = without_comments.map(|line| line.split('"').step_by(2).collect());
    let code = Vec::<String>::from_iter(without_strings).join("\n");
    let is_import = |statement: &&str| {
        statement.lines().any(|line| line.starts_with("use ") || line.starts_with("pub use "))
    };
    let (imports, rest): (Vec<&str>, Vec<&str>) = code.split(';').partition(is_import);
    let used = BTreeSet::from_iter(rest.into_iter().flat_map(identifiers));
    let own = imports.into_iter().filter(|it| !it.contains("use std::")).flat_map(identifiers);
    own.filter(|name| used.contains(name)).map(str::to_owned).collect()
}

#[test]
fn the_files_of_core_form_no_cycle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ruccl-core/src");
    let name = |path: &Path| {
        Vec::from_iter(path.strip_prefix(&root).unwrap().iter().map(|it| it.to_str().unwrap()))
            .join("/")
    };
    let files = Vec::from_iter(sources(&root).into_iter().map(|(path, text)| (name(&path), text)));
    let folder = |file: &str| file.rsplit_once('/').map(|it| it.0.to_owned());
    // Of two items with one name, a file means the one in its own folder.
    let home = |name: &str, own: &String| {
        let homes =
            files.iter().filter(|(_, text)| text.lines().any(|it| exported(it) == Some(name)));
        homes
            .map(|(file, _)| file)
            .min_by_key(|file| (folder(file) != folder(own), folder(file).is_some()))
    };
    let uses = |own: &String, text: &str| {
        imported(text)
            .iter()
            .filter_map(|name| home(name, own))
            .filter(|&it| it != own)
            .cloned()
            .collect()
    };
    let imports: BTreeMap<_, BTreeSet<_>> =
        files.iter().map(|(file, text)| (file.clone(), uses(file, text))).collect();
    assert!(imports["communicator/dispatch.rs"].contains("backend/call.rs"));
    assert_no_cycle(imports);
}
