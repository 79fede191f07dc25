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
    /// Whether only work that is under way is left. Whoever makes this true names the event to
    /// [`Tasks::note_begun`].
    fn has_begun(&self) -> bool;

    /// Whoever makes this true after the event has begun wakes the rank.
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

/// The waiting tasks of one rank. A wake looks only at those whose events have begun, which are few.
#[derive(Default)]
pub(super) struct Tasks {
    any: AtomicBool,
    lists: Mutex<Lists>,
}

/// Tasks by the address of their event.
#[derive(Default)]
struct Lists {
    unbegun: BTreeMap<usize, Task>,
    begun: BTreeMap<usize, Task>,
}

fn key_of(event: &dyn Event) -> usize {
    std::ptr::from_ref(event).addr()
}

impl Tasks {
    /// Returns what `change` takes out of the lists, after unlocking them.
    fn edit<R>(&self, change: impl FnOnce(&mut Lists) -> R) -> R {
        let lists = &mut *self.lists.lock();
        let taken = change(lists);
        self.any.store(!(lists.unbegun.is_empty() && lists.begun.is_empty()), Ordering::Relaxed);
        taken
    }

    pub(super) fn insert(&self, event: Arc<dyn Event>, waker: &Arc<Waker>) {
        let (key, task) = (key_of(&*event), Task { event, waker: Some(Arc::clone(waker)) });
        self.edit(|lists| [lists.begun.remove(&key), lists.unbegun.insert(key, task)]);
    }

    pub(super) fn remove(&self, event: &dyn Event) {
        let key = key_of(event);
        self.edit(|lists| [lists.begun.remove(&key), lists.unbegun.remove(&key)]);
    }

    /// Wakes the task of `event`, now or when that has happened.
    pub(super) fn note_begun(&self, event: &dyn Event) {
        let key = key_of(event);
        let due = self.edit(|lists| {
            let task = lists.unbegun.remove(&key)?;
            if event.has_happened() { Some(task) } else { lists.begun.insert(key, task) }
        });
        due.into_iter().for_each(Task::wake);
    }

    /// Wakes those whose events had begun, and have happened.
    #[inline]
    pub(super) fn wake_finished(&self) {
        if self.any.load(Ordering::Relaxed) {
            let due = self.edit(|Lists { begun, .. }| {
                let due = begun.iter().filter(|(_, task)| task.event.has_happened());
                let due = Vec::from_iter(due.map(|(&key, _)| key));
                Vec::from_iter(due.iter().filter_map(|key| begun.remove(key)))
            });
            due.into_iter().for_each(Task::wake);
        }
    }

    pub(super) fn wake_all(&self) {
        let Lists { unbegun, begun } = self.edit(std::mem::take);
        unbegun.into_values().chain(begun.into_values()).for_each(Task::wake);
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
