//! The thread that advances non-blocking calls while every rank computes.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::sync::{self, Condvar, Mutex, thread};
use crate::world::rendezvous::meeting::Meeting;
use crate::world::waiting::Waiting;

/// It is started on first use, and ends when the world is dropped.
pub(super) struct Progress(Arc<Queue>);

struct Queue {
    waiting: Arc<Waiting>,
    state: Mutex<State>,
    changed: Condvar,
}

/// An open meeting, and the ranks that may wait for it.
type Work = (sync::Arc<Meeting>, Arc<[usize]>);

#[derive(Default)]
struct State {
    open: VecDeque<Work>,
    is_started: bool,
    is_closed: bool,
}

impl Progress {
    pub(super) fn new(waiting: Arc<Waiting>) -> Self {
        Self(Arc::new(Queue { waiting, state: Mutex::default(), changed: Condvar::default() }))
    }

    /// Sees an open meeting to its end, without the caller's help if it can.
    pub(super) fn adopt(&self, work: Work) {
        let mut state = self.0.state.lock();
        // Under a scheduler nothing may run out of turn.
        if !state.is_started && self.0.waiting.scheduler.is_none() {
            let queue = Arc::clone(&self.0);
            let serve =
                move || std::iter::from_fn(|| queue.next()).for_each(|it| queue.advance(it));
            state.is_started =
                thread::Builder::new().name("ruccl progress".into()).spawn(serve).is_ok();
        }
        if state.is_started {
            state.open.push_back(work);
            self.0.changed.notify_all();
        } else {
            drop(state);
            self.0.advance(work);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Queue {
    fn next(&self) -> Option<Work> {
        let mut state = self.state.lock();
        while state.open.is_empty() && !state.is_closed {
            state = self.changed.wait(state, None);
        }
        state.open.pop_front()
    }

    fn advance(&self, (meeting, ranks): Work) {
        // SAFETY: it was opened before it was adopted, and is not reused while this holds it.
        if unsafe { meeting.help(Meeting::ONCE, 0) } {
            self.waiting.wake(&ranks);
        }
    }
}
