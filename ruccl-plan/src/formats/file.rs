//! Files on disk: read within the size limit, and replaced in one step.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::Result;
use crate::limits::{MAX_FILE_BYTES, within};

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let len = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    let mut bytes = Vec::with_capacity(within("bytes in its file", len, MAX_FILE_BYTES)?);
    // A pipe has no length. One byte too many is enough for the decoder to refuse it.
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Writes beside the file that `path` leads to and renames, so that no reader sees half a file.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let existing = match fs::metadata(path) {
        // A rename would replace a pipe or a device, and not write to it.
        Ok(existing) if !existing.is_file() => return Ok(fs::write(path, bytes)?),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        existing => existing.ok(),
    };
    let path = follow_links(path);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    // Made by hand, since a temporary file's usual permissions would hide the result from others.
    let mut file = tempfile::Builder::new()
        .prefix(".ruccl-")
        .make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))?;
    existing.map_or(Ok(()), |it| file.as_file().set_permissions(it.permissions()))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}

/// Where a chain of symbolic links ends. Unlike `canonicalize`, it needs no file to be there.
fn follow_links(path: &Path) -> PathBuf {
    /// As many as Linux follows.
    const MAX_LINKS: usize = 40;
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next);
    chain.take(MAX_LINKS + 1).last().unwrap_or_default()
}
