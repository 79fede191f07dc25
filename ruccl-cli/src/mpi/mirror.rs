//! A copy of a folder that is made of links, but for a few files of its own.
//!
//! Cargo writes a patch into the lock file, and `main` must be given a caller. Both happen in a mirror,
//! so that the user's files are only read.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

pub(super) struct Mirror {
    /// What stands for the root of the file system.
    pub(super) base: PathBuf,
    /// The originals of the files that it has its own versions of.
    pub(super) own: Vec<PathBuf>,
    /// Originals that it leaves out.
    pub(super) hidden: Vec<PathBuf>,
}

impl Mirror {
    /// Where the absolute path `original` is mirrored.
    pub(super) fn place_of(&self, original: &Path) -> PathBuf {
        let names = original.components().filter(|it| matches!(it, Component::Normal(_)));
        self.base.join(PathBuf::from_iter(names))
    }

    /// Brings the mirror of the folder `original` up to date, all but its own files.
    pub(super) fn update(&self, original: &Path) -> io::Result<()> {
        let folder = self.place_of(original);
        // Another project with this target folder may have left a link above it, which leads to the originals.
        if let Some(link) = self.links_to(&folder).last() {
            remove(link)?;
        }
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let (entry, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            let source = original.join(entry.file_name().unwrap_or_default());
            let is_right = match self.leads_to_own(&source) {
                true => !kind.is_symlink() && kind.is_dir() != self.own.contains(&source),
                false => kind.is_symlink() && source.exists() && !self.hidden.contains(&source),
            };
            if !is_right {
                remove(&entry)?;
            }
        }
        for entry in fs::read_dir(original)? {
            let source = entry?.path();
            let place = self.place_of(&source);
            if self.leads_to_own(&source) {
                if !self.own.contains(&source) {
                    self.update(&source)?;
                }
            } else if !self.hidden.contains(&source) && !place.is_symlink() {
                link(&source, &place)?;
            }
        }
        Ok(())
    }

    /// The links on the way to `place`, from the innermost.
    fn links_to<'a>(&self, place: &'a Path) -> impl Iterator<Item = &'a Path> {
        place.ancestors().take_while(|it| *it != self.base).filter(|it| it.is_symlink())
    }

    fn leads_to_own(&self, original: &Path) -> bool {
        self.own.iter().any(|own| own.starts_with(original))
    }

    /// Sets its own version of `original`. It refuses to write through a link.
    pub(super) fn write(&self, original: &Path, text: &str) -> io::Result<()> {
        let place = self.place_of(original);
        if self.links_to(&place).next().is_some() {
            return Err(io::Error::other(format!("{} is not in the mirror", original.display())));
        }
        write_if_changed(&place, text).map(drop)
    }
}

/// It follows no link.
fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))
}

/// Cargo goes by a file's time, so one that is right is left alone. It returns whether it wrote.
pub(super) fn write_if_changed(file: &Path, text: &str) -> io::Result<bool> {
    if fs::read(file).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(false);
    }
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(file, text).map(|()| true)
}

#[cfg(unix)]
use std::os::unix::fs::symlink as link;

#[cfg(windows)]
fn link(original: &Path, place: &Path) -> io::Result<()> {
    use std::os::windows::fs::{symlink_dir, symlink_file};
    if original.is_dir() { symlink_dir(original, place) } else { symlink_file(original, place) }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn projects_that_share_a_mirror_keep_their_files() -> io::Result<()> {
        let (home, base) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let files =
            ["a/src/main.rs", "a/src/lib.rs", "b/c/src/main.rs"].map(|it| home.path().join(it));
        files.iter().try_for_each(|file| write_if_changed(file, "theirs").map(drop))?;
        // Each leaves links where the next needs folders, or the reverse.
        for (top, own) in [("", 0), ("b/c", 2), ("a", 1), ("", 2), ("a", 0)] {
            let mirror =
                Mirror { base: base.path().into(), own: vec![files[own].clone()], hidden: vec![] };
            mirror.update(&home.path().join(top))?;
            mirror.write(&files[own], "ours")?;
            for (index, file) in files.iter().enumerate() {
                assert_eq!(fs::read_to_string(file)?, "theirs");
                if file.starts_with(home.path().join(top)) {
                    let due = if index == own { "ours" } else { "theirs" };
                    assert_eq!(fs::read_to_string(mirror.place_of(file))?, due);
                }
            }
        }
        Ok(())
    }
}
