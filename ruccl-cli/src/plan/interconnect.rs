//! Arguments that are either a name or a file: a topology, and a collective.

use std::path::Path;

use ruccl_plan::Topology;
use ruccl_plan::formats::{Content, ReadOptions};

use super::shared::load;
use crate::exit::Failure;

pub(super) const TOPOLOGY_HELP: &str = "ring:N, line:N, star:N, full:N, torus:AxB, dgx1, \
     cluster:NODESxRANKS, or an MSCCL JSON file that holds a topology";

/// What `text` names or else, if there is such a file, what `open` makes of that.
pub(super) fn name_or_file<T, E: std::fmt::Display>(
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

/// A named topology, that of a topology file, or the one that an algorithm file was made for.
pub(super) fn topology(text: &Path) -> Result<Topology, Failure> {
    name_or_file(text, str::parse, |path| {
        let report = load(path, &ReadOptions::default())?;
        match (report.content, report.lockstep) {
            (Content::Topology(topology), _) => Ok(topology),
            (_, Some(algorithm)) => Ok(algorithm.topology().clone()),
            _ => Err(Failure::trouble(format!("{}: this holds no topology", path.display()))),
        }
    })
}
