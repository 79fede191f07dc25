//! A mirror of a folder, in which one file is a real copy and everything else is a link.
//!
//! Cargo records the patch in the lock file. It does so in the mirror, so the user's files are
//! never modified.

use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

pub(super) struct Mirror {
    /// What stands for the root of the file system.
    pub(super) base: PathBuf,
    /// The original of the file that it has its own version of.
    pub(super) own: PathBuf,
    /// Originals that it leaves out.
    pub(super) hidden: Vec<PathBuf>,
}

impl Mirror {
    /// Where the absolute path `original` is mirrored.
    pub(super) fn place_of(&self, original: &Path) -> PathBuf {
        let names = original.components().filter(|it| matches!(it, Component::Normal(_)));
        self.base.join(PathBuf::from_iter(names))
    }

    /// Brings the mirror of the folder `original` up to date, all but its own file.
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
            let is_right = match self.own.starts_with(&source) {
                true => !kind.is_symlink() && kind.is_dir() != (source == self.own),
                false => kind.is_symlink() && source.exists() && !self.hidden.contains(&source),
            };
            if !is_right {
                remove(&entry)?;
            }
        }
        for entry in fs::read_dir(original)? {
            let source = entry?.path();
            let place = self.place_of(&source);
            if self.own.starts_with(&source) {
                if source != self.own {
                    self.update(&source)?;
                }
            } else if !self.hidden.contains(&source) && !place.is_symlink() {
                symlink(&source, &place)?;
            }
        }
        Ok(())
    }

    /// The links on the way to `place`, from the innermost.
    fn links_to<'a>(&self, place: &'a Path) -> impl Iterator<Item = &'a Path> {
        place.ancestors().take_while(|it| *it != self.base).filter(|it| it.is_symlink())
    }

    /// Sets its own file. It refuses to write through a link.
    pub(super) fn write(&self, text: &str) -> io::Result<()> {
        let (original, place) = (&self.own, self.place_of(&self.own));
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

#[cfg(test)]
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
                Mirror { base: base.path().into(), own: files[own].clone(), hidden: vec![] };
            mirror.update(&home.path().join(top))?;
            mirror.write("ours")?;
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
