//! Communicators. Each is a group of the world; an inter-communicator is one with two sides.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ruccl_core::backend::Backend;

use crate::argument::Arg;
use crate::attribute::Attributes;
use crate::handles::Handle;
use crate::rank::Rank;
use crate::sys::{MPI_CONGRUENT, MPI_Comm, MPI_IDENT, MPI_UNEQUAL};
use crate::topology::Topology;
use crate::{Result, group, invalid};

pub(crate) struct Communicator {
    pub(crate) backend: Arc<dyn Backend>,
    /// The back end's members in this rank's own group, in order.
    local: Vec<usize>,
    /// Its members in the other group, if it is an inter-communicator.
    remote: Option<Vec<usize>>,
    pub(crate) rank: usize,
    pub(crate) topology: Option<Topology>,
    pub(crate) name: RefCell<Option<String>>,
    pub(crate) attributes: Attributes,
}

impl Communicator {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        let (local, rank) = ((0..backend.members().len()).collect(), backend.rank());
        let (name, attributes) = Default::default();
        Self { backend, local, remote: None, rank, topology: None, name, attributes }
    }

    /// The inter-communicator between the ranks of the world in `own` and the rest, if there are any.
    pub(crate) fn between(backend: Arc<dyn Backend>, own: &[usize]) -> Option<Self> {
        let members = backend.members();
        let (local, remote): (Vec<_>, Vec<_>) =
            (0..members.len()).partition(|&it| own.contains(&members[it]));
        let rank = local.iter().position(|&member| member == backend.rank())?;
        (!remote.is_empty()).then(|| Self {
            local,
            remote: Some(remote),
            rank,
            ..Self::new(backend)
        })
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
            Err(invalid(format!("it is {not}an inter-communicator")))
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
        members.iter().map(|&member| self.backend.members()[member]).collect()
    }

    pub(crate) fn topology(&self) -> Result<&Topology> {
        self.topology.as_ref().ok_or_else(|| invalid("the communicator has no topology"))
    }

    pub(crate) fn given_name(&self) -> Option<String> {
        self.name.borrow().clone()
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

impl Arg<MPI_Comm> {
    pub(crate) fn communicator(self) -> Result<Rc<Communicator>> {
        let rank = Rank::current()?;
        if self.value() == MPI_Comm::SELF {
            rank.make_comm_self()?;
        }
        rank.communicators.borrow_mut().get(self).cloned()
    }
}

impl Arg<*mut MPI_Comm> {
    /// Gives `comm` a handle, which is null if there is none.
    pub(crate) fn create(self, comm: Option<Communicator>) -> Result<()> {
        let rank = Rank::current()?;
        self.set(
            comm.map_or(MPI_Comm::NULL, |comm| rank.communicators.borrow_mut().add(Rc::new(comm))),
        )
    }

    pub(crate) fn free(self) -> Result<()> {
        let handle = self.get()?;
        handle.communicator()?.attributes.clear(handle.value())?;
        Rank::current()?.communicators.borrow_mut().free(self).map(drop)
    }
}
