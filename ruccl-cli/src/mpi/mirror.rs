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
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let (entry, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            let source = original.join(entry.file_name().unwrap_or_default());
            let is_right = match self.leads_to_own(&source) {
                true => !kind.is_symlink() && kind.is_dir() != self.own.contains(&source),
                false => kind.is_symlink() && source.exists() && !self.hidden.contains(&source),
            };
            if !is_right {
                // Neither follows a link.
                fs::remove_file(&entry).or_else(|_| fs::remove_dir_all(&entry))?;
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

    fn leads_to_own(&self, original: &Path) -> bool {
        self.own.iter().any(|own| own.starts_with(original))
    }

    /// Sets its own version of `original`. It refuses to write through a link.
    pub(super) fn write(&self, original: &Path, text: &str) -> io::Result<()> {
        let place = self.place_of(original);
        if place.ancestors().take_while(|it| *it != self.base).any(Path::is_symlink) {
            return Err(io::Error::other(format!("{} is not in the mirror", original.display())));
        }
        write_if_changed(&place, text).map(drop)
    }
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
