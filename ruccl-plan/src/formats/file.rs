//! Files on disk: read within the size limit, and replaced in one step.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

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

/// Writes beside `path` and renames, so that no reader sees half a file.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    // Made by hand, since a temporary file's usual permissions would hide the result from others.
    let mut file = tempfile::Builder::new()
        .prefix(".ruccl-")
        .make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
