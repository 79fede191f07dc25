//! Sends and receives that complete together.

use std::fmt;

use super::dispatch::{Link, exchange};
use crate::backend::{Loans, Message, Outcome};
use crate::{Buffer, BufferMut, CollectiveStats, Element, InProcessDevice, Result};

/// Sends and receives that complete whatever order they are listed in; see
/// [`Communicator::batch`](crate::Communicator::batch).
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a, D> {
    link: Link<'a, D>,
    messages: Vec<(Message, Loans<'a>)>,
}

impl<'a, D: InProcessDevice> Batch<'a, D> {
    pub(super) fn new(link: Link<'a, D>) -> Self {
        Self { link, messages: Vec::new() }
    }

    /// Adds a send to `peer`.
    #[track_caller]
    pub fn send(mut self, input: &'a (impl Buffer<D> + ?Sized), peer: usize, tag: u32) -> Self {
        let mut loans = Loans::default();
        self.messages.push((loans.send(self.link.seat(), input, peer, tag), loans));
        self
    }

    /// Adds a receive from `peer`.
    #[track_caller]
    pub fn recv(self, output: &'a mut (impl BufferMut<D> + ?Sized), peer: usize, tag: u32) -> Self {
        self.recv_from(output, Some(peer), tag)
    }

    #[track_caller]
    pub(super) fn recv_from(
        mut self,
        output: &'a mut (impl BufferMut<D> + ?Sized),
        peer: Option<usize>,
        tag: u32,
    ) -> Self {
        let mut loans = Loans::default();
        self.messages.push((loans.recv(self.link.seat(), output, peer, tag), loans));
        self
    }

    #[track_caller]
    pub(super) fn probe<T: Element>(mut self, peer: Option<usize>, tag: u32) -> Self {
        let probe = Message::probe::<T>(peer, tag, self.link.seat().ranks);
        self.messages.push((probe, Loans::default()));
        self
    }

    /// Starts them all, and waits for them all. Each message succeeds or fails with its own peer;
    /// the error is that of the first listed that failed. The statistics are this rank's.
    pub fn run(self) -> Result<CollectiveStats> {
        self.outcome().map(|outcome| outcome.stats)
    }

    /// The total traffic, with the sender and length that the last message reports.
    pub(super) fn outcome(self) -> Result<Outcome> {
        exchange(self.link.backend, self.messages)
    }
}

impl<D> fmt::Debug for Batch<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.messages.iter().map(|(message, _)| message.to_string()))
            .finish()
    }
}
