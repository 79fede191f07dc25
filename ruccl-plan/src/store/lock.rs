//! A lock that allows one install at a time per folder, so that the folder cannot change between an
//! install's checks and its writes.
//!
//! The lock is the existence of a file, which also works on network file systems.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Result;
use crate::formats::{FormatError, FormatErrorKind};

/// Far longer than an install takes. An older lock was left by one that was killed.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Held until it is dropped.
pub(super) struct FolderLock(PathBuf);

impl FolderLock {
    /// Makes `folder` if need be, and waits for any other install in it.
    pub(super) fn acquire(folder: &Path) -> Result<Self> {
        let in_folder = |error| FormatError::from(error).in_file(folder);
        fs::create_dir_all(folder).map_err(in_folder)?;
        let (path, start) = (folder.join(".ruccl-install.lock"), Instant::now());
        loop {
            match File::create_new(&path) {
                Ok(_) => return Ok(Self(path)),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(in_folder(error)),
            }
            let age = fs::metadata(&path).ok().and_then(|it| it.modified().ok()?.elapsed().ok());
            if start.elapsed().max(age.unwrap_or_default()) > LONGEST_HOLD {
                let problem = "another install holds this lock; if none is running, delete it";
                return Err(FormatError::new(FormatErrorKind::Io, problem).in_file(&path));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // If this fails, the next install says which file to delete.
        _ = fs::remove_file(&self.0);
    }
}
