//! Detecting a file's format.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::machine::nvidia_smi;
use super::{FormatError, Result, json, xml};
use crate::Quoted;

/// A format of plan or topology files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// The XML of MSCCL and RCCL, which describes thread blocks that exchange messages.
    ///
    /// A file with both `inplace="1"` and `outofplace="1"` must be correct for both kinds of call.
    MscclXml,
    /// The JSON of msccl-tools, formerly SCCL. A file holds an algorithm, a topology or a
    /// collective.
    ///
    /// An algorithm's sends are checked against its collective, its input and output maps, and its
    /// topology's bandwidths. Unknown keys are allowed, but one that looks like a misspelling gets
    /// a warning.
    ///
    /// The reader also accepts TACCL's `.sccl.json` dialect, whose links have times instead of
    /// bandwidths. The times are read as microseconds per megabyte. TACCL lets users scale them, so
    /// only their ratios are reliable. Each step gets the fewest rounds that it needs, and each
    /// send must add or store as the file says.
    MscclJson,
    /// The JSON of MSCCL++ 0.8 and later, which describes thread blocks that use one-sided access.
    ///
    /// The checker applies these rules:
    ///
    /// - A port channel works asynchronously, so a source must stay unchanged until a flush or a
    ///   reply.
    /// - A rank may access a peer's input or output only while that peer is known to be in the
    ///   call.
    /// - A wait for packets applies to all the threads that move data in its block.
    /// - A packet is written once, and must not overlap plain scratch space.
    /// - Thread-block groups are checked at sizes that divide evenly into their slices.
    /// - Pipelines are checked with one pass, and with three or more.
    /// - If several blocks use one end of a channel or semaphore in no fixed order, the checker
    ///   assumes the worst order.
    ///
    /// The runtime executes some correct plans wrongly. Examples are a `get` between different
    /// offsets, and a race between a block's threads caused by a missing `nop`. These are warnings,
    /// or errors when reading for [`Runtime::Mscclpp`](super::Runtime::Mscclpp).
    ///
    /// When ruccl runs the plan, it uses the caller's operator and ignores the file's.
    MscclppJson,
    /// ruccl's own JSON, which stores any plan without loss.
    ///
    /// `docs/formats.md` has an example with the required keys. Only version 1 is accepted. The
    /// other keys are:
    ///
    /// | Key | Meaning | Default |
    /// |---|---|---|
    /// | `root` | The root rank. Required for a rooted collective. | |
    /// | `custom` | The collective's definition. Required with `"collective": "custom"`. | |
    /// | `scratch_chunks` | The chunks of scratch space on each rank. | 0 |
    /// | `ranks_per_node` | The node size that the plan is for. | any |
    /// | `min_bytes`, `max_bytes` | The inclusive range of message sizes that the plan is for. | any |
    /// | `instances`, `protocol`, `tags` | As in [`Spec`](crate::Spec). | 1, `Simple`, none |
    ///
    /// `custom` has `name`, `input_shares`, `output_shares` and `results`. Each result has an
    /// `output` and a list of `inputs`, all written as `[rank, share]`.
    ///
    /// In a transfer, a range's buffer is `input`, `output` or `scratch`, and `channel` is
    /// optional.
    RucclJson,
    /// NCCL's or RCCL's XML dump of a [`Machine`](super::Machine). It cannot be written.
    NcclTopology,
    /// The output of `nvidia-smi topo -m`, which describes a [`Machine`](super::Machine). It cannot
    /// be written.
    NvidiaSmi,
}

/// The root elements of XML that is easily taken for a plan or a topology.
const OTHER_ROOTS: [(&str, &str); 5] = [
    (
        "graphs",
        "NCCL's rings and trees, from NCCL_GRAPH_DUMP_FILE; its topology comes from NCCL_TOPO_DUMP_FILE",
    ),
    ("topology", "hwloc's topology; ruccl reads the one that NCCL writes to NCCL_TOPO_DUMP_FILE"),
    (
        "nvidia_smi_log",
        "the output of `nvidia-smi -q -x`; ruccl reads that of `nvidia-smi topo -m`",
    ),
    ("html", "a web page; save the raw file instead"),
    ("svg", "a picture"),
];

/// Words that give away other text of that kind.
const OTHER_TEXTS: [(&str, &str); 4] = [
    ("git-lfs.github.com/spec", "a Git LFS pointer; `git lfs pull` fetches the file itself"),
    (
        "ROCm System Management",
        "the output of rocm-smi; ruccl reads the topology that RCCL writes to NCCL_TOPO_DUMP_FILE",
    ),
    ("NVIDIA-SMI ", "the output of plain nvidia-smi; ruccl reads that of `nvidia-smi topo -m`"),
    (" NCCL INFO ", "NCCL's log; ruccl reads the topology that NCCL writes to NCCL_TOPO_DUMP_FILE"),
];

/// The top-level keys that mark the JSON formats.
#[derive(Deserialize)]
struct TopLevelKeys {
    ruccl_plan: Option<IgnoredAny>,
    msccl_type: Option<IgnoredAny>,
    sccl_type: Option<IgnoredAny>,
    gpus: Option<IgnoredAny>,
    intranode_sketch: Option<IgnoredAny>,
    nics_per_node: Option<IgnoredAny>,
}

impl Format {
    /// The format to write for a name that ends in `.xml`, `.msccl.json`, `.mscclpp.json` or
    /// `.ruccl.json`.
    pub fn for_path(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let endings = [
            (".xml", Self::MscclXml),
            (".msccl.json", Self::MscclJson),
            (".mscclpp.json", Self::MscclppJson),
            (".ruccl.json", Self::RucclJson),
        ];
        let found = endings.into_iter().find(|(ending, _)| name.ends_with(ending));
        found.map(|(_, format)| format).ok_or_else(|| {
            FormatError::unsupported(
                "the name picks the format, and must end in .xml, .msccl.json, .mscclpp.json or \
                 .ruccl.json",
            )
        })
    }

    pub(super) fn detect(text: &str) -> Result<Self> {
        if json::is_json(text) {
            return Self::detect_json(text);
        }
        let root = xml::system::root_name(text);
        if let Some((name, kind)) = OTHER_ROOTS.iter().find(|(name, _)| Some(*name) == root) {
            return Err(FormatError::unsupported(format!(
                "this XML is not a plan: its root is <{name}>, so it is {kind}"
            )));
        }
        // A plan is a whole file, but a machine may be pasted into any text or markup.
        match root {
            Some("algo") => Ok(Self::MscclXml),
            _ if xml::system::find(text).is_some() => Ok(Self::NcclTopology),
            _ if nvidia_smi::is_table(text) => Ok(Self::NvidiaSmi),
            _ => Self::detect_other(text),
        }
    }

    fn detect_other(text: &str) -> Result<Self> {
        if let Some((_, kind)) = OTHER_TEXTS.iter().find(|(words, _)| text.contains(words)) {
            return Err(FormatError::unsupported(format!("this is {kind}")));
        }
        if let Some(offset) = nvidia_smi::find_heading(text) {
            let problem = "this heading of a table from `nvidia-smi topo -m` has no rows under it";
            return Err(FormatError::malformed(problem).at(text, offset));
        }
        let content = text.trim_start();
        match content.chars().next() {
            // The reader of plans says what is wrong with it.
            Some('<') => Ok(Self::MscclXml),
            Some(_) => {
                let start: String = content.chars().take_while(|&c| c != '\n').take(40).collect();
                let problem = format!(
                    "a plan file starts with `<` or `{{`, not with {}; nor does this hold NCCL's topology XML or a table from `nvidia-smi topo -m`",
                    Quoted(&start)
                );
                Err(FormatError::malformed(problem).at(text, text.len() - content.len()))
            }
            None => Err(FormatError::malformed("the file is empty")),
        }
    }

    fn detect_json(text: &str) -> Result<Self> {
        match serde_json::from_str(text)? {
            TopLevelKeys { ruccl_plan: Some(_), .. } => Ok(Self::RucclJson),
            TopLevelKeys { msccl_type: Some(_), .. } | TopLevelKeys { sccl_type: Some(_), .. } => {
                Ok(Self::MscclJson)
            }
            TopLevelKeys { gpus: Some(_), .. } => Ok(Self::MscclppJson),
            TopLevelKeys { intranode_sketch: Some(_), .. }
            | TopLevelKeys { nics_per_node: Some(_), .. } => Err(FormatError::unsupported(
                "this JSON is not a plan but an input of TACCL, a sketch or a node's profile; \
                     ruccl reads the .sccl.json file that TACCL makes from them",
            )),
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
            Self::NcclTopology => "NCCL topology XML",
            Self::NvidiaSmi => "nvidia-smi table",
        })
    }
}
