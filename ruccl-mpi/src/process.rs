//! What all the groups of one run in one process share.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::time::Duration;

use ruccl_core::backend::{Site, SpawnedThread, ThreadEnding};
use ruccl_core::{Error, ErrorKind, Result};

use crate::group::Membership;
use crate::packet::Departure;
use crate::progress::{Progress, lock};
use crate::raw::RawComm;
use crate::traffic::Nodes;
use crate::unseen::{UnseenErrors, Witness};

pub(crate) struct Process {
    pub(crate) progress: Progress,
    /// Its rank in the world.
    pub(crate) rank: usize,
    /// Those of the world.
    pub(crate) nodes: Nodes,
    /// Whether every collective starts by comparing the ranks' calls.
    pub(crate) checked: bool,
    /// If MPI is to do the reducing, the world, of which each group's communicator is made.
    pub(crate) native: RwLock<Option<RawComm>>,
    pub(crate) unseen: UnseenErrors,
    pub(crate) threads: Threads,
}

impl Process {
    /// An MPI communicator of `group`, if MPI is to do the reducing. Each member calls it.
    pub(crate) fn native_comm(&self, group: &Membership) -> Option<RawComm> {
        let world = self.native.read().unwrap_or_else(PoisonError::into_inner);
        Some(world.as_ref()?.subgroup(&group.members, group.id.number))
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
            unseen.add(Witness::Thread(self.id), error);
        }
        lock(&threads.running).remove(&self.id);
        threads.exited.notify_all();
    }

    fn join(&self, site: Site) -> Result<()> {
        let Process { rank, unseen, threads, .. } = &*self.process;
        if threads.wait(self.limit, |running| running.contains(&self.id)) {
            unseen.remove(Witness::Thread(self.id));
            return Ok(());
        }
        let (file, line, limit) = (site.file(), site.line(), self.limit.unwrap_or_default());
        let report =
            format!("rank {rank}, join() at {file}:{line} waited {limit:?} for {}", self.name);
        Err(Error::new(ErrorKind::TimedOut, report).with_ranks([*rank]))
    }
}
