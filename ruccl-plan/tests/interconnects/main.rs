//! Topologies, and what is built on them: the cost model, MSCCL JSON, synthesis and drawing.

mod cost;
mod drawing;
#[cfg(feature = "formats")]
mod machine;
#[cfg(feature = "formats")]
mod msccl_json;
#[cfg(feature = "synthesis")]
mod synthesis;
#[cfg(feature = "formats")]
mod taccl;
mod topology;

use ruccl_plan::Topology;

fn topology(text: &str) -> Topology {
    text.parse().unwrap()
}
