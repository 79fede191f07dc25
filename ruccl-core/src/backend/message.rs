//! One rank's half of a point-to-point transfer, with its types erased.

use std::ops::Range;
use std::panic::Location;

use super::entered::enter;
use super::lending::{outside, outside_group};
use super::{
    Call, Claim, Counts, Entered, Form, Key, Loans, Names, Operation, Participant, Region, Site,
};
use crate::buffer::{Lender, Shape};
use crate::{Buffer, BufferMut, Element, ElementType, Error, ErrorKind, InProcessDevice, Result};

/// Which half of a transfer a [`Message`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// A send. It ends only once it has been received, whatever its size.
    Send,
    /// A receive, which takes the first send with its peer and tag. Their types and lengths must agree.
    Recv,
    /// A probe, which waits for a send and reports its sender and length without receiving it.
    Probe,
}

/// A send, a receive or a probe.
///
/// It prints as in `send(8 x f32, to 1, tag 0) at src/train.rs:12`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    /// Where the user made the call.
    pub site: Site,
    /// Whether this is a send, a receive or a probe.
    pub direction: Direction,
    /// The other rank, in the group's numbering. In a receive or a probe, `None` matches any
    /// sender.
    pub peer: Option<usize>,
    /// The tag that both halves must have.
    pub tag: u32,
    /// The type of the program's elements.
    pub element: ElementType,
    /// The memory to send, or to receive into.
    pub region: Region,
    /// Whether the caller continues with other work while the message is pending.
    pub background: bool,
    /// The error, if this rank's arguments are invalid. `peer` may then be outside the group.
    pub refusal: Option<Error>,
    /// The engine of this rank's device, if it has one.
    pub entered: Option<Entered>,
    /// The message's label, and the name of its group.
    pub names: Names,
    /// Whether this receive or probe matches any tag, and ignores `tag`.
    pub any_tag: bool,
    /// Whether this receive takes a send of any shape that fits in its region.
    pub may_be_shorter: bool,
    /// Whether this probe should reserve the send that it finds, and return an
    /// [`Outcome::claim`](super::Outcome::claim).
    ///
    /// A claimed send is hidden from other probes and receives, and cannot be cancelled. A back end
    /// may ignore this field if no rank has two threads and nothing is cancelled.
    pub claims: bool,
    /// For a receive that follows a claiming probe, the send that it takes.
    pub claimed: Option<Claim>,
    pub(super) shape: Shape,
    /// The method that the user called, unless that is `send`, `recv` or `probe`.
    pub(super) method: Option<&'static str>,
}

impl Message {
    /// Inlined, this is only a few stores for a host slice.
    #[inline(always)]
    #[track_caller]
    fn new<T: Element>(
        direction: Direction,
        (peer, tag): (Option<usize>, u32),
        ranks: usize,
        lent: Result<((Region, Shape), Option<Entered>)>,
    ) -> Self {
        let mut message = Self {
            site: Location::caller(),
            direction,
            peer,
            tag,
            element: T::TYPE,
            region: Region::EMPTY,
            background: false,
            refusal: None,
            entered: None,
            names: Names::default(),
            any_tag: false,
            may_be_shorter: false,
            claims: false,
            claimed: None,
            shape: Shape::new(),
            method: None,
        };
        match (peer.filter(|&peer| peer >= ranks), lent) {
            (Some(stranger), _) => message.refusal = Some(outside("peer", stranger, ranks)),
            (None, Err(error)) => message.refusal = Some(error),
            (None, Ok(((region, shape), entered))) => {
                (message.region, message.shape, message.entered) = (region, shape, entered);
            }
        }
        message
    }

    pub(crate) fn of_method(self, method: &'static str) -> Self {
        Self { method: Some(method), ..self }
    }

    /// Makes it a probe that claims its send.
    pub(crate) fn claiming(self) -> Self {
        Self { claims: true, ..self }
    }

    /// Makes it the receive for the send that a probe has `claimed`.
    pub(crate) fn taking(self, claimed: Option<Claim>) -> Self {
        Self { claimed, ..self }
    }

    pub(crate) fn with_tag(self, tag: Option<u32>) -> Self {
        Self { tag: tag.unwrap_or(0), any_tag: tag.is_none(), ..self }
    }

    pub(crate) fn up_to(self, tag: Option<u32>) -> Self {
        Self {
            may_be_shorter: true,
            shape: Shape::new(),
            ..self.with_tag(tag).of_method("recv_up_to")
        }
    }

    #[track_caller]
    pub(crate) fn probe<T: Element>(peer: Option<usize>, tag: u32, ranks: usize) -> Self {
        Self::new::<T>(
            Direction::Probe,
            (peer, tag),
            ranks,
            Ok(((Region::EMPTY, Shape::new()), None)),
        )
    }

    /// Returns an empty message, for a layer that then sets its own region.
    #[doc(hidden)]
    #[track_caller]
    pub fn without_buffer(direction: Direction, peer: Option<usize>, tag: Option<u32>) -> Self {
        Self { direction, ..Self::probe::<u8>(peer, 0, usize::MAX).with_tag(tag) }
    }

    /// Returns the values that must be equal in the matching send or receive. The peer and the tag
    /// are not among them, since they only select the match.
    #[inline(always)]
    pub fn key(&self) -> Key<'_> {
        // Every field is named, so that a new one has to be put in the key or left out on purpose.
        #[rustfmt::skip]
        let Self {
            element, region, names, may_be_shorter, shape,
            site: _, direction: _, peer: _, tag: _, any_tag: _, claims: _, claimed: _,
            background: _, refusal: _, entered: _, method: _,
        } = self;
        Key {
            group_name: names.group(),
            label: names.label(),
            operation: None,
            phase: None,
            terms: names.terms(),
            is_translation: names.original().is_some(),
            element: *element,
            op: None,
            len: (!may_be_shorter).then_some(region.len),
            counts: Counts::Even,
            shape,
        }
    }

    /// The dimensions that the other half's buffer must have. If empty, any shape matches.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether the message can take a fast path: a send or a receive of host memory, with one valid
    /// peer, and only a tag, names, a type and a length to compare.
    #[doc(hidden)]
    #[inline]
    pub fn is_simple(&self) -> bool {
        #[rustfmt::skip]
        let Key {
            terms, is_translation, len, shape,
            group_name: _, label: _, element: _, operation: _, phase: _, op: _, counts: _,
        } = self.key();
        self.direction != Direction::Probe
            && self.peer.is_some()
            && self.claimed.is_none()
            && !(self.any_tag || self.region.on_device() || is_translation)
            && self.refusal.is_none()
            && self.entered.is_none()
            && len.is_some()
            && terms.is_empty()
            && shape.is_empty()
    }

    /// If the peer is outside the group, adds the group's `members` to the refusal.
    #[inline]
    pub(crate) fn explain_peer(&mut self, members: &[usize]) {
        if let Some(peer) = self.peer.filter(|&peer| peer >= members.len()) {
            self.refusal = Some(outside_group("peer", peer, members));
        }
    }

    /// Narrows the message to the elements in `range`. If that is out of bounds, the message gets a
    /// `refusal`.
    #[must_use]
    pub fn slice(mut self, range: Range<usize>) -> Self {
        match self.region.slice(range.clone(), self.element) {
            Some(region) => (self.region, self.shape) = (region, Shape::new()),
            None => {
                let len = self.region.len();
                let problem =
                    format!("the range {range:?} is not within a buffer of {len} elements");
                self.refusal.get_or_insert_with(|| Error::new(ErrorKind::OutOfBounds, problem));
            }
        }
        self
    }

    /// Converts the message to a call in a two-rank collective. The sender has only an input, and
    /// the receiver only an output.
    pub fn to_call(&self) -> Call<'static> {
        let form = Form { site: self.site, ..Form::new("send", Operation::Custom("send".into())) };
        let (input, output) = match self.direction {
            Direction::Send => (self.region, Region::EMPTY),
            Direction::Recv | Direction::Probe => (Region::EMPTY, self.region),
        };
        let (element, len, entered) = (self.element, self.region.len(), self.entered.clone());
        Call { element, len, input, output, entered, ..Call::new(form) }
    }
}

impl<'a> Loans<'a> {
    /// Borrows the input of a send.
    #[inline(always)]
    #[track_caller]
    pub fn send<D: InProcessDevice, I: Buffer<D> + ?Sized>(
        &mut self,
        participant: Participant<'a, D>,
        input: &'a I,
        peer: usize,
        tag: u32,
    ) -> Message {
        let lender = Lender::of(participant.device);
        let lent = self.read(input, lender).and_then(|lent| Ok((lent, enter(lender.engine)?)));
        Message::new::<I::Element>(Direction::Send, (Some(peer), tag), participant.ranks, lent)
    }

    /// Borrows the output of a receive.
    #[inline(always)]
    #[track_caller]
    pub fn recv<D: InProcessDevice, O: BufferMut<D> + ?Sized>(
        &mut self,
        participant: Participant<'a, D>,
        output: &'a mut O,
        peer: Option<usize>,
        tag: u32,
    ) -> Message {
        let lender = Lender::of(participant.device);
        let lent = self.write(output, lender).and_then(|lent| Ok((lent, enter(lender.engine)?)));
        Message::new::<O::Element>(Direction::Recv, (peer, tag), participant.ranks, lent)
    }
}
