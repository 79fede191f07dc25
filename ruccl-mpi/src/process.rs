//! State that all of a process's groups share during one run.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use ruccl_core::backend::{Backlog, Message};
use ruccl_core::{Error, ErrorKind};
use ruccl_plan::selection::Preferences;

use crate::endpoint::Endpoint;
use crate::group::Membership;
use crate::packet::{Departure, GroupId};
use crate::progress::Progress;
use crate::raw::RawComm;
use crate::span::Scratch;
use crate::threads::Threads;
use crate::unseen::UnseenErrors;
use crate::watch::Watch;
use crate::world::Settings;

/// MPICH ends the job at about 2,044 communicators, and the program may have its own.
const MAX_NATIVE_COMMS: usize = 512;

pub(crate) struct Process {
    pub(crate) progress: Progress,
    /// Its rank in the world.
    pub(crate) rank: usize,
    /// For each rank of the world, a number that it shares with those on its machine.
    pub(crate) nodes: Vec<usize>,
    pub(crate) preferences: Arc<Preferences>,
    /// What the last call that ran a plan used, kept for the next.
    pub(crate) scratch: Mutex<Scratch>,
    /// Whether every collective starts by comparing the ranks' calls.
    pub(crate) checked: bool,
    /// Whether results may be dropped, and threads may cross.
    pub(crate) is_relaxed: bool,
    /// If MPI is to do the reducing, the world, of which each group's communicator is made.
    native: RwLock<Option<RawComm>>,
    /// How many of those communicators there are.
    native_comms: AtomicUsize,
    pub(crate) unseen: UnseenErrors,
    pub(crate) threads: Threads,
    pub(crate) backlog: Arc<Backlog>,
    /// How many non-blocking sends have not ended.
    pub(crate) open_sends: AtomicUsize,
    /// Shared with the endpoint's watch.
    calls_ended: Arc<AtomicU64>,
}

impl Process {
    /// `copy` makes a communicator of all the ranks.
    pub(crate) fn new(
        rank: usize,
        nodes: Vec<usize>,
        settings: Settings,
        copy: impl Fn() -> RawComm,
    ) -> Self {
        let calls_ended = Arc::<AtomicU64>::default();
        let watch = Watch::new(Arc::clone(&calls_ended), settings.patience);
        Self {
            progress: Progress::new(Endpoint::new([copy(), copy()], (rank, nodes.len()), watch)),
            rank,
            nodes,
            preferences: Arc::new(settings.preferences),
            scratch: Mutex::default(),
            checked: settings.mismatch_check,
            is_relaxed: settings.relaxed_checks,
            native: RwLock::new(settings.native_reduction.then(copy)),
            native_comms: AtomicUsize::new(0),
            unseen: UnseenErrors::default(),
            threads: Threads::default(),
            backlog: Arc::default(),
            open_sends: AtomicUsize::new(0),
            calls_ended,
        }
    }

    #[inline]
    pub(crate) fn count_ended_call(&self) {
        self.calls_ended.fetch_add(1, Ordering::Relaxed);
    }

    /// Notes that the program has been given `error`, perhaps by a call on `group`.
    #[cold]
    pub(crate) fn deliver(&self, group: Option<GroupId>, error: &Error) {
        self.unseen.mark_seen(error);
        if error.kind().is_fatal() {
            self.progress.endpoint().failures.deliver(group, error);
        }
    }

    /// Fails the run for a `message` between these ranks of the world.
    pub(crate) fn report_lost_message(&self, ranks @ [from, to]: [usize; 2], message: &Message) {
        let report = format!("from rank {from} to rank {to}\n  rank {}: {message}", self.rank);
        let error = Error::new(ErrorKind::Mismatch, report).with_ranks(ranks);
        self.unseen.add_of_request(&error, "a message was never received");
    }

    /// Settles what a program that has returned `Ok` has left, and returns the error that it missed.
    pub(crate) fn settle(&self) -> Option<Error> {
        self.threads.wait_for_all();
        // Only its receiver knows whether a send has been matched, so each is cancelled to find out.
        {
            let mut endpoint = self.progress.endpoint();
            endpoint.is_returning = true;
            endpoint.schedule.wake_all();
        }
        self.progress.drive(|| (self.open_sends.load(Ordering::Relaxed) == 0).then_some(()));
        if let Some((entry, data)) = self.progress.endpoint().mailbox.first_returned() {
            self.report_lost_message([entry.from, self.rank], data.send());
        }
        self.unseen.close()
    }

    pub(crate) fn has_room_for_native_comm(&self) -> bool {
        self.native_comms.load(Ordering::Relaxed) < MAX_NATIVE_COMMS
    }

    /// An MPI communicator of `group`, if MPI is to do its reducing. Each member calls it.
    pub(crate) fn native_comm(&self, group: &Membership) -> Option<RawComm> {
        let world = self.native.read().unwrap_or_else(PoisonError::into_inner);
        let world = world.as_ref().filter(|_| group.may_be_native)?;
        self.native_comms.fetch_add(1, Ordering::Relaxed);
        Some(world.subgroup(&group.members, group.id.number))
    }

    pub(crate) fn free_native_comm(&self, comm: RawComm) {
        self.progress.while_open(|| comm.free());
        self.native_comms.fetch_sub(1, Ordering::Relaxed);
    }

    /// Departs, and stops using MPI. It returns whether the other processes all left within `limit`.
    pub(crate) fn close(&self, how: Departure, limit: Option<Duration>) -> bool {
        let all_left = self.progress.close(how, limit);
        let world = self.native.write().unwrap_or_else(PoisonError::into_inner).take();
        world.into_iter().filter(|_| all_left).for_each(RawComm::free);
        all_left
    }
}
