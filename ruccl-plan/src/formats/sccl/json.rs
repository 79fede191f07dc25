//! The objects of the format, exactly as they are written.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// Declares an object with its tag, under the present key or the one used before May 2022.
macro_rules! object {
    ($tag:literal, $Tag:ident, $(#[$meta:meta])* $Name:ident { $($fields:tt)* }) => {
        #[derive(Default, Deserialize, Serialize)]
        pub(super) enum $Tag {
            #[default]
            #[serde(rename = $tag)]
            Only,
        }

        $(#[$meta])*
        #[derive(Default, Deserialize, Serialize)]
        pub(super) struct $Name {
            #[serde(rename = "msccl_type", alias = "sccl_type")]
            pub(super) tag: $Tag,
            $($fields)*
        }
    };
}

/// The keys of all objects, with those of TACCL's dialect.
#[rustfmt::skip]
pub(super) const KEYS: &[&str] = &[
    "msccl_type", "sccl_type", "name", "instance", "input_map", "output_map", "steps", "collective",
    "topology", "extra_rounds", "chunks", "pipeline", "extra_memory", "allow_exchange", "rounds",
    "sends", "nodes", "triggers", "runtime_name", "pre", "post", "addr", "switches", "links",
    "latencies_us", "unit_bytes_per_second", "ranks_per_node",
    "ranks", "copies", "ngpus_per_node", "node_links", "node_invbws", "remote_invbw", "remote_alpha",
    "remote_beta", "internode_conn", "local_switches",
];

/// The tag of a file's top-level object, and the outline of its topology.
#[derive(Deserialize)]
pub(super) struct TopLevel {
    #[serde(rename = "msccl_type", alias = "sccl_type")]
    pub(super) kind: Kind,
    #[serde(default)]
    pub(super) topology: Outline,
}

/// The lengths of a topology's lists. Reading them takes no memory, so they are checked first.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Outline {
    pub(super) links: Vec<IgnoredAny>,
    pub(super) switches: Vec<IgnoredAny>,
    /// Only TACCL's dialect has these.
    pub(super) node_links: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::formats) enum Kind {
    Algorithm,
    Topology,
    Collective,
}

/// For each rank that has any, the addresses in its buffer.
pub(super) type Map = BTreeMap<usize, Vec<usize>>;

object!("algorithm", AlgorithmTag, Algorithm {
    pub(super) name: String,
    pub(super) instance: Instance,
    pub(super) input_map: Map,
    pub(super) output_map: Map,
    pub(super) steps: Vec<Step>,
    pub(super) collective: Collective,
    pub(super) topology: Topology,
});

object!("instance", InstanceTag, Instance {
    pub(super) steps: usize,
    pub(super) extra_rounds: usize,
    pub(super) chunks: usize,
    pub(super) pipeline: Option<usize>,
    // These two told the solver how to store chunks, and change nothing in what a schedule does.
    pub(super) extra_memory: Option<usize>,
    #[serde(default)]
    pub(super) allow_exchange: bool,
});

object!("step", StepTag, Step {
    pub(super) rounds: usize,
    /// Address, sender, receiver.
    pub(super) sends: Vec<[usize; 3]>,
});

object!("collective", CollectiveTag, Collective {
    pub(super) name: String,
    pub(super) nodes: usize,
    pub(super) chunks: Vec<Chunk>,
    #[serde(default, serialize_with = "no_triggers")]
    pub(super) triggers: BTreeMap<String, IgnoredAny>,
    #[serde(default)]
    pub(super) runtime_name: String,
});

object!("chunk", ChunkTag, Chunk {
    pub(super) pre: Vec<usize>,
    pub(super) post: Vec<usize>,
    pub(super) addr: usize,
});

object!("topology", TopologyTag, Topology {
    pub(super) name: String,
    /// Sources, destinations, bandwidth, name.
    pub(super) switches: Vec<(Vec<usize>, Vec<usize>, u32, String)>,
    /// By receiver, then by sender.
    pub(super) links: Vec<Vec<u32>>,
    // The rest are ruccl's own, and are written only where they differ from the defaults.
    /// Indexed like `links`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) latencies_us: Option<Vec<Vec<f64>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) unit_bytes_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ranks_per_node: Option<usize>,
});

fn no_triggers<T, S: serde::Serializer>(_: &T, serializer: S) -> Result<S::Ok, S::Error> {
    Map::new().serialize(serializer)
}
