//! Packets between processes, and what each process knows of the others' failures.
//!
//! All groups share two MPI communicators. A packet starts with an [`Envelope`] that names its group
//! and topic, so there is no limit on groups or tags, and making a group needs no blocking call. A
//! long packet is two MPI messages, a header on the first communicator and a body on the second. The
//! body stays with its sender until a call supplies memory of exactly its length.
//!
//! MPI cannot take a send back, so a rank that fails cannot return while its peers hold off
//! receiving. Instead it tells them that the group has *ended*, and every process receives and
//! discards whatever is addressed to an ended group.

use std::ffi::c_int;

use foldhash::HashMap;
use ruccl_core::backend::Encode;
use ruccl_core::{Error, Result};

use crate::inbox::Inbox;
use crate::packet::{Answer, Departure, Envelope, GroupId, Header, Packet, Signature, Topic};
use crate::raw::{self, Listener, Probed, RawComm, Request};
use crate::sequence::Sequence;
use crate::span::Span;
use crate::survey::{Answers, Questions, Survey};

/// Data up to this many bytes is copied in after its header, and MPI sends it without waiting.
pub(crate) const SHORT: usize = 2048;

struct Connection {
    headers: RawComm,
    bodies: RawComm,
    listener: Listener,
}

/// One of MPI's messages.
enum Arrival {
    Header(Box<Packet>),
    Body(Probed),
}

/// Where one process sends and receives. Ranks here are those of the world.
pub(crate) struct Endpoint {
    /// None once it has been closed.
    connection: Option<Connection>,
    rank: usize,
    /// One for each rank.
    sequences: Vec<Sequence<Arrival>>,
    pub(crate) inbox: Inbox,
    /// The memory of the last message that was sent, so that the next need not allocate any.
    spare: Vec<u8>,
    /// For each sender, a packet whose body is its next message.
    awaiting_body: HashMap<usize, Box<Packet>>,
    /// Those that have arrived since the last clean-up, with the id of the offer.
    withdrawals: Vec<(usize, Envelope, u64)>,
    /// Requests that nobody waits for, with the memory that they use.
    detached: Vec<(Request, Vec<u8>)>,
    ended: HashMap<GroupId, Error>,
    /// The latest generation that has been aborted, and why.
    aborted: Option<(u64, Error)>,
    /// For each rank, how it left, if it has.
    departures: Vec<Option<Departure>>,
    has_any_left: bool,
    has_announced_departure: bool,
    pub(crate) questions: Questions,
    answers: Answers,
    ids_given: u64,
    packets_received: u64,
    /// The latest generation of any group of this process.
    pub(crate) generation: u64,
    /// Whether data is on the move, so that polling again soon is worthwhile.
    pub(crate) is_busy: bool,
}

impl Endpoint {
    pub(crate) fn new([headers, bodies]: [RawComm; 2], rank: usize, ranks: usize) -> Self {
        Self {
            connection: Some(Connection { listener: Listener::new(&headers), headers, bodies }),
            spare: Vec::new(),
            rank,
            sequences: (0..ranks).map(|_| Sequence::new()).collect(),
            inbox: Inbox::default(),
            awaiting_body: HashMap::default(),
            withdrawals: Vec::new(),
            detached: Vec::new(),
            ended: HashMap::default(),
            aborted: None,
            departures: vec![None; ranks],
            has_any_left: false,
            has_announced_departure: false,
            questions: Questions::default(),
            answers: Answers::default(),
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

    /// Sends `value`, without waiting.
    #[inline]
    pub(crate) fn write(&mut self, to: usize, envelope: Envelope, value: &impl Encode) {
        self.write_with(to, envelope, |bytes| value.encode(bytes));
    }

    /// Sends what `write` appends, without waiting.
    #[inline]
    pub(crate) fn write_with(
        &mut self,
        to: usize,
        envelope: Envelope,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let header = Header { envelope, signature: Signature::NONE, has_body: false };
        let mut bytes = self.start_message(&header);
        write(&mut bytes);
        let is_long = bytes.len() > Listener::CAPACITY;
        if is_long {
            bytes.drain(..Header::LEN);
            let header = self.start_message(&Header { has_body: true, ..header });
            self.send_detached(to, header, false);
        }
        self.send_detached(to, bytes, is_long);
    }

    /// Sends `data`, which is in use until the request, if there is one, completes.
    pub(crate) fn send(
        &mut self,
        to: usize,
        (envelope, signature): (Envelope, Signature),
        data: Span,
    ) -> Option<Request> {
        let has_body = data.len() > SHORT;
        let mut bytes = self.start_message(&Header { envelope, signature, has_body });
        if !has_body {
            data.append_to(&mut bytes);
        }
        self.send_detached(to, bytes, false);
        has_body.then(|| self.send_message(to, data, true))?
    }

    #[inline]
    fn start_message(&mut self, header: &Header) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.spare);
        bytes.clear();
        bytes.extend_from_slice(&header.to_bytes());
        bytes
    }

    /// Sends nothing once this process has announced its departure.
    #[inline]
    fn send_message(&mut self, to: usize, data: Span, is_body: bool) -> Option<Request> {
        let connection = self.connection.as_ref().filter(|_| !self.has_announced_departure)?;
        let comm = if is_body { &connection.bodies } else { &connection.headers };
        Some(comm.send(data, to, self.sequences[to].next_tag()))
    }

    fn send_detached(&mut self, to: usize, bytes: Vec<u8>, is_body: bool) {
        // SAFETY: `detached` keeps the vector, unchanged, until the request is complete.
        let request = self.send_message(to, unsafe { Span::reading(&bytes) }, is_body);
        match request.and_then(|mut request| (!request.test()).then_some(request)) {
            Some(request) => self.detached.push((request, bytes)),
            None => self.spare = bytes,
        }
    }

    /// Takes in whatever has arrived.
    pub(crate) fn receive_all(&mut self) {
        self.is_busy = false;
        while self.receive_one() {}
    }

    /// Takes in the first message that arrives within `attempts`, so that its call goes on at once.
    #[inline]
    pub(crate) fn receive_first(&mut self, attempts: usize) {
        self.is_busy = (0..attempts).any(|_| self.receive_one());
    }

    #[inline]
    fn receive_one(&mut self) -> bool {
        let Some(Connection { bodies, listener, .. }) = &mut self.connection else { return false };
        let taken = if let Some(body) =
            (!self.awaiting_body.is_empty()).then(|| bodies.probe()).flatten()
        {
            self.admit(body.from, body.tag, Arrival::Body(body))
        } else if let Some((from, tag, bytes)) = listener.poll() {
            Packet::read(from, bytes).and_then(|it| self.admit(from, tag, Arrival::Header(it)))
        } else {
            return false;
        };
        if let Err(error) = taken {
            raw::end_job(&format!("{error}; do all ranks run the same version of ruccl?"));
        }
        self.is_busy = true;
        true
    }

    #[inline]
    fn admit(&mut self, from: usize, tag: c_int, message: Arrival) -> Result<()> {
        let mut next = self.sequences[from].admit(tag, message);
        while let Some(message) = next {
            match message {
                Arrival::Header(packet) if !packet.header.has_body => self.accept(packet)?,
                Arrival::Header(packet) => drop(self.awaiting_body.insert(from, packet)),
                Arrival::Body(body) => {
                    let packet = self.awaiting_body.remove(&from);
                    let mut packet =
                        packet.ok_or_else(|| Error::device("a peer sent no header"))?;
                    packet.set_body(body);
                    self.accept(packet)?;
                }
            }
            next = self.sequences[from].next_early();
        }
        Ok(())
    }

    #[inline]
    fn accept(&mut self, mut packet: Box<Packet>) -> Result<()> {
        self.packets_received += 1;
        packet.arrival = self.packets_received;
        if packet.header.envelope.topic.is_for_a_call() {
            self.inbox.add(packet);
            return Ok(());
        }
        self.take_notice(&packet)
    }

    fn take_notice(&mut self, packet: &Packet) -> Result<()> {
        let (from, envelope) = (packet.from, packet.header.envelope);
        match envelope.topic {
            Topic::Ended => drop(self.ended.entry(envelope.group).or_insert(packet.decode()?)),
            Topic::Aborted => self.record_abort(envelope.group.generation, packet.decode()?),
            Topic::Departure => {
                (self.departures[from], self.has_any_left) = (Some(packet.decode()?), true)
            }
            Topic::Withdrawal => self.withdrawals.push((from, envelope, packet.decode()?)),
            Topic::Question => self.questions.add(from, envelope.number),
            Topic::Waits => self.answers.add(from, envelope.number, packet.decode()?),
            _ => {}
        }
        Ok(())
    }

    /// Gives back the offers that their senders have asked for, unless a receive has taken them.
    fn answer_withdrawals(&mut self) {
        for (from, envelope, id) in std::mem::take(&mut self.withdrawals) {
            let offers = Envelope { topic: Topic::Offer, ..envelope };
            if self.inbox.take_first(offers, |offer| offer.decode() == Ok(id)).is_some() {
                let answer = Envelope { topic: Topic::Answer, number: id, ..envelope };
                self.write(from, answer, &Answer::Withdrawn);
            }
        }
    }

    /// Asks every process what it waits for, and returns the number of the question.
    pub(crate) fn ask(&mut self) -> u64 {
        let number = self.unique_id();
        let envelope = Envelope { group: GroupId::default(), topic: Topic::Question, number };
        (0..self.departures.len()).for_each(|rank| self.write_with(rank, envelope, |_| {}));
        number
    }

    pub(crate) fn survey(&self, number: u64) -> Survey<'_> {
        Survey { number, answers: &self.answers, departures: &self.departures }
    }

    fn answer_questions(&mut self, waiters: usize) {
        let questions = std::mem::take(&mut self.questions);
        self.questions = questions.close(waiters, |asker, number, waits| {
            let envelope = Envelope { group: GroupId::default(), topic: Topic::Waits, number };
            self.write(asker, envelope, waits);
        });
    }

    /// Deals with the packets that no call has taken, and frees the requests that are complete.
    /// `waiters` threads are making passes for calls of their own.
    #[inline]
    pub(crate) fn clean_up(&mut self, waiters: usize) {
        if !self.withdrawals.is_empty() {
            self.answer_withdrawals();
        }
        if self.questions.are_open() {
            self.answer_questions(waiters);
        }
        if self.has_any_ended() || self.has_announced_departure {
            self.discard_unwanted();
        }
        if !self.detached.is_empty() {
            self.detached.retain_mut(|(request, _)| !request.test());
        }
    }

    fn discard_unwanted(&mut self) {
        let is_unwanted = |envelope: &Envelope| {
            self.has_announced_departure
                || envelope.topic != Topic::Shrink && self.failure(envelope.group).is_some()
        };
        for envelope in Vec::from_iter(self.inbox.envelopes().filter(is_unwanted)) {
            while let Some(packet) = self.inbox.take_first(envelope, |_| true) {
                self.discard(*packet);
            }
        }
    }

    pub(crate) fn discard(&mut self, packet: Packet) {
        let mut bytes = vec![0; packet.len()];
        // SAFETY: `detached` keeps the vector, untouched, until the request is complete.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) };
        self.detached.extend(packet.receive(span).map(|request| (request, bytes)));
    }

    pub(crate) fn has_detached_requests(&self) -> bool {
        !self.detached.is_empty()
    }

    #[inline]
    fn has_any_ended(&self) -> bool {
        !self.ended.is_empty() || self.aborted.is_some()
    }

    /// Whether no group has ended, no rank has left, and no process has a question.
    #[inline]
    pub(crate) fn is_untroubled(&self) -> bool {
        !(self.has_any_ended() || self.has_any_left || self.questions.are_open())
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

    #[inline]
    pub(crate) fn has_any_left(&self) -> bool {
        self.has_any_left
    }

    pub(crate) fn has_any_failed(&self, ranks: &[usize]) -> bool {
        ranks.iter().any(|&rank| self.departure(rank).is_some_and(Departure::is_failure))
    }

    /// Makes this process's unfinished calls fail.
    pub(crate) fn leave(&mut self, how: Departure) {
        self.departures[self.rank].get_or_insert(how);
        self.has_any_left = true;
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
        if let Some(Connection { headers, bodies, listener }) = self.connection.take() {
            listener.close();
            [headers, bodies].into_iter().filter(|_| is_over).for_each(RawComm::free);
        }
        // MPI may yet use the memory of any request that is left.
        std::mem::forget(std::mem::take(&mut self.detached));
    }
}
