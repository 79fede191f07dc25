//! Topology objects.

use std::time::Duration;

use super::json;
use crate::formats::{FormatError, Result};
use crate::limits::{MAX_RANKS, within};
use crate::{Link, PlanError, Switch, Topology};

pub(super) fn read(object: json::Topology) -> Result<Topology> {
    let ranks = within("ranks", object.links.len(), MAX_RANKS)?;
    check_square("links", &object.links, ranks)?;
    if let Some(latencies) = &object.latencies_us {
        check_square("latencies_us", latencies, ranks)?;
    }
    // A topology is no plan, so a bad one is a broken file.
    build(object).map_err(|error| FormatError::malformed(error.to_string()))
}

fn check_square<T>(key: &str, rows: &[Vec<T>], ranks: usize) -> Result<()> {
    let problem = match rows.iter().position(|row| row.len() != ranks) {
        _ if rows.len() != ranks => format!("it has {} rows", rows.len()),
        Some(row) => format!("row {row} has {} entries", rows[row].len()),
        None => return Ok(()),
    };
    Err(FormatError::malformed(format!("{key} must be {ranks} by {ranks}, but {problem}")))
}

fn build(object: json::Topology) -> Result<Topology, PlanError> {
    let mut topology = Topology::new(object.name, object.links.len())?;
    for (to, row) in object.links.iter().enumerate() {
        for (from, &bandwidth) in row.iter().enumerate().filter(|&(from, &it)| it > 0 && from != to)
        {
            let mut link = Link::new(from, to, bandwidth);
            if let Some(microseconds) = object.latencies_us.as_ref().map(|all| all[to][from]) {
                link.latency = Duration::try_from_secs_f64(microseconds / 1e6).map_err(|_| {
                    PlanError::Invalid(format!("latencies_us[{to}][{from}] is {microseconds:?}"))
                })?;
            }
            topology.add_link(link)?;
        }
    }
    for (sources, destinations, bandwidth, name) in object.switches {
        topology.add_switch(Switch::new(name, sources, destinations, bandwidth))?;
    }
    object.unit_bytes_per_second.map_or(Ok(()), |unit| topology.set_unit_bandwidth(unit))?;
    object.ranks_per_node.map_or(Ok(()), |size| topology.set_ranks_per_node(size))?;
    Ok(topology)
}

pub(super) fn write(topology: &Topology) -> json::Topology {
    let switch = |it: &Switch| {
        (it.sources().to_vec(), it.destinations().to_vec(), it.bandwidth(), it.name().to_owned())
    };
    let has_latencies = topology.links().any(|it| it != Link::new(it.from, it.to, it.bandwidth));
    let unit = topology.unit_bandwidth();
    json::Topology {
        name: topology.name().to_owned(),
        switches: topology.switches().iter().map(switch).collect(),
        links: matrix(topology, |link| link.bandwidth),
        latencies_us: has_latencies
            .then(|| matrix(topology, |link| link.latency.as_nanos() as f64 / 1e3)),
        unit_bytes_per_second: (unit != Topology::DEFAULT_UNIT_BANDWIDTH).then_some(unit),
        ranks_per_node: topology.ranks_per_node(),
        ..Default::default()
    }
}

fn matrix<T: Clone + Default>(topology: &Topology, entry: impl Fn(Link) -> T) -> Vec<Vec<T>> {
    let mut rows = vec![vec![T::default(); topology.ranks()]; topology.ranks()];
    topology.links().for_each(|link| rows[link.to][link.from] = entry(link));
    rows
}
