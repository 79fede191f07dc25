//! How the runtimes that load XML differ, with their default builds and buffer sizes.

use ruccl_core::Collective;

use crate::Protocol;
use crate::formats::xml::header::Dialect;
use crate::formats::{Runtime, purpose};

pub(crate) struct Profile {
    pub(crate) runtime: Runtime,
    pub(crate) dialect: Dialect,
    /// The most steps in a block.
    pub(crate) steps: usize,
    /// The most blocks on a gpu.
    pub(crate) blocks: usize,
    pub(super) channels: usize,
    /// The values of `coll` that one of its calls can select.
    pub(super) collectives: &'static [&'static str],
    /// Whether it carries out `rcs`, `rrs`, `rrc` and `rrcs`.
    pub(crate) has_fused_steps: bool,
    /// Whether merged `re` steps must fit an array of fixed length.
    pub(super) limits_merged_steps: bool,
    /// The payload of one FIFO slot under `LL`, and under `LL128`.
    low_latency_piece_bytes: [u64; 2],
}

impl Profile {
    pub(crate) const MSCCL: Self = Self {
        runtime: Runtime::Msccl,
        dialect: Dialect::Msccl,
        steps: 256,
        blocks: 216,
        channels: 32,
        collectives: &[
            "allreduce",
            "allgather",
            "reduce_scatter",
            "alltoall",
            "broadcast",
            "reduce",
            "custom",
        ],
        has_fused_steps: true,
        limits_merged_steps: true,
        low_latency_piece_bytes: [32 << 10, 576_000],
    };

    pub(crate) const RCCL: Self = Self {
        runtime: Runtime::Rccl,
        dialect: Dialect::Rccl,
        steps: 64,
        blocks: 64,
        channels: 128,
        collectives: &[
            "allreduce",
            "allgather",
            "reducescatter",
            "alltoall",
            "broadcast",
            "reduce",
            "gather",
            "scatter",
            "send",
            "recv",
        ],
        has_fused_steps: false,
        limits_merged_steps: false,
        low_latency_piece_bytes: [16 << 10, 50_176],
    };

    /// RCCL's parser in front of MSCCL's interpreter.
    const MSCCL_EXECUTOR: Self = Self {
        runtime: Runtime::MscclExecutor,
        dialect: Dialect::Rccl,
        steps: 64,
        blocks: 1024,
        collectives: &[
            "allreduce",
            "allgather",
            "reducescatter",
            "alltoall",
            "broadcast",
            "reduce",
            "send",
            "recv",
        ],
        ..Self::MSCCL
    };

    pub(crate) const ALL: &[Self] = &[Self::MSCCL, Self::RCCL, Self::MSCCL_EXECUTOR];

    /// `None` for a runtime that does not load XML.
    pub(crate) fn of(runtime: Runtime) -> Option<&'static Self> {
        Self::ALL.iter().find(|profile| profile.runtime == runtime)
    }

    /// This runtime's name for `collective`, if it has one.
    pub(crate) fn name_of(&self, collective: Collective) -> Option<&'static str> {
        let is_it = |name: &&str| purpose::collective_called(name) == Some(collective.with_root(0));
        self.collectives.iter().copied().find(is_it)
    }

    /// The most bytes that a step sends at once.
    pub(super) fn piece_bytes(&self, protocol: Protocol, coll: Option<&str>) -> u64 {
        match (protocol, coll) {
            (Protocol::Simple, Some("broadcast" | "reduce")) => 512 << 10,
            (Protocol::Simple, _) => 2 << 20,
            (Protocol::Ll, _) => self.low_latency_piece_bytes[0],
            (Protocol::Ll128, _) => self.low_latency_piece_bytes[1],
        }
    }
}
