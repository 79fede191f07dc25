//! Reading and writing files on disk, with size limits and overwrite protection.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Format, FormatError, FormatErrorKind, Result, json, mscclpp, sccl, text, xml};
use crate::atomic_file;
use crate::limits::{MAX_FILE_BYTES, within};

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let len = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    let mut bytes = Vec::with_capacity(within("bytes in its file", len, MAX_FILE_BYTES)?);
    // A pipe has no length. One byte too many is enough for the decoder to refuse it.
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Which existing files [`save`] may replace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overwrite {
    /// Only an empty file, or one of the same kind as the new text. The kinds are: a plan in the
    /// same format, a topology file, a collective file and an SVG picture.
    #[default]
    SameKind,
    /// Any file.
    Anything,
}

/// Writes `text` to a file atomically.
///
/// Symbolic links are followed, and a replaced file keeps its permissions. A pipe, a device or an
/// open descriptor such as `/dev/stdout` is appended to instead.
///
/// If `overwrite` does not allow replacing the existing file, this fails with
/// [`FormatErrorKind::Occupied`] and leaves the file unchanged.
pub fn save(path: impl AsRef<Path>, text: &str, overwrite: Overwrite) -> Result<()> {
    let path = path.as_ref();
    let may_replace = || match overwrite {
        Overwrite::SameKind => check_same_kind(path, text),
        Overwrite::Anything => Ok(()),
    };
    atomic_file::write(path, text.as_bytes(), may_replace).map_err(|error| error.in_file(path))
}

fn check_same_kind(path: &Path, text: &str) -> Result<()> {
    let old = match read(path) {
        Err(error) if error.kind() == FormatErrorKind::TooLarge => None,
        bytes => Kind::of(&bytes?),
    };
    let problem = match (old, Kind::of(text.as_bytes())) {
        (Some(old), Some(new)) if old == new => return Ok(()),
        (Some(old), Some(new)) => format!("this file holds {old}, and is not replaced by {new}"),
        _ => "this file is of another kind, or damaged, and is not replaced".to_owned(),
    };
    Err(FormatError::new(FormatErrorKind::Occupied, problem))
}

/// What a file holds, whether or not that is right.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plan(Format),
    Topology,
    Collective,
    Machine,
    Picture,
}

impl Kind {
    fn of(bytes: &[u8]) -> Option<Self> {
        let text = json::prepare(text::unfence(text::decode(bytes).ok()?)).ok()?;
        Some(match (xml::system::root_name(&text), Format::detect(&text)) {
            (Some("svg"), _) => Self::Picture,
            (Some("algo"), _) => Self::Plan(Format::MscclXml),
            (_, Ok(Format::MscclJson)) => match sccl::kind(&text).ok()? {
                sccl::Kind::Algorithm => Self::Plan(Format::MscclJson),
                sccl::Kind::Topology => Self::Topology,
                sccl::Kind::Collective => Self::Collective,
            },
            (_, Ok(Format::MscclppJson)) if mscclpp::is_plan(&text) => {
                Self::Plan(Format::MscclppJson)
            }
            (_, Ok(Format::RucclJson)) => Self::Plan(Format::RucclJson),
            (_, Ok(Format::NcclTopology | Format::NvidiaSmi)) => Self::Machine,
            _ => return None,
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plan(format) => write!(f, "a plan in {format}"),
            Self::Topology => f.write_str("a topology"),
            Self::Collective => f.write_str("a collective"),
            Self::Machine => f.write_str("the description of a machine"),
            Self::Picture => f.write_str("a picture"),
        }
    }
}
