//! Topology objects.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::Formatter;

use super::json;
use crate::formats::{FormatError, Result};
use crate::{Link, Switch, Topology};

pub(super) fn read(object: json::Topology) -> Result<Topology> {
    let ranks = object.links.len();
    check_square("links", &object.links, ranks)?;
    if let Some(latencies) = &object.latencies_us {
        check_square("latencies_us", latencies, ranks)?;
    }
    build(object)
}

pub(super) fn check_square<T>(key: &str, rows: &[Vec<T>], ranks: usize) -> Result<()> {
    let problem = match rows.iter().position(|row| row.len() != ranks) {
        _ if rows.len() != ranks => format!("it has {} rows", rows.len()),
        Some(row) => format!("row {row} has {} entries", rows[row].len()),
        None => return Ok(()),
    };
    Err(FormatError::malformed(format!("{key} must be {ranks} by {ranks}, but {problem}")))
}

fn build(object: json::Topology) -> Result<Topology> {
    let mut topology = Topology::new(object.name, object.links.len())?;
    for (to, row) in object.links.iter().enumerate() {
        for (from, &bandwidth) in row.iter().enumerate().filter(|&(from, &it)| it > 0 && from != to)
        {
            let mut link = Link::new(from, to, bandwidth);
            if let Some(microseconds) = object.latencies_us.as_ref().map(|all| all[to][from]) {
                link.latency = Duration::try_from_secs_f64(microseconds / 1e6).map_err(|_| {
                    FormatError::malformed(format!(
                        "latencies_us[{to}][{from}] is {microseconds:?}"
                    ))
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

/// The object with a line for each key, each row of a matrix and each switch.
pub(super) fn to_text(topology: &Topology) -> String {
    let mut text = Vec::new();
    let mut writer = Serializer::with_formatter(&mut text, RowPerLine { depth: 0 });
    write(topology).serialize(&mut writer).expect("this object has no key that JSON lacks");
    String::from_utf8(text).expect("JSON is UTF-8") + "\n"
}

struct RowPerLine {
    /// The number of open arrays.
    depth: usize,
}

impl Formatter for RowPerLine {
    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"\n  " } else { b",\n  " })
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b"\n}")
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.depth += 1;
        out.write_all(b"[")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(match (self.depth, first) {
            (1, true) => b"\n    ",
            (1, false) => b",\n    ",
            (_, true) => b"",
            (_, false) => b", ",
        })
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.depth -= 1;
        out.write_all(if self.depth == 0 { b"\n  ]" } else { b"]" })
    }
}

fn matrix<T: Clone + Default>(topology: &Topology, entry: impl Fn(Link) -> T) -> Vec<Vec<T>> {
    let mut rows = vec![vec![T::default(); topology.ranks()]; topology.ranks()];
    topology.links().for_each(|link| rows[link.to][link.from] = entry(link));
    rows
}
