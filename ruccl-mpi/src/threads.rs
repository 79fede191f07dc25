//! A rank's other threads: their names, how they end, and waiting for them.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashSet;
use ruccl_core::backend::{Site, SpawnedThread, ThreadEnding};
use ruccl_core::{Error, ErrorKind, Result};

use crate::agreement::hash;
use crate::packet::Departure;
use crate::process::Process;
use crate::progress::lock;
use crate::survey::Wait;
use crate::watch::POLL_INTERVAL;

/// Equal for the threads that ranks start in the same way. The default is a rank's first thread.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct ThreadName(pub(crate) u64);

#[derive(Default)]
pub(crate) struct Threads {
    names: Mutex<HashSet<ThreadName>>,
    /// The ids of the spawned threads that are running.
    running: Mutex<HashSet<u64>>,
    exited: Condvar,
}

impl Threads {
    /// Waits while `is_awaited` holds of the running threads, and returns whether that ended in time.
    fn wait(&self, limit: Duration, is_awaited: impl Fn(&HashSet<u64>) -> bool) -> bool {
        let waited =
            self.exited.wait_timeout_while(lock(&self.running), limit, |it| is_awaited(it));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(crate) fn wait_for_all(&self) {
        self.wait(Duration::MAX, |running| !running.is_empty());
    }
}

/// Keeps a name from other threads, for as long as its own thread has a handle or can be joined.
pub(crate) struct Identity {
    process: Arc<Process>,
    pub(crate) name: ThreadName,
}

impl Identity {
    /// Takes the first free name for a thread that is spawned at `site`, or for a fork.
    pub(crate) fn new(process: &Arc<Process>, site: Option<Site>) -> Arc<Self> {
        let (mut names, mut slot) = (lock(&process.threads.names), 0u64);
        loop {
            let name = ThreadName(hash((site, slot)));
            if names.insert(name) {
                return Arc::new(Self { process: Arc::clone(process), name });
            }
            slot += 1;
        }
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        lock(&self.process.threads.names).remove(&self.name);
    }
}

/// A thread from `spawn`.
pub(crate) struct Thread {
    identity: Arc<Identity>,
    id: u64,
    limit: Option<Duration>,
    description: String,
}

impl Thread {
    pub(crate) fn new(identity: Arc<Identity>, limit: Option<Duration>, site: Site) -> Self {
        let id = identity.process.progress.endpoint().unique_id();
        lock(&identity.process.threads.running).insert(id);
        let description = format!("the thread spawned at {}:{}", site.file(), site.line());
        Self { identity, id, limit, description }
    }
}

impl SpawnedThread for Thread {
    fn enter(&self) {}

    fn exit(&self, ending: ThreadEnding<'_>) {
        let Process { progress, rank, unseen, threads, .. } = &*self.identity.process;
        let error = match ending {
            ThreadEnding::Failed(error) => Some(error.without_source().context(&self.description)),
            ThreadEnding::Panicked(message) => {
                let how = format!("{} panicked: {message}", self.description);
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
        let process @ Process { progress, rank, unseen, threads, .. } = &*self.identity.process;
        let call = || format!("join() at {}:{}", site.file(), site.line());
        let describe = || Wait::outside_groups(format!("{}, for {}", call(), self.description));
        let mut report = None;
        while report.is_none() && !threads.wait(POLL_INTERVAL, |it| it.contains(&self.id)) {
            let mut endpoint = progress.endpoint();
            let since = endpoint.watch.note_poll(site, describe);
            report = self.limit.filter(|&limit| endpoint.has_expired(limit, since)).map(|limit| {
                let (thread, table) = (&self.description, endpoint.survey().table());
                format!("rank {rank}, {} waited {limit:?} for {thread}{table}", call())
            });
        }
        progress.endpoint().watch.end_poll(site);
        let Some(report) = report else {
            unseen.mark_joined(self.id);
            return Ok(());
        };
        let error = Error::new(ErrorKind::TimedOut, report).with_ranks([*rank]);
        process.deliver(None, &error);
        Err(error)
    }
}
