//! Keeping the packets between two processes in order.
//!
//! MPI keeps the order only of one thread's sends on one communicator, and any thread may make a
//! pass. So each header carries its number, and the receiver holds back those that come early.

use foldhash::HashMap;

/// The packets to and from one peer.
pub(crate) struct Sequence<T> {
    sent: u64,
    received: u64,
    early: HashMap<u64, T>,
}

impl<T> Sequence<T> {
    pub(crate) fn new() -> Self {
        Self { sent: 0, received: 0, early: HashMap::default() }
    }

    /// The number of the next packet to the peer.
    #[inline]
    pub(crate) fn next_number(&mut self) -> u64 {
        self.sent += 1;
        self.sent - 1
    }

    /// Returns `packet` if it is the next one. Otherwise `advance` will, in its turn.
    #[inline]
    pub(crate) fn admit(&mut self, number: u64, packet: T) -> Option<T> {
        if number == self.received {
            return Some(packet);
        }
        self.early.insert(number, packet);
        None
    }

    /// Moves past the packet that was last returned, and returns the next if it has come.
    #[inline]
    pub(crate) fn advance(&mut self) -> Option<T> {
        self.received += 1;
        if self.early.is_empty() { None } else { self.early.remove(&self.received) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::TAGS;

    #[test]
    fn packets_come_out_in_order_however_many_wait_behind_one() {
        let (mut sender, mut receiver) = (Sequence::<()>::new(), Sequence::new());
        let mut sent = Vec::from_iter((0..3 * TAGS).map(|_| sender.next_number()));
        sent.reverse();
        let mut received = Vec::new();
        for number in sent {
            let first = receiver.admit(number, number);
            received.extend(std::iter::successors(first, |_| receiver.advance()));
        }
        assert!(received.into_iter().eq(0..3 * TAGS));
    }
}
