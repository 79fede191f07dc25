//! Posting one half of a message.

use std::sync::Arc;

use ruccl_core::backend::Direction;

use super::caller::Caller;
use super::leader::{Parts, lead_posted};
use super::mailbox::Arrival;
use super::posting::Posting;

/// Posts a message, and leads it if its other half is there. A receive from any takes the send of
/// `sender`, if there is one.
///
/// # Safety
///
/// The message stays lent until the posting has ended.
pub(super) unsafe fn post(caller: &Caller, posting: &Arc<Posting>, sender: Option<usize>) {
    let (group, message) = (&caller.group, posting.message());
    if message.peer.is_some_and(|peer| peer >= group.members.len()) {
        let refusal = message.refusal.clone().expect("a peer outside the group is refused");
        return posting.fail(caller.blame(refusal, message));
    }
    let is_send = message.direction == Direction::Send;
    let (sender, receiver) = match message.peer {
        Some(peer) if is_send => (Some(caller.member), peer),
        peer => (peer.or(sender), caller.member),
    };
    let Arrival { other, probes } =
        match group.mailboxes[receiver].post(&group.gate, posting, sender) {
            Ok(arrival) => arrival,
            Err(cause) => return posting.fail(cause),
        };
    for (probe, offer) in probes {
        probe.resolve(offer.into());
        caller.shared.waiting.wake(&[group.members[receiver]]);
    }
    if let Some(other) = &other {
        let [send, recv] = if is_send { [&**posting, other] } else { [&**other, posting] };
        let ranks = [send, recv].map(|half| group.members[half.member]);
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
    }
}
