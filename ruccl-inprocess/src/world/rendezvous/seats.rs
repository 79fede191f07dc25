//! Where blocking collectives meet, without a lock.

use std::ptr;
use std::sync::Arc;

use ruccl_core::backend::{Call, Site};
use ruccl_core::{Error, ErrorKind, Result};

use super::inline::{Packed, Prepared};
use super::posting::Posting;
use super::signature::{SMALL_GROUP, Signature};
use super::stripes::{Stripe, Stripes};
use crate::executor::Job;
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering, Padded, UnsafeCell, fence};

pub(crate) struct Seats {
    seats: Box<[Seat]>,
    /// In a large group, how many members are seated.
    seated: Padded<AtomicUsize>,
    /// For each side, whether a member may be asleep in it.
    has_sleepers: Padded<[AtomicBool; 2]>,
    /// In a small group, one for each member that can run at once.
    stripes: Box<[Stripe]>,
}

struct Seat {
    slots: [Slot; 2],
    in_use: Padded<AtomicBool>,
    turn: UnsafeCell<Turn>,
}

/// The stamp, the signature and the start of the payload share one cache line. The payload begins 32
/// bytes in, so that no vector load of it spans two.
#[repr(C, align(128))]
struct Slot {
    /// The number of the call that is in the slot.
    stamp: AtomicU64,
    contents: UnsafeCell<Contents>,
}

#[repr(C)]
struct Contents {
    /// Valid while the member is seated, and once the meeting has started, until it is done.
    call: *const Call<'static>,
    packed: Packed,
}

/// A member's place in its group's order of calls, which one of its threads holds at a time.
#[derive(Default)]
pub(crate) struct Turn {
    /// The number of its last collective in this group.
    pub(crate) number: u64,
    /// Which of its slots the next meeting uses. This is the same for all members.
    pub(crate) side: usize,
    pub(crate) prepared: Option<Prepared>,
    /// What it last bound a striped call in.
    pub(crate) job: Option<Box<Job>>,
    /// What it last moved to the board with, kept for the next time.
    pub(crate) posting: Option<Arc<Posting>>,
}

impl Turn {
    /// The number that `call` will have. Numbers rise, and the phases of a method share their upper bits.
    #[inline]
    pub(crate) fn upcoming_number(&self, call: &Call<'_>) -> u64 {
        match call.form.phase {
            Some(1..) => self.number + 1,
            _ => (shown_number(self.number) + 1) << PHASE_BITS,
        }
    }

    /// Uses up the upcoming number.
    #[inline]
    pub(crate) fn next_number(&mut self, call: &Call<'_>) -> u64 {
        self.number = self.upcoming_number(call);
        self.number
    }
}

const PHASE_BITS: u32 = u16::BITS;

/// The number of a call as reports give it: from 1, counting a method made of several calls once.
#[inline]
pub(crate) fn shown_number(number: u64) -> u64 {
    number >> PHASE_BITS
}

// SAFETY: `in_use` guards `turn`, and the stamps order every access to the slots.
unsafe impl Sync for Seat {}
// SAFETY: the pointer is followed only while its `Call`, which is `Sync`, is being waited for.
unsafe impl Send for Seat {}

impl Seats {
    pub(crate) fn new(members: usize, cores: usize) -> Self {
        let slot = || Slot {
            stamp: AtomicU64::new(0),
            contents: UnsafeCell::new(Contents { packed: Packed::EMPTY, call: ptr::null() }),
        };
        let seat = |_| Seat {
            slots: [slot(), slot()],
            in_use: Padded::default(),
            turn: UnsafeCell::new(Turn::default()),
        };
        Self {
            seats: (0..members).map(seat).collect(),
            seated: Padded::default(),
            has_sleepers: Padded::default(),
            stripes: (0..members.min(cores).min(SMALL_GROUP)).map(|_| Stripe::default()).collect(),
        }
    }

    /// Gives `work` the turn of `member`, unless another thread of that rank has it. `blame` then completes
    /// the error.
    #[inline]
    pub(crate) fn with_turn<R>(
        &self,
        member: usize,
        work: impl FnOnce(&mut Turn) -> Result<R>,
        blame: impl FnOnce(Error) -> Error,
    ) -> Result<R> {
        struct Release<'a>(&'a AtomicBool);
        impl Drop for Release<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.store(false, Ordering::Release);
            }
        }
        let seat = &self.seats[member];
        if seat.in_use.swap(true, Ordering::Acquire) {
            let problem = "another thread of this rank is in a collective of the same group, so \
                           their order is undefined; give each thread a group of its own with `split`";
            return Err(blame(Error::new(ErrorKind::ConcurrentUse, problem)));
        }
        let _release = Release(&seat.in_use);
        // SAFETY: this thread raised the flag.
        seat.turn.with_mut(|turn| work(unsafe { &mut *turn }))
    }

    /// Seats `member` for call `number`. Returns whether it must look for the seats to be full, as
    /// everyone does in a small group, and the last to arrive in a large one.
    ///
    /// # Safety
    ///
    /// The gate was open, `side` is that of the member's turn, and `signature` is the call's. The
    /// call stays lent while the member is seated or in the meeting.
    #[inline]
    pub(crate) unsafe fn sit(
        &self,
        member: usize,
        side: usize,
        number: u64,
        call: &Call<'_>,
        (signature, line): (Option<Signature>, Option<Site>),
    ) -> bool {
        let slot = &self.seats[member].slots[side % 2];
        // SAFETY: everyone came to the last meeting, on the other side, and so has left this slot.
        slot.contents.with_mut(|contents| unsafe {
            (*contents).call = ptr::from_ref(call).cast();
            (*contents).packed.fill(call, signature, line);
        });
        slot.stamp.store(number, Ordering::Release);
        self.is_small() || self.seated.fetch_add(1, Ordering::AcqRel) == self.seats.len() - 1
    }

    /// Brings the next slot of `member` into this core's cache, for a payload of `bytes`. Its peers have
    /// copies of those lines, which the next call would otherwise have to wait to take from them.
    ///
    /// # Safety
    ///
    /// The caller is that member, has seen the seats full on `side`, and is still in that meeting.
    #[inline]
    pub(crate) unsafe fn warm_next(&self, member: usize, side: usize, bytes: usize) {
        let contents = &self.seats[member].slots[side ^ 1].contents;
        // SAFETY: everyone has come to this meeting, and so has left the slots on the other side.
        contents.with_mut(|contents| unsafe { (*contents).packed.warm(bytes) });
    }

    /// Counts `members` as having left. It is not a reset, because a member may have stamped its slot
    /// and have yet to count itself.
    #[inline]
    pub(crate) fn vacate(&self, members: usize) {
        if !self.is_small() {
            self.seated.fetch_sub(members, Ordering::AcqRel);
        }
    }

    pub(crate) fn note_sleeper(&self, side: usize) {
        self.has_sleepers[side].store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_seated(&self, member: usize, number: u64) -> bool {
        self.seats[member].slots.iter().any(|slot| slot.stamp.load(Ordering::Acquire) == number)
    }

    #[inline]
    pub(crate) fn are_full(&self, side: usize, number: u64) -> bool {
        self.seats.iter().all(|seat| seat.slots[side % 2].stamp.load(Ordering::Acquire) == number)
    }

    /// Whether the caller must wake the members of a meeting that had no leader. Only one of them
    /// does, since a second would rouse those who are already asleep in the next.
    #[inline]
    pub(crate) fn claim_sleepers(&self, side: usize) -> bool {
        fence(Ordering::SeqCst);
        self.has_sleepers[side].load(Ordering::Relaxed)
            && self.has_sleepers[side].swap(false, Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn is_small(&self) -> bool {
        self.seats.len() <= SMALL_GROUP
    }

    #[inline]
    pub(crate) fn stripes(&self, number: u64) -> Stripes<'_> {
        Stripes { all: &self.stripes, number }
    }

    /// Each member's call, as it was packed.
    ///
    /// # Safety
    ///
    /// The caller has seen the seats full, and is in that meeting for as long as it uses them.
    #[inline]
    pub(crate) unsafe fn packed<'a>(&'a self, side: usize) -> impl Fn(usize) -> &'a Packed + Copy {
        let (seats, side) = (&self.seats[..], side % 2);
        // SAFETY: the member writes this slot next after the caller has come to a later meeting.
        move |member| seats[member].slots[side].contents.with(|it| unsafe { &(*it).packed })
    }

    /// # Safety
    ///
    /// The caller has started the meeting on this side, and it is not done.
    #[inline]
    pub(crate) unsafe fn call(&self, member: usize, side: usize) -> &Call<'_> {
        // SAFETY: no member leaves a meeting that has started, or ends its call, before it is done.
        self.seats[member].slots[side].contents.with(|contents| unsafe { &*(*contents).call })
    }
}
