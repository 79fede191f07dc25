//! Printing a topology.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::{Topology, name_ranks};
use crate::Quoted;

/// A bandwidth, as in `24 GB/s`.
pub(crate) fn name_speed(topology: &Topology, bandwidth: u32) -> String {
    let megabytes = f64::from(bandwidth) * topology.unit_bandwidth() / 1e6;
    format!("{} GB/s", if megabytes < 1.0 { megabytes } else { megabytes.round() } / 1e3)
}

impl Display for Topology {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let speed = |bandwidth| format!("{} ({bandwidth})", name_speed(self, bandwidth));
        writeln!(f, "Links, with their bandwidths in chunks a round:")?;
        for from in 0..self.ranks {
            let mut alike: BTreeMap<_, Vec<usize>> = BTreeMap::new();
            for link in self.links_from(from) {
                alike.entry((link.bandwidth, link.latency)).or_default().push(link.to);
            }
            if alike.is_empty() {
                writeln!(f, "  rank {from} -> none")?;
            }
            for ((bandwidth, latency), to) in alike.into_iter().rev() {
                writeln!(
                    f,
                    "  rank {from} -> {}: {}, {latency:?}",
                    name_ranks(&to),
                    speed(bandwidth)
                )?;
            }
        }
        if !self.switches.is_empty() {
            writeln!(f, "\nLimits that links share:")?;
        }
        for switch in &self.switches {
            let (from, to) = (name_ranks(switch.sources()), name_ranks(switch.destinations()));
            writeln!(f, "  {from} -> {to}: {}, {}", speed(switch.bandwidth), Quoted(&switch.name))?;
        }
        Ok(())
    }
}
