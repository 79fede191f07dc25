//! A file's elements. Lists are in the order of their ids.

use std::collections::BTreeSet;

use ruccl_core::Collective;

use crate::formats::check::Label;
use crate::{Area, Protocol};

/// The root element. The earliest files have few of its attributes.
#[derive(Default)]
pub(super) struct Algo {
    pub(super) name: Option<String>,
    pub(super) protocol: Option<Protocol>,
    pub(super) channels: Option<usize>,
    pub(super) chunks_per_loop: Option<usize>,
    pub(super) ranks: Option<usize>,
    pub(super) coll: Option<String>,
    pub(super) in_place: Option<bool>,
    pub(super) out_of_place: Option<bool>,
    pub(super) min_bytes: Option<u64>,
    pub(super) max_bytes: Option<u64>,
    pub(super) threads: Option<usize>,
    pub(super) extras: Extras,
    pub(super) gpus: Vec<Gpu>,
    /// What the file uses that is XML, but beyond the runtimes' own parsers.
    pub(super) oddities: BTreeSet<&'static str>,
}

/// Attributes that ruccl adds and the runtimes ignore.
#[derive(Default)]
pub(super) struct Extras {
    /// What a plan with `coll="custom"` computes.
    pub(super) collective: Option<Collective>,
    pub(super) root: Option<usize>,
    pub(super) ranks_per_node: Option<usize>,
    pub(super) instances: Option<usize>,
    /// The plan's largest size, where `maxBytes` is left to MSCCL's default.
    pub(super) max_bytes: Option<u64>,
}

#[derive(Default)]
pub(super) struct Gpu {
    pub(super) input_chunks: usize,
    pub(super) output_chunks: usize,
    pub(super) scratch_chunks: usize,
    /// In early files, `cpy` steps that are made before any block starts. The runtimes skip them.
    pub(super) copies: Vec<Step>,
    pub(super) blocks: Vec<ThreadBlock>,
}

#[derive(Default)]
pub(super) struct ThreadBlock {
    pub(super) send: Option<usize>,
    pub(super) recv: Option<usize>,
    pub(super) channel: u32,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) kind: Kind,
    pub(super) source: Slot,
    pub(super) destination: Slot,
    pub(super) count: usize,
    /// A block of the same gpu, and a step of it.
    pub(super) dependency: Option<(usize, usize)>,
    pub(super) announces: bool,
}

/// The first chunk of a range. One that a step does not use may hold anything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) area: Area,
    pub(super) offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceCopy,
    ReceiveReduceSend,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Nop,
}

/// One direction of one channel between two gpus.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Fifo {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) channel: u32,
}

impl Algo {
    /// Every block, with its gpu and its id.
    pub(super) fn blocks(&self) -> impl Iterator<Item = (usize, usize, &ThreadBlock)> + Clone {
        self.gpus.iter().enumerate().flat_map(|(rank, gpu)| {
            gpu.blocks.iter().enumerate().map(move |(id, block)| (rank, id, block))
        })
    }

    /// The most chunks that any gpu declares for `area`.
    pub(super) fn most_chunks(&self, area: Area) -> usize {
        self.gpus.iter().map(|gpu| gpu.chunks(area)).max().unwrap_or(0)
    }
}

impl Gpu {
    pub(super) fn chunks(&self, area: Area) -> usize {
        match area {
            Area::Input => self.input_chunks,
            Area::Output => self.output_chunks,
            Area::Scratch => self.scratch_chunks,
        }
    }
}

impl ThreadBlock {
    pub(super) fn name(rank: usize, id: usize) -> String {
        format!("gpu {rank} tb {id}")
    }

    pub(super) fn outgoing(&self, rank: usize) -> Option<Fifo> {
        Some(Fifo { from: rank, to: self.send?, channel: self.channel })
    }

    pub(super) fn incoming(&self, rank: usize) -> Option<Fifo> {
        Some(Fifo { from: self.recv?, to: rank, channel: self.channel })
    }
}

impl Step {
    pub(super) const NOP: Self = Self {
        kind: Kind::Nop,
        source: Slot { area: Area::Input, offset: -1 },
        destination: Slot { area: Area::Output, offset: -1 },
        count: 0,
        dependency: None,
        announces: false,
    };

    pub(super) fn label(&self, number: usize) -> Label {
        Label { number, inner: None, name: self.kind.name() }
    }

    /// As in `gpu 0 tb 1 step 2 (rrc)`.
    pub(super) fn place(&self, rank: usize, block: usize, number: usize) -> String {
        self.label(number).within(&ThreadBlock::name(rank, block), "step")
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = Slot> + use<> {
        let total = (self.kind == Kind::Reduce).then_some(self.destination);
        total.into_iter().chain(self.kind.reads_source().then_some(self.source))
    }

    pub(super) fn writes(&self) -> Option<Slot> {
        self.kind.stores().then_some(self.destination)
    }
}

impl Kind {
    pub(super) const ALL: [Self; 9] = [
        Self::Send,
        Self::Receive,
        Self::ReceiveCopySend,
        Self::ReceiveReduceCopy,
        Self::ReceiveReduceSend,
        Self::ReceiveReduceCopySend,
        Self::Copy,
        Self::Reduce,
        Self::Nop,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Send => "s",
            Self::Receive => "r",
            Self::ReceiveCopySend => "rcs",
            Self::ReceiveReduceCopy => "rrc",
            Self::ReceiveReduceSend => "rrs",
            Self::ReceiveReduceCopySend => "rrcs",
            Self::Copy => "cpy",
            Self::Reduce => "re",
            Self::Nop => "nop",
        }
    }

    pub(super) fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce | Self::Nop)
    }

    pub(super) fn sends(self) -> bool {
        matches!(
            self,
            Self::Send
                | Self::ReceiveCopySend
                | Self::ReceiveReduceSend
                | Self::ReceiveReduceCopySend
        )
    }

    /// Whether it receives, and also adds or forwards.
    pub(super) fn is_fused(self) -> bool {
        self.receives() && self != Self::Receive
    }

    pub(super) fn reads_source(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend | Self::Nop)
    }

    pub(super) fn stores(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend | Self::Nop)
    }
}

impl std::fmt::Display for Fifo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "channel {} from gpu {} to gpu {}", self.channel, self.from, self.to)
    }
}

/// The letter by which files name a buffer.
pub(super) fn letter(area: Area) -> &'static str {
    match area {
        Area::Input => "i",
        Area::Output => "o",
        Area::Scratch => "s",
    }
}
