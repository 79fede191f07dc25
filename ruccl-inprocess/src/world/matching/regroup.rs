//! Making new groups from an old one: splitting it, listing some of its members, and shrinking it
//! after a failure.

use std::collections::BTreeSet;
use std::sync::Arc;

use ruccl_core::backend::{Brief, Call, Form, Operation, Shares, Site};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::collectives;
use crate::world::rendezvous::gathering::Gathering;
use crate::world::supervision::wait::Target;

pub(super) fn call_at(method: &'static str, site: Site) -> Call<'static> {
    let mut form = Form::new(method, Operation::Split);
    form.site = site;
    Call::new(form)
}

/// The call for `form`, which moves nothing whatever that says.
fn call_of(mut form: Form<'static>) -> Call<'static> {
    (form.operation, form.shares) = (Operation::Split, Shares::Even);
    Call::new(form)
}

pub(super) fn split(
    caller: &Caller,
    form: Form<'static>,
    color: Option<usize>,
    key: usize,
) -> Result<Option<Caller>> {
    let (call, group, aborts) = (call_of(form), &caller.group, caller.shared.aborts());
    let number = collectives::with_turn(caller, &call, |turn| {
        let number = turn.upcoming_number(&call);
        if let Some(color) = color {
            let mut splits = group.splits.lock();
            splits
                .entry(number)
                .or_default()
                .colors
                .entry(color)
                .or_default()
                .push((key, caller.member));
        }
        // SAFETY: the call has no buffers, and `turn` is this member's.
        let met = unsafe { collectives::run(caller, turn, &call) };
        // A split that fails, fails for all, so nobody wants the colors.
        met.map(|_| number).inspect_err(|_| drop(group.splits.lock().remove(&number)))
    })?;
    let Some(color) = color else { return Ok(None) };

    let mut splits = group.splits.lock();
    let split = splits.entry(number).or_default();
    if let Some(mut joiners) = split.colors.remove(&color) {
        joiners.sort_unstable();
        let ranks = joiners.iter().map(|&(_, member)| group.members[member]).collect();
        let new = caller.shared.new_group(ranks, None, aborts);
        let places = joiners.iter().enumerate().map(|(rank, it)| (it.1, (Arc::clone(&new), rank)));
        split.places.extend(places);
    }
    let (new, member) = split.places.remove(&caller.member).expect("each member has a place");
    if split.colors.is_empty() && split.places.is_empty() {
        splits.remove(&number);
    }
    Ok(Some(caller.in_group(new, member)))
}

/// Joins `members` of the caller's group, which alone make this call.
pub(super) fn list(caller: &Caller, form: Form<'static>, members: &[usize]) -> Result<Caller> {
    let Caller { shared, group, .. } = caller;
    let (label, call) = (form.names.label().map(str::to_owned), Brief::from(&call_of(form)));
    caller.admit(call.clone())?;
    let ranks: Option<Arc<[usize]>> =
        members.iter().map(|&it| group.members.get(it).copied()).collect();
    let listed = ranks.zip(members.iter().position(|&member| member == caller.member));
    let invalid = || {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{members:?} is no list of members for this rank"),
        )
    };
    let ((ranks, index), aborts) = (listed.ok_or_else(invalid)?, shared.aborts());
    group.gate.check()?;

    let key = (Arc::clone(&ranks), label);
    let mut listings = group.listings.lock();
    let listing = Gathering::join_or_begin(listings.get(&key).cloned(), &ranks, index);
    listings.insert(key.clone(), Arc::clone(&listing));
    drop(listings);

    let is_complete = || listing.is_complete(|_| false);
    let ready = || listing.is_decided() || is_complete() || group.gate.state().is_closed();
    caller.wait_for_peers(
        0,
        |_| true,
        ready,
        || [caller.wait(Target::Listing(Arc::clone(&listing)), call)],
    );
    let (joined, is_first) = listing.decide(|joined| match joined.len() == ranks.len() {
        true => Ok(shared.new_group(joined, None, aborts)),
        false => Err(group.gate.cause()),
    });
    if is_first {
        shared.waiting.wake(&ranks);
    }
    let mut listings = group.listings.lock();
    if listings.get(&key).is_some_and(|it| Arc::ptr_eq(it, &listing)) {
        listings.remove(&key);
    }
    Ok(caller.in_group(joined?, index))
}

/// Ends the caller's group and the latest that was shrunk from it, and joins their survivors.
pub(super) fn shrink(caller: &Caller, site: Site) -> Result<Caller> {
    let Caller { shared, group, rank, .. } = caller;
    let (call, lineage) = (Brief::from(&call_at("shrink", site)), &group.lineage);
    // The failure that this rank is recovering from may have struck another group.
    let cause = shared.monitor.told(*rank).map(|(error, _)| error).unwrap_or_else(|| {
        let problem = format!("rank {rank} ended {} with {call}", group.name);
        Error::new(ErrorKind::Aborted, problem).with_ranks([*rank])
    });
    caller.admit(call.clone())?;
    let (aborts, latest) = (shared.aborts(), lineage.latest.lock().upgrade());
    latest.iter().chain([group]).for_each(|group| group.close(&shared.waiting, &cause));

    let index = lineage.ranks.iter().position(|it| it == rank).expect("it is one of the first");
    let mut current = lineage.shrink.lock();
    let shrink = Gathering::join_or_begin(current.upgrade(), &lineage.ranks, index);
    *current = Arc::downgrade(&shrink);
    drop(current);

    let ready = || shrink.is_decided() || shrink.is_complete(|rank| shared.monitor.is_gone(rank));
    let describe = || [caller.wait(Target::Shrink(Arc::clone(&shrink)), call.clone())];
    caller.wait_for_peers(0, |_| true, ready, describe);
    let (survivors, is_first) =
        shrink.decide(|ranks| Ok(shared.new_group(ranks, Some(lineage), aborts)));
    if is_first {
        shared.waiting.wake(&shrink.ranks);
    }
    let survivors = survivors?;
    if is_first {
        let (kept, mut roster) =
            (BTreeSet::from_iter(&*survivors.members), shared.monitor.roster());
        let left_out = lineage.ranks.iter().filter(|rank| !kept.contains(rank));
        left_out.for_each(|&rank| roster.ranks[rank].is_left_out = true);
    }
    shared.monitor.note_recovery(*rank, &group.gate.cause(), survivors.name.id);
    let member = survivors.members.iter().position(|it| it == rank).expect("it joined in time");
    Ok(caller.in_group(survivors, member))
}
