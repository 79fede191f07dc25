//! Which tasks the next pass polls.
//!
//! A task that waits for a packet or a match sleeps until that arrives. A task that waits for MPI
//! or for a time limit joins a queue, and each pass polls a few tasks from each queue. So the cost
//! of a pass does not grow with the number of outstanding calls.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::packet::Envelope;

/// How many tasks a pass takes from each queue.
const TURNS_IN_A_PASS: usize = 8;

/// Identifies a non-blocking call in its process. An older call has a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TaskId(pub(crate) u64);

#[derive(Default)]
pub(crate) struct Schedule {
    /// In the order of waking. Some may have ended.
    woken: Vec<TaskId>,
    are_all_woken: bool,
    /// The task that waits for a packet with each envelope.
    sleepers: HashMap<Envelope, TaskId>,
    /// Tasks that wait for something that wakes nobody, such as one of MPI's requests.
    pub(crate) polling: Turns,
    /// Tasks whose time limit is running. They are apart, so that many of them slow no transfer.
    pub(crate) timed: Turns,
}

impl Schedule {
    pub(crate) fn wake(&mut self, task: TaskId) {
        self.woken.push(task);
    }

    /// For news that may concern any call, such as a failure.
    pub(crate) fn wake_all(&mut self) {
        self.are_all_woken = true;
    }

    /// Wakes the task, if any, that waits for a packet with this envelope.
    #[inline]
    pub(crate) fn wake_for(&mut self, envelope: Envelope) {
        if !self.sleepers.is_empty() {
            self.woken.extend(self.sleepers.remove(&envelope));
        }
    }

    pub(crate) fn sleep(&mut self, task: TaskId, envelope: Envelope) {
        self.sleepers.insert(envelope, task);
    }

    pub(crate) fn stop_sleeping(&mut self, envelope: Envelope) {
        self.sleepers.remove(&envelope);
    }

    pub(crate) fn has_woken_any(&self) -> bool {
        !self.woken.is_empty()
    }

    /// Moves to the empty `due` the tasks that a pass must poll. `all` are those that exist.
    pub(crate) fn take_due(&mut self, all: impl Iterator<Item = TaskId>, due: &mut Vec<TaskId>) {
        if std::mem::take(&mut self.are_all_woken) {
            self.woken.clear();
            return due.extend(all);
        }
        std::mem::swap(due, &mut self.woken);
        for turns in [&mut self.polling, &mut self.timed] {
            due.extend(std::iter::from_fn(|| turns.pop()).take(TURNS_IN_A_PASS));
        }
    }
}

/// A queue that holds each task at most once. A task that needs another turn joins it again.
#[derive(Default)]
pub(crate) struct Turns {
    queue: VecDeque<TaskId>,
    members: HashSet<TaskId>,
}

impl Turns {
    /// A blocking call has no task, and its own thread polls it in every pass.
    pub(crate) fn join(&mut self, task: Option<TaskId>) {
        self.queue.extend(task.filter(|&task| self.members.insert(task)));
    }

    fn pop(&mut self) -> Option<TaskId> {
        self.queue.pop_front().inspect(|task| _ = self.members.remove(task))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::Topic;

    #[test]
    fn a_pass_takes_the_woken_tasks_and_only_a_few_of_the_rest() {
        let (mut schedule, tasks) = (Schedule::default(), (0..1000).map(TaskId));
        let envelope = |number| Envelope::of_process(Topic::Answer, number);
        for task in tasks.clone() {
            schedule.sleep(task, envelope(task.0));
            (0..2).for_each(|_| schedule.timed.join(Some(task)));
        }
        schedule.wake_for(envelope(500));
        for (woken, turns) in [(Some(500), 0..8), (None, 8..16)] {
            let mut due = Vec::new();
            schedule.take_due(tasks.clone(), &mut due);
            assert_eq!(due, Vec::from_iter(woken.into_iter().chain(turns).map(TaskId)));
        }
    }
}
