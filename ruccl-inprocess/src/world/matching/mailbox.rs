//! Where sends meet receives.

use std::collections::VecDeque;
use std::sync::Arc;

use ruccl_core::Error;
use ruccl_core::backend::{Direction, Message};

use super::caller::{Caller, Ticket};
use super::meeting::{Led, Meeting, Verdict};
use super::tools::Baton;
use super::wait::Target;
use crate::executor::Job;
use crate::sync::Mutex;

/// The unmatched messages of which one member is the receiver, oldest first. Whoever takes one out
/// leads its meeting.
#[derive(Default)]
pub(super) struct Mailbox {
    queues: Mutex<Queues>,
}

#[derive(Default)]
struct Queues {
    sends: VecDeque<Half>,
    /// Receives and probes.
    recvs: VecDeque<Half>,
}

struct Half {
    member: usize,
    message: Message,
    meeting: Arc<Meeting>,
}

/// Whether the receive or probe `recv` takes `send`, which member `from` made.
fn accepts(recv: &Message, from: usize, send: &Message) -> bool {
    recv.tag == send.tag && recv.peer.is_none_or(|peer| peer == from)
}

/// Tells a probe about a send.
///
/// # Safety
///
/// The caller is the only leader of `probe`.
unsafe fn announce(probe: &Meeting, from: usize, send: &Message) {
    let mut verdict = Verdict::default();
    (verdict.outcome.sender, verdict.outcome.len) = (from, send.region.len());
    // SAFETY: the caller's promise.
    unsafe { probe.conclude(Ok(verdict)) };
}

impl Mailbox {
    pub(super) fn cancel(&self, cause: &Error) {
        let Queues { sends, recvs } = std::mem::take(&mut *self.queues.lock());
        for half in sends.into_iter().chain(recvs) {
            // SAFETY: this thread took it out.
            unsafe { half.meeting.conclude(Err(cause.clone())) };
        }
    }
}

impl Queues {
    /// Takes out the first receive that accepts this send. Probes ahead of it are answered.
    fn take_recv(&mut self, from: usize, send: &Message) -> Option<Half> {
        loop {
            let index = self.recvs.iter().position(|recv| accepts(&recv.message, from, send))?;
            let recv = self.recvs.remove(index)?;
            if recv.message.direction != Direction::Probe {
                return Some(recv);
            }
            // SAFETY: this thread took it out.
            unsafe { announce(&recv.meeting, from, send) };
        }
    }

    /// The position of the send that `recv` takes: the oldest, of the sender that a seed picks.
    fn find_send(&self, recv: &Message, baton: Option<&Baton>) -> Option<usize> {
        let fits = |send: &Half| accepts(recv, send.member, &send.message);
        let senders = self.sends.iter().filter(|send| fits(send)).map(|send| send.member);
        let chosen = baton.and_then(|baton| baton.pick_among(senders));
        self.sends.iter().position(|send| fits(send) && chosen.is_none_or(|it| it == send.member))
    }
}

impl Caller {
    /// Posts one half of a transfer, and leads it if the other half is there.
    ///
    /// # Safety
    ///
    /// The message stays lent until the ticket is finished.
    pub(super) unsafe fn post_in_mailbox(&self, message: Message) -> Ticket {
        let group = &self.group;
        if message.peer.is_some_and(|peer| peer >= group.members.len()) {
            let refusal = message.refusal.clone().expect("a peer outside the group is refused");
            return Ticket::failed(self.clone(), self.blame(refusal, &message));
        }
        let is_send = message.direction == Direction::Send;
        let receiver = message.peer.filter(|_| is_send).unwrap_or(self.member);
        let doing = self.describe_message(&message);

        let mut queues = group.mailboxes[receiver].queues.lock();
        if let Err(cause) = group.gate.check() {
            return Ticket::failed(self.clone(), cause);
        }
        let ticket = |meeting: &Arc<Meeting>| Ticket {
            caller: self.clone(),
            meeting: Arc::clone(meeting),
            target: Target::Message((&message).into(), Arc::clone(meeting)),
            doing,
            bytes: message.region.len() * message.element.size(),
            entered: message.entered.clone(),
            polled: false,
        };
        let baton = group.world.monitor.baton.as_ref();
        let other = match message.direction {
            Direction::Send => queues.take_recv(self.member, &message),
            Direction::Recv => {
                queues.find_send(&message, baton).and_then(|index| queues.sends.remove(index))
            }
            Direction::Probe => {
                match queues.find_send(&message, baton).map(|index| &queues.sends[index]) {
                    Some(send) => {
                        let meeting = Arc::new(Meeting::new());
                        // SAFETY: nobody else knows of this meeting.
                        unsafe { announce(&meeting, send.member, &send.message) };
                        return ticket(&meeting);
                    }
                    None => None,
                }
            }
        };
        let meeting = other
            .as_ref()
            .map_or_else(|| Arc::new(Meeting::new()), |half| Arc::clone(&half.meeting));
        let ticket = ticket(&meeting);
        let own = Half { member: self.member, message, meeting };
        let Some(other) = other else {
            if is_send { &mut queues.sends } else { &mut queues.recvs }.push_back(own);
            drop(queues);
            if is_send {
                // It may have answered a probe.
                group.world.monitor.wake([group.members[receiver]]);
            }
            return ticket;
        };
        drop(queues);
        // SAFETY: this thread took the other half out, and both stay lent.
        unsafe { self.lead_pair(if is_send { [own, other] } else { [other, own] }) };
        ticket
    }

    /// # Safety
    ///
    /// The caller is the only leader of their meeting, and both stay lent until it is done.
    unsafe fn lead_pair(&self, [send, recv]: [Half; 2]) {
        let group = &self.group;
        let members = [send.member, recv.member];
        let ranks = members.map(|member| group.members[member]);
        let background = send.message.background || recv.message.background;
        let bind = |job: &mut Job| {
            if let Err(error) = Message::check_pair(&send.message, &recv.message, ranks) {
                // SAFETY: the caller's promise.
                return Err(unsafe {
                    group.reject_pair([&send.message, &recv.message], members, error)
                });
            }
            let calls = [send.message.to_call(), recv.message.to_call()];
            // SAFETY: the halves agree, and stay lent.
            let bound = unsafe { job.bind_message(&group.planner, &calls, members, background) };
            let mut verdict = Verdict::from(bound.map_err(|error| error.context(&send.message))?);
            verdict.outcome.sender = send.member;
            Ok(verdict)
        };
        // SAFETY: the caller's promise.
        let led = unsafe { group.lead((&send.meeting, Meeting::ONCE), &ranks, bind) };
        if led == Led::Open {
            // The leader may go on to wait for another message, so its peer must not sleep on.
            group.world.monitor.wake(ranks);
        }
        if background {
            group.world.progress.adopt(led, group, send.meeting);
        }
    }
}
