//! `ruccl plan topology`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ruccl_plan::formats::{Export, Machine};
use ruccl_plan::{Quoted, Topology};

use super::interconnect::Interconnect;
use super::saving::Saving;
use super::shared::counted;
use crate::exit::{Failure, Outcome, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    interconnect: Interconnect,
    /// Also write a picture (.svg), or a topology file to edit (.json).
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    saving: Saving,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let (topology, machine) = self.interconnect.load()?;
        // Before the list, which would bury an error.
        if let Some(path) = &self.output {
            self.saving.text(path, &text_for(path, &topology)?)?;
        }
        print(&topology, machine.as_ref(), out)?;
        if let Some(path) = &self.output {
            writeln!(out, "\nwrote {}", path.display())?;
        }
        Ok(Status::Good)
    }
}

fn text_for(path: &Path, topology: &Topology) -> Result<String, Failure> {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("svg") => Ok(topology.to_svg()?),
        Some("json") => Ok(Export::from(topology).text),
        _ => Err(Failure::trouble(format!(
            "{}: the name must end in .svg for a picture, or .json for a file",
            path.display()
        ))),
    }
}

fn print(topology: &Topology, machine: Option<&Machine>, out: &mut dyn Write) -> io::Result<()> {
    let (name, ranks) = (Quoted(topology.name()), topology.ranks());
    let nodes = ranks / topology.ranks_per_node().unwrap_or(ranks);
    writeln!(out, "{name}: {} in {}\n", counted(ranks, "rank"), counted(nodes, "node"))?;
    let Some(machine) = machine else { return write!(out, "{topology}") };
    writeln!(out, "{machine}\n{topology}\nAssumed, not measured:")?;
    machine.assumptions().iter().try_for_each(|assumption| writeln!(out, "  {assumption}"))?;
    writeln!(out, "  A link's latency is 1µs, or 5µs between nodes.")?;
    if nodes > 1 {
        writeln!(
            out,
            "  Any card reaches any other, and the network between them limits nothing."
        )?;
    }
    let unit = (topology.unit_bandwidth() / 1e6).round() / 1e3;
    writeln!(out, "  Speeds are rounded, by at most 5%, to multiples of {unit} GB/s.")
}
