//! A call that a rank has started and has yet to complete.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use ruccl_core::backend::{Backend, Claim, Outcome};
use ruccl_inprocess::{Comm, Communicator, JoinHandle, Result};
use ruccl_mpi_sys::wire::{Bytes, Ended};

use super::description::Description;
use super::transfer::Transfer;

/// The group that a rank has joined, if any.
pub(super) type Joined = Option<Arc<dyn Backend>>;

pub(super) struct Open {
    pub(super) description: Arc<Description>,
    /// None if it has no message or collective to wait for.
    pub(super) transfer: Option<Transfer>,
    pub(super) regrouping: Option<Regrouping>,
    /// For a receive or a probe, whether it takes any sender.
    pub(super) is_from_any: Option<bool>,
    pub(super) is_cancelled: bool,
    first_test: Option<Instant>,
}

/// The making of a group.
pub(super) enum Regrouping {
    Done(Joined),
    /// The flag is raised as the thread ends.
    OnThread(JoinHandle<Joined>, Arc<AtomicBool>),
}

impl Regrouping {
    /// Has a thread of the rank make the group, and then wake `waker`. The world has no such call that does
    /// not block.
    pub(super) fn spawn(
        parent: &Comm,
        waker: Waker,
        make: impl FnOnce(&dyn Backend) -> Result<Joined> + Send + 'static,
    ) -> Self {
        let has_ended = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_ended);
        let thread = parent.spawn(move |comm| {
            let joined = make(&**comm.backend());
            flag.store(true, Ordering::Release);
            waker.wake();
            joined
        });
        Self::OnThread(thread, has_ended)
    }
}

/// What completing a request gives.
pub(super) struct Completion {
    pub(super) ended: Ended,
    pub(super) claim: Option<Claim>,
    pub(super) joined: Joined,
}

impl Open {
    pub(super) fn new(description: Arc<Description>, transfer: Option<Transfer>) -> Self {
        let (regrouping, is_from_any, is_cancelled, first_test) = Default::default();
        Self { description, transfer, regrouping, is_from_any, is_cancelled, first_test }
    }

    /// Whether it is known to have ended, without a test.
    pub(super) fn is_settled(&self) -> bool {
        self.transfer.is_none() || self.description.is_matched()
    }

    /// Whether completing it would not wait.
    pub(super) fn test(&mut self, place: usize, limit: Option<Duration>) -> bool {
        let is_overdue = self.is_overdue(limit);
        let Some(transfer) = &mut self.transfer else { return true };
        // The world also says yes if the peer has ended, but the program may yet cancel the message.
        transfer.pending().test(place)
            && (!self.description.is_message() || self.is_settled() || is_overdue)
    }

    /// Like [`test`](Self::test), for a thread that waits. `waker` is woken when the answer may have changed.
    pub(super) fn poll(&mut self, waker: &Waker, limit: Option<Duration>) -> bool {
        let is_overdue = self.is_overdue(limit);
        match (&mut self.transfer, &self.regrouping) {
            // The world also says yes if all peers have ended, but another thread of the rank may yet send.
            (Some(transfer), _) => {
                transfer.pending().poll(waker)
                    && (self.is_from_any != Some(true)
                        || transfer.pending().has_succeeded()
                        || self.description.is_matched()
                        || is_overdue)
            }
            (None, Some(Regrouping::OnThread(_, has_ended))) => has_ended.load(Ordering::Acquire),
            (None, _) => true,
        }
    }

    /// Whether it was first tested longer than `limit` ago.
    fn is_overdue(&mut self, limit: Option<Duration>) -> bool {
        let since = *self.first_test.get_or_insert_with(Instant::now);
        limit.is_some_and(|limit| since.elapsed() > limit)
    }

    pub(super) fn wait(self) -> Result<Completion> {
        let (outcome, data) = self.transfer.map(Transfer::wait).transpose()?.unzip();
        let (mut data, message) =
            (data.unwrap_or_default(), outcome.filter(|_| self.is_from_any.is_some()));
        message.iter().for_each(|message| data.truncate(message.len));
        let joined = match self.regrouping {
            None => None,
            Some(Regrouping::Done(joined)) => joined,
            Some(Regrouping::OnThread(thread, _)) => thread.join()?,
        };
        let members = joined.as_ref().map(|group| group.members().to_vec());
        let ended =
            Ended { is_cancelled: self.is_cancelled, members, ..ended(message.as_ref(), data) };
        Ok(Completion { ended, claim: message.and_then(|message| message.claim), joined })
    }
}

/// The result of a receive or a probe that has found `message`.
pub(super) fn ended(message: Option<&Outcome>, data: Bytes) -> Ended {
    let envelope = message.map(|message| (message.sender, message.tag as usize));
    Ended { envelope, len: message.map_or(0, |message| message.len), data, ..Ended::default() }
}
