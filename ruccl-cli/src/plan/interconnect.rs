//! Arguments that are either a name or a file: a topology, and a collective.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ruccl_plan::Topology;
use ruccl_plan::formats::{Content, Machine, ReadOptions};

use super::shared::load;
use crate::exit::Failure;

/// The topology that a command works on.
#[derive(clap::Args)]
pub(super) struct Interconnect {
    /// ring:N, line:N, star:N, full:N, torus:AxB, dgx1, cluster:NODESxRANKS, or a file: the XML that
    /// NCCL or RCCL dumps, the output of `nvidia-smi topo -m`, or MSCCL JSON that holds a topology.
    topology: PathBuf,
    /// Join this many copies of the machine in the file by its network cards [default: 1].
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroUsize>,
}

impl Interconnect {
    /// The topology, and the machine that it is made of, if the file describes one.
    pub(super) fn load(&self) -> Result<(Topology, Option<Machine>), Failure> {
        let named = |text: &str| text.parse().map(|topology| (topology, None));
        let (topology, machine) = name_or_file(&self.topology, named, open)?;
        let failure = |problem: &dyn Display| {
            Failure::trouble(format!("{}: {problem}", self.topology.display()))
        };
        match (self.nodes.map_or(1, NonZeroUsize::get), machine) {
            (1, machine) => Ok((topology, machine)),
            (nodes, Some(machine)) => {
                Ok((machine.topology(nodes).map_err(|error| failure(&error))?, Some(machine)))
            }
            (_, None) => Err(failure(
                &"--nodes needs a machine with network cards, as NCCL, RCCL or nvidia-smi describes it",
            )),
        }
    }
}

/// The topology of a topology file, or the one that an algorithm file was made for.
fn open(path: &Path) -> Result<(Topology, Option<Machine>), Failure> {
    let report = load(path, &ReadOptions::default())?;
    let kind = match (report.content, report.lockstep) {
        (Content::Topology(topology), _) => return Ok((topology, report.machine)),
        (_, Some(algorithm)) => return Ok((algorithm.topology().clone(), None)),
        (Content::Plan(_), _) => "plan",
        _ => "collective",
    };
    let (path, format) = (path.display(), report.format);
    Err(Failure::trouble(format!("{path}: this is a {kind} in {format}, and holds no topology")))
}

/// What `text` names or else, if there is such a file, what `open` makes of that.
pub(super) fn name_or_file<T, E: Display>(
    text: &Path,
    parse: impl FnOnce(&str) -> Result<T, E>,
    open: impl FnOnce(&Path) -> Result<T, Failure>,
) -> Result<T, Failure> {
    match parse(&text.to_string_lossy()) {
        Ok(named) => Ok(named),
        Err(_) if text.exists() => open(text),
        Err(error) => Err(Failure::trouble(format!("{error}; nor is there a file of that name"))),
    }
}
