//! Topologies, and what is built on them: the cost model, MSCCL JSON, synthesis and drawing.

mod cost;
mod topology;

use ruccl_plan::Topology;

fn topology(text: &str) -> Topology {
    text.parse().unwrap()
}
