//! Collective objects.

use super::json;
use crate::formats::Result;
use crate::lockstep::{Conditions, Contribution};
use crate::topology::rank_set;
use crate::{Collective, Goal};

pub(super) fn read(object: json::Collective) -> Result<Conditions> {
    let entries = object.chunks.into_iter().map(|chunk| {
        (chunk.addr, Contribution { pre: rank_set(chunk.pre), post: rank_set(chunk.post) })
    });
    Ok(Conditions::from_entries(object.name, object.nodes, entries)?)
}

pub(super) fn write(conditions: &Conditions) -> json::Collective {
    let chunks = conditions.addresses().iter().flat_map(|(&addr, contributions)| {
        contributions.iter().cloned().map(move |Contribution { pre, post }| json::Chunk {
            pre,
            post,
            addr,
            ..Default::default()
        })
    });
    let runtime_name = match conditions.goal() {
        Goal::Standard(Collective::AllReduce) => "allreduce",
        Goal::Standard(Collective::AllGather) => "allgather",
        Goal::Standard(Collective::ReduceScatter) => "reduce_scatter",
        Goal::Standard(Collective::AllToAll) => "alltoall",
        _ => "custom",
    };
    json::Collective {
        name: conditions.name().to_owned(),
        nodes: conditions.ranks(),
        chunks: chunks.collect(),
        runtime_name: runtime_name.to_owned(),
        ..Default::default()
    }
}
