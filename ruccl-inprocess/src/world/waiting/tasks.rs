//! Tasks that wait for events, and the thread that wakes them at their deadlines.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, PoisonError};
use std::task::Waker;
use std::time::Instant;

use ruccl_core::backend::catch_panic;

use crate::sync::plain::Mutex;

/// Something that a task can wait for. Its address names the wait.
pub(crate) trait Event: Send + Sync {
    fn has_happened(&self) -> bool;
}

/// A waker is the user's code. It is cloned, woken and dropped with no lock held, and its panic does
/// not reach the rank that happens to wake it.
struct Task {
    event: Arc<dyn Event>,
    waker: Option<Arc<Waker>>,
}

impl Task {
    fn wake(self) {
        let _ = catch_panic(|| self.waker.as_deref().map(Waker::wake_by_ref));
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let _ = catch_panic(|| drop(self.waker.take()));
    }
}

/// The waiting tasks of one rank.
#[derive(Default)]
pub(super) struct Tasks {
    any: AtomicBool,
    by_event: Mutex<BTreeMap<usize, Task>>,
}

fn key_of(event: &dyn Event) -> usize {
    std::ptr::from_ref(event).addr()
}

impl Tasks {
    pub(super) fn insert(&self, event: Arc<dyn Event>, waker: &Arc<Waker>) {
        let (key, task) = (key_of(&*event), Task { event, waker: Some(Arc::clone(waker)) });
        let mut tasks = self.by_event.lock();
        let replaced = tasks.insert(key, task);
        self.any.store(true, Ordering::Relaxed);
        drop((tasks, replaced));
    }

    pub(super) fn remove(&self, event: &dyn Event) {
        let removed = self.by_event.lock().remove(&key_of(event));
        drop(removed);
    }

    /// Wakes those whose events have happened, or `all`.
    #[inline]
    pub(super) fn wake(&self, all: bool) {
        if self.any.load(Ordering::Relaxed) {
            self.take_due(all).into_iter().for_each(Task::wake);
        }
    }

    fn take_due(&self, all: bool) -> Vec<Task> {
        let mut tasks = self.by_event.lock();
        let due = tasks.iter().filter(|(_, task)| all || task.event.has_happened());
        let due: Vec<usize> = due.map(|(&key, _)| key).collect();
        let due = due.iter().filter_map(|key| tasks.remove(key)).collect();
        self.any.store(!tasks.is_empty(), Ordering::Relaxed);
        due
    }
}

/// Its thread is started on first use, and ends when the world is dropped.
#[derive(Default)]
pub(super) struct Timer(Arc<(Mutex<Alarms>, Condvar)>);

#[derive(Default)]
struct Alarms {
    tasks: BTreeMap<(Instant, usize), Task>,
    is_started: bool,
    is_closed: bool,
}

impl Timer {
    pub(super) fn insert(&self, deadline: Instant, event: Arc<dyn Event>, waker: &Arc<Waker>) {
        let (key, task) = (key_of(&*event), Task { event, waker: Some(Arc::clone(waker)) });
        let mut alarms = self.0.0.lock();
        if !alarms.is_started {
            let (shared, thread) = (Arc::clone(&self.0), std::thread::Builder::new());
            alarms.is_started =
                thread.name("ruccl timer".into()).spawn(move || ring(&shared)).is_ok();
        }
        if alarms.is_started {
            let replaced = alarms.tasks.insert((deadline, key), task);
            drop((alarms, replaced));
            self.0.1.notify_one();
        } else {
            // Without a thread, only polling in a loop can notice the deadline.
            drop(alarms);
            task.wake();
        }
    }

    pub(super) fn remove(&self, deadline: Instant, event: &dyn Event) {
        let removed = self.0.0.lock().tasks.remove(&(deadline, key_of(event)));
        drop(removed);
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.0.lock().is_closed = true;
        self.0.1.notify_one();
    }
}

fn ring((alarms, changed): &(Mutex<Alarms>, Condvar)) {
    let mut state = alarms.lock();
    while !state.is_closed {
        let next = state.tasks.first_key_value().map(|((deadline, _), _)| *deadline);
        state = match next.map(|deadline| deadline.checked_duration_since(Instant::now())) {
            None => changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            Some(Some(left)) => {
                changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
            }
            Some(None) => {
                let due = state.tasks.pop_first();
                drop(state);
                due.into_iter().for_each(|(_, task)| task.wake());
                alarms.lock()
            }
        };
    }
}
