//! What a sleeping rank waits for.

use std::ops::ControlFlow;
use std::sync::Arc;

use ruccl_core::Error;
use ruccl_core::backend::{Direction, Message};

use super::group::Group;
use super::meeting::Meeting;
use super::monitor::LineId;
use super::regroup::Shrink;

#[derive(Clone)]
pub(super) struct Wait {
    pub(super) group: Arc<Group>,
    pub(super) member: usize,
    pub(super) line: LineId,
    pub(super) target: Target,
    /// The call, in words.
    pub(super) doing: Arc<str>,
}

#[derive(Clone)]
pub(super) enum Target {
    Seats(u64),
    Board(u64, Arc<Meeting>),
    /// The other half of a message.
    Message(Envelope, Arc<Meeting>),
    Shrink(Arc<Shrink>),
}

/// What decides which half a message meets.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) is_send: bool,
    /// None for a receive from any member.
    pub(super) peer: Option<usize>,
    pub(super) tag: u32,
}

impl From<&Message> for Envelope {
    fn from(message: &Message) -> Self {
        Self { is_send: message.direction == Direction::Send, peer: message.peer, tag: message.tag }
    }
}

impl Wait {
    /// The rank that waits.
    pub(super) fn rank(&self) -> usize {
        self.group.members[self.member]
    }

    /// Whether any one of the absent ranks would do.
    pub(super) fn needs_any(&self) -> bool {
        matches!(self.target, Target::Message(Envelope { peer: None, .. }, _))
    }

    /// What all the waits for one collective have in common, if it is for a collective.
    pub(super) fn collective(&self) -> Option<(*const Group, u64)> {
        match self.target {
            Target::Seats(number) | Target::Board(number, _) => {
                Some((Arc::as_ptr(&self.group), number))
            }
            Target::Message(..) | Target::Shrink(_) => None,
        }
    }

    /// Visits the world's ranks that it still waits for, going round the group from member `from`.
    /// There are none if the wait is over, even if the sleeper has yet to notice. A break returns
    /// the member at which it happened.
    pub(super) fn visit_absent(
        &self,
        from: usize,
        mut visit: impl FnMut(usize) -> ControlFlow<()>,
    ) -> ControlFlow<usize> {
        let group = &*self.group;
        let size = group.members.len();
        let mut visit = |member: usize| visit(group.members[member]).map_break(|()| member);
        let mut round = |is_absent: &dyn Fn(usize) -> bool| {
            let members = (from % size..size).chain(0..from % size);
            members.filter(|&member| is_absent(member)).try_for_each(&mut visit)
        };
        let nobody = ControlFlow::Continue(());
        match &self.target {
            _ if self.is_over() => nobody,
            Target::Shrink(shrink) => round(&|member| shrink.awaits(group, member)),
            &Target::Seats(number) => round(&|member| !group.seats.is_seated(member, number)),
            &Target::Board(number, _) => group.board.with_absent(number, round).unwrap_or(nobody),
            &Target::Message(Envelope { peer: Some(peer), .. }, _) => visit(peer),
            Target::Message(..) => round(&|_| true),
        }
    }

    /// A quick test, which takes no lock of the board, that the sleeper is about to wake.
    pub(super) fn is_over(&self) -> bool {
        let gate = self.group.gate.state();
        match &self.target {
            Target::Shrink(shrink) => shrink.is_decided(),
            _ if gate.is_closed() => true,
            &Target::Seats(number) => {
                gate.has_started(number) || self.group.board.has_reached(number)
            }
            Target::Board(_, meeting) | Target::Message(_, meeting) => {
                meeting.is_led(Meeting::ONCE)
            }
        }
    }

    /// The ranks that it waits for, ascending. A receive from any names itself only if it is alone.
    pub(super) fn absent(&self) -> Vec<usize> {
        let mut ranks = Vec::new();
        let _ = self.visit_absent(0, |rank| {
            ranks.push(rank);
            ControlFlow::Continue(())
        });
        if self.needs_any() && ranks.len() > 1 {
            ranks.retain(|&rank| rank != self.rank());
        }
        ranks.sort_unstable();
        ranks
    }

    /// Ends it with `error`. The caller must wake the group's members.
    pub(super) fn fail(&self, error: &Error) {
        match self.target {
            Target::Shrink(_) => self.group.cancel_shrink(error),
            _ => self.group.close(error),
        }
    }
}
