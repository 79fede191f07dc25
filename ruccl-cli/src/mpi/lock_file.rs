//! What a `Cargo.lock` says of the `mpi` crate.

/// A package in a lock file.
pub(super) struct Locked<'a> {
    pub(super) version: &'a str,
    /// None if it comes from a path.
    source: Option<&'a str>,
    pub(super) has_dependencies: bool,
}

impl Locked<'_> {
    /// The name of its source in a `[patch]` table. One from a path has none.
    pub(super) fn patch_table(&self) -> Option<&str> {
        let git = self.source?.strip_prefix("git+");
        Some(git.and_then(|url| url.split(['?', '#']).next()).unwrap_or("crates-io"))
    }
}

/// Every version of the package `name`. Cargo writes each key on a line of its own.
pub(super) fn packages<'a>(lock_file: &'a str, name: &str) -> Vec<Locked<'a>> {
    let entries = lock_file.split("[[").filter(|entry| entry.starts_with("package]]"));
    let locked = entries.filter_map(|entry| {
        let field = |key: &str| {
            let value =
                entry.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(" = "))?;
            Some(value.trim_matches('"'))
        };
        field("name").filter(|&found| found == name)?;
        let has_dependencies = field("dependencies").is_some();
        Some(Locked { version: field("version")?, source: field("source"), has_dependencies })
    });
    locked.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_source_has_its_patch_table() {
        let entry = |source: &str| {
            format!("[[package]]\r\nname = \"mpi-sys\"\r\nversion = \"0.2.1\"\r\n{source}\r\n")
        };
        let sources =
            ["source = \"registry+index\"", "source = \"git+file:///rsmpi?rev=1#abc\"", ""];
        let lock_file =
            sources.map(entry).concat() + "[[patch.unused]]\nname = \"mpi-sys\"\nversion = \"0\"\n";
        let found = packages(&lock_file, "mpi-sys");
        let tables = Vec::from_iter(found.iter().map(Locked::patch_table));
        assert_eq!(tables, [Some("crates-io"), Some("file:///rsmpi"), None]);
        assert!(packages(&lock_file, "mpi").is_empty());
    }
}
