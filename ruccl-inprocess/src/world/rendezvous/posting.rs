//! A non-blocking call or a message, from when it is posted until it has ended.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use ruccl_core::backend::{Brief, Call, Direction, Entered, Message, Returned, catch_panic};
use ruccl_core::{Error, Result};

use super::meeting::{Meeting, Success};
use crate::sync::{self, SetOnce};
use crate::world::waiting::{Event, Topics};

/// It waits on a board or in a mailbox. Only the thread that takes it out of there may resolve it,
/// because that lets its owner take the buffers back.
#[derive(Default)]
pub(crate) struct Posting {
    resolution: SetOnce<Resolution>,
    /// The rank in the group that posted it.
    pub(crate) member: usize,
    /// Its place in a mailbox. Once a receive has been matched, this is the place that its send had.
    pub(crate) serial: AtomicUsize,
    pub(crate) content: Content,
    /// If its rank is to fail inside it, why. It then meets its peers, and half of its work is done.
    pub(crate) injected_error: Option<Error>,
}

#[derive(Default)]
// With a tag of its own, a variant is quicker to test for.
#[repr(u8)]
pub(crate) enum Content {
    /// What a spare posting holds.
    #[default]
    Nothing,
    Call(Call<'static>),
    Message(Message),
    /// A send that a receive has given back, and the place that it had. It has no owner.
    Returned(Box<Returned>, usize),
}

#[derive(Clone)]
pub(crate) enum Resolution {
    Ended(Result<Success>),
    /// Its work is being shared out.
    Open(sync::Arc<Meeting>),
}

impl Posting {
    /// Makes `place` an open posting of `member`. It reuses that allocation if nobody else holds it.
    #[inline(always)]
    pub(crate) fn renew(
        place: &mut Arc<Self>,
        member: usize,
        content: Content,
        injected_error: Option<Error>,
    ) {
        let posting = match Arc::get_mut(place) {
            Some(posting) => posting,
            None => {
                *place = Arc::default();
                Arc::get_mut(place).expect("it is new")
            }
        };
        posting.clear();
        (posting.member, posting.injected_error) = (member, injected_error);
        *posting.serial.get_mut() = 0;
        posting.content = content;
    }

    /// Drops its content and its resolution.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if matches!(self.content, Content::Nothing) {
            return;
        }
        // Any rank may do this, while that rank has memory lent, and a fence is a device's code.
        let _ = catch_panic(|| self.content = Content::Nothing);
        let _ = catch_panic(|| self.resolution = SetOnce::default());
    }

    /// Lets its owner go on. The caller must wake that rank.
    pub(crate) fn resolve(&self, resolution: Resolution) {
        self.resolution.set(resolution);
    }

    pub(crate) fn fail(&self, error: Error) {
        self.resolve(Resolution::Ended(Err(error)));
    }

    #[inline]
    pub(crate) fn resolution(&self) -> Option<&Resolution> {
        self.resolution.get()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.resolution().is_some_and(|resolution| match resolution {
            Resolution::Ended(_) => true,
            Resolution::Open(meeting) => meeting.is_done(Meeting::ONCE),
        })
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.resolution().is_some_and(|resolution| match resolution {
            Resolution::Ended(result) => result.is_ok(),
            // Only work that has been checked is shared out, and that cannot fail.
            Resolution::Open(meeting) => meeting.is_done(Meeting::ONCE),
        })
    }

    pub(crate) fn call(&self) -> &Call<'static> {
        let Content::Call(call) = &self.content else { unreachable!("a board holds only calls") };
        call
    }

    #[inline]
    pub(crate) fn message(&self) -> &Message {
        match &self.content {
            Content::Message(message) => message,
            Content::Returned(returned, _) => returned.send(),
            _ => unreachable!("it is not in a mailbox"),
        }
    }

    /// If it is a send that has been given back, the place that it had in its mailbox.
    #[inline]
    pub(crate) fn returned_serial(&self) -> Option<usize> {
        if let Content::Returned(_, serial) = self.content { Some(serial) } else { None }
    }

    /// Whether it is a probe that leaves its send in the mailbox.
    #[inline]
    pub(crate) fn only_looks(&self) -> bool {
        self.message().direction == Direction::Probe && !self.message().claims
    }

    /// The member that receives its message.
    #[inline]
    pub(crate) fn receiver(&self) -> usize {
        let message = self.message();
        message.peer.filter(|_| message.direction == Direction::Send).unwrap_or(self.member)
    }

    /// Of its group's `members`, those that it may meet. It has not been refused.
    #[inline]
    pub(crate) fn peers<'a>(&self, members: &'a [usize]) -> &'a [usize] {
        match self.content {
            Content::Message(Message { peer: Some(peer), .. }) => &members[peer..=peer],
            _ => members,
        }
    }

    /// The tag of its message, unless that takes any.
    #[inline]
    pub(crate) fn tag(&self) -> Option<u32> {
        Some(self.message()).filter(|message| !message.any_tag).map(|message| message.tag)
    }

    /// What its owner waits for, and its leader wakes. A receive's include those of any send that it takes.
    #[inline]
    pub(crate) fn topics(&self) -> Topics {
        match self.content {
            Content::Message(_) | Content::Returned(..) => {
                self.tag().map_or(Topics::ALL, Topics::of_tag)
            }
            _ => Topics::ALL,
        }
    }

    #[inline]
    pub(crate) fn brief(&self) -> Brief {
        if let Content::Call(call) = &self.content { call.into() } else { self.message().into() }
    }

    /// The size of its larger buffer, and the engine that it entered.
    #[inline]
    pub(crate) fn load(&self) -> (usize, Option<&Entered>) {
        match &self.content {
            Content::Nothing => (0, None),
            Content::Returned(returned, _) => (0, returned.send().entered.as_ref()),
            Content::Call(call) => (bytes_of(call), call.entered.as_ref()),
            Content::Message(it) => (it.region.len() * it.element.size(), it.entered.as_ref()),
        }
    }
}

#[inline]
pub(crate) fn bytes_of(call: &Call<'_>) -> usize {
    call.input.len().max(call.output.len()) * call.element.size()
}

impl Event for Posting {
    fn has_begun(&self) -> bool {
        self.resolution().is_some()
    }

    fn has_happened(&self) -> bool {
        self.is_done()
    }
}

impl Drop for Posting {
    #[inline]
    fn drop(&mut self) {
        self.clear();
    }
}
