//! Sends and receives that complete together.

use std::fmt;

use super::dispatch::{Lent, Link};
use crate::backend::Names;
use crate::{Buffer, BufferMut, CollectiveStats, InProcessDevice, Result};

/// A list of sends and receives that run together; see
/// [`Communicator::batch`](crate::Communicator::batch).
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a, D> {
    link: Link<'a, D>,
    messages: Vec<Lent<'a>>,
}

impl<'a, D: InProcessDevice> Batch<'a, D> {
    pub(super) fn new(link: Link<'a, D>) -> Self {
        Self { link, messages: Vec::new() }
    }

    /// Adds a send to `peer`.
    #[track_caller]
    pub fn send(mut self, input: &'a (impl Buffer<D> + ?Sized), peer: usize, tag: u32) -> Self {
        self.messages.push(self.link.send(input, peer, tag));
        self
    }

    /// Adds a receive from `peer`.
    #[track_caller]
    pub fn recv(
        mut self,
        output: &'a mut (impl BufferMut<D> + ?Sized),
        peer: usize,
        tag: u32,
    ) -> Self {
        self.messages.push(self.link.recv(output, Some(peer), tag));
        self
    }

    /// Gives the most recently added message its own [label](crate::Communicator::with_label), in
    /// place of the handle's. Labels catch two messages with the same peer and tag that are
    /// swapped.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn step(comm: &impl Communicator, previous: usize, next: usize) -> Result<()> {
    /// # let (gradient, activation) = ([0f32], [0f32]);
    /// let batch = comm.batch().send(&gradient, previous, 0).labelled("gradient");
    /// batch.send(&activation, next, 0).labelled("activation").run()?;
    /// # Ok(()) }
    /// ```
    pub fn labelled(mut self, label: impl fmt::Display) -> Self {
        let last = self.messages.pop();
        self.messages.extend(last.map(|lent| {
            lent.map(|mut message| {
                message.names = Names::of_label(&label);
                message
            })
        }));
        self
    }

    /// Starts all the messages, waits for them, and returns this rank's statistics.
    ///
    /// Each message succeeds or fails independently. If several fail, the error is that of the
    /// first in the list.
    pub fn run(self) -> Result<CollectiveStats> {
        Ok(self.link.exchange(self.messages)?.stats)
    }
}

impl<D> fmt::Debug for Batch<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.messages.iter().map(|lent| lent.message().to_string())).finish()
    }
}
