//! A thread from `spawn`: its start, its end, and waiting for that.

use std::sync::{Arc, Weak};
use std::{io, thread};

use ruccl_core::Result;
use ruccl_core::backend::{Brief, Site, SpawnedThread, ThreadBody, ThreadEnding};

use super::caller::Caller;
use super::order;
use super::regroup::call_at;
use super::shared::{Presence, Shared};
use crate::sync::SetOnce;
use crate::world::supervision::thread::{Origin, RankThread};
use crate::world::supervision::wait::Target;
use crate::world::waiting::{ThreadId, Topics, Waiter};

pub(crate) struct Spawned {
    /// It belongs to no thread, so that a join is a wait of whichever thread makes it.
    joiner: Caller,
    thread: Arc<RankThread>,
    /// What the thread's handles share.
    handles: Weak<Presence>,
}

impl Spawned {
    /// Adds a thread to the rank of `spawner`, and returns it with what its first handle needs.
    pub(super) fn new(spawner: &Caller) -> (Self, Caller, Arc<Presence>) {
        let Caller { shared, rank, .. } = spawner;
        spawner.thread();
        let thread = shared.monitor.begin_thread(*rank, Origin::Spawned);
        shared.waiting.scheduler.as_ref().inspect(|scheduler| scheduler.add(*rank, thread.id));
        // With a scheduler, a joiner that is off the roster is the first thread, without its handles.
        let id = if shared.waiting.scheduler.is_some() { *rank } else { usize::MAX };
        let nobody = RankThread::new(ThreadId(id), Origin::Fork);
        nobody.end();
        order::begin_thread(spawner, &thread);
        let (caller, presence) =
            (spawner.on_thread(Arc::clone(&thread)), Presence::new(shared, *rank, &thread));
        let handles = Arc::downgrade(&presence);
        (Self { joiner: spawner.on_thread(nobody), thread, handles }, caller, presence)
    }

    /// The thread, and the one that is calling.
    pub(crate) fn ids(&self) -> (ThreadId, ThreadId) {
        (self.thread.id, self.joiner.thread().id)
    }
}

impl SpawnedThread for Spawned {
    fn start(
        &self,
        builder: thread::Builder,
        body: ThreadBody,
    ) -> io::Result<Option<thread::JoinHandle<()>>> {
        match self.joiner.shared.waiting.scheduler.as_ref().filter(|it| it.has_coroutines()) {
            Some(scheduler) => scheduler.spawn(self.thread.id, body).map(|()| None),
            None => builder.spawn(body).map(Some),
        }
    }

    fn enter(&self) {
        self.joiner.shared.waiting.scheduler.as_ref().inspect(|it| it.enter(self.thread.id));
        self.thread.adopt();
    }

    fn exit(&self, ending: ThreadEnding<'_>) {
        let (shared, rank, id) = (&self.joiner.shared, self.joiner.rank, self.thread.id);
        match ending {
            ThreadEnding::Failed(error) => {
                shared.monitor.roster().ranks[rank]
                    .thread_errors
                    .insert(id, error.without_source());
            }
            ThreadEnding::Panicked(message) => {
                shared.unseen.note_panic(rank, id, message);
                shared.monitor.end(rank, shared.monitor.fate_of_panic(rank, message));
            }
            _ => {}
        }
        // Handles that outlive it, such as a group that it returns, keep the rank from being gone.
        self.handles.upgrade().inspect(|presence| presence.hand_to_first());
        shared.monitor.end_thread(rank, id);
        shared.waiting.wake(&[rank]);
        shared.waiting.scheduler.as_ref().inspect(|scheduler| scheduler.exit(rank, id));
    }

    fn join(&self, site: Site) -> Result<()> {
        let Self { joiner, thread, .. } = self;
        let failure = Arc::new(SetOnce::default());
        let target = Target::Join(Arc::clone(thread), Arc::clone(&failure));
        let ready = || thread.has_ended() || failure.get().is_some();
        joiner.shared.monitor.resume(joiner.rank);
        joiner.wait_for_peers(
            0,
            |_| true,
            ready,
            || [joiner.wait(target, Brief::from(&call_at("join", site)))],
        );
        joiner.deliver(failure.get().cloned().map_or(Ok(()), Err))?;
        joiner.shared.monitor.roster().ranks[joiner.rank].thread_errors.remove(&thread.id);
        order::join(joiner, thread);
        joiner.shared.unseen.note_joined(joiner.rank, thread.id);
        Ok(())
    }
}

/// Notes that the calling thread is the first of `rank`.
pub(crate) fn enter_rank(shared: &Shared, rank: usize) {
    shared.waiting.scheduler.as_ref().inspect(|scheduler| scheduler.enter(ThreadId(rank)));
    shared.monitor.roster().ranks[rank].threads.values().for_each(|first| first.adopt());
}

/// Waits for the spawned threads of `rank`, whose program has ended.
pub(crate) fn await_threads(shared: &Shared, rank: usize) {
    let are_done = || shared.monitor.roster().ranks[rank].spawned.is_empty();
    if !are_done() {
        shared.monitor.roster().ranks[rank].has_returned = true;
        shared.monitor.end_thread(rank, ThreadId(rank));
        let waiter =
            Waiter { rank, thread: ThreadId(rank), peers: &[], bytes: 0, topics: Topics::ALL };
        shared.waiting.until(waiter, |_| false, are_done, || || None);
    }
}
