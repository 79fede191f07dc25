//! Replacing a file atomically, so that a failed write leaves the old file intact.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// As many symbolic links as Linux follows.
const MAX_LINKS: usize = 40;

/// Writes `bytes` to a temporary file, and renames it over `path`. Symbolic links are followed.
///
/// A non-empty file is replaced only if `may_replace` returns `Ok`, and keeps its permissions. A
/// pipe, a device or an open descriptor such as `/dev/stdout` is appended to instead.
pub fn write<E: From<io::Error>>(
    path: &Path,
    bytes: &[u8],
    may_replace: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    // A rename ignores the file's own write protection, and opening the file does not.
    let old = match File::options().append(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        opened => {
            let mut file = opened?;
            let old = file.metadata()?;
            if !old.is_file() || links(path).any(|link| is_descriptor(&link)) {
                return Ok(file.write_all(bytes)?);
            }
            if old.len() > 0 {
                may_replace()?;
            }
            Some(old)
        }
    };
    let target = links(path).last().unwrap_or_default();
    // Created here, since a temporary file's usual permissions would hide the result from others.
    let mut new = tempfile::Builder::new()
        .prefix(".ruccl-")
        .make_in(folder(&target), |path| File::create_new(path))?;
    if let Some(old) = old {
        #[cfg(unix)]
        keep_owners(new.as_file(), &old);
        new.as_file().set_permissions(old.permissions())?;
    }
    new.as_file_mut().write_all(bytes)?;
    new.as_file().sync_all()?;
    new.persist(&target).map_err(|failure| failure.error)?;
    Ok(())
}

/// `path`, and each path that its chain of symbolic links leads to. The last need not exist.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(folder(link).join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS + 1)
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether `path` names a file that a process has open, whose later output a rename would lose.
fn is_descriptor(path: &Path) -> bool {
    folder(path).canonicalize().is_ok_and(|it| it.starts_with("/proc") || it.starts_with("/dev/fd"))
}

/// Keeps the group and the owner, as far as this user is allowed to.
#[cfg(unix)]
fn keep_owners(new: &File, old: &fs::Metadata) {
    use std::os::unix::fs::{MetadataExt, fchown};
    _ = fchown(new, None, Some(old.gid()));
    _ = fchown(new, Some(old.uid()), None);
}
