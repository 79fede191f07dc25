//! Resolving the ids in a block's operations. An id indexes one of the block's lists, whose entries
//! index the rank's lists.

use std::collections::HashMap;

use super::model::{ChannelType, Gpu, Operand, ThreadBlock};
use super::operations::Locality;
use crate::Area;

/// One end of a pair of channels. A rank's `nth` channel to a peer pairs with that peer's `nth` to it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ChannelEnd {
    pub(super) kind: ChannelType,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) nth: usize,
}

impl ChannelEnd {
    pub(super) fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

/// A rank's channels, numbered by type.
pub(super) struct RankScope<'a> {
    pub(super) gpu: &'a Gpu,
    channels: HashMap<ChannelType, Vec<ChannelEnd>>,
    switches: Vec<(Option<Area>, &'a [usize])>,
}

impl<'a> RankScope<'a> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        let mut scope = Self { gpu, channels: HashMap::new(), switches: Vec::new() };
        let mut seen = HashMap::new();
        for channels in &gpu.channels {
            let kind = channels.channel_type;
            for &to in &channels.connected_to {
                let nth = *seen.entry((kind, to)).and_modify(|nth| *nth += 1).or_insert(0);
                scope.channels.entry(kind).or_default().push(ChannelEnd {
                    kind,
                    from: gpu.id,
                    to,
                    nth,
                });
            }
            let area = channels.buffer_type.or(channels.buff).map(Area::from);
            scope
                .switches
                .extend(channels.rank_groups.iter().map(|group| (area, &group.ranks[..])));
        }
        scope
    }
}

/// The lists of one block.
pub(super) struct Scope<'a> {
    pub(super) rank: &'a RankScope<'a>,
    channels: HashMap<ChannelType, Vec<usize>>,
    remote_buffers: HashMap<ChannelType, Vec<usize>>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(rank: &'a RankScope<'a>, block: &ThreadBlock) -> Self {
        let mut scope = Self { rank, channels: HashMap::new(), remote_buffers: HashMap::new() };
        for it in &block.channels {
            scope.channels.entry(it.channel_type).or_default().extend(&it.channel_ids);
        }
        for it in &block.remote_buffer_refs {
            let selected = scope.remote_buffers.entry(it.access_channel_type).or_default();
            selected.extend(&it.remote_buffer_ids);
        }
        scope
    }

    pub(super) fn channel(&self, kind: ChannelType, id: usize) -> Result<ChannelEnd, String> {
        let channels = self.rank.channels.get(&kind).map_or(&[][..], Vec::as_slice);
        look_up(&self.channels, channels, kind, "channel", id).copied()
    }

    /// The buffer that an operand names, and the ranks on which it does.
    pub(super) fn buffers(
        &self,
        operand: &Operand,
        locality: Locality,
        kind: ChannelType,
    ) -> Result<(Area, &'a [usize]), String> {
        let gpu = self.rank.gpu;
        let lacks = |key| format!("has an operand without the {key} that its place needs");
        match locality {
            Locality::Local => {
                let buffer = operand.buffer.filter(|_| operand.buffer_id.is_none());
                Ok((
                    buffer.ok_or_else(|| lacks("local type"))?.into(),
                    std::slice::from_ref(&gpu.id),
                ))
            }
            Locality::Remote => {
                let id = operand.buffer_id.ok_or_else(|| lacks("buffer_id"))?;
                let remote =
                    look_up(&self.remote_buffers, &gpu.remote_buffers, kind, "remote buffer", id)?;
                Ok((remote.buffer.into(), std::slice::from_ref(&remote.rank)))
            }
            Locality::Switch => {
                let id = operand.switch_channel_id.ok_or_else(|| lacks("switch_channel_id"))?;
                match *look_up(
                    &self.channels,
                    &self.rank.switches,
                    ChannelType::Switch,
                    "channel",
                    id,
                )? {
                    (Some(area), ranks @ [_, ..]) => Ok((area, ranks)),
                    _ => {
                        Err(format!("uses switch channel {id}, which lacks a buffer_type or ranks"))
                    }
                }
            }
        }
    }
}

fn look_up<'t, T>(
    selected: &HashMap<ChannelType, Vec<usize>>,
    all: &'t [T],
    kind: ChannelType,
    what: &str,
    id: usize,
) -> Result<&'t T, String> {
    let selected = selected.get(&kind).map_or(&[][..], Vec::as_slice);
    let Some(&index) = selected.get(id) else {
        return Err(format!("uses {kind} {what} {id}, but its block lists {}", selected.len()));
    };
    all.get(index).ok_or_else(|| {
        format!(
            "uses {kind} {what} {id}, which is number {index} of its gpu, but that has {}",
            all.len()
        )
    })
}
