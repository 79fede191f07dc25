//! Collectives. Each is a list of parts to send and to receive, which becomes one call of the world.

use std::ffi::c_int;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use ruccl_inprocess::backend::Operation;
use ruccl_inprocess::{Collective, ElementType, ReduceOp};

use crate::Result;
use crate::argument::Arg;
use crate::communicator::Communicator;
use crate::datatype::Items;
use crate::description::{Data, Description, Heading, list};
use crate::entry::Entry;
use crate::memory::{Buffer, Bytes, Span};
use crate::reduction::Fold;
use crate::request::{Ending, Request, Status};
use crate::sys::{MPI_Comm, MPI_Datatype, MPI_PROC_NULL, MPI_ROOT};
use crate::transfer::Transfer;

/// How a call divides a buffer among its peers. It is read only on ranks where it is significant.
#[derive(Clone, Copy)]
pub(crate) enum Shares {
    /// The same items for every peer.
    Same(Buffer, Arg<c_int>, Arg<MPI_Datatype>),
    /// This many for each, end to end.
    Even(Buffer, Arg<c_int>, Arg<MPI_Datatype>),
    /// Counts, and displacements in items.
    Uneven(Buffer, Arg<*const c_int>, Arg<*const c_int>, Arg<MPI_Datatype>),
    /// Counts, displacements in bytes, and datatypes.
    Typed(Buffer, Arg<*const c_int>, Offsets, Arg<*const MPI_Datatype>),
}

#[derive(Clone, Copy)]
pub(crate) enum Offsets {
    Narrow(Arg<*const c_int>),
    Wide(Arg<*const isize>),
}

impl Offsets {
    pub(crate) fn list(self, len: usize) -> Result<Vec<i128>> {
        Ok(match self {
            Self::Narrow(list) => list.list(len)?.iter().map(|it| it.value().into()).collect(),
            Self::Wide(list) => list.list(len)?.iter().map(|it| it.value() as i128).collect(),
        })
    }
}

impl Shares {
    fn is_in_place(self) -> bool {
        let (Self::Same(buffer, ..)
        | Self::Even(buffer, ..)
        | Self::Uneven(buffer, ..)
        | Self::Typed(buffer, ..)) = self;
        buffer.is_in_place()
    }

    fn is_even(self) -> bool {
        matches!(self, Self::Same(..) | Self::Even(..))
    }

    fn spans(self, peers: usize) -> Result<Vec<Span>> {
        match self {
            Self::Same(buffer, count, datatype) => {
                Ok(vec![Span::of(buffer, count, datatype)?; peers])
            }
            Self::Even(buffer, count, datatype) => {
                let items = Items::of(count, datatype)?;
                let stride = items.count() as i128 * items.datatype().extent as i128;
                (0..peers).map(|peer| buffer.span(peer as i128 * stride, items.clone())).collect()
            }
            Self::Uneven(buffer, counts, offsets, datatype) => {
                let datatype = datatype.committed()?;
                let shares =
                    counts.list(peers)?.into_iter().zip(Offsets::Narrow(offsets).list(peers)?);
                let span = |(count, offset): (Arg<c_int>, i128)| {
                    let items = Items::new(count.count()?, Arc::clone(&datatype))?;
                    buffer.span(offset * datatype.extent as i128, items)
                };
                shares.map(span).collect()
            }
            Self::Typed(buffer, counts, offsets, datatypes) => {
                let items = counts.list(peers)?.into_iter().zip(datatypes.list(peers)?);
                let items = items.map(|(count, datatype)| Items::unless_empty(count, datatype));
                items
                    .zip(offsets.list(peers)?)
                    .map(|(items, offset)| buffer.span(offset, items?))
                    .collect()
            }
        }
    }
}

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
    pub(crate) comm: Rc<Communicator>,
    /// Each with the rank of its peer.
    pub(crate) sends: Vec<(usize, Span)>,
    pub(crate) receives: Vec<(usize, Span)>,
    pub(crate) is_in_place: bool,
    /// What reports print, if not the parts.
    pub(crate) arguments: Option<String>,
    pub(crate) terms: Vec<(&'static str, String)>,
    pub(crate) root: Option<Root>,
}

/// The world's call for an exchange.
pub(crate) enum Route {
    Barrier,
    /// One whose parts all have one size, and are those of this collective.
    Even(Collective),
    /// The same, where the world also folds.
    Folding(Collective, ElementType, ReduceOp),
    /// An uneven all-to-all, which can carry any parts.
    Pairwise,
}

impl Exchange {
    pub(crate) fn new(call: Entry, comm: Arg<MPI_Comm>) -> Result<Self> {
        Ok(Self::on(call, comm.communicator()?))
    }

    pub(crate) fn on(call: Entry, comm: Rc<Communicator>) -> Self {
        let (sends, receives, terms) = Default::default();
        Self { call, comm, sends, receives, is_in_place: false, arguments: None, terms, root: None }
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

    /// Notes whether `shares` are `MPI_IN_PLACE`, where that `is_allowed`.
    fn takes_in_place(&mut self, shares: Shares, is_allowed: bool) -> bool {
        self.is_in_place = is_allowed && shares.is_in_place() && !self.comm.is_inter();
        self.is_in_place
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
        self.start_as(true, Collective::Broadcast { root: root.peer.unwrap_or(0) })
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
        self.sends = match self.takes_in_place(send, root.is_here) {
            true => vec![self.receives[self.comm.rank].clone()],
            false => with_root(root, || send.spans(1))?,
        };
        self.start_as(receive.is_even(), Collective::Gather { root: root.peer.unwrap_or(0) })
    }

    pub(crate) fn scatter(
        mut self,
        send: Shares,
        receive: Shares,
        root: Arg<c_int>,
    ) -> Result<Request> {
        let (root, rank) = (self.set_root(root)?, self.comm.rank);
        if root.is_here {
            self.sends = self.each(send)?;
        }
        self.receives = match self.takes_in_place(receive, root.is_here) {
            true => vec![(rank, Span::nowhere(self.sends[rank].1.items().clone()))],
            false => with_root(root, || receive.spans(1))?,
        };
        self.start_as(send.is_even(), Collective::Scatter { root: root.peer.unwrap_or(0) })
    }

    /// An all-gather if every peer is sent the same, and otherwise an all-to-all.
    pub(crate) fn with_all(mut self, send: Shares, receive: Shares) -> Result<Request> {
        self.receives = self.each(receive)?;
        let is_gather = matches!(send, Shares::Same(..));
        let own =
            |peer| (peer, self.receives[if is_gather { self.comm.rank } else { peer }].1.clone());
        self.sends = match send.is_in_place() && !self.comm.is_inter() {
            true => (0..self.peers()).map(own).collect(),
            false => self.each(send)?,
        };
        self.takes_in_place(send, true);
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
        self.start(if is_even { Route::Even(collective) } else { Route::Pairwise }, None)
    }

    /// Starts it. With a `fold`, what it receives is reduced, and only the result is stored.
    pub(crate) fn start(mut self, route: Route, fold: Option<(Fold, Span)>) -> Result<Request> {
        let heading = Heading::new(self.call, &self.comm, self.to_string());
        let (backend, peers) = (&*self.comm.backend, self.comm.peers());
        for parts in [&mut self.sends, &mut self.receives] {
            parts.iter_mut().for_each(|part| part.0 = peers[part.0]);
            parts.sort_by_key(|part| part.0);
        }
        let items =
            |parts: &[(usize, Span)]| parts.iter().map(|it| (it.0, it.1.items().clone())).collect();
        let (member, members) = (backend.rank(), backend.members().len());
        let data =
            Data::Parts { member, sends: items(&self.sends), receives: items(&self.receives) };
        let description = Description::new(heading, data)
            .with_root(self.root.is_some_and(|it| it.peer.is_none() || it.is_here));
        let description =
            Arc::new(self.terms.iter().fold(description, |it, term| it.with_term(term.0, &term.1)));

        // A rank whose own shares differ in size is about to be told so, whatever its peers' route.
        let mut sizes = self.sends.iter().chain(&self.receives).map(|part| part.1.bytes());
        let is_regular =
            !self.comm.is_inter() && sizes.next().is_none_or(|first| sizes.all(|it| it == first));
        let mut form = description.form(Operation::Barrier);
        let mut element = ElementType::U8;
        let mut shares = [self.sends.len(), self.receives.len()];
        match route {
            Route::Barrier => {}
            Route::Even(collective) | Route::Folding(collective, ..) if is_regular => {
                form.operation = collective.into();
                shares = [
                    collective.input_shares(member, members),
                    collective.output_shares(member, members),
                ];
                if let Route::Folding(_, folded, op) = route {
                    (element, form.op) = (folded, Some(op));
                }
            }
            _ => {
                form.operation = Collective::AllToAll.into();
                let [send, recv] = [&self.sends, &self.receives].map(|parts| {
                    let mut bytes = vec![0; members];
                    parts.iter().for_each(|(peer, span)| bytes[*peer] += span.bytes());
                    bytes.into()
                });
                form.shares = ruccl_inprocess::backend::Shares::Pairwise { send, recv };
            }
        }

        let spans = |parts: Vec<(usize, Span)>, len| {
            Vec::from_iter(parts.into_iter().take(len).map(|it| it.1))
        };
        let (reads, arrivals) = (spans(self.sends, shares[0]), spans(self.receives, shares[1]));
        let bytes = [Bytes::pack(&reads)?, Bytes::for_all(&arrivals)?];
        let (ending, writes) = match fold {
            Some((fold, result)) => (Ending::Fold(fold), vec![result]),
            None => (Ending::Report(Status::EMPTY), arrivals),
        };
        let request = Request::prepare(description, [&reads, &writes], self.is_in_place, ending)?;
        Ok(request.with_transfer(Transfer::start(backend, form, element, bytes)))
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
