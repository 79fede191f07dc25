//! Where a blocking send meets its blocking receive, without a lock or a leader.
//!
//! Each end *offers* its half in a slot of its own, and the two have met once each has seen the other's
//! offer. `PROTOCOL.md` says why they cannot disagree about that.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;

use ruccl_core::backend::{Direction, Message};

use super::signature::{NAMES_CAPACITY, names_len, type_code, write_names};
use super::stripes::{Stripe, Stripes};
use crate::executor::copy_bytes;
use crate::sync::{AtomicBool, AtomicU64, Ordering, Padded, SetOnce, UnsafeCell, fence};

/// The most members of a group that has channels.
pub(crate) const LARGEST_GROUP: usize = 64;

/// The largest message that a slot holds. A larger one is copied from buffer to buffer, in two stripes.
const CAPACITY: usize = 4096;

/// The largest message of a channel. Beyond it, a leader's finer items and streaming are worth their price.
pub(crate) const LARGEST_MESSAGE: usize = 2 << 20;

/// How many channels lead from one member to another. A message's tag picks one, and a prime keeps
/// round numbers apart.
const CHANNELS_A_PAIR: usize = 7;

/// About the most channels that lead to one member, since each takes 17 KB for as long as its group lasts.
const MOST_CHANNELS: usize = 32;

/// The channels that lead to one member, each made when it is first used.
#[derive(Default)]
pub(crate) struct Channels {
    all: SetOnce<Box<[SetOnce<Box<Channel>>]>>,
    /// The protocol does not depend on it, so loom need not see it.
    made: AtomicUsize,
}

struct Channel {
    sender: End,
    receiver: End,
    /// For a message that is too large for a slot.
    stripes: [Stripe; 2],
}

struct End {
    /// Boxed one by one, since a debug build would copy the whole channel several times on the stack.
    slots: [Box<Slot>; 2],
    owner: Padded<Owner>,
}

struct Owner {
    in_use: AtomicBool,
    /// The number of the next meeting, which is the same at both ends once both have left the last.
    number: UnsafeCell<u64>,
}

/// The stamp, the envelope and the start of the payload share one cache line.
#[repr(C, align(128))]
struct Slot {
    /// The number of the meeting for which it is on offer, or 0.
    stamp: AtomicU64,
    contents: UnsafeCell<Contents>,
}

#[repr(C)]
struct Contents {
    /// The tag, length and element type.
    envelope: u64,
    names_len: usize,
    /// The message's names, and then the bytes that are sent, or else the address of the end's buffer.
    payload: [MaybeUninit<u8>; NAMES_CAPACITY + CAPACITY],
}

// SAFETY: `in_use` guards `number`, and the stamps order every access to the slots.
unsafe impl Sync for End {}

impl Channels {
    /// Takes the end that `message` uses, of the channel from `sender` in a group of `size`. There is
    /// none while another message has it or another thread is making it, or if there are too many. A
    /// message whose names do not fit a slot has none either.
    #[inline]
    pub(crate) fn claim<'a>(
        &'a self,
        (sender, size): (usize, usize),
        message: &'a Message,
    ) -> Option<Claim<'a>> {
        let names_len = Some(names_len(message.key())).filter(|&len| len <= NAMES_CAPACITY)?;
        let all = self
            .all
            .get_or_set(|| (0..size * CHANNELS_A_PAIR).map(|_| SetOnce::default()).collect())?;
        let place = &all[sender * CHANNELS_A_PAIR + message.tag as usize % CHANNELS_A_PAIR];
        let has_room = || self.made.fetch_add(1, Ordering::Relaxed) < MOST_CHANNELS;
        let channel = place.get().or_else(|| has_room().then(|| place.get_or_set(Channel::new))?);
        let Channel { sender, receiver, stripes } = &**channel?;
        let is_send = message.direction == Direction::Send;
        let (own, other) = if is_send { (sender, receiver) } else { (receiver, sender) };
        if own.owner.in_use.swap(true, Ordering::Acquire) {
            return None;
        }
        // SAFETY: this thread raised the flag.
        let number = own.owner.number.with(|number| unsafe { *number });
        let side = (number % 2) as usize;
        let (owner, own, other) = (&own.owner.0, &own.slots[side], &other.slots[side]);
        Some(Claim { message, names_len, owner, own, other, stripes, number })
    }
}

impl Channel {
    #[cold]
    fn new() -> Box<Self> {
        let payload = [MaybeUninit::uninit(); NAMES_CAPACITY + CAPACITY];
        let contents = || Contents { envelope: 0, names_len: 0, payload };
        let slot =
            || Box::new(Slot { stamp: AtomicU64::new(0), contents: UnsafeCell::new(contents()) });
        let owner = || Owner { in_use: AtomicBool::new(false), number: UnsafeCell::new(1) };
        let end = || End { slots: [slot(), slot()], owner: Padded(owner()) };
        Box::new(Self { sender: end(), receiver: end(), stripes: Default::default() })
    }
}

/// One end of a channel, held for one message until this is dropped.
pub(crate) struct Claim<'a> {
    message: &'a Message,
    /// It is within `NAMES_CAPACITY`.
    names_len: usize,
    owner: &'a Owner,
    own: &'a Slot,
    other: &'a Slot,
    stripes: &'a [Stripe; 2],
    number: u64,
}

impl<'a> Claim<'a> {
    #[inline]
    fn bytes(&self) -> usize {
        self.message.region.len() * self.message.element.size()
    }

    #[inline]
    fn envelope(&self) -> u64 {
        const _: () = assert!(LARGEST_MESSAGE < 1 << 24);
        let Message { tag, region, element, .. } = *self.message;
        u64::from(tag) << 32 | (region.len() as u64) << 8 | u64::from(type_code(element))
    }

    /// Puts the message on offer.
    ///
    /// # Safety
    ///
    /// It is lent, on the host, and within [`LARGEST_MESSAGE`]. The caller issues a sequentially consistent fence
    /// next, and later either [takes](Self::take) the meeting or [retracts](Self::retract) the offer.
    #[inline]
    pub(crate) unsafe fn offer(&self) {
        // SAFETY: the other end came to the last meeting, on the other side, and so has left this slot.
        // It has read no offer that was retracted. The payload has room for the names and for the data.
        self.own.contents.with_mut(|contents| unsafe {
            ((*contents).envelope, (*contents).names_len) = (self.envelope(), self.names_len);
            let mut payload = (&raw mut (*contents).payload).cast::<u8>();
            if self.names_len > 0 {
                write_names(self.message.key(), |bytes| {
                    payload.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    payload = payload.add(bytes.len());
                });
            }
            if self.bytes() > CAPACITY {
                payload.cast::<*mut u8>().write_unaligned(self.message.region.address());
            } else if self.message.direction == Direction::Send {
                payload.copy_from_nonoverlapping(self.message.region.address(), self.bytes());
            }
        });
        self.own.stamp.store(self.number, Ordering::Release);
    }

    /// Whether the other end is on offer. One that sees so while it is on offer itself has met it.
    #[inline]
    pub(crate) fn is_answered(&self) -> bool {
        self.other.stamp.load(Ordering::Acquire) == self.number
    }

    /// Takes the offer back, and returns whether it could. If not, the ends have met.
    pub(crate) fn retract(&self) -> bool {
        let is_answered_after = |stamp| {
            self.own.stamp.store(stamp, Ordering::Release);
            fence(Ordering::SeqCst);
            self.is_answered()
        };
        // An end that is on offer may have seen this one, so the offer must be made again.
        while is_answered_after(0) {
            if is_answered_after(self.number) {
                return false;
            }
        }
        true
    }

    /// Takes part in the meeting.
    ///
    /// # Safety
    ///
    /// The ends have met, and the message stays lent until it has been delivered or found to differ.
    #[inline]
    pub(crate) unsafe fn take(self) -> Met<'a> {
        // SAFETY: the other end can no longer retract, and writes this slot next after this end has come
        // to a later meeting. Each end wrote as many bytes of names as it says. Equal envelopes and names mean
        // equal lengths, and this thread holds the flag.
        unsafe {
            self.owner.number.with_mut(|number| *number += 1);
            self.other.contents.with(|contents| {
                let start = |of: *const Contents| (&raw const (*of).payload).cast::<u8>();
                let names =
                    |of: *const Contents| std::slice::from_raw_parts(start(of), self.names_len);
                let is_same = ((*contents).envelope, (*contents).names_len)
                    == (self.envelope(), self.names_len)
                    && (self.names_len == 0
                        || self.own.contents.with(|own| names(own) == names(contents)));
                if !is_same {
                    return Met::Differently;
                }
                let payload = start(contents).add(self.names_len);
                if self.bytes() > CAPACITY {
                    let other = payload.cast::<*mut u8>().read_unaligned();
                    return Met::ToCopy(Transfer { claim: self, other });
                }
                if self.message.direction == Direction::Recv {
                    payload.copy_to_nonoverlapping(self.message.region.address(), self.bytes());
                }
                Met::AndDelivered
            })
        }
    }
}

/// How two ends have met.
pub(crate) enum Met<'a> {
    /// With different tags, names, types or lengths.
    Differently,
    AndDelivered,
    ToCopy(Transfer<'a>),
}

/// A message whose ends have met, and whose stripes either may copy. Neither leaves before it is done.
pub(crate) struct Transfer<'a> {
    claim: Claim<'a>,
    /// The other end's buffer.
    other: *mut u8,
}

impl Transfer<'_> {
    #[inline]
    pub(crate) fn stripes(&self) -> Stripes<'_> {
        Stripes { all: self.claim.stripes, number: self.claim.number }
    }

    /// Copies one half of the bytes, as [`Stripes::run`] does.
    #[inline]
    pub(crate) fn copy(&self, stripe: usize) -> bool {
        let (message, bytes) = (self.claim.message, self.claim.bytes());
        let (own, is_send) = (message.region.address(), message.direction == Direction::Send);
        let (from, to) = if is_send { (own, self.other) } else { (self.other, own) };
        let [start, end] = [stripe, stripe + 1].map(|halves| bytes * halves / 2);
        // SAFETY: both buffers have this length, and stay lent until the stripes are done, as `take` requires.
        // One is borrowed mutably, and the stripe is this thread's alone.
        self.stripes()
            .run(stripe, || unsafe { copy_bytes(from.add(start), to.add(start), end - start) })
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.owner.in_use.store(false, Ordering::Release);
    }
}
