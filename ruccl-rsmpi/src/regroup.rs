//! Making communicators from others.

use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;

use ruccl_core::backend::{Backend, Operation};

use crate::argument::Arg;
use crate::collective::Exchange;
use crate::communicator::Communicator;
use crate::description::{Data, Description, Heading, list};
use crate::entry::Entry;
use crate::memory::Span;
use crate::message::{self, Envelope, Peer};
use crate::rank::Rank;
use crate::sys::MPI_Comm;
use crate::{Result, group, invalid};

/// A call that makes communicators from `parent`.
pub(crate) struct Regrouping<'a> {
    parent: &'a Communicator,
    description: Description,
}

impl<'a> Regrouping<'a> {
    pub(crate) fn new(call: Entry, parent: &'a Communicator, arguments: String) -> Self {
        Self {
            parent,
            description: Description::new(Heading::new(call, parent, arguments), Data::None),
        }
    }

    /// Adds something that every rank must give alike.
    pub(crate) fn with_term(self, aspect: &'static str, value: String) -> Self {
        Self { description: self.description.with_term(aspect, value), ..self }
    }

    /// Joins the ranks of one `color`, ordered by `key`, whichever side they are on.
    fn join(self, color: Option<usize>, key: usize) -> Result<Option<Arc<dyn Backend>>> {
        self.parent.backend.split(Arc::new(self.description).form(Operation::Split), color, key)
    }

    /// The same, where ranks of an inter-communicator keep their sides.
    pub(crate) fn split(self, color: Option<usize>, key: c_int) -> Result<Option<Communicator>> {
        let parent = self.parent;
        let joined = self.join(color, key.abs_diff(c_int::MIN) as usize)?;
        Ok(joined.and_then(|backend| match parent.is_inter() {
            true => Communicator::between(backend, &parent.group()),
            false => Some(Communicator::new(backend)),
        }))
    }

    /// Joins `members` of `backend`, which alone make this call.
    fn list(
        self,
        backend: &dyn Backend,
        members: &[usize],
        tag: usize,
    ) -> Result<Arc<dyn Backend>> {
        let description = Arc::new(self.description);
        let mut form = description.form(Operation::Split);
        form.names = description.names(Some(&format!("{} with tag {tag}", form.method)));
        backend.group(form, members)
    }
}

/// `MPI_COMM_SELF`, which is made when it is first used.
pub(crate) fn alone(rank: &Rank) -> Result<Communicator> {
    let call = Entry { name: "MPI_Comm_create_group", is_immediate: false };
    let world = rank.comm_world();
    let regrouping = Regrouping::new(call, &world, "MPI_COMM_SELF".to_owned());
    regrouping.list(&*rank.world, &[rank.number], 0).map(Communicator::new)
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
        Some(joined) => Err(invalid(format!(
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
    let join = || regrouping.list(&*comm.backend, &places, tag).map(Communicator::new);
    places.contains(&comm.rank).then(join).transpose()
}

/// The leaders swap their groups through a `bridge`, which only they read, and tell their own.
pub(crate) fn connect(
    call: Entry,
    (local, leader): (Rc<Communicator>, Arg<c_int>),
    (bridge, remote_leader): (Arg<MPI_Comm>, Arg<c_int>),
    tag: Arg<c_int>,
) -> Result<Option<Communicator>> {
    local.check_inter(false)?;
    let (rank, own) = (Rank::current()?, local.group());
    // For each rank of the world, its place in the group.
    let mut places =
        Vec::from_iter((0..rank.world.members().len()).map(|rank| group::place_of(rank, &own)));
    if leader.index(local.size(), "ranks")? == local.rank {
        let other = Envelope::to(remote_leader, tag, bridge)?;
        if other.peer == Peer::Nobody {
            return Err(invalid("remote_leader is MPI_PROC_NULL"));
        }
        Span::lend(&mut places, |span| message::replace(call, span, &other, &other))?;
    }
    let telling = Exchange::on(call, Rc::clone(&local));
    Span::lend(&mut places, |span| telling.broadcast(|| Ok(span), leader)?.finish())?;
    let mut remote = Vec::from_iter((0..places.len()).filter(|&rank| places[rank] >= 0));
    remote.sort_by_key(|&rank| places[rank]);
    if let [shared, ..] = group::filter(&own, &remote, true)[..] {
        return Err(invalid(format!("rank {shared} of the world is in both groups")));
    }
    let members = if own < remote { [&own[..], &remote] } else { [&remote[..], &own] }.concat();
    let regrouping = Regrouping::new(call, &local, format!("leader {leader}"));
    Ok(Communicator::between(regrouping.list(&*rank.world, &members, 0)?, &own))
}

pub(crate) fn merge(
    call: Entry,
    comm: &Communicator,
    is_high: bool,
) -> Result<Option<Communicator>> {
    comm.check_inter(true)?;
    let (own, members) = (comm.group(), comm.backend.members().len());
    let side = 2 * usize::from(is_high) + usize::from(own > comm.peer_group());
    let regrouping = Regrouping::new(call, comm, format!("high {is_high}"));
    let merged = regrouping.join(Some(0), side * members + comm.rank)?.map(Communicator::new);
    match merged.as_ref().map(Communicator::group) {
        Some(all) if !all.starts_with(&own) && !all.ends_with(&own) => {
            Err(invalid("the ranks of one group disagree on high"))
        }
        _ => Ok(merged),
    }
}
