//! What processes send each other: a header, and then a buffer's data or an encoded value.

use ruccl_core::backend::Encode;
use ruccl_core::{Error, Result};

use crate::raw::{Probed, Request};
use crate::span::Span;

/// Identifies a group on all of its members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Numbered by the collective's place in its group's order.
    Collective,
    /// A send that waits for its receive, numbered by the tag.
    Offer,
    /// The id of an offer that its sender wants back, numbered by the tag.
    Withdrawal,
    /// The receive that took an offer, or none if it was withdrawn, numbered by the offer's id.
    Answer,
    /// The data that was offered, numbered by the offer's id.
    Delivery,
    /// The sender wants to be in a group that lists the receiver.
    Listing,
    /// Calls of `group` have listed different ranks.
    ListsDiffer,
    /// The sender is a survivor, numbered by the shrinks that came before.
    Shrink,
    /// The group has ended.
    Ended,
    /// Every group of this generation or an earlier one has ended.
    Aborted,
    /// The sender will send no more.
    Departure,
}

impl Topic {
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
            Ended,
            Aborted,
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

/// Says what a packet's data is, so that none is taken for another call's or another type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signature {
    /// A hash of the call's arguments.
    pub(crate) form: u64,
    /// A hash of the type's name.
    pub(crate) element: u64,
    pub(crate) len: usize,
}

impl Encode for Signature {
    fn encode(&self, bytes: &mut Vec<u8>) {
        ((self.form, self.element), self.len).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        Encode::decode(bytes).map(|((form, element), len)| Self { form, element, len })
    }
}

/// The signature of a packet that holds an encoded value, and no buffer's data.
pub(crate) const CONTROL: Signature = Signature { form: 0, element: 0, len: usize::MAX };

pub(crate) struct Header {
    pub(crate) envelope: Envelope,
    pub(crate) signature: Signature,
    /// Whether the data is the sender's next message.
    pub(crate) has_body: bool,
}

impl Encode for Header {
    fn encode(&self, bytes: &mut Vec<u8>) {
        let Envelope { group, topic, number } = self.envelope;
        // One allocation then holds the whole of a small call's packet.
        bytes.reserve(192);
        (group, (topic as usize, number)).encode(bytes);
        (self.signature, u64::from(self.has_body)).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let (group, (code, number)): (_, (usize, _)) = Encode::decode(bytes)?;
        let unknown = || Error::device(format!("a peer sent a packet of the unknown topic {code}"));
        let topic = *Topic::ALL.get(code).ok_or_else(unknown)?;
        let (signature, has_body): (_, u64) = Encode::decode(bytes)?;
        Ok(Self { envelope: Envelope { group, topic, number }, signature, has_body: has_body != 0 })
    }
}

/// A packet that has arrived.
pub(crate) struct Packet {
    /// The sender's rank in the world.
    pub(crate) from: usize,
    pub(crate) header: Header,
    /// Its place among all that this process has received.
    pub(crate) arrival: u64,
    /// What followed the header in its message.
    payload: Vec<u8>,
    /// Data that is a message of its own, and is still with the sender.
    body: Option<Probed>,
}

impl Packet {
    pub(crate) fn read(message: Probed, arrival: u64) -> Result<Self> {
        let (from, mut payload) = (message.from, message.read());
        let mut rest = &payload[..];
        let header = Header::decode(&mut rest)?;
        payload.drain(..payload.len() - rest.len());
        Ok(Self { from, header, arrival, payload, body: None })
    }

    pub(crate) fn with_body(self, body: Probed) -> Self {
        Self { body: Some(body), ..self }
    }

    /// The value that a control packet starts with.
    pub(crate) fn decode<T: Encode>(&self) -> Result<T> {
        T::decode(&mut &self.payload[..])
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
