//! Letters between processes, and the news of failures.
//!
//! All groups share one MPI communicator. A *letter* starts with an [`Address`] that names its
//! group and topic, so there are as many groups and tags as one likes, and making a group needs no
//! blocking call. A long letter is two MPI messages, a head and a body, and the body stays with
//! its sender until a call supplies memory of exactly its length.
//!
//! MPI cannot take a send back, so a rank that fails cannot return while its peers hold off
//! receiving. Instead it tells them that the group has *ended*, and every process receives and
//! throws away whatever is addressed to an ended group.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;

use ruccl_core::Error;

use crate::codec::{Reader, Writer, code};
use crate::span::Span;
use crate::wire::{Arrival, Request, Wire};

const WHOLE: c_int = 0;
const HEAD: c_int = 1;
const BODY: c_int = 2;

/// Data up to this many bytes is copied into its letter, which MPI then sends without waiting.
const SHORT: usize = 2048;

/// Identifies a group on all of its members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct GroupId {
    pub(crate) name: u64,
    /// Rises with each shrink, so that an abort does not end the groups that are made after it.
    pub(crate) era: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Numbered by the collective's place in its group's order.
    Collective,
    /// A send that waits for its receive, numbered by the tag.
    Offer,
    /// The receive that took an offer, numbered by the offer's ticket.
    Answer,
    /// What was offered, numbered likewise.
    Delivery,
    /// The sender wants to be in the group that follows this one.
    Shrink,
    /// The group has ended.
    Ended,
    /// Every group of this era or an earlier one has ended.
    Aborted,
    /// The sender will write no more.
    Left,
}

const TOPICS: [Topic; 8] = {
    use Topic::*;
    [Collective, Offer, Answer, Delivery, Shrink, Ended, Aborted, Left]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(crate) group: GroupId,
    pub(crate) topic: Topic,
    pub(crate) number: u64,
}

/// Says what a letter's data is, so that none is taken for another call's or another type.
pub(crate) type Stamp = [u64; 2];

/// The stamp of a letter that holds no buffer's data.
pub(crate) const NOTE: Stamp = [u64::MAX; 2];

const HEADER: usize = 6 * size_of::<u64>();

fn header(Address { group, topic, number }: Address, [form, len]: Stamp) -> Vec<u8> {
    let words = [group.name, group.era, code(&TOPICS, topic), number, form, len];
    words.into_iter().fold(Writer(Vec::with_capacity(4 * HEADER)), Writer::word).0
}

pub(crate) struct Letter {
    /// The sender's rank in the world.
    pub(crate) from: usize,
    pub(crate) stamp: Stamp,
    address: Address,
    packet: Vec<u8>,
    body: Option<Arrival>,
}

impl Letter {
    fn open(arrival: Arrival) -> Self {
        let (from, packet) = (arrival.from, arrival.read());
        let mut reader = Reader(&packet);
        let group = GroupId { name: reader.word(), era: reader.word() };
        let address = Address { group, topic: TOPICS[reader.size()], number: reader.word() };
        Self { from, stamp: [reader.word(), reader.word()], address, packet, body: None }
    }

    /// The contents of a note.
    pub(crate) fn note(&self) -> &[u8] {
        &self.packet[HEADER..]
    }

    pub(crate) fn len(&self) -> usize {
        self.body.as_ref().map_or(self.note().len(), |body| body.len)
    }

    /// Moves its data to `span`, at once or by the time that the request completes.
    pub(crate) fn receive(self, span: Span) -> Option<Request> {
        if self.body.is_none() {
            span.fill(self.note());
        }
        self.body.map(|body| body.receive(span))
    }
}

/// One process's mail. Ranks here are those of the world.
pub(crate) struct Post {
    /// Gone once this process has left and its last letter has been delivered.
    wire: Option<Wire>,
    rank: usize,
    inbox: HashMap<Address, VecDeque<Letter>>,
    /// For each sender, a letter whose body is its next message.
    heads: HashMap<usize, Letter>,
    /// Requests that nobody waits for, with the memory that they use.
    errands: Vec<(Request, Vec<u8>)>,
    ended: HashMap<GroupId, Error>,
    aborted: Option<(u64, Error)>,
    /// For each rank, how it left, if it has.
    left: Vec<Option<String>>,
    farewell_sent: bool,
    names_given: u64,
    /// The latest era of any group of this process.
    pub(crate) era: u64,
    /// Whether data is on the move, so that polling again soon is worthwhile.
    pub(crate) lively: bool,
}

impl Post {
    pub(crate) fn new(wire: Wire, rank: usize, ranks: usize) -> Self {
        Self {
            wire: Some(wire),
            rank,
            inbox: HashMap::new(),
            heads: HashMap::new(),
            errands: Vec::new(),
            ended: HashMap::new(),
            aborted: None,
            left: vec![None; ranks],
            farewell_sent: false,
            names_given: 0,
            era: 0,
            lively: false,
        }
    }

    /// A number that no process has had before, and that is not zero.
    pub(crate) fn fresh_name(&mut self) -> u64 {
        self.names_given += 1;
        self.names_given * self.left.len() as u64 + self.rank as u64
    }

    /// Sends a copy of `note`, without waiting.
    pub(crate) fn write(&mut self, to: usize, address: Address, note: &[u8]) {
        let mut packet = header(address, NOTE);
        packet.extend(note);
        self.dispatch(to, WHOLE, packet);
    }

    /// Sends `data`, which is in use until the request, if there is one, completes.
    pub(crate) fn send(
        &mut self,
        to: usize,
        (address, stamp): (Address, Stamp),
        data: Span,
    ) -> Option<Request> {
        let mut packet = header(address, stamp);
        if data.len() <= SHORT {
            data.append_to(&mut packet);
            self.dispatch(to, WHOLE, packet);
            return None;
        }
        self.dispatch(to, HEAD, packet);
        self.outgoing().map(|wire| wire.send(data, to, BODY))
    }

    fn outgoing(&self) -> Option<&Wire> {
        self.wire.as_ref().filter(|_| !self.farewell_sent)
    }

    fn dispatch(&mut self, to: usize, tag: c_int, mut packet: Vec<u8>) {
        let Some(wire) = self.outgoing() else { return };
        // SAFETY: the packet is kept, unchanged, until the request is complete.
        let span = unsafe { Span::new(packet.as_mut_ptr(), packet.len()) };
        self.errands.push((wire.send(span, to, tag), packet));
    }

    /// Sorts whatever has arrived.
    pub(crate) fn fetch(&mut self) {
        self.lively = false;
        while let Some(arrival) = self.wire.as_ref().and_then(Wire::arrival) {
            self.lively = true;
            match arrival.tag {
                WHOLE => self.file(Letter::open(arrival)),
                HEAD => drop(self.heads.insert(arrival.from, Letter::open(arrival))),
                _ => {
                    let head = self.heads.remove(&arrival.from).expect("a body follows its head");
                    self.file(Letter { body: Some(arrival), ..head });
                }
            }
        }
    }

    fn file(&mut self, letter: Letter) {
        let (Address { group, topic, .. }, mut reader) = (letter.address, Reader(letter.note()));
        match topic {
            Topic::Ended => drop(self.ended.entry(group).or_insert_with(|| reader.error())),
            Topic::Aborted => self.note_abort(group.era, reader.error()),
            Topic::Left => self.left[letter.from] = Some(reader.text()),
            _ => self.inbox.entry(letter.address).or_default().push_back(letter),
        }
    }

    /// The first letter at `address` from this rank, or from any.
    pub(crate) fn peek(&self, address: Address, from: Option<usize>) -> Option<&Letter> {
        self.inbox.get(&address)?.iter().find(|letter| from.is_none_or(|from| letter.from == from))
    }

    pub(crate) fn take(&mut self, address: Address, from: usize) -> Option<Letter> {
        let letters = self.inbox.get_mut(&address)?;
        let letter = letters.remove(letters.iter().position(|letter| letter.from == from)?);
        if letters.is_empty() {
            self.inbox.remove(&address);
        }
        letter
    }

    /// Finishes errands, and throws away the letters that no call will ask for.
    pub(crate) fn tidy(&mut self) {
        if !self.ended.is_empty() || self.aborted.is_some() || self.farewell_sent {
            let unwanted = |address: &&Address| {
                self.farewell_sent
                    || address.topic != Topic::Shrink && self.failure(address.group).is_some()
            };
            let unwanted: Vec<Address> = self.inbox.keys().filter(unwanted).copied().collect();
            for address in unwanted {
                let letters = self.inbox.remove(&address).into_iter().flatten();
                letters.filter_map(|letter| letter.body).for_each(|body| self.discard(body));
            }
        }
        self.errands.retain_mut(|(request, _)| !request.test());
    }

    fn discard(&mut self, body: Arrival) {
        let mut bin = vec![0; body.len];
        // SAFETY: the bin is kept, untouched, until the request is complete.
        let span = unsafe { Span::new(bin.as_mut_ptr(), bin.len()) };
        self.errands.push((body.receive(span), bin));
    }

    pub(crate) fn has_errands(&self) -> bool {
        !self.errands.is_empty()
    }

    /// Why the group has ended, if it has.
    pub(crate) fn failure(&self, group: GroupId) -> Option<&Error> {
        let aborted = self.aborted.as_ref().filter(|(era, _)| group.era <= *era);
        self.ended.get(&group).or(aborted.map(|(_, error)| error))
    }

    /// Ends the group on all of its members, unless it has ended already.
    pub(crate) fn end(&mut self, group: GroupId, members: &[usize], error: &Error) {
        if self.failure(group).is_none() {
            self.ended.insert(group, error.clone());
            self.announce(
                members.iter().copied(),
                group,
                Topic::Ended,
                Writer::default().error(error),
            );
        }
    }

    /// Ends every group on every process.
    pub(crate) fn abort(&mut self, error: Error) {
        let everything = GroupId { name: 0, era: self.era };
        self.announce(
            0..self.left.len(),
            everything,
            Topic::Aborted,
            Writer::default().error(&error),
        );
        self.note_abort(self.era, error);
    }

    fn note_abort(&mut self, era: u64, error: Error) {
        if self.aborted.as_ref().is_none_or(|(known, _)| *known < era) {
            self.aborted = Some((era, error));
        }
    }

    fn announce(
        &mut self,
        to: impl Iterator<Item = usize>,
        group: GroupId,
        topic: Topic,
        note: Writer,
    ) {
        let own = self.rank;
        for rank in to.filter(|&rank| rank != own) {
            self.write(rank, Address { group, topic, number: 0 }, &note.0);
        }
    }

    /// How `rank` left, if it has. Every letter that it wrote has then been fetched.
    pub(crate) fn departure(&self, rank: usize) -> Option<&str> {
        self.left[rank].as_deref()
    }

    /// Makes this process's unfinished calls fail.
    pub(crate) fn leave(&mut self, how: &str) {
        self.left[self.rank] = Some(how.to_owned());
    }

    /// Writes this process's last letter, which tells the others how it left.
    pub(crate) fn send_farewell(&mut self, how: &str) {
        self.announce(
            0..self.left.len(),
            GroupId::default(),
            Topic::Left,
            Writer::default().text(how),
        );
        self.farewell_sent = true;
    }

    /// Whether every process has left, and nothing is on its way.
    pub(crate) fn is_over(&self) -> bool {
        self.left.iter().all(Option::is_some) && self.errands.is_empty()
    }

    /// Stops using MPI.
    pub(crate) fn close(&mut self) {
        let over = self.is_over();
        if let Some(wire) = self.wire.take().filter(|_| over) {
            wire.free();
        }
        // MPI may yet use the memory of any errand that is left.
        std::mem::forget(std::mem::take(&mut self.errands));
    }
}
