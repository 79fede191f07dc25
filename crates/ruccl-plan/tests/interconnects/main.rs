//! Topologies, and what is built on them: the cost model, MSCCL JSON, synthesis and drawing.

mod cost;
#[cfg(feature = "formats")]
mod msccl_json;
mod topology;

use ruccl_plan::Topology;

fn topology(text: &str) -> Topology {
    text.parse().unwrap()
}
