//! The thread that advances non-blocking calls while every rank computes.

use std::collections::VecDeque;
use std::sync::Arc;

use super::group::Group;
use super::meeting::{Led, Meeting};
use crate::sync::{Condvar, Mutex, thread};

/// It is started on first use, and ends when the world is dropped.
#[derive(Default)]
pub(super) struct Progress(Arc<Inbox>);

#[derive(Default)]
struct Inbox {
    state: Mutex<State>,
    bell: Condvar,
}

#[derive(Default)]
struct State {
    open: VecDeque<(Arc<Group>, Arc<Meeting>)>,
    started: bool,
    closed: bool,
}

impl Progress {
    /// Sees a meeting of `group` that has just been `led` to its end, without the caller's help.
    pub(super) fn adopt(&self, led: Led, group: &Arc<Group>, meeting: Arc<Meeting>) {
        if led == Led::Done {
            return;
        }
        if group.world.monitor.baton.is_some() {
            // In a seeded world nothing runs out of turn.
            return advance(group, &meeting);
        }
        let mut state = self.0.state.lock();
        if !state.started {
            let inbox = Arc::clone(&self.0);
            let builder = thread::Builder::new().name("ruccl progress".to_owned());
            state.started = builder.spawn(move || inbox.serve()).is_ok();
        }
        if state.started {
            state.open.push_back((Arc::clone(group), meeting));
            self.0.bell.notify_all();
        } else {
            drop(state);
            advance(group, &meeting);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.bell.notify_all();
    }
}

impl Inbox {
    fn serve(&self) {
        while let Some((group, meeting)) = self.next() {
            advance(&group, &meeting);
        }
    }

    fn next(&self) -> Option<(Arc<Group>, Arc<Meeting>)> {
        let mut state = self.state.lock();
        while state.open.is_empty() && !state.closed {
            state = self.bell.wait(state, None);
        }
        state.open.pop_front()
    }
}

fn advance(group: &Group, meeting: &Meeting) {
    // SAFETY: it was led before it was adopted, and it is held only once.
    if unsafe { meeting.help(Meeting::ONCE, 0) } {
        group.world.monitor.wake(group.members.iter().copied());
    }
}
