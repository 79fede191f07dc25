//! What a thread waits for, in a form from which the ranks that it lacks can be read.

use std::sync::Arc;

use ruccl_core::Error;
use ruccl_core::backend::{Brief, Direction};

use super::gathering::Gathering;
use super::group::Group;
use super::posting::Posting;
use crate::world::diagnosis::{Envelope, Kind, OpenCall};
use crate::world::waiting::Waiting;

#[derive(Clone)]
pub(super) struct Wait {
    pub(super) group: Arc<Group>,
    /// The rank of the world that waits.
    pub(super) rank: usize,
    pub(super) call: Brief,
    pub(super) target: Target,
}

#[derive(Clone)]
pub(super) enum Target {
    Seats(u64),
    Board(u64),
    /// The other half of a message.
    Mailbox(Arc<Posting>),
    Shrink(Arc<Gathering<Arc<Group>>>),
}

/// What the waits for one call have in common.
pub(super) type CallKey = (usize, u64);

impl Wait {
    pub(super) fn key(&self) -> CallKey {
        match &self.target {
            Target::Seats(number) | Target::Board(number) => (self.group.name.id, *number),
            Target::Mailbox(posting) => (usize::MAX, Arc::as_ptr(posting).addr() as u64),
            Target::Shrink(shrink) => (usize::MAX, Arc::as_ptr(shrink).addr() as u64),
        }
    }

    /// Shows `look` the ranks that it may lack, and a test by index for those that it does. There
    /// are none once the wait is over, even if the sleeper has yet to notice.
    pub(super) fn with_absent<R>(
        &self,
        look: impl FnOnce(&[usize], &dyn Fn(usize) -> bool) -> R,
    ) -> Option<R> {
        let Group { members, seats, board, gate, .. } = &*self.group;
        match &self.target {
            Target::Shrink(shrink) if shrink.is_decided() => None,
            Target::Shrink(it) => Some(it.with_joined(|joined| look(&it.ranks, &|at| !joined[at]))),
            _ if gate.state().is_closed() => None,
            &Target::Seats(number) if gate.state().has_started(number) => None,
            &Target::Seats(number) if board.has_reached(number) => None,
            &Target::Seats(number) => Some(look(members, &|at| !seats.is_seated(at, number))),
            &Target::Board(number) => {
                board.with_row(number, |row| look(members, &|at| row[at].is_none()))
            }
            Target::Mailbox(posting) if posting.resolution().is_some() => None,
            Target::Mailbox(posting) => {
                let peers = posting.message().peer.map_or(&**members, |peer| &members[peer..=peer]);
                Some(look(peers, &|_| true))
            }
        }
    }

    /// Whether it can do without a rank that is gone.
    pub(super) fn is_shrink(&self) -> bool {
        matches!(self.target, Target::Shrink(_))
    }

    /// The call that `waits`, which have one key, are waiting for, unless they are over.
    pub(super) fn open_call(waits: &[&Self], is_gone: impl Fn(usize) -> bool) -> Option<OpenCall> {
        // A member that is still seated will move to the board.
        let wait =
            waits.iter().find(|it| matches!(it.target, Target::Board(_))).unwrap_or(&waits[0]);
        let Self { group, target, .. } = wait;
        let mut absent: Vec<usize> = wait.with_absent(|ranks, is_absent| {
            (0..ranks.len()).filter(|&at| is_absent(at)).map(|at| ranks[at]).collect()
        })?;
        absent.retain(|&rank| !(wait.is_shrink() && is_gone(rank)));
        absent.sort_unstable();

        let mut present: Vec<_> = match *target {
            // A rank that has started it counts, whether or not it has got as far as waiting.
            Target::Board(number) => group.board.with_row(number, |row| {
                row.iter().flatten().map(|it| (group.members[it.member], it.brief())).collect()
            })?,
            _ => waits.iter().map(|wait| (wait.rank, wait.call.clone())).collect(),
        };
        present.sort_by_key(|(rank, _)| *rank);
        let kind = match target {
            &Target::Seats(number) | &Target::Board(number) => Kind::Collective { number },
            Target::Mailbox(posting) => {
                let message = posting.message();
                let is_send = message.direction == Direction::Send;
                Kind::Message(Envelope {
                    is_send,
                    from_any: message.peer.is_none(),
                    tag: message.tag,
                })
            }
            Target::Shrink(_) => Kind::Shrink { cause: group.gate.cause().without_source() },
        };
        let has_stragglers = matches!(target, Target::Seats(_))
            && present.len() + absent.len() < group.members.len();
        let waiters = waits.iter().map(|wait| wait.rank).collect();
        (!absent.is_empty()).then(|| OpenCall {
            group: group.name.clone(),
            kind,
            present,
            absent,
            waiters,
            has_stragglers,
        })
    }

    /// Ends it with `error`, and returns whether that is news, which [`announce`](Self::announce)
    /// must then spread.
    pub(super) fn fail(&self, error: &Error) -> bool {
        match &self.target {
            Target::Shrink(shrink) => shrink.decide(|_| Err(error.clone())).1,
            _ => self.group.gate.close(error),
        }
    }

    pub(super) fn announce(&self, waiting: &Waiting) {
        match &self.target {
            Target::Shrink(shrink) => waiting.wake(&shrink.ranks),
            _ => self.group.drain(waiting),
        }
    }
}
