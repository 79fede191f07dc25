//! Ranks that call collectives together, and the ways in which they meet.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ruccl_core::backend::{Call, RankList, agree};
use ruccl_core::{Error, Result};

use super::board::Board;
use super::gate::Gate;
use super::mailbox::Mailbox;
use super::meeting::{Led, Meeting, Verdict};
use super::regroup::Regroup;
use super::run::message_of;
use super::seats::Seats;
use super::state::WorldState;
use crate::executor::Job;
use crate::planner::Planner;
use crate::sync::Padded;

pub(super) struct Group {
    pub(super) world: Arc<WorldState>,
    /// Each member's rank in the world.
    pub(super) members: Box<[usize]>,
    pub(super) is_world: bool,
    pub(super) planner: Planner,
    pub(super) gate: Padded<Gate>,
    pub(super) seats: Seats,
    /// Where seated calls meet, one after another.
    pub(super) meeting: Meeting,
    pub(super) board: Padded<Board>,
    pub(super) mailboxes: Box<[Padded<Mailbox>]>,
    pub(super) regroup: Regroup,
}

impl Group {
    pub(super) fn new(world: &Arc<WorldState>, members: Box<[usize]>, is_world: bool) -> Arc<Self> {
        let group = Arc::new(Self {
            world: Arc::clone(world),
            planner: Planner::new(Arc::clone(&world.settings), &members, world.ranks),
            gate: Padded::default(),
            seats: Seats::new(members.len()),
            meeting: Meeting::new(),
            board: Padded::default(),
            mailboxes: members.iter().map(|_| Padded::default()).collect(),
            regroup: Regroup::default(),
            members,
            is_world,
        });
        world.register(&group);
        group
    }

    /// Checks the members' calls against each other, and binds them.
    ///
    /// # Safety
    ///
    /// The calls stay lent until the meeting is done.
    #[inline]
    pub(super) unsafe fn bind<'a>(
        &self,
        job: &mut Job,
        number: u64,
        calls: impl Fn(usize) -> &'a Call<'a>,
        background: bool,
    ) -> Result<Verdict> {
        let occasion = self.occasion(number);
        if let Err(error) = agree(&calls, &self.members, &occasion) {
            // SAFETY: the caller's promise.
            return Err(unsafe { self.reject_calls(&calls, error) });
        }
        // SAFETY: the calls agree, and the caller keeps them lent.
        let bound = unsafe { job.bind(&self.planner, &calls, background) };
        bound.map(Verdict::from).map_err(|error| error.context(calls(0)))
    }

    /// Leads a meeting of the world's `ranks`. A fatal verdict ends the group before any of them
    /// hears of it.
    ///
    /// # Safety
    ///
    /// As for [`Meeting::lead`], except that `bind` may panic.
    #[inline]
    pub(super) unsafe fn lead(
        &self,
        (meeting, number): (&Meeting, u64),
        ranks: &[usize],
        bind: impl FnOnce(&mut Job) -> Result<Verdict>,
    ) -> Led {
        let world = &self.world;
        let cores = world.settings.machine.cores;
        let bind = |job: &mut Job| {
            // The members can neither leave nor be failed by now, so this must not unwind.
            let verdict = catch_unwind(AssertUnwindSafe(|| bind(job))).unwrap_or_else(|panic| {
                Err(Error::device(format!("it panicked: {}", message_of(&*panic))))
            });
            verdict.inspect_err(|error| {
                if error.kind().is_fatal() {
                    self.fail(error);
                }
            })
        };
        // SAFETY: the caller's promise.
        let led = unsafe { meeting.lead(number, &world.settings, ranks.len().min(cores), bind) };
        // More workers than cores would only take turns. The rest are woken when it is done.
        let wanted = if led == Led::Open { (cores - 1).max(1) } else { usize::MAX };
        world.monitor.wake_at_most(ranks.iter().copied(), wanted);
        led
    }

    /// Ends the group, and wakes its members.
    pub(super) fn fail(&self, error: &Error) {
        self.close(error);
        self.world.monitor.wake(self.members.iter().copied());
    }

    /// Ends the group, and fails every call and message that has not met its peers. The caller
    /// must wake the members.
    pub(super) fn close(&self, error: &Error) {
        let cause = self.gate.close(error);
        self.board.cancel(&cause);
        self.mailboxes.iter().for_each(|mailbox| mailbox.cancel(&cause));
    }

    /// Names one of the group's collectives, as in `call 3 of the world`.
    pub(super) fn occasion(&self, number: u64) -> impl fmt::Display {
        Occasion(self, number)
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_world {
            f.write_str("the world")
        } else {
            let mut ranks = self.members.to_vec();
            ranks.sort_unstable();
            write!(f, "the group of {}", RankList(&ranks))
        }
    }
}

struct Occasion<'a>(&'a Group, u64);

impl fmt::Display for Occasion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "call {} of {}", self.1, self.0)
    }
}
