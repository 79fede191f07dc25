//! Communicators. Each is a group of the checker's world; an inter-communicator is one with two sides.

use std::sync::{Arc, Mutex};

use crate::argument::Arg;
use crate::attribute::Attributes;
use crate::handler::{Handler, SUBJECT};
use crate::handles::{Handle, Table, lock};
use crate::sys::{MPI_CONGRUENT, MPI_Comm, MPI_ERR_COMM, MPI_ERR_TOPOLOGY, MPI_IDENT, MPI_UNEQUAL};
use crate::topology::Topology;
use crate::wire::{Frame, Request};
use crate::{Error, Result, group, link};

static COMMUNICATORS: Mutex<Table<Arc<Communicator>>> = Mutex::new(Table::new());

/// This rank's place in one of the checker's groups.
pub(crate) struct Membership {
    /// The number by which the checker knows the group.
    pub(crate) group: usize,
    /// Each member's rank in the world.
    pub(crate) members: Vec<usize>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        link::queue(&Frame::Ask { request: Request::FreeGroup { group: self.group } });
    }
}

pub(crate) struct Communicator {
    pub(crate) membership: Membership,
    /// The members on this rank's own side, in order.
    local: Vec<usize>,
    /// Its members in the other group, if it is an inter-communicator.
    remote: Option<Vec<usize>>,
    pub(crate) rank: usize,
    pub(crate) topology: Option<Topology>,
    pub(crate) name: Mutex<Option<String>>,
    pub(crate) attributes: Attributes,
    pub(crate) handler: Mutex<Handler>,
}

impl Communicator {
    pub(crate) fn world() -> Self {
        Self::new(Membership { group: 0, members: (0..link::welcome().ranks).collect() })
    }

    pub(crate) fn new(membership: Membership) -> Self {
        let all = (0..membership.members.len()).collect();
        Self::with_sides(membership, all, None)
    }

    /// The inter-communicator between the ranks of the world in `own` and the rest, if there are any.
    pub(crate) fn between(membership: Membership, own: &[usize]) -> Option<Self> {
        let members = &membership.members;
        let (local, remote): (Vec<_>, Vec<_>) =
            (0..members.len()).partition(|&it| own.contains(&members[it]));
        (!remote.is_empty()).then(|| Self::with_sides(membership, local, Some(remote)))
    }

    /// One with the same members, sides and topology, on another `group` of the checker.
    pub(crate) fn on_group(&self, group: usize) -> Self {
        let membership = Membership { group, members: self.membership.members.clone() };
        let twin = Self::with_sides(membership, self.local.clone(), self.remote.clone());
        Self { topology: self.topology.clone(), ..twin }
    }

    /// It inherits the error handler of the call that makes it.
    fn with_sides(membership: Membership, local: Vec<usize>, remote: Option<Vec<usize>>) -> Self {
        let is_own = |&member: &usize| membership.members[member] == link::welcome().rank;
        let rank = local.iter().position(is_own).expect("a rank is on its own side");
        let ((name, attributes), handler) = (Default::default(), Mutex::new(Handler::current().0));
        Self { membership, local, remote, rank, topology: None, name, attributes, handler }
    }

    pub(crate) fn size(&self) -> usize {
        self.local.len()
    }

    pub(crate) fn is_inter(&self) -> bool {
        self.remote.is_some()
    }

    pub(crate) fn check_inter(&self, is_wanted: bool) -> Result<()> {
        let not = if is_wanted { "not " } else { "" };
        if self.is_inter() == is_wanted {
            Ok(())
        } else {
            Err(Error::of_class(MPI_ERR_COMM, format!("it is {not}an inter-communicator")))
        }
    }

    /// The members that its calls address by rank.
    pub(crate) fn peers(&self) -> &[usize] {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    /// Its own group, as ranks of the world.
    pub(crate) fn group(&self) -> Vec<usize> {
        self.in_world(&self.local)
    }

    /// Its peers, as ranks of the world.
    pub(crate) fn peer_group(&self) -> Vec<usize> {
        self.in_world(self.peers())
    }

    fn in_world(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.membership.members[member]).collect()
    }

    pub(crate) fn topology(&self) -> Result<&Topology> {
        self.topology
            .as_ref()
            .ok_or_else(|| Error::of_class(MPI_ERR_TOPOLOGY, "the communicator has no topology"))
    }

    pub(crate) fn given_name(&self) -> Option<String> {
        lock(&self.name).clone()
    }

    pub(crate) fn compare(&self, other: &Self) -> u32 {
        if std::ptr::eq(self, other) {
            return MPI_IDENT;
        } else if self.is_inter() != other.is_inter() {
            return MPI_UNEQUAL;
        }
        let own = group::compare(&self.group(), &other.group());
        own.max(group::compare(&self.peer_group(), &other.peer_group())).max(MPI_CONGRUENT)
    }
}

pub(crate) fn define(handle: MPI_Comm, comm: Communicator) {
    lock(&COMMUNICATORS).define(handle, Arc::new(comm));
}

pub(crate) fn find(handle: MPI_Comm) -> Option<Arc<Communicator>> {
    lock(&COMMUNICATORS).find(handle).cloned()
}

pub(crate) fn world() -> Arc<Communicator> {
    find(MPI_Comm::WORLD).expect("it cannot be freed")
}

impl Arg<MPI_Comm> {
    pub(crate) fn communicator(self) -> Result<Arc<Communicator>> {
        // Most programs never use `MPI_COMM_SELF`, and making it would show in their reports.
        static MAKING_SELF: Mutex<()> = Mutex::new(());
        if self.value() == MPI_Comm::SELF {
            let _only_maker = lock(&MAKING_SELF);
            if find(MPI_Comm::SELF).is_none() {
                let alone = crate::regroup::alone()?;
                define(MPI_Comm::SELF, Communicator { handler: Mutex::default(), ..alone });
            }
        }
        let comm = Arc::clone(lock(&COMMUNICATORS).get(self)?);
        SUBJECT.set(SUBJECT.get().or(Some(self.value())));
        Ok(comm)
    }
}

impl Arg<*mut MPI_Comm> {
    /// Gives `comm` a handle, which is null if there is none.
    pub(crate) fn create(self, comm: Option<Communicator>) -> Result<()> {
        self.set(comm.map_or(MPI_Comm::NULL, |comm| lock(&COMMUNICATORS).add(Arc::new(comm))))
    }

    pub(crate) fn free(self) -> Result<()> {
        let handle = self.get()?;
        handle.communicator()?.attributes.clear(handle.value())?;
        lock(&COMMUNICATORS).free(self).map(drop)
    }
}
