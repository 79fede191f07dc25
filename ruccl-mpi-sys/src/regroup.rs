//! Making communicators from others.

use std::ffi::c_int;
use std::sync::Arc;

use crate::argument::Arg;
use crate::collective::Exchange;
use crate::communicator::{self, Communicator, Membership};
use crate::entry::Entry;
use crate::heading::Heading;
use crate::memory::Span;
use crate::message::{self, Envelope};
use crate::request::{Ending, Request};
use crate::sys::MPI_Comm;
use crate::wire::{self, Call, Ended, Peer, list};
use crate::{Result, group, invalid, link, mistake};

/// A call that makes communicators from `parent`.
pub(crate) struct Regrouping<'a> {
    parent: &'a Communicator,
    heading: Heading,
    terms: Vec<(String, String)>,
}

impl<'a> Regrouping<'a> {
    pub(crate) fn new(call: Entry, parent: &'a Communicator, arguments: String) -> Self {
        Self { parent, heading: Heading::new(call, parent, arguments), terms: Vec::new() }
    }

    /// Adds something that every rank must give alike.
    pub(crate) fn with_term(mut self, name: &str, value: String) -> Self {
        self.terms.push((name.to_owned(), value));
        self
    }

    /// Makes the `request`, and returns the group that this rank has joined.
    fn run(self, request: impl FnOnce(Call) -> wire::Request) -> Result<Option<Membership>> {
        let group = self.heading.request;
        self.heading.start(request(Call { terms: self.terms, ..self.heading.call() }))?;
        let ended: Ended = link::ask(wire::Request::Wait { request: group })?;
        Ok(ended.members.map(|members| Membership { group, members }))
    }

    /// Joins the ranks of one `color`, ordered by `key`, whichever side they are on.
    fn join(self, color: Option<usize>, key: usize) -> Result<Option<Membership>> {
        self.run(|call| wire::Request::Split { call, color, key })
    }

    /// The same, where ranks of an inter-communicator keep their sides.
    pub(crate) fn split(self, color: Option<usize>, key: c_int) -> Result<Option<Communicator>> {
        let parent = self.parent;
        let joined = self.join(color, key.abs_diff(c_int::MIN) as usize)?;
        Ok(joined.and_then(|membership| match parent.is_inter() {
            true => Communicator::between(membership, &parent.group()),
            false => Some(Communicator::new(membership)),
        }))
    }

    /// Joins these `members` of the parent, which alone make this call.
    fn list(self, members: Vec<usize>, tag: usize) -> Result<Membership> {
        let joined = self.run(|call| wire::Request::List { call, members, tag })?;
        Ok(joined.expect("this rank is in its list"))
    }
}

/// `MPI_COMM_SELF`.
pub(crate) fn alone() -> Result<Communicator> {
    let call = Entry { name: "MPI_Comm_create_group", is_immediate: false };
    let world = communicator::world();
    let regrouping = Regrouping::new(call, &world, "MPI_COMM_SELF".to_owned());
    regrouping.list(vec![world.rank], 0).map(Communicator::new)
}

pub(crate) fn duplicate(call: Entry, handle: Arg<MPI_Comm>) -> Result<Option<Communicator>> {
    let old = handle.communicator()?;
    let mut new = Regrouping::new(call, &old, String::new()).split(Some(0), 0)?;
    if let Some(new) = &mut new {
        (new.topology, new.attributes) =
            (old.topology.clone(), old.attributes.copy(handle.value())?);
    }
    Ok(new)
}

/// Like [`duplicate`], without waiting. The checker refuses calls on `new` until the request is complete.
pub(crate) fn start_duplicate(
    call: Entry,
    handle: Arg<MPI_Comm>,
    new: Arg<*mut MPI_Comm>,
) -> Result<Request> {
    let old = handle.communicator()?;
    let heading = Heading::new(call, &old, "");
    let mut twin = old.on_group(heading.request);
    twin.attributes = old.attributes.copy(handle.value())?;
    new.create(Some(twin))?;
    heading.start(wire::Request::Duplicate { call: heading.call() })?;
    Request::prepare(heading, Default::default(), Ending::Store)
}

/// Where each rank of `group`, which has ranks of the world, is in the own group of `comm`.
fn places_in(comm: &Communicator, group: &[usize]) -> Result<Vec<usize>> {
    let own = comm.group();
    let outside = |rank| {
        invalid(format!("the group has rank {rank} of the world, and the communicator does not"))
    };
    group
        .iter()
        .map(|&rank| group::place_of(rank, &own).try_into().map_err(|_| outside(rank)))
        .collect()
}

/// Every rank of `comm` calls this, each with its own group or with one that it is not in.
pub(crate) fn create(
    call: Entry,
    comm: &Communicator,
    group: &[usize],
) -> Result<Option<Communicator>> {
    let places = places_in(comm, group)?;
    let key = places.iter().position(|&place| place == comm.rank);
    let color = key.map(|_| if comm.is_inter() { 0 } else { places[0] });
    let regrouping = Regrouping::new(call, comm, format!("[{}]", list(places.iter())));
    let new = regrouping.split(color, key.unwrap_or(0) as c_int)?;
    match new.as_ref().map(Communicator::group).filter(|joined| joined != group) {
        Some(joined) => Err(mistake(format!(
            "the group has ranks [{}] of the world, but the ranks that gave one like it are [{}]",
            list(group.iter()),
            list(joined.iter())
        ))),
        None => Ok(new),
    }
}

/// Only the ranks of `group` need call this.
pub(crate) fn create_group(
    call: Entry,
    comm: &Communicator,
    group: &[usize],
    tag: usize,
) -> Result<Option<Communicator>> {
    comm.check_inter(false)?;
    let places = places_in(comm, group)?;
    let regrouping = Regrouping::new(call, comm, format!("[{}], tag {tag}", list(places.iter())));
    let join = || regrouping.list(places.clone(), tag).map(Communicator::new);
    places.contains(&comm.rank).then(join).transpose()
}

/// The leaders swap their groups through a `bridge`, which only they read, and tell their own.
pub(crate) fn connect(
    call: Entry,
    (local, leader): (Arc<Communicator>, Arg<c_int>),
    (bridge, remote_leader): (Arg<MPI_Comm>, Arg<c_int>),
    tag: Arg<c_int>,
) -> Result<Option<Communicator>> {
    local.check_inter(false)?;
    let (world, own) = (communicator::world(), local.group());
    // For each rank of the world, its place in the group.
    let mut places = Vec::from_iter((0..world.size()).map(|rank| group::place_of(rank, &own)));
    if leader.index(local.size(), "ranks")? == local.rank {
        let other = Envelope::to(remote_leader, tag, bridge)?;
        if other.peer == Peer::Nobody {
            return Err(invalid("remote_leader is MPI_PROC_NULL"));
        }
        Span::lend(&mut places, |span| message::replace(call, &span, &other, &other))?;
    }
    let telling = Exchange::on(call, Arc::clone(&local));
    Span::lend(&mut places, |span| telling.broadcast(|| Ok(span), leader)?.finish())?;
    let mut remote = Vec::from_iter((0..places.len()).filter(|&rank| places[rank] >= 0));
    remote.sort_by_key(|&rank| places[rank]);
    if let [shared, ..] = group::filter(&own, &remote, true)[..] {
        return Err(invalid(format!("rank {shared} of the world is in both groups")));
    }
    let members = if own < remote { [&own[..], &remote] } else { [&remote[..], &own] }.concat();
    let regrouping = Regrouping::new(call, &world, format!("leader {leader}"));
    Ok(Communicator::between(regrouping.list(members, 0)?, &own))
}

pub(crate) fn merge(
    call: Entry,
    comm: &Communicator,
    is_high: bool,
) -> Result<Option<Communicator>> {
    comm.check_inter(true)?;
    let (own, members) = (comm.group(), comm.membership.members.len());
    let side = 2 * usize::from(is_high) + usize::from(own > comm.peer_group());
    let regrouping = Regrouping::new(call, comm, format!("high {is_high}"));
    let merged = regrouping.join(Some(0), side * members + comm.rank)?.map(Communicator::new);
    match merged.as_ref().map(Communicator::group) {
        Some(all) if !all.starts_with(&own) && !all.ends_with(&own) => {
            Err(mistake("the ranks of one group disagree on high"))
        }
        _ => Ok(merged),
    }
}
