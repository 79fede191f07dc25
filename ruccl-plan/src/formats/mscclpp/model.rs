//! The file's objects, as far as they bear on what the plan does.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Area;
use crate::formats::check::Label;
use crate::formats::{FormatError, Result};

#[derive(Deserialize)]
pub(super) struct File {
    pub(super) name: String,
    pub(super) collective: String,
    pub(super) protocol: String,
    pub(super) inplace: bool,
    pub(super) gpus: Vec<Gpu>,
    #[serde(default)]
    pub(super) min_message_size: u64,
    pub(super) max_message_size: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct Gpu {
    pub(super) id: usize,
    input_chunks: usize,
    output_chunks: usize,
    scratch_chunks: usize,
    pub(super) threadblocks: Vec<ThreadBlock>,
    #[serde(default)]
    pub(super) channels: Vec<Channels>,
    #[serde(default)]
    pub(super) remote_buffers: Vec<RemoteBuffer>,
    #[serde(default)]
    pub(super) semaphores: Vec<Semaphore>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ChannelType {
    #[default]
    Memory,
    Port,
    Switch,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(super) enum Buffer {
    #[serde(rename = "i")]
    Input,
    #[serde(rename = "o")]
    Output,
    #[serde(rename = "s")]
    Scratch,
}

#[derive(Deserialize)]
pub(super) struct Channels {
    pub(super) channel_type: ChannelType,
    #[serde(default)]
    pub(super) connected_to: Vec<usize>,
    #[serde(alias = "buff")]
    pub(super) buffer_type: Option<Buffer>,
    #[serde(default)]
    pub(super) rank_groups: Vec<RankGroup>,
}

#[derive(Deserialize)]
pub(super) struct RankGroup {
    pub(super) ranks: Vec<usize>,
}

#[derive(Deserialize)]
pub(super) struct RemoteBuffer {
    pub(super) rank: usize,
    #[serde(rename = "type")]
    pub(super) buffer: Buffer,
}

#[derive(Deserialize)]
pub(super) struct Semaphore {
    pub(super) init_value: usize,
}

#[derive(Deserialize)]
pub(super) struct ThreadBlock {
    pub(super) id: usize,
    pub(super) ops: Vec<Operation>,
    #[serde(default)]
    pub(super) channels: Vec<Selection>,
    #[serde(default)]
    pub(super) remote_buffer_refs: Vec<Selection>,
}

/// Those of a rank's channels, or remote buffers, of one type that a block uses.
#[derive(Deserialize)]
pub(super) struct Selection {
    #[serde(alias = "access_channel_type")]
    pub(super) channel_type: ChannelType,
    #[serde(alias = "remote_buffer_ids")]
    pub(super) channel_ids: Vec<usize>,
}

#[derive(Deserialize)]
pub(super) struct Operation {
    pub(super) name: String,
    #[serde(default)]
    pub(super) src_buff: Vec<Operand>,
    #[serde(default)]
    pub(super) dst_buff: Vec<Operand>,
    #[serde(default)]
    pub(super) channel_type: ChannelType,
    #[serde(default)]
    pub(super) channel_ids: Vec<usize>,
    #[serde(default)]
    pub(super) semaphore_ids: Vec<usize>,
    pub(super) barrier_id: Option<usize>,
    pub(super) num_threadblocks: Option<usize>,
    pub(super) tbg_info: Option<Group>,
    pub(super) reduce_op: Option<String>,
    pub(super) iter_context: Option<Iteration>,
    #[serde(default)]
    pub(super) ops: Vec<Operation>,
}

#[derive(Deserialize)]
pub(super) struct Operand {
    pub(super) index: usize,
    pub(super) size: usize,
    #[serde(rename = "type")]
    pub(super) buffer: Option<Buffer>,
    pub(super) buffer_id: Option<usize>,
    pub(super) switch_channel_id: Option<usize>,
}

/// One block's place among those that share an operation.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Group {
    pub(super) tb_id: usize,
    pub(super) tbg_size: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Iteration {
    pub(super) unit_size: usize,
    pub(super) num_chunks: usize,
}

/// Just enough to recognise the files of MSCCL++ 0.7 and earlier.
#[derive(Deserialize)]
struct OldFile {
    gpus: Vec<OldGpu>,
}

#[derive(Deserialize)]
struct OldGpu {
    #[serde(rename = "inputChunks")]
    input_chunks: Option<IgnoredAny>,
}

impl File {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let is_old = |file: OldFile| file.gpus.iter().any(|gpu| gpu.input_chunks.is_some());
        serde_json::from_str(text).map_err(|error| {
            match serde_json::from_str(text).is_ok_and(is_old) {
                true => FormatError::unsupported(
                    "this is the format of MSCCL++ before 0.8 (it has the key inputChunks); \
                 generate the plan again with 0.8 or later",
                ),
                false => error.into(),
            }
        })
    }

    /// Every operation, those inside pipelines too.
    pub(super) fn operations(&self) -> impl Iterator<Item = &Operation> {
        let blocks = self.gpus.iter().flat_map(|gpu| &gpu.threadblocks);
        blocks.flat_map(ThreadBlock::operations).map(|(_, operation)| operation)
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
    pub(super) fn name(&self, rank: usize) -> String {
        format!("gpu {rank} tb {}", self.id)
    }

    /// Its operations, each pipeline followed by its body.
    pub(super) fn operations(&self) -> impl Iterator<Item = (Label, &Operation)> {
        self.ops.iter().enumerate().flat_map(|(number, outer)| {
            let body = outer.ops.iter().enumerate().map(|(inner, it)| (Some(inner), it));
            std::iter::once((None, outer))
                .chain(body)
                .map(move |(inner, it)| (it.label(number, inner), it))
        })
    }
}

impl From<Buffer> for Area {
    fn from(buffer: Buffer) -> Self {
        match buffer {
            Buffer::Input => Self::Input,
            Buffer::Output => Self::Output,
            Buffer::Scratch => Self::Scratch,
        }
    }
}

impl std::fmt::Display for ChannelType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Memory => "memory",
            Self::Port => "port",
            Self::Switch => "switch",
        })
    }
}
