//! Builds one rank's part of a built-in plan, in nodes of 8, and prints what that cost. It needs
//! Linux, and no MPI.
//!
//! ```text
//! cargo run --release -p ruccl-mpi --example part_cost -- ring all-gather 2048
//! ```

use std::time::Instant;

use ruccl_core::backend::{Call, Form};
use ruccl_core::{Collective, Error, Result};
use ruccl_plan::selection::{Preferences, Selector, ranks_per_node};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [strategy, collective, ranks] = &arguments[..] else {
        return Err(Error::other("usage: part_cost STRATEGY COLLECTIVE RANKS"));
    };
    let preferences = &Preferences { strategy: strategy.parse()?, ..Preferences::default() };
    let (collective, ranks) =
        (collective.parse::<Collective>()?, ranks.parse().map_err(Error::other)?);
    let nodes = Vec::from_iter((0..ranks).map(|rank| rank / 8));
    let ranks_per_node = ranks_per_node(&nodes);
    let selector = Selector { preferences, ranks, ranks_per_node, is_subgroup: false };

    let (call, start) = (Call::new(Form::new("part_cost", collective)), Instant::now());
    let choice = selector.choose(&call, true, &|_| Ok(Default::default()))?;
    let part = selector.part(choice.expect("a collective has a plan"), ranks / 2, &nodes)?;
    let (time, status) = (start.elapsed(), std::fs::read_to_string("/proc/self/status"));
    let status = status.map_err(Error::other)?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    println!(
        "{} {collective}: {time:.2?}, and the process peaked at {}",
        part.algorithm(),
        peak.trim()
    );
    Ok(())
}
