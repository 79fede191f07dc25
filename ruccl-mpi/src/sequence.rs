//! Keeping the messages between two processes in order.
//!
//! MPI keeps the order of one thread's sends, and any thread may make a pass. So each message has
//! its number as its tag, and the receiver holds back those that come early.

use std::ffi::c_int;

use foldhash::HashMap;

use crate::raw::TAGS;

/// The messages to and from one peer. The numbers wrap, after more than MPI would ever reorder.
pub(crate) struct Sequence<T> {
    sent: u64,
    received: u64,
    early: HashMap<c_int, T>,
}

impl<T> Sequence<T> {
    pub(crate) fn new() -> Self {
        Self { sent: 0, received: 0, early: HashMap::default() }
    }

    /// The tag for the next message to the peer.
    pub(crate) fn next_tag(&mut self) -> c_int {
        self.sent += 1;
        tag_of(self.sent - 1)
    }

    /// Returns `message` if it is the next one. Otherwise `next_early` will, in its turn.
    pub(crate) fn admit(&mut self, tag: c_int, message: T) -> Option<T> {
        if tag != tag_of(self.received) {
            self.early.insert(tag, message);
            return None;
        }
        self.received += 1;
        Some(message)
    }

    pub(crate) fn next_early(&mut self) -> Option<T> {
        self.early.remove(&tag_of(self.received)).inspect(|_| self.received += 1)
    }
}

fn tag_of(number: u64) -> c_int {
    (number % TAGS) as c_int
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_in_the_order_of_sending_even_where_tags_wrap() {
        let (mut sender, mut receiver) = (Sequence::<()>::new(), Sequence::new());
        let mut sent = Vec::from_iter((0..TAGS + 100).map(|number| (sender.next_tag(), number)));
        sent.chunks_mut(7).for_each(<[_]>::reverse);
        let mut received = Vec::new();
        for (tag, number) in sent {
            received.extend(receiver.admit(tag, number));
            received.extend(std::iter::from_fn(|| receiver.next_early()));
        }
        assert!(received.into_iter().eq(0..TAGS + 100));
    }
}
