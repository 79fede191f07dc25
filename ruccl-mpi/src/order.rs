//! Numbering a group's collectives, and checking that a rank's threads call them in a fixed order.

use std::collections::VecDeque;
use std::sync::Mutex;

use foldhash::HashSet;
use ruccl_core::backend::Form;

use crate::progress::lock;
use crate::threads::ThreadName;

/// Numbers a group's collectives. Large ones move data one at a time, in that order, which bounds the
/// scratch in use and is what MPI demands of its own reductions.
#[derive(Default)]
pub(crate) struct Order(Mutex<State>);

#[derive(Default)]
struct State {
    last: Turn,
    unfinished: VecDeque<u64>,
    /// The number of the blocking call that a thread is in.
    blocking: Option<u64>,
    /// This rank's threads whose calls have met another thread of the next rank.
    own_threads: HashSet<ThreadName>,
    /// The threads that they met.
    next_threads: HashSet<ThreadName>,
}

/// A collective's place in its group's order, from 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    pub(crate) number: u64,
    /// The number that reports show. A method that consists of several collectives counts as one
    /// call.
    pub(crate) call: u64,
    pub(crate) thread: ThreadName,
}

impl Order {
    /// The next turn, or none while another thread is in a blocking call.
    #[inline]
    pub(crate) fn join(&self, form: &Form<'_>, thread: ThreadName, blocks: bool) -> Option<Turn> {
        let State { last, unfinished, blocking: blocking @ None, .. } = &mut *lock(&self.0) else {
            return None;
        };
        last.number += 1;
        last.call += u64::from(form.phase.is_none_or(|phase| phase == 0));
        unfinished.push_back(last.number);
        *blocking = blocks.then_some(last.number);
        Some(Turn { thread, ..*last })
    }

    /// The number of the last collective that has joined.
    pub(crate) fn last(&self) -> u64 {
        lock(&self.0).last.number
    }

    pub(crate) fn is_next(&self, turn: Turn) -> bool {
        lock(&self.0).unfinished.front() == Some(&turn.number)
    }

    /// Ends a turn, and returns the number of the call that becomes next, if one does.
    #[inline]
    pub(crate) fn leave(&self, turn: Turn) -> Option<u64> {
        let State { unfinished, blocking, .. } = &mut *lock(&self.0);
        blocking.take_if(|number| *number == turn.number);
        let index = unfinished.binary_search(&turn.number).ok()?;
        unfinished.remove(index);
        unfinished.front().copied().filter(|_| index == 0)
    }

    /// Notes that a call of this rank's thread `own` has met one of the next rank's thread `next`,
    /// which has another name. Returns whether the two ranks' threads have crossed.
    ///
    /// One rank may make a call on a thread that the other rank does not have. But if both ranks
    /// have a thread of one name, and each of those has met a differently named thread, they have
    /// crossed.
    pub(crate) fn have_crossed(&self, own: ThreadName, next: ThreadName) -> bool {
        let State { own_threads, next_threads, .. } = &mut *lock(&self.0);
        own_threads.insert(own);
        next_threads.insert(next);
        next_threads.contains(&own) || own_threads.contains(&next)
    }
}
