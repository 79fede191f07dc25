//! What all the groups of one run in one process share.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ruccl_core::backend::{Site, SpawnedThread, ThreadEnding};
use ruccl_core::{Error, ErrorKind, Result};
use ruccl_plan::selection::Preferences;

use crate::endpoint::Endpoint;
use crate::group::Membership;
use crate::packet::Departure;
use crate::progress::{Progress, lock};
use crate::raw::RawComm;
use crate::span::Scratch;
use crate::unseen::UnseenErrors;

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
    /// If MPI is to do the reducing, the world, of which each group's communicator is made.
    native: RwLock<Option<RawComm>>,
    /// How many of those communicators there are.
    native_comms: AtomicUsize,
    pub(crate) unseen: UnseenErrors,
    pub(crate) threads: Threads,
    calls_started: AtomicU64,
    /// The count of calls after the last `try_probe`, and when the first of those in a row was made.
    probing: Mutex<Option<(u64, Instant)>>,
}

impl Process {
    pub(crate) fn new(
        endpoint: Endpoint,
        rank: usize,
        nodes: Vec<usize>,
        (checked, preferences): (bool, Preferences),
        native: Option<RawComm>,
    ) -> Self {
        Self {
            progress: Progress::new(endpoint),
            rank,
            nodes,
            preferences: Arc::new(preferences),
            scratch: Mutex::default(),
            checked,
            native: RwLock::new(native),
            native_comms: AtomicUsize::new(0),
            unseen: UnseenErrors::default(),
            calls_started: AtomicU64::new(0),
            probing: Mutex::new(None),
            threads: Threads::default(),
        }
    }

    pub(crate) fn count_call(&self) {
        self.calls_started.fetch_add(1, Ordering::Relaxed);
    }

    /// For how long the process has made no call but `try_probe`, which it is about to make.
    pub(crate) fn time_spent_probing(&self) -> Duration {
        let (mut probing, calls) =
            (lock(&self.probing), self.calls_started.load(Ordering::Relaxed));
        let since = probing.filter(|&(then, _)| then == calls).map_or_else(Instant::now, |it| it.1);
        *probing = Some((calls + 1, since));
        since.elapsed()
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

/// The ids of the spawned threads that are running.
#[derive(Default)]
pub(crate) struct Threads {
    running: Mutex<HashSet<u64>>,
    exited: Condvar,
}

impl Threads {
    /// Waits while `is_awaited` holds of the running threads, and returns whether that ended in time.
    fn wait(&self, limit: Option<Duration>, is_awaited: impl Fn(&HashSet<u64>) -> bool) -> bool {
        let limit = limit.unwrap_or(Duration::MAX);
        let waited =
            self.exited.wait_timeout_while(lock(&self.running), limit, |it| is_awaited(it));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(crate) fn wait_for_all(&self) {
        self.wait(None, |running| !running.is_empty());
    }
}

/// A thread from `spawn`.
pub(crate) struct Thread {
    process: Arc<Process>,
    id: u64,
    limit: Option<Duration>,
    name: String,
}

impl Thread {
    pub(crate) fn new(process: &Arc<Process>, limit: Option<Duration>, site: Site) -> Self {
        let id = process.progress.endpoint().unique_id();
        lock(&process.threads.running).insert(id);
        let name = format!("the thread spawned at {}:{}", site.file(), site.line());
        Self { process: Arc::clone(process), id, limit, name }
    }
}

impl SpawnedThread for Thread {
    fn enter(&self) {}

    fn exit(&self, ending: ThreadEnding<'_>) {
        let Process { progress, rank, unseen, threads, .. } = &*self.process;
        let error = match ending {
            ThreadEnding::Failed(error) => Some(error.without_source().context(&self.name)),
            ThreadEnding::Panicked(message) => {
                let how = format!("{} panicked: {message}", self.name);
                let error = Error::new(ErrorKind::RankLost, format!("rank {rank}: {how}"));
                progress.depart(Departure::Failed(how));
                Some(error.with_ranks([*rank]))
            }
            _ => None,
        };
        if let Some(error) = error {
            unseen.add_of_thread(self.id, &error);
        }
        lock(&threads.running).remove(&self.id);
        threads.exited.notify_all();
    }

    fn join(&self, site: Site) -> Result<()> {
        let Process { rank, unseen, threads, .. } = &*self.process;
        if threads.wait(self.limit, |running| running.contains(&self.id)) {
            unseen.mark_joined(self.id);
            return Ok(());
        }
        let (file, line, limit) = (site.file(), site.line(), self.limit.unwrap_or_default());
        let report =
            format!("rank {rank}, join() at {file}:{line} waited {limit:?} for {}", self.name);
        Err(Error::new(ErrorKind::TimedOut, report).with_ranks([*rank]))
    }
}
