//! Packets between processes, and what each process knows of the others' failures.
//!
//! All groups share one MPI communicator. A packet starts with an [`Envelope`] that names its group
//! and topic, so there is no limit on groups or tags, and making a group needs no blocking call. A
//! long packet is two MPI messages, a header and a body, and the body stays with its sender until a
//! call supplies memory of exactly its length.
//!
//! MPI cannot take a send back, so a rank that fails cannot return while its peers hold off
//! receiving. Instead it tells them that the group has *ended*, and every process receives and
//! discards whatever is addressed to an ended group.

use std::collections::{HashMap, VecDeque};

use ruccl_core::backend::{Encode, Summary};
use ruccl_core::{Error, Result};

use crate::packet::{CONTROL, Departure, Envelope, GroupId, Header, Packet, Signature, Topic};
use crate::raw::{self, Probed, RawComm, Request};
use crate::sequence::Sequence;
use crate::span::Span;

/// Data up to this many bytes is copied in after its header, and MPI sends it without waiting.
const SHORT: usize = 2048;

/// Where one process sends and receives. Ranks here are those of the world.
pub(crate) struct Endpoint {
    /// None once it has been closed.
    comm: Option<RawComm>,
    rank: usize,
    /// One for each rank.
    sequences: Vec<Sequence<Probed>>,
    inbox: HashMap<Envelope, VecDeque<Packet>>,
    /// For each sender, a packet whose body is its next message.
    awaiting_body: HashMap<usize, Packet>,
    /// Those that have arrived since the last clean-up, with the id of the offer.
    withdrawals: Vec<(usize, Envelope, u64)>,
    /// Requests that nobody waits for, with the memory that they use.
    detached: Vec<(Request, Vec<u8>)>,
    ended: HashMap<GroupId, Error>,
    /// The latest generation that has been aborted, and why.
    aborted: Option<(u64, Error)>,
    /// For each rank, how it left, if it has.
    departures: Vec<Option<Departure>>,
    has_announced_departure: bool,
    ids_given: u64,
    packets_received: u64,
    /// The latest generation of any group of this process.
    pub(crate) generation: u64,
    /// Whether data is on the move, so that polling again soon is worthwhile.
    pub(crate) is_busy: bool,
}

impl Endpoint {
    pub(crate) fn new(comm: RawComm, rank: usize, ranks: usize) -> Self {
        Self {
            comm: Some(comm),
            rank,
            sequences: (0..ranks).map(|_| Sequence::new()).collect(),
            inbox: HashMap::new(),
            awaiting_body: HashMap::new(),
            withdrawals: Vec::new(),
            detached: Vec::new(),
            ended: HashMap::new(),
            aborted: None,
            departures: vec![None; ranks],
            has_announced_departure: false,
            ids_given: 0,
            packets_received: 0,
            generation: 0,
            is_busy: false,
        }
    }

    /// A number that no process has had before, and that is not zero.
    pub(crate) fn unique_id(&mut self) -> u64 {
        self.ids_given += 1;
        self.ids_given * self.departures.len() as u64 + self.rank as u64
    }

    /// Sends `value` in a control packet, without waiting.
    pub(crate) fn write(&mut self, to: usize, envelope: Envelope, value: &impl Encode) {
        let mut bytes = Header { envelope, signature: CONTROL, has_body: false }.to_bytes();
        value.encode(&mut bytes);
        self.send_detached(to, bytes);
    }

    /// Sends `data`, which is in use until the request, if there is one, completes.
    pub(crate) fn send(
        &mut self,
        to: usize,
        (envelope, signature): (Envelope, Signature),
        data: Span,
    ) -> Option<Request> {
        let has_body = data.len() > SHORT;
        let mut bytes = Header { envelope, signature, has_body }.to_bytes();
        if !has_body {
            data.append_to(&mut bytes);
        }
        self.send_detached(to, bytes);
        has_body.then(|| self.send_message(to, data))?
    }

    /// Sends nothing once this process has announced its departure.
    fn send_message(&mut self, to: usize, data: Span) -> Option<Request> {
        let comm = self.comm.as_ref().filter(|_| !self.has_announced_departure)?;
        Some(comm.send(data, to, self.sequences[to].next_tag()))
    }

    fn send_detached(&mut self, to: usize, mut bytes: Vec<u8>) {
        // SAFETY: `detached` keeps the vector, unchanged, until the request is complete.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) };
        if let Some(request) = self.send_message(to, span) {
            self.detached.push((request, bytes));
        }
    }

    /// Takes in whatever has arrived.
    pub(crate) fn receive_all(&mut self) {
        self.is_busy = false;
        while let Some(message) = self.comm.as_ref().and_then(RawComm::probe) {
            self.is_busy = true;
            let from = message.from;
            let mut next = self.sequences[from].admit(message.tag, message);
            while let Some(message) = next {
                if let Err(error) = self.assemble(message) {
                    raw::end_job(&format!("{error}; do all ranks run the same version of ruccl?"));
                }
                next = self.sequences[from].next_early();
            }
        }
    }

    fn assemble(&mut self, message: Probed) -> Result<()> {
        if let Some(packet) = self.awaiting_body.remove(&message.from) {
            return self.accept(packet.with_body(message));
        }
        self.packets_received += 1;
        let packet = Packet::read(message, self.packets_received)?;
        if packet.header.has_body {
            self.awaiting_body.insert(packet.from, packet);
            return Ok(());
        }
        self.accept(packet)
    }

    fn accept(&mut self, packet: Packet) -> Result<()> {
        let envelope = packet.header.envelope;
        match envelope.topic {
            Topic::Ended => drop(self.ended.entry(envelope.group).or_insert(packet.decode()?)),
            Topic::Aborted => self.record_abort(envelope.group.generation, packet.decode()?),
            Topic::Departure => self.departures[packet.from] = Some(packet.decode()?),
            Topic::Withdrawal => self.withdrawals.push((packet.from, envelope, packet.decode()?)),
            _ => self.inbox.entry(envelope).or_default().push_back(packet),
        }
        Ok(())
    }

    /// The first packet with this envelope from this rank, or from any.
    pub(crate) fn peek(&self, envelope: Envelope, from: Option<usize>) -> Option<&Packet> {
        self.inbox.get(&envelope)?.iter().find(|packet| from.is_none_or(|from| packet.from == from))
    }

    /// Like [`peek`](Self::peek), whatever the envelope's number.
    pub(crate) fn peek_any_number(&self, like: Envelope, from: Option<usize>) -> Option<&Packet> {
        let alike = self.inbox.keys().filter(|it| (it.group, it.topic) == (like.group, like.topic));
        alike.filter_map(|&envelope| self.peek(envelope, from)).min_by_key(|packet| packet.arrival)
    }

    pub(crate) fn take(&mut self, envelope: Envelope, from: usize) -> Option<Packet> {
        self.take_first(envelope, |packet| packet.from == from)
    }

    fn take_first(
        &mut self,
        envelope: Envelope,
        is_it: impl Fn(&Packet) -> bool,
    ) -> Option<Packet> {
        let packets = self.inbox.get_mut(&envelope)?;
        let packet = packets.remove(packets.iter().position(is_it)?);
        if packets.is_empty() {
            self.inbox.remove(&envelope);
        }
        packet
    }

    /// Gives back the offers that their senders have asked for, unless a receive has taken them.
    fn answer_withdrawals(&mut self) {
        for (from, envelope, id) in std::mem::take(&mut self.withdrawals) {
            let offers = Envelope { topic: Topic::Offer, ..envelope };
            if self.take_first(offers, |offer| offer.decode() == Ok(id)).is_some() {
                let answer = Envelope { topic: Topic::Answer, number: id, ..envelope };
                self.write(from, answer, &None::<Summary>);
            }
        }
    }

    /// Deals with the packets that no call has taken, and frees the requests that are complete.
    pub(crate) fn clean_up(&mut self) {
        self.answer_withdrawals();
        if !self.ended.is_empty() || self.aborted.is_some() || self.has_announced_departure {
            let is_unwanted = |envelope: &&Envelope| {
                self.has_announced_departure
                    || envelope.topic != Topic::Shrink && self.failure(envelope.group).is_some()
            };
            let unwanted: Vec<Envelope> = self.inbox.keys().filter(is_unwanted).copied().collect();
            for envelope in unwanted {
                let packets = self.inbox.remove(&envelope).into_iter().flatten();
                packets.for_each(|packet| self.discard(packet));
            }
        }
        self.detached.retain_mut(|(request, _)| !request.test());
    }

    fn discard(&mut self, packet: Packet) {
        let mut bytes = vec![0; packet.len()];
        // SAFETY: `detached` keeps the vector, untouched, until the request is complete.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) };
        self.detached.extend(packet.receive(span).map(|request| (request, bytes)));
    }

    pub(crate) fn has_detached_requests(&self) -> bool {
        !self.detached.is_empty()
    }

    /// Why the group has ended, if it has.
    pub(crate) fn failure(&self, group: GroupId) -> Option<&Error> {
        let aborted = self.aborted.as_ref().filter(|(latest, _)| group.generation <= *latest);
        self.ended.get(&group).or(aborted.map(|(_, error)| error))
    }

    /// Ends the group on all of its members, unless it has ended already.
    pub(crate) fn end(&mut self, group: GroupId, members: &[usize], error: &Error) {
        if self.failure(group).is_none() {
            // A source is a user's value, whose destructor must not run under this lock.
            self.ended.insert(group, error.without_source());
            self.announce(members.iter().copied(), group, Topic::Ended, error);
        }
    }

    /// Ends every group on every process.
    pub(crate) fn abort(&mut self, error: Error) {
        let all_groups = GroupId { number: 0, generation: self.generation };
        self.announce(0..self.departures.len(), all_groups, Topic::Aborted, &error);
        self.record_abort(self.generation, error);
    }

    fn record_abort(&mut self, generation: u64, error: Error) {
        if self.aborted.as_ref().is_none_or(|(known, _)| *known < generation) {
            self.aborted = Some((generation, error));
        }
    }

    fn announce(
        &mut self,
        to: impl Iterator<Item = usize>,
        group: GroupId,
        topic: Topic,
        value: &impl Encode,
    ) {
        let own = self.rank;
        for rank in to.filter(|&rank| rank != own) {
            self.write(rank, Envelope { group, topic, number: 0 }, value);
        }
    }

    /// How `rank` left, if it has. Every packet that it sent has then been taken in.
    pub(crate) fn departure(&self, rank: usize) -> Option<&Departure> {
        self.departures[rank].as_ref()
    }

    pub(crate) fn has_any_failed(&self, ranks: &[usize]) -> bool {
        ranks.iter().any(|&rank| self.departure(rank).is_some_and(Departure::is_failure))
    }

    /// Makes this process's unfinished calls fail.
    pub(crate) fn leave(&mut self, how: Departure) {
        self.departures[self.rank].get_or_insert(how);
    }

    /// Sends this process's last packet, which tells the others how it left.
    pub(crate) fn announce_departure(&mut self) {
        let how = self.departure(self.rank).expect("it has left").clone();
        self.announce(0..self.departures.len(), GroupId::default(), Topic::Departure, &how);
        self.has_announced_departure = true;
    }

    /// Whether every process has left, and nothing is on its way.
    pub(crate) fn is_over(&self) -> bool {
        self.departures.iter().all(Option::is_some) && self.detached.is_empty()
    }

    /// Stops using MPI.
    pub(crate) fn close(&mut self) {
        let is_over = self.is_over();
        if let Some(comm) = self.comm.take().filter(|_| is_over) {
            comm.free();
        }
        // MPI may yet use the memory of any request that is left.
        std::mem::forget(std::mem::take(&mut self.detached));
    }
}
