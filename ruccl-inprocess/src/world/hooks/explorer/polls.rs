//! Bounding the loops that poll.
//!
//! A poll may always fail, so a loop on one has an outcome for every count of failures. Each poll is
//! first tried succeeding after its first few failures, and failing [`LONG_LOOP`] times. If the program
//! gives up before that, the loop is finite, and every other count is tried as well.
//!
//! A thread's counts start again whenever one of its polls succeeds. Any number of requests that are
//! polled in turn can therefore end in any order.

use std::collections::HashMap;

use super::model::RequestId;
use super::post::{Member, Pattern};
use super::races::{Made, Races};
use crate::testing::{LONG_LOOP, SHORT_LOOP};
use crate::world::waiting::ThreadId;

/// After this many failures, a poll that cannot succeed fails only when nothing else can happen. It
/// is above [`LONG_LOOP`], since the loop may be waiting for other loops to run their course.
const PATIENCE: usize = 3 * LONG_LOOP;

/// What is polled, and from which `Line::place`. Equal polls by one thread make a loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Poll {
    Test { request: RequestId, line: usize },
    Future(RequestId),
    TryProbe { place: Member, pattern: Pattern, line: usize },
}

impl Poll {
    pub(super) fn request(self) -> Option<RequestId> {
        match self {
            Self::Test { request, .. } | Self::Future(request) => Some(request),
            Self::TryProbe { .. } => None,
        }
    }

    /// Up to how many failures every count is tried. Every `await` is a loop, so futures get fewer.
    fn short_loop(self) -> usize {
        if let Self::Future(_) = self { 1 } else { SHORT_LOOP }
    }
}

/// The failures of one poll since its thread last had a success.
#[derive(Default)]
struct Loop {
    failures: Vec<Failure>,
    /// How many of them could have succeeded.
    declined: usize,
}

struct Failure {
    made: Made,
    could_succeed: bool,
}

#[derive(Default)]
pub(super) struct Polls {
    running: HashMap<ThreadId, HashMap<Poll, Loop>>,
    /// The loops that have ended, except those that the program is known to give up on.
    ended: Vec<(Poll, Loop)>,
}

impl Polls {
    fn loop_of(&self, thread: ThreadId, poll: Poll) -> &Loop {
        static NEW: Loop = Loop { failures: Vec::new(), declined: 0 };
        self.running.get(&thread).and_then(|loops| loops.get(&poll)).unwrap_or(&NEW)
    }

    pub(super) fn may_fail(&self, thread: ThreadId, poll: Poll, can_succeed: bool) -> bool {
        let Loop { failures, declined } = self.loop_of(thread, poll);
        if can_succeed { *declined < LONG_LOOP } else { failures.len() < PATIENCE }
    }

    /// Whether the poll's success is left to a branch that is added only if the loop proves finite.
    pub(super) fn defers_success(&self, thread: ThreadId, poll: Poll) -> bool {
        (poll.short_loop() + 1..LONG_LOOP).contains(&self.loop_of(thread, poll).declined)
    }

    pub(super) fn fail(&mut self, thread: ThreadId, poll: Poll, made: Made, could_succeed: bool) {
        let own = self.running.entry(thread).or_default().entry(poll).or_default();
        own.failures.push(Failure { made, could_succeed });
        own.declined += usize::from(could_succeed);
    }

    pub(super) fn succeed(&mut self, thread: ThreadId, poll: Poll) {
        let had_to = !self.may_fail(thread, poll, true);
        let loops = self.running.remove(&thread).unwrap_or_default();
        // An early success does not show how long the program would have gone on.
        self.ended.extend(loops.into_iter().filter(|(_, it)| !had_to || it.is_long()));
    }

    /// Ends every loop, since no more polls will be decided. The short ones have been given up on.
    pub(super) fn end_all(&mut self) {
        let loops = self.running.drain().flat_map(|(_, loops)| loops);
        self.ended.extend(loops.filter(|(_, it)| it.is_long()));
    }

    /// Takes out of `races` the counts of failures that are not to be tried. Returns whether a long loop
    /// had any.
    pub(super) fn bound(&mut self, races: &mut Races) -> bool {
        self.end_all();
        let mut is_bounded = false;
        for (poll, ended) in &self.ended {
            let chances = ended.failures.iter().filter_map(|Failure { made, could_succeed }| {
                made.node.filter(|node| *could_succeed || races.nodes.contains(node))
            });
            for node in Vec::from_iter(chances.skip(poll.short_loop() + 1)) {
                races.nodes.remove(&node);
                is_bounded |= ended.is_long();
            }
        }
        is_bounded
    }
}

impl Loop {
    fn is_long(&self) -> bool {
        self.failures.len() >= LONG_LOOP
    }
}
