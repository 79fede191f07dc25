//! Telling the formats apart.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{FormatError, Result};

/// A format of plan files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// The XML of MSCCL and RCCL: thread blocks that exchange messages.
    MscclXml,
    /// The JSON of msccl-tools, formerly SCCL: an algorithm, a topology or a collective.
    MscclJson,
    /// The JSON of MSCCL++ 0.8 and later: thread blocks that use one-sided access. Only read.
    MscclppJson,
    /// ruccl's own JSON, which holds any plan exactly.
    RucclJson,
}

/// The top-level keys that mark the JSON formats.
#[derive(Deserialize)]
struct Marks {
    ruccl_plan: Option<IgnoredAny>,
    msccl_type: Option<IgnoredAny>,
    sccl_type: Option<IgnoredAny>,
    gpus: Option<IgnoredAny>,
}

impl Format {
    /// The format to write for a name that ends in `.xml`, `.msccl.json` or `.ruccl.json`.
    pub fn for_path(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let endings = [
            (".xml", Self::MscclXml),
            (".msccl.json", Self::MscclJson),
            (".ruccl.json", Self::RucclJson),
        ];
        let found = endings.into_iter().find(|(ending, _)| name.ends_with(ending));
        found.map(|(_, format)| format).ok_or_else(|| {
            FormatError::unsupported(
                "the name picks the format, and must end in .xml, .msccl.json or .ruccl.json",
            )
        })
    }

    pub(super) fn detect(text: &str) -> Result<Self> {
        let content = text.trim_start();
        match content.chars().next() {
            Some('<') => Ok(Self::MscclXml),
            Some('{') => Self::detect_json(text),
            Some(_) => {
                let start: String = content.chars().take_while(|&c| c != '\n').take(40).collect();
                let problem = format!("a plan file starts with `<` or `{{`, not with {start:?}");
                Err(FormatError::malformed(problem).at(text, text.len() - content.len()))
            }
            None => Err(FormatError::malformed("the file is empty")),
        }
    }

    fn detect_json(text: &str) -> Result<Self> {
        match serde_json::from_str(text)? {
            Marks { ruccl_plan: Some(_), .. } => Ok(Self::RucclJson),
            Marks { msccl_type: Some(_), .. } | Marks { sccl_type: Some(_), .. } => {
                Ok(Self::MscclJson)
            }
            Marks { gpus: Some(_), .. } => Ok(Self::MscclppJson),
            _ => Err(FormatError::unsupported(
                "this JSON is not a plan: it has none of the keys \
                 ruccl_plan, msccl_type, sccl_type and gpus",
            )),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::MscclXml => "MSCCL XML",
            Self::MscclJson => "MSCCL JSON",
            Self::MscclppJson => "MSCCL++ JSON",
            Self::RucclJson => "ruccl JSON",
        })
    }
}
