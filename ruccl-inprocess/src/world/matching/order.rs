//! Where calls pass the checks on their order: that of [threads](crate::world::rendezvous::thread_order), and that of
//! [starts on different groups](super::start_order).
//!
//! Neither can fail before the world has a second thread, or a non-blocking collective under strict
//! checks. Until then a call pays for one flag. A call that began before the flag was raised may learn
//! something from one that began after it, so the end of a call reads the flag again.

use ruccl_core::Error;
use ruccl_core::backend::Call;

use super::caller::Caller;
use super::shared::Checks;
use crate::world::rendezvous::thread_order::{Clock, Use, Uses};
use crate::world::supervision::thread::{Origin, RankThread};

/// Whether the calls of this world must be checked.
#[inline]
pub(super) fn is_checked(caller: &Caller) -> bool {
    caller.shared.checks_order()
}

/// Notes collective `number`, and returns the refusal that it must take to its meeting, if any.
#[cold]
pub(super) fn begin(caller: &Caller, number: u64, call: &Call<'_>) -> Option<Error> {
    let (Caller { shared, group, member, rank, .. }, thread) = (caller, caller.thread());
    let is_on_helper = thread.origin != Origin::First
        && call.form.names.label().is_none()
        && call.form.carries_data();
    let (id, size) = (group.name.id, group.members.len());
    let part = Use { group: id, size, member: *member, number, is_on_helper };
    let mut clock = thread.clock.lock();
    clock.include(&shared.rank_clocks[*rank].lock());
    let unordered = group.uses.lock().begin(&part, &mut clock);
    drop(clock);

    let reversed = (shared.checks == Checks::Strict).then(|| {
        let previous = thread.last_start.lock().replace((id, number));
        shared.start_order.lock().begin((*rank, previous), (&group.name, number), call.into())
    });
    unordered.or(reversed.flatten())
}

/// Notes that collective `number` has ended. If it `was_blocking`, it is the thread's latest.
#[inline]
pub(super) fn end(caller: &Caller, number: u64, was_blocking: bool) {
    #[cold]
    fn note(caller: &Caller, number: u64, was_blocking: bool) {
        let Caller { shared, group, .. } = caller;
        with_clock(caller, |uses, clock| uses.end(number, group.members.len(), clock));
        if shared.checks == Checks::Strict {
            let id = (group.name.id, number);
            shared.start_order.lock().end(id);
            if was_blocking {
                *caller.thread().last_start.lock() = Some(id);
            }
        }
    }
    if is_checked(caller) {
        note(caller, number, was_blocking);
    }
}

/// Notes that the caller is about to post messages.
#[inline]
pub(super) fn post(caller: &Caller) {
    if is_checked(caller) {
        with_clock(caller, |uses, clock| uses.post(caller.member, clock));
    }
}

/// Notes that a message of the caller has met one of the member `peer`.
#[inline]
pub(super) fn meet(caller: &Caller, peer: usize) {
    if is_checked(caller) {
        with_clock(caller, |uses, clock| uses.meet(peer, clock));
    }
}

/// Gives `work` the uses of the caller's group, and the clock of its thread.
#[cold]
#[inline(never)]
fn with_clock(caller: &Caller, work: impl FnOnce(&mut Uses, &mut Clock)) {
    let thread = caller.thread();
    let mut clock = thread.clock.lock();
    work(&mut caller.group.uses.lock(), &mut clock);
}

/// Notes that the caller starts `thread`.
pub(super) fn begin_thread(caller: &Caller, thread: &RankThread) {
    if caller.shared.checks != Checks::Relaxed {
        caller.shared.check_order_from_now();
        let known = caller.thread().clock.lock().clone();
        *thread.clock.lock() = known;
    }
}

/// Notes that the caller has joined `thread`.
pub(super) fn join(caller: &Caller, thread: &RankThread) {
    let (joiner, known) = (caller.thread(), thread.clock.lock().clone());
    // A joiner that ruccl cannot identify may go on with any handle of the rank.
    let clock =
        if joiner.has_ended() { &caller.shared.rank_clocks[caller.rank] } else { &joiner.clock };
    clock.lock().include(&known);
}
