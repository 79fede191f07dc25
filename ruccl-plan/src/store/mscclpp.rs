//! Installing the default plans into the cache folder of MSCCL++.

use std::path::PathBuf;

use super::{PlanStore, Result, env_folder, install_files, marked};
use crate::Plan;
use crate::formats::{Format, FormatError, FormatErrorKind};

/// The file for each of the default plans. MSCCL++ opens only names that it knows, and takes the
/// message sizes from inside the file. It knows no name for 8 nodes.
const FILE_NAMES: [&str; 4] = [
    "allreduce_2nodes_1K_64K.json",
    "allreduce_2nodes_128K_2M.json",
    "allreduce_4nodes_1K_64K.json",
    "allreduce_8nodes_1K_8M.json",
];

/// The cache folder of MSCCL++, from which its NCCL library loads default plans.
///
/// ```
/// use ruccl_plan::MscclppCache;
///
/// # let folder = tempfile::tempdir()?;
/// let installed = MscclppCache::new(folder.path()).install_default_plans()?;
/// assert!(installed[0].0.ends_with("default/allreduce_2nodes_1K_64K.json"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct MscclppCache {
    root: PathBuf,
}

impl MscclppCache {
    /// The cache that MSCCL++ uses when `MSCCLPP_CACHE_DIR` is `root`, which need not exist yet.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// The cache in `MSCCLPP_CACHE_DIR`, or else in `$HOME/.cache/mscclpp`.
    pub fn from_env() -> Result<Self> {
        let in_home = || Some(env_folder("HOME")?.join(".cache/mscclpp"));
        env_folder("MSCCLPP_CACHE_DIR").or_else(in_home).map(Self::new).ok_or_else(|| {
            FormatError::new(FormatErrorKind::Io, "there is no home folder; set MSCCLPP_CACHE_DIR")
        })
    }

    /// Writes [`PlanStore::default_plans`] as MSCCL++ JSON, and returns each path with its plan.
    /// None of these files has run on a GPU.
    ///
    /// | File in `default/` | Message size must be a multiple of | MSCCL++'s NCCL library |
    /// |---|---|---|
    /// | `allreduce_2nodes_1K_64K.json` | 256 bytes | loads it |
    /// | `allreduce_2nodes_128K_2M.json` | 1 KiB | loads it |
    /// | `allreduce_4nodes_1K_64K.json` | 512 bytes | loads it, and uses it up to 8 MiB |
    /// | `allreduce_8nodes_1K_8M.json` | 1 KiB | ignores it; open it with `ExecutionPlan` |
    ///
    /// If this would replace a file that ruccl did not install, the call fails and writes nothing.
    pub fn install_default_plans(&self) -> Result<Vec<(PathBuf, Plan)>> {
        let folder = self.root.join("default");
        let plans = PlanStore::default_plans()?;
        let file = |(name, plan)| Ok((folder.join(name), marked(plan, Format::MscclppJson)?));
        let files = FILE_NAMES.iter().zip(&plans).map(file).collect::<Result<_>>()?;
        Ok(install_files(&folder, files, |_, _| Ok(()))?.into_iter().zip(plans).collect())
    }
}
