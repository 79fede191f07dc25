//! The parts of the file's JSON that affect what the plan does. Some keys are read but never
//! written.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Area;
use crate::formats::check::Label;
use crate::formats::{FormatError, Result};

#[derive(Deserialize, Serialize)]
pub(super) struct File {
    pub(super) name: String,
    pub(super) collective: String,
    pub(super) protocol: String,
    pub(super) inplace: bool,
    #[serde(default)]
    pub(super) reuse_resources: bool,
    #[serde(default)]
    pub(super) use_double_scratch_buffer: bool,
    #[serde(default)]
    pub(super) min_message_size: u64,
    pub(super) max_message_size: Option<u64>,
    // The runtime ignores these four.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ruccl_collective: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ruccl_root: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ruccl_ranks_per_node: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ruccl_instances: Option<usize>,
    pub(super) gpus: Vec<Gpu>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Gpu {
    pub(super) id: usize,
    pub(super) input_chunks: usize,
    pub(super) output_chunks: usize,
    pub(super) scratch_chunks: usize,
    #[serde(default)]
    pub(super) channels: Vec<Channels>,
    #[serde(default)]
    pub(super) remote_buffers: Vec<RemoteBuffer>,
    #[serde(default)]
    pub(super) semaphores: Vec<Semaphore>,
    pub(super) threadblocks: Vec<ThreadBlock>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ChannelType {
    Memory,
    Port,
    Switch,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Buffer {
    #[serde(rename = "i")]
    Input,
    #[serde(rename = "o")]
    Output,
    #[serde(rename = "s")]
    Scratch,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Channels {
    pub(super) channel_type: ChannelType,
    #[serde(default)]
    pub(super) connected_to: Vec<usize>,
    #[serde(skip_serializing)]
    pub(super) buffer_type: Option<Buffer>,
    /// What an interim version called `buffer_type`.
    #[serde(skip_serializing)]
    pub(super) buff: Option<Buffer>,
    #[serde(default, skip_serializing)]
    pub(super) rank_groups: Vec<RankGroup>,
}

#[derive(Deserialize)]
pub(super) struct RankGroup {
    pub(super) ranks: Vec<usize>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct RemoteBuffer {
    pub(super) rank: usize,
    #[serde(rename = "type")]
    pub(super) buffer: Buffer,
    #[serde(default)]
    pub(super) access_channel_types: Vec<ChannelType>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Semaphore {
    pub(super) init_value: usize,
}

#[derive(Deserialize, Serialize)]
pub(super) struct ThreadBlock {
    pub(super) id: usize,
    #[serde(default)]
    pub(super) channels: Vec<ChannelSelection>,
    #[serde(default)]
    pub(super) remote_buffer_refs: Vec<BufferSelection>,
    pub(super) ops: Vec<Operation>,
}

/// Those of a rank's channels of one type that a block uses.
#[derive(Deserialize, Serialize)]
pub(super) struct ChannelSelection {
    pub(super) channel_type: ChannelType,
    pub(super) channel_ids: Vec<usize>,
}

/// Those of a rank's remote buffers that a block reaches through one type of channel.
#[derive(Deserialize, Serialize)]
pub(super) struct BufferSelection {
    pub(super) access_channel_type: ChannelType,
    pub(super) remote_buffer_ids: Vec<usize>,
}

/// Unused keys are left out, since the runtime keeps several of them in the same bytes.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Operation {
    pub(super) name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) src_buff: Vec<Operand>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) dst_buff: Vec<Operand>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) channel_type: Option<ChannelType>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) channel_ids: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) semaphore_ids: Vec<usize>,
    #[serde(skip_serializing)]
    pub(super) barrier_id: Option<usize>,
    #[serde(skip_serializing)]
    pub(super) num_threadblocks: Option<usize>,
    #[serde(skip_serializing)]
    pub(super) tbg_info: Option<Group>,
    #[serde(skip_serializing)]
    pub(super) reduce_op: Option<String>,
    #[serde(skip_serializing)]
    pub(super) iter_context: Option<Iteration>,
    #[serde(default, skip_serializing)]
    pub(super) ops: Vec<Operation>,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Operand {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub(super) buffer: Option<Buffer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) buffer_id: Option<usize>,
    #[serde(skip_serializing)]
    pub(super) switch_channel_id: Option<usize>,
    pub(super) index: usize,
    pub(super) size: usize,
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

    /// The text, with a line for each gpu, block and operation.
    pub(super) fn print(&self) -> Result<String> {
        // Quotes inside a string are escaped, so these patterns match only the starts of objects.
        let text = serde_json::to_string(self)?.replace("{\"id\":", "\n{\"id\":");
        Ok(format!("{{\n{}\n", text[1..].replace("{\"name\":", "\n  {\"name\":")))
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

impl Channels {
    pub(super) fn to_peers(channel_type: ChannelType, connected_to: Vec<usize>) -> Self {
        Self { channel_type, connected_to, buffer_type: None, buff: None, rank_groups: Vec::new() }
    }
}

impl Operation {
    pub(super) fn named(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// The type of the channels and remote buffers that its ids stand for.
    pub(super) fn channel_type(&self) -> ChannelType {
        self.channel_type.unwrap_or(ChannelType::Memory)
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

impl From<Area> for Buffer {
    fn from(area: Area) -> Self {
        match area {
            Area::Input => Self::Input,
            Area::Output => Self::Output,
            Area::Scratch => Self::Scratch,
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
