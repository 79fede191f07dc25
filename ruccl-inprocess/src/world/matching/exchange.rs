//! A member's way through simple blocking messages: by their channels while it stays awake, and
//! otherwise by the mailboxes.

use std::sync::Arc;

use ruccl_core::backend::{Direction, Dropped, Message, Outcome, Pending};
use ruccl_core::{CollectiveStats, Result};
use smallvec::SmallVec;

use super::caller::Caller;
use super::fast_paths::FastPath;
use super::order;
use super::ticket::{Issuer, Ticket};
use crate::executor::direct::stats_of;
use crate::sync::{Ordering, fence};
use crate::world::rendezvous::channel::{Claim, LARGEST_GROUP, LARGEST_MESSAGE, Met, Transfer};
use crate::world::rendezvous::mailbox::Mailbox;

struct Half<'a> {
    message: &'a Message,
    /// The two members, of which one is the caller.
    sender: usize,
    receiver: usize,
    mailbox: &'a Mailbox,
    state: State<'a>,
}

enum State<'a> {
    Offered(Claim<'a>),
    Copying(Transfer<'a>),
    Delivered,
    /// It is in no channel, and has yet to be posted.
    Loose,
    Posted(Box<Ticket>),
}

/// Runs `messages` as if each were posted and then waited for. It does nothing, and returns none, unless
/// each fits a channel and has that to itself. No two can then match one half, so their order matters
/// only to a receive with any tag, which is in a mailbox.
///
/// # Safety
///
/// The messages are [simple](Message::is_simple), and lent for this member until this returns.
#[inline]
pub(super) unsafe fn run(issuer: &Arc<Issuer>, messages: &[&Message]) -> Option<Result<Outcome>> {
    let caller = &issuer.caller;
    let Caller { shared, group, rank, .. } = caller;
    let is_possible = group.members.len() <= LARGEST_GROUP
        && shared.settings.window_bytes.is_none()
        && !group.gate.state().is_closed()
        && caller.is_admitted();
    is_possible.then_some(())?;
    let mut halves = SmallVec::<[Half<'_>; 8]>::new();
    for message in messages {
        halves.push(Half::claim(caller, message)?);
    }
    let halves = &mut halves[..];
    order::post(caller);
    shared.monitor.history.record_all(*rank, messages.iter().copied(), || {
        for half in &mut *halves {
            match &half.state {
                // An earlier message in the mailbox may come first, or be its other half.
                State::Offered(_) if half.mailbox.has_halves_of(half.sender) => {
                    half.state = State::Loose
                }
                // SAFETY: it is lent, simple and fits. The fence follows, and the loop below leaves none
                // on offer.
                State::Offered(claim) => unsafe { claim.offer() },
                _ => {}
            }
        }
        fence(Ordering::SeqCst);
    });

    let mut gives_up = false;
    // SAFETY: the messages are lent, and each copy and ticket is waited for below.
    while unsafe { advance(issuer, halves, gives_up) } {
        let offers = || halves.iter().filter(|half| matches!(half.state, State::Offered(_)));
        let is_closed = || group.gate.state().is_closed();
        let first = offers().next().expect("one is still on offer");
        // Looking at one slot only leaves the others' lines to those who are about to write them.
        let is_due = || first.is_answered() || is_closed() || offers().any(Half::must_move);
        take_over_copies(caller, halves);
        gives_up = !caller.stay_awake_for(first.peer(caller), first.bytes(), is_due) || is_closed();
    }
    take_over_copies(caller, halves);
    for (half, transfer) in transfers(halves) {
        caller.wait_for_work(half.bytes(), || transfer.stripes().are_done());
    }
    Some(finish(caller, halves))
}

/// Takes the meetings that have come about, and posts the halves that must move, or all if it `gives_up`.
/// Returns whether any is still on offer.
///
/// # Safety
///
/// The messages stay lent until each has been delivered, its stripes are done, or its ticket has been waited for.
#[inline]
unsafe fn advance(issuer: &Arc<Issuer>, halves: &mut [Half<'_>], gives_up: bool) -> bool {
    for index in 0..halves.len() {
        let half = &mut halves[index];
        if half.is_answered() || gives_up || half.must_move() {
            // SAFETY: the message is lent.
            unsafe { half.leave_channel(&issuer.caller) };
        }
        if matches!(half.state, State::Loose) {
            // SAFETY: the caller keeps the messages lent.
            unsafe { post_last(issuer, &mut halves[..=index]) };
        }
    }
    halves.iter().any(|half| matches!(half.state, State::Offered(_)))
}

/// Posts the last of `halves`, after those that go the same way, which it must not overtake.
///
/// # Safety
///
/// As for [`advance`].
unsafe fn post_last(issuer: &Arc<Issuer>, halves: &mut [Half<'_>]) {
    let way = |half: &Half<'_>| (half.sender, half.receiver);
    let last = halves.last().map(way);
    for half in halves.iter_mut().filter(|half| Some(way(half)) == last) {
        // SAFETY: the message is lent until its ticket has been waited for.
        unsafe {
            half.leave_channel(&issuer.caller);
            if matches!(half.state, State::Loose) {
                half.state = State::Posted(issuer.post_admitted(half.message.clone()));
            }
        }
    }
}

#[inline]
fn transfers<'h, 'a>(
    halves: &'h [Half<'a>],
) -> impl Iterator<Item = (&'h Half<'a>, &'h Transfer<'a>)> {
    halves.iter().filter_map(|half| match &half.state {
        State::Copying(transfer) => Some((half, transfer)),
        _ => None,
    })
}

/// Copies the peers' stripes, unless they are about to. Their own caches may hold those already.
#[inline]
fn take_over_copies(caller: &Caller, halves: &[Half<'_>]) {
    for (half, transfer) in transfers(halves) {
        let (peer, stripe) = (half.peer(caller), 1 - half.own_stripe(caller));
        let is_taken = caller.expect_of(&[peer], || transfer.stripes().is_taken(stripe));
        if !is_taken && transfer.copy(stripe) {
            caller.shared.waiting.wake(&[peer]);
        }
    }
}

/// Waits for those that were posted. It returns the first error, or else the total traffic with what else
/// the last one reports.
#[inline]
fn finish(caller: &Caller, halves: &mut [Half<'_>]) -> Result<Outcome> {
    let mut result = Ok(());
    for half in &mut *halves {
        if let State::Posted(ticket) = std::mem::replace(&mut half.state, State::Delivered) {
            if result.is_ok() {
                result = ticket.wait().map(drop);
            } else {
                // The first error stands for them all.
                let _ = ticket.wait_dropped(Dropped::default());
            }
        }
    }
    result?;
    if order::is_checked(caller) {
        halves.iter().filter_map(|half| half.message.peer).for_each(|it| order::meet(caller, it));
    }
    caller.shared.note_activity();
    let mut outcome = Outcome::default();
    outcome.stats = traffic(caller, halves);
    if let Some(&Half { message, sender, .. }) = halves.last() {
        (outcome.sender, outcome.tag, outcome.len) = (sender, message.tag, message.region.len());
    }
    Ok(outcome)
}

#[inline]
fn traffic(caller: &Caller, halves: &[Half<'_>]) -> CollectiveStats {
    let nodes = caller.group.planner.nodes();
    stats_of(halves.iter().fold([0; 2], |[all, remote], half| {
        let bytes = half.bytes();
        [all + bytes, remote + if nodes.are_apart(half.sender, half.receiver) { bytes } else { 0 }]
    }))
}

impl<'a> Half<'a> {
    /// A half with its channel, which has yet to be offered.
    #[inline]
    fn claim(caller: &'a Caller, message: &'a Message) -> Option<Self> {
        let (group, member) = (&*caller.group, caller.member);
        let fits = message.region.len() * message.element.size() <= LARGEST_MESSAGE;
        let peer = message.peer.filter(|&peer| peer != member && fits)?;
        let is_send = message.direction == Direction::Send;
        let (sender, receiver) = if is_send { (member, peer) } else { (peer, member) };
        let mailbox = &group.mailboxes[receiver];
        let claim = mailbox.channels.claim((sender, group.members.len()), message)?;
        Some(Self { message, sender, receiver, mailbox, state: State::Offered(claim) })
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.message.region.len() * self.message.element.size()
    }

    /// The other end's rank in the world.
    #[inline]
    fn peer(&self, caller: &Caller) -> usize {
        caller.group.members[self.sender + self.receiver - caller.member]
    }

    /// The stripe that the caller copies, which is the same whichever way a message between the two goes.
    #[inline]
    fn own_stripe(&self, caller: &Caller) -> usize {
        usize::from(caller.member == self.sender.max(self.receiver))
    }

    #[inline]
    fn is_answered(&self) -> bool {
        matches!(&self.state, State::Offered(claim) if claim.is_answered())
    }

    /// Whether it is on offer, although its other half may be in the mailbox.
    #[inline]
    fn must_move(&self) -> bool {
        matches!(self.state, State::Offered(_)) && self.mailbox.has_halves_of(self.sender)
    }

    /// If it is on offer, takes its meeting or else retracts it. Halves that meet and differ both move on
    /// to the mailbox, where they find others or are told how they disagree.
    ///
    /// # Safety
    ///
    /// The message stays lent until it has been delivered, or its stripes are done.
    #[inline(always)]
    unsafe fn leave_channel(&mut self, caller: &Caller) {
        self.state = match std::mem::replace(&mut self.state, State::Loose) {
            State::Offered(claim) if !claim.is_answered() && claim.retract() => State::Loose,
            // SAFETY: the ends have met, and the message stays lent.
            State::Offered(claim) => match unsafe { claim.take() } {
                Met::Differently => State::Loose,
                Met::AndDelivered => {
                    FastPath::ChannelSlot.note();
                    State::Delivered
                }
                Met::ToCopy(transfer) => {
                    FastPath::ChannelStripes.note();
                    if transfer.copy(self.own_stripe(caller)) {
                        caller.shared.waiting.wake(&[self.peer(caller)]);
                    }
                    State::Copying(transfer)
                }
            },
            other => other,
        };
    }
}
