//! What a thread waits for, in a form from which the ranks that it lacks can be read.

use std::sync::Arc;

use ruccl_core::Error;
use ruccl_core::backend::{Brief, Direction};

use super::thread::RankThread;
use crate::sync::SetOnce;
use crate::world::diagnosis::{Envelope, Kind, OpenCall};
use crate::world::rendezvous::gathering::Gathering;
use crate::world::rendezvous::group::Group;
use crate::world::rendezvous::posting::Posting;
use crate::world::rendezvous::seats::shown_number;
use crate::world::waiting::Waiting;

#[derive(Clone)]
pub(crate) struct Wait {
    pub(crate) group: Arc<Group>,
    /// The rank of the world that waits.
    pub(crate) rank: usize,
    pub(crate) call: Brief,
    pub(crate) target: Target,
    /// Whether it waits because the program dropped a request.
    pub(crate) is_dropped: bool,
}

#[derive(Clone)]
pub(crate) enum Target {
    Seats(u64),
    Board(u64, Arc<Posting>),
    /// The other half of a message.
    Mailbox(Arc<Posting>),
    /// The other ranks of a list.
    Listing(Arc<Gathering<Arc<Group>>>),
    Shrink(Arc<Gathering<Arc<Group>>>),
    /// Another thread of its rank, and where to put the error if the wait fails.
    Join(Arc<RankThread>, Arc<SetOnce<Error>>),
}

/// What the waits for one call have in common.
pub(crate) type CallKey = (usize, u64);

impl Wait {
    pub(crate) fn key(&self) -> CallKey {
        let address = match &self.target {
            Target::Seats(number) | Target::Board(number, _) => {
                return (self.group.name.id, *number);
            }
            Target::Mailbox(posting) => Arc::as_ptr(posting).addr(),
            Target::Listing(gathering) | Target::Shrink(gathering) => Arc::as_ptr(gathering).addr(),
            Target::Join(_, failure) => Arc::as_ptr(failure).addr(),
        };
        (usize::MAX, address as u64)
    }

    /// Shows `look` the ranks that it may lack, and a test by index for those that it does. There
    /// are none once the wait is over, even if the sleeper has yet to notice.
    pub(crate) fn with_absent<R>(
        &self,
        look: impl FnOnce(&[usize], &dyn Fn(usize) -> bool) -> R,
    ) -> Option<R> {
        let Group { members, seats, board, gate, .. } = &*self.group;
        match &self.target {
            Target::Join(thread, failure) if thread.has_ended() || failure.get().is_some() => None,
            Target::Join(..) => Some(look(&[self.rank], &|_| true)),
            _ if !self.is_shrink() && gate.state().is_closed() => None,
            Target::Listing(it) | Target::Shrink(it) if it.is_decided() => None,
            Target::Listing(it) | Target::Shrink(it) => {
                Some(it.with_joined(|joined| look(&it.ranks, &|at| !joined[at])))
            }
            &Target::Seats(number) if gate.state().has_started(number) => None,
            &Target::Seats(number) if board.has_reached(number) => None,
            &Target::Seats(number) => Some(look(members, &|at| !seats.is_seated(at, number))),
            Target::Board(_, posting) | Target::Mailbox(posting)
                if posting.resolution().is_some() =>
            {
                None
            }
            &Target::Board(number, _) => {
                board.with_row(number, |row| look(members, &|at| row[at].is_none()))
            }
            Target::Mailbox(posting) => Some(look(posting.peers(members), &|_| true)),
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.with_absent(|_, _| ()).is_none()
    }

    pub(crate) fn is_collective(&self) -> bool {
        matches!(self.target, Target::Seats(_) | Target::Board(..))
    }

    pub(crate) fn is_shrink(&self) -> bool {
        matches!(self.target, Target::Shrink(_))
    }

    /// Whether it is a shrink, a listed group or a receive from any, each of which may lack many ranks.
    pub(crate) fn is_broad(&self) -> bool {
        match &self.target {
            Target::Mailbox(posting) => posting.message().peer.is_none(),
            target => matches!(target, Target::Listing(_) | Target::Shrink(_)),
        }
    }

    /// Whether a rank that it lacks may be gone without making it fail.
    pub(crate) fn outlasts_losses(&self) -> bool {
        matches!(self.target, Target::Shrink(_) | Target::Join(..))
    }

    /// The call that `waits`, which have one key, are waiting for, unless they are over.
    pub(crate) fn open_call(waits: &[&Self], is_gone: impl Fn(usize) -> bool) -> Option<OpenCall> {
        let waits = Vec::from_iter(waits.iter().filter(|wait| !wait.is_over()));
        let wait @ Self { group, target, .. } = **waits.first()?;
        let mut absent: Vec<usize> = wait.with_absent(|ranks, is_absent| {
            (0..ranks.len()).filter(|&at| is_absent(at)).map(|at| ranks[at]).collect()
        })?;
        absent.retain(|&rank| !(wait.outlasts_losses() && is_gone(rank)));
        absent.sort_unstable();

        let mut present: Vec<_> = match *target {
            // A rank that has started it counts, whether or not it has got as far as waiting.
            Target::Board(number, _) => group.board.with_row(number, |row| {
                row.iter().flatten().map(|it| (group.members[it.member], it.brief())).collect()
            })?,
            _ => waits.iter().map(|wait| (wait.rank, wait.call.clone())).collect(),
        };
        present.sort_by_key(|(rank, _)| *rank);
        let kind = match target {
            &Target::Seats(number) | &Target::Board(number, _) => {
                Kind::Collective { number: shown_number(number) }
            }
            Target::Mailbox(posting) => {
                let message = posting.message();
                let (is_send, from_any) =
                    (message.direction == Direction::Send, message.peer.is_none());
                Kind::Message(Envelope { is_send, from_any, tag: posting.tag() })
            }
            Target::Listing(gathering) => Kind::Listing { ranks: gathering.ranks.to_vec() },
            Target::Shrink(_) => Kind::Shrink { cause: group.gate.cause().without_source() },
            Target::Join(..) => Kind::Join,
        };
        let expected = match target {
            Target::Seats(_) => group.members.len(),
            Target::Listing(gathering) => gathering.ranks.len(),
            _ => 0,
        };
        (!absent.is_empty() && !present.is_empty()).then(|| OpenCall {
            group: group.name.clone(),
            kind,
            has_stragglers: present.len() + absent.len() < expected,
            present,
            absent,
            waiters: waits.iter().map(|wait| wait.rank).collect(),
            droppers: waits.iter().filter(|wait| wait.is_dropped).map(|wait| wait.rank).collect(),
            alternatives: Vec::new(),
        })
    }

    /// Takes its posting back, unless that has been taken out to be led or failed. The caller must
    /// then resolve it.
    pub(crate) fn withdraw(&self) -> Option<&Posting> {
        match &self.target {
            Target::Board(number, it) => {
                self.group.board.withdraw(*number, it.member).then_some(it)
            }
            Target::Mailbox(it) => self.group.mailbox_of(it).withdraw(it).then_some(it),
            _ => None,
        }
    }

    /// Ends it with `error`, and returns whether that is news, which [`announce`](Self::announce)
    /// must then spread.
    pub(crate) fn fail(&self, error: &Error) -> bool {
        match &self.target {
            Target::Join(_, failure) => failure.set(error.clone()),
            Target::Shrink(shrink) => shrink.decide(|_| Err(error.clone())).1,
            Target::Listing(it) if !error.kind().is_fatal() => it.decide(|_| Err(error.clone())).1,
            _ => self.group.gate.close(error),
        }
    }

    pub(crate) fn announce(&self, waiting: &Waiting) {
        match &self.target {
            Target::Join(..) => waiting.wake(&[self.rank]),
            Target::Shrink(shrink) => waiting.wake(&shrink.ranks),
            Target::Listing(it) if !self.group.gate.state().is_closed() => waiting.wake(&it.ranks),
            _ => self.group.drain(waiting),
        }
    }
}
