//! The packets that have arrived, and that no call has taken yet. Offers go to the mailbox instead.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::packet::{Envelope, Packet};

#[derive(Default)]
pub(crate) struct Inbox {
    /// No queue is empty.
    queues: HashMap<Envelope, VecDeque<Box<Packet>>>,
    /// The last to arrive. It is usually taken at once, and then never needs a queue.
    latest: Option<Box<Packet>>,
}

impl Inbox {
    #[inline]
    pub(crate) fn add(&mut self, packet: Box<Packet>) {
        if let Some(earlier) = self.latest.replace(packet) {
            self.queues.entry(earlier.header.envelope).or_default().push_back(earlier);
        }
    }

    /// The first packet with this envelope from this rank, or from any.
    pub(crate) fn peek(&self, envelope: Envelope, from: Option<usize>) -> Option<&Packet> {
        let latest = self.latest.iter().filter(|packet| packet.header.envelope == envelope);
        let mut packets = self.queues.get(&envelope).into_iter().flatten().chain(latest);
        packets.find(|packet| from.is_none_or(|from| packet.from == from)).map(|packet| &**packet)
    }

    /// The envelope of every packet, at least once.
    pub(crate) fn envelopes(&self) -> impl Iterator<Item = Envelope> {
        self.queues.keys().copied().chain(self.latest.iter().map(|packet| packet.header.envelope))
    }

    #[inline]
    pub(crate) fn take(&mut self, envelope: Envelope, from: usize) -> Option<Box<Packet>> {
        self.take_first(envelope, |packet| packet.from == from)
    }

    #[inline]
    pub(crate) fn take_first(
        &mut self,
        envelope: Envelope,
        is_it: impl Fn(&Packet) -> bool,
    ) -> Option<Box<Packet>> {
        if let Some(queue) = self.queues.get_mut(&envelope)
            && let Some(index) = queue.iter().position(|packet| is_it(packet))
        {
            let packet = queue.remove(index);
            if queue.is_empty() {
                self.queues.remove(&envelope);
            }
            return packet;
        }
        self.latest.take_if(|packet| packet.header.envelope == envelope && is_it(packet))
    }
}
