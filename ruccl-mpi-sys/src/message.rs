//! Sends, receives and probes.

use std::ffi::c_int;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::argument::Arg;
use crate::communicator::Communicator;
use crate::entry::Entry;
use crate::handles::{Handle, Table, lock};
use crate::heading::Heading;
use crate::memory::Span;
use crate::request::{Ending, Request, Status};
use crate::sys::{MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_Comm, MPI_Message, MPI_PROC_NULL};
use crate::wire::{self, Ended, Mode, Peer};
use crate::{Result, communicator, link};

/// The messages that matched probes have claimed, each with the request of its probe.
static CLAIMED: Mutex<Table<(Envelope, usize)>> = Mutex::new(Table::new());

/// Whom a message is to or from. It prints as in `1, tag 0`.
#[derive(Clone)]
pub(crate) struct Envelope {
    comm: Arc<Communicator>,
    pub(crate) peer: Peer,
    /// None for any.
    tag: Option<usize>,
}

impl Envelope {
    pub(crate) fn to(dest: Arg<c_int>, tag: Arg<c_int>, comm: Arg<MPI_Comm>) -> Result<Self> {
        let comm = comm.communicator()?;
        Ok(Self { peer: comm.peer(dest)?, tag: Some(tag.count()?), comm })
    }

    pub(crate) fn from(source: Arg<c_int>, tag: Arg<c_int>, comm: Arg<MPI_Comm>) -> Result<Self> {
        let comm = comm.communicator()?;
        let peer = source.unless(MPI_ANY_SOURCE).map_or(Ok(Peer::Any), |it| comm.peer(it))?;
        Ok(Self { peer, tag: tag.unless(MPI_ANY_TAG).map(Arg::count).transpose()?, comm })
    }

    /// The same, with the peer as a member of the checker's group.
    fn for_checker(&self) -> wire::Envelope {
        let peer = match self.peer {
            Peer::Rank { rank } => Peer::Rank { rank: self.comm.peers()[rank] },
            other => other,
        };
        wire::Envelope { peer, tag: self.tag }
    }

    /// The buffer of a call with this envelope, which is not used if there is no peer.
    fn used(&self, span: &Span) -> Vec<Span> {
        Vec::from_iter((self.peer != Peer::Nobody).then(|| span.clone()))
    }
}

impl Communicator {
    fn peer(&self, rank: Arg<c_int>) -> Result<Peer> {
        let Some(rank) = rank.unless(MPI_PROC_NULL) else { return Ok(Peer::Nobody) };
        Ok(Peer::Rank { rank: rank.index(self.peers().len(), "ranks")? })
    }

    /// The status of a receive or a probe.
    pub(crate) fn status_of(&self, ended: &Ended) -> Status {
        let Some((sender, tag)) = ended.envelope else { return Status::OF_NOBODY };
        let source = self.peers().iter().position(|&member| member == sender);
        let source = source.expect("only peers send") as c_int;
        Status { source, tag: tag as c_int, bytes: ended.len, is_cancelled: false }
    }
}

pub(crate) fn send(call: Entry, mode: Mode, to: &Envelope, span: &Span) -> Result<Request> {
    let heading = Heading::new(call, &to.comm, format_args!("{span}, to {to}"));
    let call = wire::Call { sends: vec![(0, span.items().for_checker())], ..heading.call() };
    let request = Request::prepare(heading, [to.used(span), Vec::new()], Ending::Send)?;
    let (envelope, data) = (to.for_checker(), request.pack());
    request.heading.start(wire::Request::Send { call, envelope, mode, data }).map(|()| request)
}

pub(crate) fn receive(call: Entry, span: &Span, from: &Envelope) -> Result<Request> {
    start_receive(
        Heading::new(call, &from.comm, format_args!("{span}, from {from}")),
        span,
        from,
        None,
    )
}

/// Receives the message that a matched probe has claimed.
pub(crate) fn receive_claimed(
    call: Entry,
    span: &Span,
    message: Arg<*mut MPI_Message>,
) -> Result<Request> {
    let (from, claimed) = if message.get()?.value() == MPI_Message::NO_PROC {
        message.set(MPI_Message::NULL)?;
        (Envelope { comm: communicator::world(), peer: Peer::Nobody, tag: None }, None)
    } else {
        let (from, probe) = lock(&CLAIMED).free(message)?;
        (from, Some(probe))
    };
    start_receive(Heading::new(call, &from.comm, span), span, &from, claimed)
}

fn start_receive(
    heading: Heading,
    span: &Span,
    from: &Envelope,
    claimed: Option<usize>,
) -> Result<Request> {
    let call = wire::Call { receives: vec![(0, span.items().for_checker())], ..heading.call() };
    let ending = Ending::Receive(Arc::clone(&from.comm));
    let mut request = Request::prepare(heading, [Vec::new(), from.used(span)], ending)?;
    request.is_void = from.peer == Peer::Nobody;
    let envelope = from.for_checker();
    request.heading.start(wire::Request::Receive { call, envelope, claimed }).map(|()| request)
}

/// Sends `span` and then overwrites it.
pub(crate) fn replace(call: Entry, span: &Span, to: &Envelope, from: &Envelope) -> Result<Status> {
    let send = send(call, Mode::Standard, to, span)?;
    let receive = receive(call, span, from)?;
    send.finish().and_then(|_| receive.finish())
}

/// The status of a send that a probe has found. If the probe claims the send, only this message can receive it.
type Found = (Status, MPI_Message);

/// Waits for the first send that fits.
pub(crate) fn probe(call: Entry, from: &Envelope, claims: bool) -> Result<Found> {
    let heading = Heading::new(call, &from.comm, format_args!("from {from}"));
    let (call, envelope, request) = (heading.call(), from.for_checker(), heading.request);
    heading.start(wire::Request::Probe { call, envelope, claims })?;
    Ok(found(from, &link::ask(wire::Request::Wait { request })?, claims.then_some(request)))
}

/// Like [`probe`], without waiting.
pub(crate) fn try_probe(call: Entry, from: &Envelope, claims: bool) -> Result<Option<Found>> {
    let call = Heading::new(call, &from.comm, format_args!("from {from}")).call();
    let (claim, envelope) = (claims.then_some(call.request), from.for_checker());
    let ended: Option<Ended> = link::ask(wire::Request::TryProbe { call, envelope, claims })?;
    Ok(ended.map(|ended| found(from, &ended, claim)))
}

/// `claim` is the request of the probe, if that claims its send.
fn found(from: &Envelope, ended: &Ended, claim: Option<usize>) -> Found {
    let status = from.comm.status_of(ended);
    let Some((claim, (_, tag))) = claim.zip(ended.envelope) else {
        return (status, MPI_Message::NO_PROC);
    };
    let (comm, peer) = (Arc::clone(&from.comm), Peer::Rank { rank: status.source as usize });
    (status, lock(&CLAIMED).add((Envelope { comm, peer, tag: Some(tag) }, claim)))
}

impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer {
            Peer::Rank { rank } => rank.fmt(f),
            Peer::Any => f.write_str("MPI_ANY_SOURCE"),
            Peer::Nobody => f.write_str("MPI_PROC_NULL"),
        }?;
        match self.tag {
            Some(tag) => write!(f, ", tag {tag}"),
            None => f.write_str(", MPI_ANY_TAG"),
        }
    }
}
