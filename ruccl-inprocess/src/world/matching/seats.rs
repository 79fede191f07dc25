//! Where blocking collectives meet, without a lock.

use std::mem::MaybeUninit;
use std::ptr;

use ruccl_core::backend::{Call, Outcome};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::inline::{self, Projections, Signature};
use super::wait::Target;
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering, Padded, UnsafeCell, fence};

/// In groups up to this size everyone watches everyone. Beyond it, that many reads cost more than a
/// shared counter. Loom can run only a few threads, so to it three ranks are a large group.
pub(super) const SMALL_GROUP: usize = if cfg!(ruccl_loom) { 2 } else { 16 };

pub(super) struct Seats {
    seats: Box<[Seat]>,
    /// In a large group, how many members are seated.
    seated: Padded<AtomicUsize>,
    /// For each side, whether a member may be asleep in it.
    drowsy: Padded<[AtomicBool; 2]>,
}

struct Seat {
    slots: [Slot; 2],
    in_use: Padded<AtomicBool>,
    own: UnsafeCell<Own>,
}

/// The stamp, the signature and the start of the payload share one cache line.
#[repr(C, align(128))]
struct Slot {
    /// The number of the call that is in the slot.
    stamp: AtomicU64,
    contents: UnsafeCell<Contents>,
}

#[repr(C)]
pub(super) struct Contents {
    /// Present if the call can be served from the payloads.
    pub(super) signature: Option<Signature>,
    pub(super) payload: [MaybeUninit<u8>; inline::CAPACITY],
    /// Valid while the member is seated, and once the meeting has started, until it is done.
    call: *const Call<'static>,
}

/// What only the member itself uses.
#[derive(Default)]
pub(super) struct Own {
    /// How many collectives it has called in this group.
    calls: u64,
    /// Which of its slots the next meeting uses. This is the same for all members.
    side: usize,
    projections: Projections,
}

impl Own {
    /// The number of its next collective, from 1.
    pub(super) fn upcoming_number(&self) -> u64 {
        self.calls + 1
    }

    /// Uses up the upcoming number.
    #[inline]
    pub(super) fn next_number(&mut self) -> u64 {
        self.calls += 1;
        self.calls
    }
}

// SAFETY: `in_use` guards `own`, and the stamps order every access to the slots.
unsafe impl Sync for Seat {}
// SAFETY: the pointer is followed only while its `Call`, which is `Sync`, is being waited for.
unsafe impl Send for Seat {}

impl Seats {
    pub(super) fn new(members: usize) -> Self {
        let slot = || Slot {
            stamp: AtomicU64::new(0),
            contents: UnsafeCell::new(Contents {
                signature: None,
                payload: [MaybeUninit::uninit(); inline::CAPACITY],
                call: ptr::null(),
            }),
        };
        let seat = |_| Seat {
            slots: [slot(), slot()],
            in_use: Padded::default(),
            own: UnsafeCell::new(Own::default()),
        };
        Self {
            seats: (0..members).map(seat).collect(),
            seated: Padded::default(),
            drowsy: Padded::default(),
        }
    }

    /// Gives `work` the state of `member`, unless another thread of that rank has it.
    #[inline]
    fn with_own<R>(&self, member: usize, work: impl FnOnce(&mut Own) -> R) -> Result<R> {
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
            return Err(Error::new(ErrorKind::ConcurrentUse, problem));
        }
        let _release = Release(&seat.in_use);
        // SAFETY: this thread raised the flag.
        Ok(seat.own.with_mut(|own| work(unsafe { &mut *own })))
    }

    pub(super) fn is_seated(&self, member: usize, number: u64) -> bool {
        self.seats[member].slots.iter().any(|slot| slot.stamp.load(Ordering::Acquire) == number)
    }

    #[inline]
    fn are_full(&self, side: usize, number: u64) -> bool {
        self.seats.iter().all(|seat| seat.slots[side].stamp.load(Ordering::Acquire) == number)
    }

    /// Whether the caller must wake the members of a meeting that had no leader. Only one of them
    /// does, since a second would rouse those who are already asleep in the next.
    #[inline]
    fn claim_sleepers(&self, side: usize) -> bool {
        fence(Ordering::SeqCst);
        self.drowsy[side].load(Ordering::Relaxed)
            && self.drowsy[side].swap(false, Ordering::Relaxed)
    }

    #[inline]
    fn is_small(&self) -> bool {
        self.seats.len() <= SMALL_GROUP
    }

    /// # Safety
    ///
    /// The caller has seen the seats full, and is still in that meeting.
    #[inline]
    unsafe fn contents(&self, member: usize, side: usize) -> &Contents {
        // SAFETY: the member writes this slot next after the caller has come to a later meeting.
        self.seats[member].slots[side].contents.with(|contents| unsafe { &*contents })
    }
}

impl Caller {
    /// Gives `work` this member's own state, for the collective `call`.
    #[inline]
    pub(super) fn with_own<R>(
        &self,
        call: &Call<'_>,
        work: impl FnOnce(&mut Own) -> Result<R>,
    ) -> Result<R> {
        self.alone(call, || {
            self.group.seats.with_own(self.member, work).map_err(|error| self.blame(error, call))?
        })
    }

    /// Runs a blocking collective.
    ///
    /// # Safety
    ///
    /// As for [`Backend::run`](ruccl_core::backend::Backend::run). `own` is this member's.
    #[inline]
    pub(super) unsafe fn sit(&self, own: &mut Own, call: &Call<'_>) -> Result<Outcome> {
        let (group, seats) = (&*self.group, &self.group.seats);
        // After a failure others may still be reading the slots, so they are never written again.
        group.gate.check()?;
        let (number, side, small) = (own.next_number(), own.side, seats.is_small());

        let signature = if small { Signature::of(call, &group.planner) } else { None };
        let slot = &seats.seats[self.member].slots[side];
        slot.contents.with_mut(|contents| {
            // SAFETY: everyone has come to the last meeting, and so has left this slot's last one.
            // A signature means that the input is on the host and fits.
            unsafe {
                let contents = &mut *contents;
                contents.call = ptr::from_ref(call).cast();
                if signature.is_some() {
                    inline::pack(call, contents);
                }
                contents.signature = signature;
            }
        });
        slot.stamp.store(number, Ordering::Release);

        let members = seats.seats.len();
        let is_last = !small && seats.seated.fetch_add(1, Ordering::AcqRel) == members - 1;
        let is_full = || (small || is_last) && seats.are_full(side, number);
        let is_interrupted = || group.gate.state().is_closed() || group.board.has_reached(number);
        let bytes = call.input.len().max(call.output.len()) * call.element.size();
        if !is_full() {
            let ready = || is_full() || is_interrupted() || !small && group.meeting.is_led(number);
            let is_awaited = |member| !seats.is_seated(member, number);
            self.wait_for_peers(bytes, is_awaited, ready, || {
                seats.drowsy[side].store(true, Ordering::Relaxed);
                (Target::Seats(number), self.describe_call(call, number))
            });
        }

        // Whatever interrupted the wait, a meeting that is complete as well takes place.
        if is_full() {
            // SAFETY: the seats are full.
            let contents = |member| unsafe { seats.contents(member, side) };
            if signature.is_some() && (0..members).all(|peer| contents(peer).signature == signature)
            {
                own.side ^= 1;
                // SAFETY: every member has packed the same call, and the output is lent.
                let stats =
                    unsafe { own.projections.run(&group.planner, self.member, call, contents) };
                if seats.claim_sleepers(side) {
                    group.world.monitor.wake(group.members.iter().copied());
                }
                return stats;
            }
            if group.gate.start(number) {
                if !small {
                    // Not a reset: a member may have stamped its slot and have yet to count itself.
                    seats.seated.fetch_sub(members, Ordering::AcqRel);
                }
                // SAFETY: the gate made this thread the only leader, and keeps every member, with
                // its call, in the meeting until it is done. They all left the last one to come here.
                unsafe {
                    let calls = |member| &*contents(member).call;
                    group.lead((&group.meeting, number), &group.members, |job| {
                        group.bind(job, number, calls, false)
                    });
                }
            }
        }

        let gate = group.gate.state();
        if gate.has_started(number) {
            own.side ^= 1;
            // SAFETY: the next seated meeting needs this member too.
            return unsafe {
                self.attend((&group.meeting, number), &group.members, bytes, call.entered.as_ref())
            };
        }
        if gate.is_closed() {
            return Err(group.gate.cause());
        }
        // A peer made this call without blocking, so it will never sit down for it.
        if !small {
            seats.seated.fetch_sub(1, Ordering::AcqRel);
        }
        // SAFETY: the caller's promise, and the ticket is waited for here.
        unsafe { self.post_on_board(number, call.clone().into_owned(), false) }.finish()
    }
}
