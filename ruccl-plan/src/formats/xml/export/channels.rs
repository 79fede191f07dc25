//! Choosing a channel for each message.

use std::collections::HashMap;

use crate::Schedule;
use crate::formats::xml::model::Fifo;
use crate::formats::xml::runtime::MAX_BLOCKS_PER_CHANNEL;

/// A FIFO that is in use.
pub(super) struct Connection {
    pub(super) fifo: Fifo,
    messages: usize,
    /// The most chunks in one of its messages.
    pub(super) longest: usize,
}

/// A message goes on the channel that its transfer asks for, or on 0. When that connection has its
/// fill of messages, or the channel its fill of connections, it moves up past all that were asked for.
pub(super) struct Channels {
    pub(super) connections: Vec<Connection>,
    load: usize,
    stride: u32,
    /// For each FIFO that was asked for, the connection that now serves it.
    current: HashMap<Fifo, usize>,
    /// The connections of each rank and channel: outgoing, and incoming.
    per_channel: [HashMap<(usize, u32), usize>; 2],
}

impl Channels {
    /// `load` is the most messages on one connection.
    pub(super) fn new(schedule: &Schedule, load: usize) -> Self {
        let highest = schedule.steps.iter().flatten().filter_map(|transfer| transfer.channel).max();
        Self {
            connections: Vec::new(),
            load,
            stride: highest.unwrap_or(0).saturating_add(1),
            current: HashMap::new(),
            per_channel: Default::default(),
        }
    }

    /// The connection for one more message, of `count` chunks.
    pub(super) fn assign(&mut self, asked: Fifo, count: usize) -> usize {
        let index = match self.current.get(&asked) {
            None => self.open(asked, asked),
            Some(&index) => {
                let Connection { fifo, messages, .. } = self.connections[index];
                let next = self.above(fifo).filter(|_| messages >= self.load);
                next.map_or(index, |next| self.open(asked, next))
            }
        };
        let connection = &mut self.connections[index];
        connection.messages += 1;
        connection.longest = connection.longest.max(count);
        index
    }

    fn above(&self, fifo: Fifo) -> Option<Fifo> {
        Some(Fifo { channel: fifo.channel.checked_add(self.stride)?, ..fifo })
    }

    fn open(&mut self, asked: Fifo, mut fifo: Fifo) -> usize {
        let ends = |fifo: Fifo| [(fifo.from, fifo.channel), (fifo.to, fifo.channel)];
        let is_crowded = |fifo| {
            let mut per_channel = self.per_channel.iter().zip(ends(fifo));
            per_channel
                .any(|(per_channel, end)| per_channel.get(&end) >= Some(&MAX_BLOCKS_PER_CHANNEL))
        };
        while let Some(next) = self.above(fifo).filter(|_| is_crowded(fifo)) {
            fifo = next;
        }
        for (per_channel, end) in self.per_channel.iter_mut().zip(ends(fifo)) {
            *per_channel.entry(end).or_default() += 1;
        }
        self.current.insert(asked, self.connections.len());
        self.connections.push(Connection { fifo, messages: 0, longest: 0 });
        self.connections.len() - 1
    }
}
