//! A member's way through a collective: by its seat if it blocks, and otherwise by the board.

use std::ptr;
use std::sync::Arc;

use ruccl_core::backend::{Call, Line, Outcome, Region};
use ruccl_core::{CollectiveStats, Error, Result};

use super::caller::Caller;
use super::fast_paths::FastPath;
use super::leader::{Parts, lead_posted, lead_seated};
use super::{lines, order};
use crate::world::rendezvous::board::Arrival;
use crate::world::rendezvous::inline::{Packed, Prepared, run_pairwise};
use crate::world::rendezvous::posting::{Content, Posting, bytes_of};
use crate::world::rendezvous::seats::Turn;
use crate::world::supervision::wait::Target;
use crate::world::waiting::Topics;

/// Gives `work` this member's turn in its group, for the collective `call`, which it must record.
#[inline]
pub(super) fn with_turn<R>(
    caller: &Caller,
    call: &Call<'_>,
    work: impl FnOnce(&mut Turn) -> Result<R>,
) -> Result<R> {
    caller.check_admission(call)?;
    caller.group.seats.with_turn(caller.member, work, |error| caller.blame(error, call))
}

/// Records and runs a blocking collective.
///
/// # Safety
///
/// The call was lent for this member and stays so until this returns, and `turn` is this member's.
#[inline]
pub(super) unsafe fn run(
    caller: &Caller,
    turn: &mut Turn,
    call: &Call<'_>,
) -> Result<CollectiveStats> {
    /// Notes the end of the call once its result has been stored, which saves copying that.
    struct Ending<'a>(&'a Caller, u64);
    impl Drop for Ending<'_> {
        #[inline]
        fn drop(&mut self) {
            order::end(self.0, self.1, true);
        }
    }
    let number = turn.next_number(call);
    let refused = if order::is_checked(caller) { check_order(caller, number, call) } else { None };
    let _ending = Ending(caller, number);
    // SAFETY: a clone has the regions of the call, and outlives the meeting.
    unsafe { sit(caller, turn, number, refused.as_deref().unwrap_or(call)) }
}

/// A clone of `call` with a refusal, if it is out of order.
#[cold]
fn check_order<'a>(caller: &Caller, number: u64, call: &Call<'a>) -> Option<Box<Call<'a>>> {
    let refusal = order::begin(caller, number, call)?;
    let mut refused = Box::new(call.clone());
    refused.refusal.get_or_insert(refusal);
    Some(refused)
}

/// Takes this member's seat for `call`, which has this `number`, and sees the meeting to its end.
///
/// # Safety
///
/// As for [`run`].
#[inline]
unsafe fn sit(
    caller: &Caller,
    turn: &mut Turn,
    number: u64,
    call: &Call<'_>,
) -> Result<CollectiveStats> {
    let (group, seats, member) = (&*caller.group, &caller.group.seats, caller.member);
    let (side, is_small) = (turn.side % 2, seats.is_small());
    let signature =
        if is_small { Prepared::update(&mut turn.prepared, &group.planner, call) } else { None };
    let line = call.form.shared_line(member);
    let (may_lead, mut was_full) =
        caller.shared.monitor.history.record(caller.rank, call, || {
            // After a failure others may still be reading the slots, so they are never written again.
            group.gate.check()?;
            // SAFETY: the gate is open and `side` is the turn's. This function keeps the call lent.
            let may_lead = unsafe { seats.sit(member, side, number, call, (signature, line)) };
            Ok::<_, Error>((may_lead, may_lead && seats.are_full(side, number)))
        })?;

    let is_full = || may_lead && seats.are_full(side, number);
    if !was_full {
        let is_interrupted = || group.gate.state().is_closed() || group.board.has_reached(number);
        let ready = || is_full() || is_interrupted() || !is_small && group.meeting.is_led(number);
        let describe = || {
            seats.note_sleeper(side);
            [caller.wait(Target::Seats(number), call.into())]
        };
        caller.wait_for_peers(
            bytes_of(call),
            |peer| !seats.is_seated(peer, number),
            ready,
            describe,
        );
        was_full = is_full();
    }

    // Whatever interrupted the wait, a meeting that is complete as well takes place.
    if was_full && let Some(signature) = signature {
        if !(call.input.is_empty() || signature.is_striped()) {
            // SAFETY: the seats are full, and this member is still in the meeting.
            unsafe { seats.warm_next(member, side, call.input.len() * call.element.size()) };
        }
        // SAFETY: the seats are full, and this member is still in the meeting.
        let slots = unsafe { seats.packed(side) };
        let (own, peers) = (slots(member), || (0..group.members.len()).map(slots));
        // Calls from different lines need a leader, unless there is nothing more to say about that.
        let is_one_line = || {
            let lines = || peers().map(|it| it.line.map(Line::Site));
            lines::are_one(lines())
                || lines::are_known((&caller.shared, group), (number, call), lines())
        };
        let is_twin = |peer: &Packed| {
            ptr::eq(peer, own)
                || peer.matches(own, signature)
                    && peer.line.map(ptr::from_ref) == line.map(ptr::from_ref)
        };
        let is_one_call = peers().all(is_twin)
            || peers().all(|peer| peer.matches(own, signature)) && is_one_line();
        if is_one_call && signature.is_striped() {
            // SAFETY: every member has packed a call with this signature, and this one is seated.
            return unsafe {
                run_striped(caller, turn, call, number, |it| slots(it).regions(signature))
            };
        }
        // SAFETY: every member has packed a call with this signature, and the output is lent.
        let run = |prepared: &Prepared| unsafe {
            match signature.is_pairwise() {
                true => run_pairwise((&group.planner, member), signature, call.output, slots),
                false => Some(prepared.run((group.members.len(), member), call.output, slots)),
            }
        };
        if let Some(stats) = turn.prepared.as_ref().filter(|_| is_one_call).and_then(run) {
            let is_pairwise = signature.is_pairwise();
            FastPath::note(if is_pairwise {
                FastPath::CountsInSlots
            } else {
                FastPath::InputsInSlots
            });
            turn.side ^= 1;
            if seats.claim_sleepers(side) {
                caller.shared.waiting.wake(&group.members);
            }
            return Ok(stats);
        }
    }
    // SAFETY: the member is seated for `number`, with the call lent.
    Ok(unsafe { meet(caller, turn, call, number, was_full) }?.stats)
}

/// Does stripes of a call until all are done: its own first, and then those that nobody takes.
///
/// # Safety
///
/// As for [`run`], and the seats are full of calls like `call`, which is prepared, with these `regions`.
#[inline(never)]
unsafe fn run_striped(
    caller: &Caller,
    turn: &mut Turn,
    call: &Call<'_>,
    number: u64,
    regions: impl Fn(usize) -> [Region; 2],
) -> Result<CollectiveStats> {
    let (group, waiting) = (&*caller.group, &caller.shared.waiting);
    let (stripes, members) = (group.seats.stripes(number), &group.members[..]);
    let count = stripes.all.len();
    // A member that found the gate closed may have taken its buffers back.
    if group.gate.start(number) {
        waiting.wake_some(members, Topics::ALL, count - 1);
    } else if !group.gate.state().has_started(number) {
        return Err(group.gate.cause());
    }
    FastPath::Stripes.note();
    turn.side ^= 1;
    let (job, own) = (turn.job.get_or_insert_default(), waiting.home(caller.member) % count);
    for stripe in (own..count).chain(0..own) {
        let is_taken = || stripes.is_taken(stripe);
        if is_taken() || stripe != own && caller.expect_of(members, is_taken) {
            continue;
        }
        // SAFETY: the calls agree, and no member leaves a meeting that has started before this stripe, which
        // is this thread's alone, is done.
        let work = || unsafe { job.run_stripe(&group.planner, call, &regions, (stripe, count)) };
        if stripes.run(stripe, work) {
            waiting.wake(members);
        }
    }
    caller.wait_for_work(bytes_of(call), || stripes.are_done());
    Ok(turn.prepared.as_ref().expect("it has a signature").stats.clone())
}

/// Sees a seated call that needs a leader to its end. The seats may be full, or else the wait for that
/// has been interrupted.
///
/// # Safety
///
/// As for [`run`], and the member is seated for `number` on the side of its turn.
unsafe fn meet(
    caller: &Caller,
    turn: &mut Turn,
    call: &Call<'_>,
    number: u64,
    is_full: bool,
) -> Result<Outcome> {
    let (group, seats, side) = (&*caller.group, &caller.group.seats, turn.side);
    if is_full && group.gate.start(number) {
        FastPath::Seats.note();
        seats.vacate(group.members.len());
        // SAFETY: this thread started it, and the gate keeps every member here until it is done.
        unsafe { lead_seated(caller, number, |member| seats.call(member, side)) };
    }

    let gate = group.gate.state();
    if gate.has_started(number) {
        turn.side ^= 1;
        // SAFETY: the next seated meeting needs this member too.
        let success = unsafe { caller.attend(&group.meeting, number, bytes_of(call)) }?;
        return caller.leave(success, call.entered.as_ref());
    }
    if gate.is_closed() {
        return Err(group.gate.cause());
    }
    // A peer made this call without blocking, so it will never sit down for it.
    seats.vacate(1);
    let content = Content::Call(call.clone().into_owned());
    Posting::renew(turn.posting.get_or_insert_default(), caller.member, content, None);
    let posting = turn.posting.as_ref().expect("it was just stored");
    // SAFETY: the posting is finished here, while the call is lent.
    unsafe { post(caller, number, posting, false) };
    caller.finish(posting, || caller.wait(Target::Board(number, Arc::clone(posting)), call.into()))
}

/// Posts this member's call `number` on the board, and leads it if it is the last.
///
/// # Safety
///
/// The call stays lent until the posting has ended, and the member posts each number once.
pub(super) unsafe fn post(caller: &Caller, number: u64, posting: &Arc<Posting>, background: bool) {
    let group = &caller.group;
    match group.board.post(&group.gate, group.members.len(), number, posting) {
        Err(cause) => posting.fail(cause),
        // Members that are seated for this number must move here.
        Ok(Arrival::First) => caller.shared.waiting.wake(&group.members),
        Ok(Arrival::Middle) => {}
        Ok(Arrival::Last(mut row)) => {
            let posted = |member: usize| row[member].as_deref().expect("the row is full");
            let parts = Parts::Calls(number, |member| posted(member).call());
            // SAFETY: this thread took the row off the board.
            unsafe {
                lead_posted(caller, (0..row.len()).map(posted), &parts, &group.members, background)
            };
            row.fill(None);
            group.board.recycle(row);
        }
    }
}
