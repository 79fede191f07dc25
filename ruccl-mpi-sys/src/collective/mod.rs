//! Collectives. Each is a list of parts to send and to receive, which becomes one call of the checker's world.

mod reduction;
mod route;
mod shares;

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

pub(crate) use self::reduction::{Fold, Operands, Reduction};
use self::route::Collective;
pub(crate) use self::route::Route;
pub(crate) use self::shares::{Offsets, Shares};
use crate::Result;
use crate::argument::Arg;
use crate::communicator::Communicator;
use crate::datatype::Items;
use crate::entry::Entry;
use crate::memory::Span;
use crate::request::Request;
use crate::sys::{MPI_Comm, MPI_PROC_NULL, MPI_ROOT};
use crate::wire::list;

/// The root of a call, as one rank sees it.
#[derive(Clone, Copy)]
pub(crate) struct Root {
    given: c_int,
    /// Its rank among this rank's peers. In an inter-communicator, only the other group has it there.
    pub(crate) peer: Option<usize>,
    pub(crate) is_here: bool,
}

/// One rank's part in a collective.
pub(crate) struct Exchange {
    call: Entry,
    pub(crate) comm: Arc<Communicator>,
    /// Each with the rank of its peer.
    pub(crate) sends: Vec<(usize, Span)>,
    pub(crate) receives: Vec<(usize, Span)>,
    /// What reports print, if not the parts.
    pub(crate) arguments: Option<String>,
    pub(crate) terms: Vec<(&'static str, String)>,
    pub(crate) root: Option<Root>,
}

impl Exchange {
    pub(crate) fn new(call: Entry, comm: Arg<MPI_Comm>) -> Result<Self> {
        Ok(Self::on(call, comm.communicator()?))
    }

    pub(crate) fn on(call: Entry, comm: Arc<Communicator>) -> Self {
        let (sends, receives, terms) = Default::default();
        Self { call, comm, sends, receives, arguments: None, terms, root: None }
    }

    pub(crate) fn set_root(&mut self, root: Arg<c_int>) -> Result<Root> {
        let (given, is_inter) = (root.value(), self.comm.is_inter());
        let peer = match given {
            MPI_ROOT | MPI_PROC_NULL if is_inter => None,
            _ => Some(root.index(self.peers(), "ranks")?),
        };
        let is_here = if is_inter { given == MPI_ROOT } else { peer == Some(self.comm.rank) };
        // In an inter-communicator, ranks that differ on the root differ in their peers.
        self.terms.extend((!is_inter).then(|| ("root", given.to_string())));
        Ok(*self.root.insert(Root { given, peer, is_here }))
    }

    pub(crate) fn peers(&self) -> usize {
        self.comm.peers().len()
    }

    fn each(&self, shares: Shares) -> Result<Vec<(usize, Span)>> {
        Ok(shares.spans(self.peers())?.into_iter().enumerate().collect())
    }

    pub(crate) fn broadcast(
        mut self,
        buffer: impl FnOnce() -> Result<Span>,
        root: Arg<c_int>,
    ) -> Result<Request> {
        let root = self.set_root(root)?;
        if root.is_here || root.peer.is_some() {
            let mut span = buffer()?;
            self.arguments = Some(span.to_string());
            if root.is_here {
                self.sends = (0..self.peers()).map(|peer| (peer, span.clone())).collect();
                span = Span::nowhere(span.items().clone());
            }
            self.receives.extend(root.peer.map(|peer| (peer, span)));
        }
        self.start_as(true, Collective::Broadcast)
    }

    pub(crate) fn gather(
        mut self,
        send: Shares,
        receive: Shares,
        root: Arg<c_int>,
    ) -> Result<Request> {
        let root = self.set_root(root)?;
        if root.is_here {
            self.receives = self.each(receive)?;
        }
        self.sends = with_root(root, || send.spans(1))?;
        self.start_as(receive.is_even(), Collective::Gather)
    }

    pub(crate) fn scatter(
        mut self,
        send: Shares,
        receive: Shares,
        root: Arg<c_int>,
    ) -> Result<Request> {
        let root = self.set_root(root)?;
        if root.is_here {
            self.sends = self.each(send)?;
        }
        self.receives = with_root(root, || receive.spans(1))?;
        self.start_as(send.is_even(), Collective::Scatter)
    }

    /// An all-gather if every peer is sent the same, and otherwise an all-to-all.
    pub(crate) fn with_all(mut self, send: Shares, receive: Shares) -> Result<Request> {
        self.receives = self.each(receive)?;
        let is_gather = matches!(send, Shares::Same(..));
        self.sends = self.each(send)?;
        let collective = if is_gather { Collective::AllGather } else { Collective::AllToAll };
        self.start_as(receive.is_even(), collective)
    }

    pub(crate) fn with_neighbours(mut self, send: Shares, receive: Shares) -> Result<Request> {
        let topology = self.comm.topology()?;
        let parts = |ranks: Vec<Option<usize>>, shares: Shares| -> Result<Vec<_>> {
            Ok(shares
                .spans(ranks.len())?
                .into_iter()
                .zip(ranks)
                .map(|it| it.1.zip(Some(it.0)))
                .collect())
        };
        let [sources, destinations] = topology.neighbours(self.comm.rank);
        let mut receives = parts(sources, receive)?;
        topology.order_as_sent(&mut receives);
        self.receives = receives.into_iter().flatten().collect();
        self.sends = parts(destinations, send)?.into_iter().flatten().collect();
        self.start(Route::Pairwise, None)
    }

    fn start_as(self, is_even: bool, collective: Collective) -> Result<Request> {
        self.start(if is_even { Route::Even(collective, None) } else { Route::Pairwise }, None)
    }
}

/// The one part that this rank has with `root`, if that is among its peers.
fn with_root(root: Root, spans: impl FnOnce() -> Result<Vec<Span>>) -> Result<Vec<(usize, Span)>> {
    root.peer
        .map_or(Ok(Vec::new()), |peer| Ok(spans()?.into_iter().map(|span| (peer, span)).collect()))
}

/// Its arguments, as reports print them.
impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |verb: &str, parts: &[(usize, Span)]| {
            let first = parts.first()?.1.items();
            let all = || parts.iter().map(|part| part.1.items());
            Some(if all().any(|items| !Arc::ptr_eq(items.datatype(), first.datatype())) {
                format!("{verb} [{}]", list(all()))
            } else if all().any(|items| items.count() != first.count()) {
                format!("{verb} [{}] x {}", list(all().map(Items::count)), first.datatype())
            } else {
                format!("{verb} {first}")
            })
        };
        let arguments = match &self.arguments {
            Some(arguments) => [Some(arguments.clone()).filter(|it| !it.is_empty()), None],
            None => [describe("send", &self.sends), describe("receive", &self.receives)],
        };
        let root = self.root.map(|root| match root.given {
            MPI_ROOT => "MPI_ROOT".to_owned(),
            MPI_PROC_NULL => "root MPI_PROC_NULL".to_owned(),
            rank => format!("root {rank}"),
        });
        f.write_str(&Vec::from_iter(arguments.into_iter().chain([root]).flatten()).join(", "))
    }
}
