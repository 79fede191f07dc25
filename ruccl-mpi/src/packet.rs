//! What processes send each other: a header, and then a buffer's data or an encoded value.

use ruccl_core::backend::{Encode, Summary};
use ruccl_core::{Error, Result};
use smallvec::SmallVec;

use crate::raw::{Probed, Request};
use crate::span::Span;

/// Identifies a group on all of its members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId {
    pub(crate) number: u64,
    /// Rises with each shrink, so that an abort does not end the groups that are made after it.
    pub(crate) generation: u64,
}

impl Encode for GroupId {
    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.number, self.generation).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        Encode::decode(bytes).map(|(number, generation)| Self { number, generation })
    }
}

/// How a rank left.
#[derive(Clone)]
pub(crate) enum Departure {
    Returned,
    /// With words such as "panicked".
    Failed(String),
}

impl Departure {
    pub(crate) fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Returned => "returned",
            Self::Failed(how) => how,
        }
    }
}

impl Encode for Departure {
    fn encode(&self, bytes: &mut Vec<u8>) {
        self.is_failure().then(|| self.text().to_owned()).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        Ok(Option::decode(bytes)?.map_or(Self::Returned, Self::Failed))
    }
}

/// A send that waits for its receive. Its header, and then short data, follow it in its packet.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    /// Numbers the packets that follow.
    pub(crate) id: u64,
    /// The sender's rank in the group.
    pub(crate) sender: usize,
    pub(crate) tag: u32,
    /// The size of its encoded header, or 0 if it has none.
    pub(crate) header_bytes: u32,
    pub(crate) len: usize,
    /// A hash of what the send and its receive must agree on, except the length.
    pub(crate) fingerprint: u64,
}

impl Offer {
    pub(crate) const LEN: usize = 5 * size_of::<u64>();
}

impl Encode for Offer {
    #[inline]
    fn encode(&self, bytes: &mut Vec<u8>) {
        let Self { id, sender, tag, header_bytes, len, fingerprint } = *self;
        let halves = u64::from(header_bytes) << 32 | u64::from(tag);
        let words = [id, sender as u64, halves, len as u64, fingerprint];
        bytes.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    #[inline]
    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let cut = || Error::device("a peer sent a cut offer");
        let words = bytes.split_off(..Self::LEN).ok_or_else(cut)?.as_chunks().0;
        let [id, sender, halves, len, fingerprint] =
            std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        let [sender, len] = [sender, len].map(|word| word as usize);
        let (tag, header_bytes) = (halves as u32, (halves >> 32) as u32);
        Ok(Self { id, sender, tag, header_bytes, len, fingerprint })
    }
}

/// What has become of an offer.
pub(crate) enum Answer {
    Withdrawn,
    /// A receive has taken it, and is sure that the two agree.
    Accepted,
    /// This receive has taken it, and wants the send's summary, so that both can judge the pair.
    Doubted(Box<Summary>),
}

impl Encode for Answer {
    fn encode(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Withdrawn => None,
            Self::Accepted => Some(None),
            Self::Doubted(summary) => Some(Some(Summary::clone(summary))),
        }
        .encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        Ok(match Encode::decode(bytes)? {
            None => Self::Withdrawn,
            Some(None) => Self::Accepted,
            Some(Some(summary)) => Self::Doubted(Box::new(summary)),
        })
    }
}

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Numbered by the collective's place in its group's order.
    Collective,
    /// A send that waits for its receive.
    Offer,
    /// The sender wants an offer back, numbered by its id.
    Withdrawal,
    /// What has become of an offer, numbered by its id.
    Answer,
    /// The data that was offered, numbered by the offer's id.
    Delivery,
    /// The sender wants to be in a group that lists the receiver.
    Listing,
    /// Calls of `group` have listed different ranks.
    ListsDiffer,
    /// The sender is a survivor, numbered by the shrinks that came before.
    Shrink,
    /// The survivors have gone on without the receiver.
    LeftOut,
    /// The group has ended.
    Ended,
    /// Every group of this generation or an earlier one has ended.
    Aborted,
    /// The sender asks what the receiver waits for, numbered by the sender.
    Question,
    /// The answer to that, with its number.
    Status,
    /// The sender has printed the notice of a stall.
    StallReported,
    /// The sender will send no more.
    Departure,
}

impl Topic {
    /// Whether it waits in the inbox for a call to take it.
    #[inline]
    pub(crate) fn is_for_a_call(self) -> bool {
        use Topic::*;
        matches!(self, Collective | Answer | Delivery | Listing | ListsDiffer | Shrink)
    }

    /// Each at the position that it casts to.
    const ALL: &[Self] = {
        use Topic::*;
        &[
            Collective,
            Offer,
            Withdrawal,
            Answer,
            Delivery,
            Listing,
            ListsDiffer,
            Shrink,
            LeftOut,
            Ended,
            Aborted,
            Question,
            Status,
            StallReported,
            Departure,
        ]
    };
}

/// What a packet is matched by, besides its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub(crate) group: GroupId,
    pub(crate) topic: Topic,
    pub(crate) number: u64,
}

impl Envelope {
    /// For a packet that concerns no group.
    pub(crate) fn of_process(topic: Topic, number: u64) -> Self {
        Self { group: GroupId::default(), topic, number }
    }
}

/// A hash of a call's arguments, so that no data is taken for another call's or another type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signature(pub(crate) u64);

impl Signature {
    /// For a packet that holds an encoded value, and not only a buffer's data.
    pub(crate) const NONE: Self = Self(0);
}

pub(crate) struct Header {
    pub(crate) envelope: Envelope,
    pub(crate) signature: Signature,
    /// Its place among all that its sender has sent to its receiver.
    pub(crate) sequence: u64,
    /// Whether the data is a message of its own.
    pub(crate) has_body: bool,
}

impl Header {
    pub(crate) const LEN: usize = 42;

    #[inline]
    pub(crate) fn to_bytes(&self) -> [u8; Self::LEN] {
        let Envelope { group, topic, number } = self.envelope;
        let words = [group.number, group.generation, number, self.signature.0, self.sequence];
        let mut bytes = [0; Self::LEN];
        bytes[..40].copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
        (bytes[40], bytes[41]) = (topic as u8, self.has_body.into());
        bytes
    }

    #[inline]
    fn from_bytes(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        let group = GroupId { number: word(0), generation: word(1) };
        let envelope =
            Envelope { group, topic: *Topic::ALL.get(usize::from(bytes[40]))?, number: word(2) };
        let (signature, sequence) = (Signature(word(3)), word(4));
        Some(Self { envelope, signature, sequence, has_body: bytes[41] != 0 })
    }
}

/// A packet that has arrived. It is kept in a box, since it changes hands several times.
pub(crate) struct Packet {
    /// The sender's rank in the world.
    pub(crate) from: usize,
    pub(crate) header: Header,
    /// What followed the header in its message.
    payload: SmallVec<[u8; 96]>,
    /// Data that is a message of its own, and is still with the sender.
    body: Option<Probed>,
}

impl Packet {
    #[inline]
    pub(crate) fn read(from: usize, message: &[u8]) -> Result<Box<Self>> {
        let parts = message.split_first_chunk();
        let parts = parts.and_then(|(header, rest)| Some((Header::from_bytes(header)?, rest)));
        let (header, payload) = parts.ok_or_else(|| Error::device("a peer sent no packet"))?;
        let mut packet = Box::new(Self { from, header, payload: SmallVec::new(), body: None });
        packet.payload.extend_from_slice(payload);
        Ok(packet)
    }

    /// Data waits with its sender for the call's memory. A value is fetched now.
    pub(crate) fn set_body(&mut self, body: Probed) {
        match self.header.signature {
            Signature::NONE => self.payload = body.read().into(),
            _ => self.body = Some(body),
        }
    }

    /// The bytes of a packet that has no signature.
    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The value that they start with.
    #[inline]
    pub(crate) fn decode<T: Encode>(&self) -> Result<T> {
        T::decode(&mut self.payload())
    }

    /// The bytes of its data.
    pub(crate) fn len(&self) -> usize {
        self.body.as_ref().map_or(self.payload.len(), |body| body.len)
    }

    /// Moves its data to `span`, at once or by the time that the request completes.
    pub(crate) fn receive(self, span: Span) -> Option<Request> {
        if self.body.is_none() {
            span.fill(&self.payload);
        }
        self.body.map(|body| body.receive(span))
    }
}
