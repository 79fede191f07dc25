//! Sends, receives and probes.

use std::ffi::c_int;
use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use ruccl_core::backend::{Direction, Message, Outcome};

use crate::argument::Arg;
use crate::communicator::Communicator;
use crate::datatype::Items;
use crate::description::{Data, Description, Heading};
use crate::entry::Entry;
use crate::handles::Handle;
use crate::launch::Options;
use crate::memory::{Bytes, Span};
use crate::rank::Rank;
use crate::request::{Ending, Request, Status};
use crate::sys::{
    MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_BSEND_OVERHEAD, MPI_Comm, MPI_Message, MPI_PROC_NULL,
};
use crate::transfer::Transfer;
use crate::{Result, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Standard,
    Buffered,
    Synchronous,
    Ready,
}

/// Whom a message is to or from.
#[derive(Clone)]
pub(crate) struct Envelope {
    pub(crate) comm: Rc<Communicator>,
    pub(crate) peer: Peer,
    /// None for any.
    pub(crate) tag: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Peer {
    Rank(usize),
    Any,
    Nobody,
}

impl Envelope {
    pub(crate) fn to(dest: Arg<c_int>, tag: Arg<c_int>, comm: Arg<MPI_Comm>) -> Result<Self> {
        let comm = comm.communicator()?;
        Ok(Self { peer: comm.peer(dest)?, tag: Some(tag.count()? as u32), comm })
    }

    pub(crate) fn from(source: Arg<c_int>, tag: Arg<c_int>, comm: Arg<MPI_Comm>) -> Result<Self> {
        let comm = comm.communicator()?;
        let peer = source.unless(MPI_ANY_SOURCE).map_or(Ok(Peer::Any), |it| comm.peer(it))?;
        let tag = tag.unless(MPI_ANY_TAG).map(Arg::count).transpose()?;
        Ok(Self { peer, tag: tag.map(|tag| tag as u32), comm })
    }

    fn heading(&self, call: Entry, before: fmt::Arguments<'_>) -> Heading {
        let tag = self.tag.map_or("MPI_ANY_TAG".to_owned(), |tag| format!("tag {tag}"));
        Heading::new(call, &self.comm, format!("{before} {}, {tag}", self.peer))
    }

    fn message(
        &self,
        call: Entry,
        direction: Direction,
        description: &Arc<Description>,
    ) -> Message {
        let peer =
            if let Peer::Rank(rank) = self.peer { Some(self.comm.peers()[rank]) } else { None };
        let mut message = Message::without_buffer(direction, peer, self.tag);
        message.may_be_shorter = direction == Direction::Recv;
        (message.background, message.names) = (call.is_immediate, description.names(None));
        message
    }

    fn post(
        &self,
        call: Entry,
        direction: Direction,
        description: &Arc<Description>,
        bytes: Bytes,
    ) -> Transfer {
        Transfer::post(&*self.comm.backend, self.message(call, direction, description), bytes)
    }
}

impl Communicator {
    fn peer(&self, rank: Arg<c_int>) -> Result<Peer> {
        let index = |rank: Arg<c_int>| rank.index(self.peers().len(), "ranks").map(Peer::Rank);
        rank.unless(MPI_PROC_NULL).map_or(Ok(Peer::Nobody), index)
    }

    pub(crate) fn status_of(&self, outcome: &Outcome) -> Status {
        let source = self.peers().iter().position(|&member| member == outcome.sender);
        let source = source.expect("only peers send") as c_int;
        Status { source, tag: outcome.tag as c_int, bytes: outcome.len, is_cancelled: false }
    }
}

pub(crate) fn send(call: Entry, mode: Mode, span: Span, to: &Envelope) -> Result<Request> {
    let (rank, options, bytes) = (Rank::current()?, Options::get(), span.bytes());
    let is_small = options.buffer_sends.is_some_and(|most| bytes <= most);
    let is_buffered = mode == Mode::Buffered || mode == Mode::Standard && is_small;
    let data = Data::Send { items: span.items().clone(), is_buffered };
    let description =
        Arc::new(Description::new(to.heading(call, format_args!("{span}, to")), data));
    let ended = Request::ended(Arc::clone(&description), Status::EMPTY);
    if to.peer == Peer::Nobody {
        return Ok(ended);
    } else if mode == Mode::Buffered {
        rank.attached.borrow_mut().reserve(bytes, &description)?;
    }
    let (reads, ending) = (&[span], Ending::Report(Status::EMPTY));
    let request = Request::prepare(Arc::clone(&description), [reads, &[]], ending)?;
    let request =
        request.with_transfer(to.post(call, Direction::Send, &description, Bytes::pack(reads)?));
    // A search holds receives back, to choose their senders later.
    if mode == Mode::Ready && request.is_unmatched() && !options.is_searching() {
        return Err(invalid(format!(
            "rank {} has not posted the receive for this ready send",
            to.peer
        )));
    }
    if is_buffered { rank.detach(request).map(|()| ended) } else { Ok(request) }
}

pub(crate) fn receive(call: Entry, span: Span, from: &Envelope) -> Result<Request> {
    let heading = from.heading(call, format_args!("{span}, from"));
    let description = Arc::new(Description::new(heading, Data::Receive(span.items().clone())));
    if from.peer == Peer::Nobody {
        return Ok(Request::ended(description, Status::OF_NOBODY));
    }
    let (room, ending) = (Bytes::for_all([&span])?, Ending::Receive(Rc::clone(&from.comm)));
    let request = Request::prepare(Arc::clone(&description), [&[], &[span]], ending)?;
    Ok(request.with_transfer(from.post(call, Direction::Recv, &description, room)))
}

/// Sends `span` and then overwrites it.
pub(crate) fn replace(call: Entry, span: Span, to: &Envelope, from: &Envelope) -> Result<Status> {
    let send = send(call, Mode::Standard, span.clone(), to)?;
    let receive = receive(call, span, from)?;
    send.finish().and_then(|_| receive.finish())
}

/// A send that a probe has found.
pub(crate) struct Found {
    pub(crate) status: Status,
    heading: Heading,
}

/// Finds the first send that fits. Only a probe that is immediate can find none.
pub(crate) fn probe(call: Entry, from: &Envelope) -> Result<Option<Found>> {
    let heading = from.heading(call, format_args!("from"));
    if from.peer == Peer::Nobody {
        return Ok(Some(Found { status: Status::OF_NOBODY, heading }));
    }
    let description = Arc::new(Description::new(heading.clone(), Data::None));
    let outcome = match call.is_immediate {
        true => from.comm.backend.try_probe(from.message(call, Direction::Probe, &description))?,
        false => {
            Some(from.post(call, Direction::Probe, &description, Bytes::default()).wait()?.outcome)
        }
    };
    Ok(outcome.map(|outcome| Found { status: from.comm.status_of(&outcome), heading }))
}

/// A message that a matched probe has taken, and that the program has yet to receive.
pub(crate) struct Held {
    pub(crate) send: Heading,
    items: Items,
    bytes: Bytes,
    status: Status,
    comm: Rc<Communicator>,
}

impl Found {
    /// Receives its bytes, so that no other receive can.
    pub(crate) fn hold(self, call: Entry, comm: Rc<Communicator>) -> Result<MPI_Message> {
        let Self { status, heading } = self;
        let Ok(source) = usize::try_from(status.source) else { return Ok(MPI_Message::NO_PROC) };
        let from = Envelope { comm, peer: Peer::Rank(source), tag: Some(status.tag as u32) };
        let description = Arc::new(Description::new(heading, Data::Hold(OnceLock::new())));
        let room = Bytes::zeroed(status.bytes)?;
        let bytes = from.post(call, Direction::Recv, &description, room).wait()?.output;
        let Data::Hold(send) = &description.data else { unreachable!("it was made above") };
        let (send, items) = send.get().cloned().expect("a receive that has ended has met its send");
        let held = Held { send, items, bytes, status, comm: from.comm };
        Ok(Rank::current()?.messages.borrow_mut().add(held))
    }
}

pub(crate) fn receive_held(
    call: Entry,
    span: Span,
    message: Arg<*mut MPI_Message>,
) -> Result<Request> {
    let (rank, data) = (Rank::current()?, Data::Receive(span.items().clone()));
    if message.get()?.value() == MPI_Message::NO_PROC {
        message.set(MPI_Message::NULL)?;
        let heading = Heading::new(call, &rank.comm_world(), span.to_string());
        return Ok(Request::ended(Arc::new(Description::new(heading, data)), Status::OF_NOBODY));
    }
    let Held { send, items, bytes, status, comm } = rank.messages.borrow_mut().free(message)?;
    let description = Arc::new(Description::new(Heading::new(call, &comm, span.to_string()), data));
    let ranks = [comm.backend.members()[comm.peers()[status.source as usize]], rank.number];
    span.items().accept(&items, true).map_err(|it| it.of_message(&send, &description, ranks))?;
    let request =
        Request::prepare(description, [&[], std::slice::from_ref(&span)], Ending::Report(status))?;
    span.unpack(&bytes[..items.bytes()]);
    Ok(request)
}

/// What a buffered send needs beyond its data in MPICH, which asks less than Open MPI or the ABI.
const LEAST_OVERHEAD: usize = 96;

/// The buffer from `MPI_Buffer_attach`. Only its size matters, since sends are copied elsewhere.
#[derive(Default)]
pub(crate) struct Attached {
    /// Its address and size.
    pub(crate) buffer: Option<(usize, usize)>,
    /// The sends that may still be in it, and the sum of their sizes.
    sends: Vec<(usize, Arc<Description>)>,
    used: usize,
}

impl Attached {
    fn reserve(&mut self, bytes: usize, send: &Arc<Description>) -> Result<()> {
        let (_, size) = self.buffer.ok_or_else(|| invalid("no buffer is attached"))?;
        let bytes = bytes
            + if Options::get().is_strict { MPI_BSEND_OVERHEAD as usize } else { LEAST_OVERHEAD };
        if self.used + bytes > size || self.sends.len() == self.sends.capacity() {
            self.sends.retain(|(_, send)| !send.is_matched());
            self.sends.reserve(self.sends.len());
            self.used = self.sends.iter().map(|(bytes, _)| bytes).sum();
        }
        if self.used + bytes > size {
            let used = self.used;
            return Err(invalid(format!(
                "{bytes} bytes, with overhead, do not fit in the attached buffer of {size}, where {used} wait to be received"
            )));
        }
        self.sends.push((bytes, Arc::clone(send)));
        self.used += bytes;
        Ok(())
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => rank.fmt(f),
            Self::Any => f.write_str("MPI_ANY_SOURCE"),
            Self::Nobody => f.write_str("MPI_PROC_NULL"),
        }
    }
}
