//! Packets between processes, and what each process knows of the others' failures.
//!
//! All groups share two MPI communicators. A packet starts with an [`Envelope`] that names its group
//! and topic, so there is no limit on groups or tags, and making a group needs no blocking call. A
//! long packet is two MPI messages, a header on the first communicator and a body on the second. The
//! body stays with its sender until a call supplies memory of exactly its length.
//!
//! MPI cannot cancel a send, so a failed rank could not return until its peers had received its
//! messages. Therefore it tells them that the group has *ended*. Every process receives and
//! discards all packets for an ended group.

use std::collections::VecDeque;
use std::time::Duration;

use ruccl_core::backend::Encode;
use ruccl_core::{Error, Result};

use crate::failures::Failures;
use crate::inbox::Inbox;
use crate::mailbox::Mailbox;
use crate::packet::{Answer, Departure, Envelope, GroupId, Header, Packet, Signature, Topic};
use crate::raw::{self, Listener, RawComm, Request};
use crate::schedule::Schedule;
use crate::sequence::Sequence;
use crate::span::Span;
use crate::survey::{Answers, Questions, Status, Survey};
use crate::watch::Watch;

/// Data up to this many bytes is copied in after its header, and MPI sends it without waiting.
pub(crate) const SHORT: usize = 2048;

struct Connection {
    headers: RawComm,
    bodies: RawComm,
    listener: Listener,
}

/// Where one process sends and receives. Ranks here are those of the world.
pub(crate) struct Endpoint {
    /// None once it has been closed.
    connection: Option<Connection>,
    rank: usize,
    /// One for each rank.
    sequences: Vec<Sequence<Box<Packet>>>,
    pub(crate) inbox: Inbox,
    pub(crate) mailbox: Mailbox,
    pub(crate) schedule: Schedule,
    /// The memory of the last message that was sent, so that the next need not allocate any.
    spare: Vec<u8>,
    /// Packets that are next from their senders, but whose bodies have not come.
    awaiting_body: VecDeque<Box<Packet>>,
    /// Those that have arrived since the last clean-up, with their senders.
    withdrawals: Vec<(usize, Envelope)>,
    /// Requests that nobody waits for, with the memory that they use.
    detached: VecDeque<(Request, Vec<u8>)>,
    pub(crate) failures: Failures,
    /// Whether the inbox or the mailbox may hold packets that no call will take.
    has_unwanted: bool,
    /// For each rank, how it left, if it has.
    departures: Vec<Option<Departure>>,
    has_any_left: bool,
    /// The first rank that has failed since the last shrink.
    failed: Option<usize>,
    /// Whether the rank's program has returned, so that its unfinished sends must be withdrawn.
    pub(crate) is_returning: bool,
    has_announced_departure: bool,
    pub(crate) watch: Watch,
    pub(crate) questions: Questions,
    answers: Answers,
    ids_given: u64,
    /// Whether data is on the move, so that polling again soon is worthwhile.
    pub(crate) is_busy: bool,
}

impl Endpoint {
    pub(crate) fn new(
        [headers, bodies]: [RawComm; 2],
        (rank, ranks): (usize, usize),
        watch: Watch,
    ) -> Self {
        Self {
            connection: Some(Connection { listener: Listener::new(&headers), headers, bodies }),
            spare: Vec::new(),
            rank,
            sequences: (0..ranks).map(|_| Sequence::new()).collect(),
            inbox: Inbox::default(),
            mailbox: Mailbox::default(),
            schedule: Schedule::default(),
            awaiting_body: VecDeque::new(),
            withdrawals: Vec::new(),
            detached: VecDeque::new(),
            failures: Failures::default(),
            has_unwanted: false,
            departures: vec![None; ranks],
            has_any_left: false,
            failed: None,
            is_returning: false,
            has_announced_departure: false,
            watch,
            questions: Questions::default(),
            answers: Answers::default(),
            ids_given: 0,
            is_busy: false,
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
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
        let sequence = self.sequences[to].next_number();
        let header = Header { envelope, signature: Signature::NONE, sequence, has_body: false };
        let mut bytes = self.start_message(&header);
        write(&mut bytes);
        let is_long = bytes.len() > Listener::CAPACITY;
        if is_long {
            bytes.drain(..Header::LEN);
            let header = self.start_message(&Header { has_body: true, ..header });
            self.send_detached(to, header, None);
        }
        self.send_detached(to, bytes, is_long.then_some(sequence));
    }

    /// Sends `data`, which is in use until the request, if there is one, completes.
    pub(crate) fn send(
        &mut self,
        to: usize,
        (envelope, signature): (Envelope, Signature),
        data: Span,
    ) -> Option<Request> {
        let (sequence, has_body) = (self.sequences[to].next_number(), data.len() > SHORT);
        let mut bytes = self.start_message(&Header { envelope, signature, sequence, has_body });
        if !has_body {
            data.append_to(&mut bytes);
        }
        self.send_detached(to, bytes, None);
        has_body.then(|| self.send_message(to, data, Some(sequence)))?
    }

    #[inline]
    fn start_message(&mut self, header: &Header) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.spare);
        bytes.clear();
        bytes.extend_from_slice(&header.to_bytes());
        bytes
    }

    /// Sends a header, or the body of the packet that has the number `body_of`. It sends nothing
    /// once this process has announced its departure.
    #[inline]
    fn send_message(&mut self, to: usize, data: Span, body_of: Option<u64>) -> Option<Request> {
        let connection = self.connection.as_ref().filter(|_| !self.has_announced_departure)?;
        let comm = if body_of.is_some() { &connection.bodies } else { &connection.headers };
        Some(comm.send(data, to, body_of.unwrap_or(0)))
    }

    fn send_detached(&mut self, to: usize, bytes: Vec<u8>, body_of: Option<u64>) {
        // SAFETY: `detached` keeps the vector, unchanged, until the request is complete.
        let request = self.send_message(to, unsafe { Span::reading(&bytes) }, body_of);
        match request.and_then(|mut request| (!request.test()).then_some(request)) {
            Some(request) => self.detached.push_back((request, bytes)),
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
        let has_come = self.try_to_receive().unwrap_or_else(|error| {
            raw::end_job(&format!("{error}; do all ranks run the same version of ruccl?"))
        });
        self.is_busy |= has_come;
        has_come
    }

    /// Takes in a header, or else the bodies that are awaited. Returns whether anything had come.
    #[inline]
    fn try_to_receive(&mut self) -> Result<bool> {
        let Some(Connection { listener, .. }) = &mut self.connection else { return Ok(false) };
        if let Some((from, bytes)) = listener.poll() {
            let packet = Packet::read(from, bytes)?;
            let next = self.sequences[from].admit(packet.header.sequence, packet);
            return self.accept_in_order(next).map(|_| true);
        }
        let mut has_come = false;
        for _ in 0..self.awaiting_body.len() {
            let next = self.awaiting_body.pop_front();
            has_come |= self.accept_in_order(next)?;
        }
        Ok(has_come)
    }

    /// Accepts the `next` packet of a sender and those behind it, up to one whose body has not come.
    /// Returns whether it accepted any.
    #[inline]
    fn accept_in_order(&mut self, mut next: Option<Box<Packet>>) -> Result<bool> {
        let mut has_accepted = false;
        while let Some(mut packet) = next {
            let (from, Header { sequence, has_body, .. }) = (packet.from, &packet.header);
            if *has_body {
                let probe = |it: &Connection| it.bodies.probe(from, *sequence);
                let Some(body) = self.connection.as_ref().and_then(probe) else {
                    self.awaiting_body.push_back(packet);
                    break;
                };
                packet.set_body(body);
            }
            self.accept(packet)?;
            (next, has_accepted) = (self.sequences[from].advance(), true);
        }
        Ok(has_accepted)
    }

    #[inline]
    fn accept(&mut self, packet: Box<Packet>) -> Result<()> {
        let envelope = packet.header.envelope;
        if envelope.topic.is_for_a_call() {
            self.inbox.add(packet);
            self.schedule.wake_for(envelope);
        } else if envelope.topic != Topic::Offer {
            return self.take_notice(&packet);
        } else if let Some(receive) = self.mailbox.add(packet)? {
            self.schedule.wake(receive);
        }
        if self.has_announced_departure || !self.failures.is_empty() {
            self.has_unwanted |= self.is_unwanted(envelope);
        }
        Ok(())
    }

    fn take_notice(&mut self, packet: &Packet) -> Result<()> {
        let (from, envelope) = (packet.from, packet.header.envelope);
        match envelope.topic {
            Topic::Ended => {
                self.failures.end(envelope.group, &packet.decode()?);
                self.note_trouble();
            }
            Topic::Aborted => {
                self.failures.abort(envelope.group.generation, &packet.decode()?);
                self.note_trouble();
            }
            Topic::Departure => {
                self.note_departure(from, packet.decode()?);
                // It can no longer say when it last ended a call.
                self.watch.hear(Duration::ZERO);
            }
            Topic::LeftOut => self.failures.leave_out(),
            Topic::Withdrawal => self.withdrawals.push((from, envelope)),
            Topic::Question => {
                self.questions.add(from, envelope.number);
                self.schedule.wake_all();
            }
            Topic::Status => {
                let status: Status = packet.decode()?;
                self.watch.hear(status.activity.quiet_for);
                self.answers.add(from, envelope.number, status);
            }
            Topic::StallReported => self.watch.note_report(),
            _ => {}
        }
        Ok(())
    }

    /// Has the next pass tell every call that a group has ended, and discard that group's packets.
    fn note_trouble(&mut self) {
        self.schedule.wake_all();
        self.has_unwanted = true;
    }

    /// Gives back the offers that their senders have asked for, unless a receive has taken them.
    fn answer_withdrawals(&mut self) {
        for (from, envelope) in std::mem::take(&mut self.withdrawals) {
            if self.mailbox.withdraw(envelope.number) {
                self.write(from, Envelope { topic: Topic::Answer, ..envelope }, &Answer::Withdrawn);
            }
        }
    }

    /// Starts a new survey of every process.
    pub(crate) fn ask(&mut self) {
        let question = Envelope::of_process(Topic::Question, self.unique_id());
        self.answers = Answers::to(question.number);
        (0..self.departures.len()).for_each(|rank| self.write_with(rank, question, |_| {}));
    }

    pub(crate) fn survey(&self) -> Survey<'_> {
        Survey { answers: &self.answers, departures: &self.departures }
    }

    fn answer_questions(&mut self) {
        let (status, askers) = std::mem::take(&mut self.questions).close(self.watch.activity());
        for (asker, number) in askers {
            self.write(asker, Envelope::of_process(Topic::Status, number), &status);
        }
    }

    /// Tells every process that this one is printing the notice of a stall.
    pub(crate) fn announce_report(&mut self) {
        self.watch.note_report();
        self.announce(0..self.departures.len(), GroupId::default(), Topic::StallReported, &0u64);
    }

    /// Deals with the packets that no call has taken, and frees the requests that are complete.
    /// `waiters` threads are making passes for calls of their own.
    #[inline]
    pub(crate) fn clean_up(&mut self, waiters: usize) {
        if !self.withdrawals.is_empty() {
            self.answer_withdrawals();
        }
        if self.questions.are_open() && self.questions.note_pass(waiters) {
            self.answer_questions();
        }
        if self.has_unwanted {
            self.discard_unwanted();
        }
        // They take turns, so that a pass tests only one that is not complete.
        while let Some((mut request, bytes)) = self.detached.pop_front() {
            if !request.test() {
                return self.detached.push_back((request, bytes));
            }
        }
    }

    fn is_unwanted(&self, envelope: Envelope) -> bool {
        self.has_announced_departure
            || envelope.topic != Topic::Shrink && self.failures.of(envelope.group).is_some()
    }

    fn discard_unwanted(&mut self) {
        self.has_unwanted = false;
        for envelope in Vec::from_iter(self.inbox.envelopes().filter(|&it| self.is_unwanted(it))) {
            while let Some(packet) = self.inbox.take_first(envelope, |_| true) {
                self.discard(*packet);
            }
        }
        let Self { mailbox, failures, has_announced_departure, .. } = self;
        mailbox.discard(|group| *has_announced_departure || failures.of(group).is_some());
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

    /// Whether no group has ended, no rank has left, and no process has a question.
    #[inline]
    pub(crate) fn is_untroubled(&self) -> bool {
        self.failures.is_empty() && !self.has_any_left && !self.questions.are_open()
    }

    /// One line about a failure that this process has heard of since its last shrink.
    pub(crate) fn failure_heard(&self) -> Option<String> {
        let failed = |rank| Some(format!("rank {rank} {}", self.departure(rank)?.text()));
        let report = self.failed.and_then(failed).or(self.failures.heard().map(Error::to_string));
        report?.lines().next().map(str::to_owned)
    }

    /// Ends the group on all of its members, unless it has ended already.
    pub(crate) fn end(&mut self, group: GroupId, members: &[usize], error: &Error) {
        if self.failures.of(group).is_none() {
            self.failures.end(group, error);
            self.note_trouble();
            self.announce(members.iter().copied(), group, Topic::Ended, error);
        }
    }

    /// Ends every group on every process.
    pub(crate) fn abort(&mut self, error: &Error) {
        let all_groups = GroupId { number: 0, generation: self.failures.generation() };
        self.announce(0..self.departures.len(), all_groups, Topic::Aborted, error);
        self.failures.abort(all_groups.generation, error);
        self.note_trouble();
    }

    /// Notes a shrink that has made the group `survivors`, and tells the ranks that it has `left_out`.
    pub(crate) fn recover(&mut self, survivors: GroupId, left_out: impl Iterator<Item = usize>) {
        self.failures.recover(survivors.generation);
        self.failed = None;
        self.announce(left_out, survivors, Topic::LeftOut, &0u64);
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

    fn note_departure(&mut self, rank: usize, how: Departure) {
        if self.departures[rank].get_or_insert(how).is_failure() {
            self.failed.get_or_insert(rank);
        }
        self.has_any_left = true;
        self.schedule.wake_all();
    }

    /// Makes this process's unfinished calls fail.
    pub(crate) fn leave(&mut self, how: Departure) {
        self.note_departure(self.rank, how);
    }

    /// Sends this process's last packet, which tells the others how it left.
    pub(crate) fn announce_departure(&mut self) {
        let how = self.departure(self.rank).expect("it has left").clone();
        self.announce(0..self.departures.len(), GroupId::default(), Topic::Departure, &how);
        (self.has_announced_departure, self.has_unwanted) = (true, true);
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
