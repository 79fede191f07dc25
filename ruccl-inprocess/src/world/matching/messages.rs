//! Posting one half of a message.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ruccl_core::Result;
use ruccl_core::backend::{Direction, Returned};

use super::caller::Caller;
use super::fast_paths::FastPath;
use super::leader::{Parts, lead_posted};
use crate::executor::copy_bytes;
use crate::executor::direct::stats_of;
use crate::world::rendezvous::mailbox::{Arrival, offer};
use crate::world::rendezvous::posting::{Content, Posting};
use crate::world::rendezvous::queue::Pattern;

/// Whose send a receive or probe takes.
#[derive(Clone, Copy)]
pub(crate) enum Sender {
    /// The oldest that its message allows.
    Oldest,
    /// That of this member, although its message may allow others.
    Only(usize),
    /// None, until it is posted again.
    Undecided,
}

/// Posts a message, and leads it if its other half is there.
///
/// # Safety
///
/// The message stays lent until the posting has ended.
pub(super) unsafe fn post(caller: &Caller, posting: &Arc<Posting>, sender: Sender) {
    let (group, message) = (&caller.group, posting.message());
    if message.peer.is_some_and(|peer| peer >= group.members.len()) {
        let refusal = message.refusal.clone().expect("a peer outside the group is refused");
        return posting.fail(caller.blame(refusal, message));
    }
    let is_send = message.direction == Direction::Send;
    let (sender, is_held) = match sender {
        _ if is_send => (Some(posting.member), false),
        Sender::Oldest => (message.peer, false),
        Sender::Only(member) => (Some(member), false),
        Sender::Undecided => (None, true),
    };
    let pattern = Pattern { sender, tag: posting.tag(), is_held };
    let Arrival { other, probes } =
        match group.mailbox_of(posting).post(&group.gate, posting, pattern) {
            Ok(arrival) => arrival,
            Err(cause) => return posting.fail(cause),
        };
    for (probe, offer) in probes {
        probe.resolve(offer.into());
        caller.shared.waiting.wake(&[group.members[posting.receiver()]]);
    }
    if let Some(other) = &other {
        let [send, recv] = if is_send { [&**posting, other] } else { [&**other, posting] };
        let ranks = [send, recv].map(|half| group.members[half.member]);
        // SAFETY: this thread took the other half out of the mailbox, and never put its own in.
        if unsafe { copy_at_once(caller, send, recv) } {
            caller.shared.waiting.wake_some(&ranks, send.topics(), usize::MAX);
            return caller.wake_tasks([send, recv].into_iter());
        }
        let background = send.message().background || recv.message().background;
        // SAFETY: this thread took the other half out of the mailbox, and never put its own in.
        unsafe {
            lead_posted(
                caller,
                [send, recv].into_iter(),
                &Parts::pair(send, recv),
                &ranks,
                background,
            )
        };
        // A send that was given back owns its data, and is about to be dropped.
        if send.returned_serial().is_some() {
            let _ = caller.complete(send);
        }
    }
}

/// Puts the message that `recv` has received back where it was in the mailbox.
///
/// # Safety
///
/// The receive has been matched, and stays lent until this returns.
pub(super) unsafe fn give_back(caller: &Caller, recv: &Posting) -> Result<()> {
    let (bytes, entered) = recv.load();
    caller.wait_for_work(bytes, || recv.resolution().is_some());
    let outcome = caller.leave(caller.complete(recv)?, entered)?;
    // SAFETY: it has succeeded, and is still lent.
    let returned = unsafe { Returned::new(recv.message(), recv.member, &outcome) }?;
    let content = Content::Returned(Box::new(returned), recv.serial.load(Ordering::Relaxed));
    let mut send = Arc::default();
    Posting::renew(&mut send, outcome.sender, content, None);
    // SAFETY: the posting owns the data, and whoever leads it holds it until it has ended.
    unsafe { post(caller, &send, Sender::Oldest) };
    caller.shared.keep_while_unreceived(&caller.group);
    Ok(())
}

/// Copies and resolves a pair that plainly agrees and is not worth sharing, and so needs no meeting.
/// Returns whether it did.
///
/// # Safety
///
/// Both halves are this thread's to resolve, and so are lent.
unsafe fn copy_at_once(caller: &Caller, send: &Posting, recv: &Posting) -> bool {
    let (sent, due) = (send.message(), recv.message());
    let bytes = sent.region.len() * sent.element.size();
    let is_simple = send.injected_error.is_none()
        && recv.injected_error.is_none()
        && sent.is_simple()
        && due.is_simple()
        && (sent.element, sent.region.len()) == (due.element, due.region.len())
        && (sent.names.is_empty() && due.names.is_empty() || sent.key() == due.key())
        && !caller.shared.settings.is_worth_sharing(2 * bytes);
    if is_simple {
        FastPath::QueuedCopy.note();
        // SAFETY: both regions are on the host and have this length, and one is borrowed mutably.
        unsafe { copy_bytes(sent.region.address(), due.region.address(), bytes) };
        let mut outcome = offer(send);
        let nodes = caller.group.planner.nodes();
        let crossings = [send.member != recv.member, nodes.are_apart(send.member, recv.member)];
        outcome.stats = stats_of(crossings.map(|crosses| usize::from(crosses) * bytes));
        send.resolve(outcome.clone().into());
        recv.resolve(outcome.into());
    }
    is_simple
}
