//! The strict check that a rank's threads use each group in a fixed order, and in the same one as
//! their peers' threads do.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ruccl_core::{Error, ErrorKind};

use crate::world::waiting::ThreadId;

/// For each group, how many of its collectives a thread knows to have been called.
#[derive(Clone, Default)]
struct Clock(BTreeMap<usize, usize>);

impl Clock {
    fn include(&mut self, other: &Self) {
        for (&group, &calls) in &other.0 {
            let known = self.0.entry(group).or_default();
            *known = calls.max(*known);
        }
    }
}

/// What a thread hears through when a call ends.
#[derive(Clone, Copy)]
pub(super) enum Channel {
    /// One collective of a group, by its number.
    Collective(usize, usize),
    /// The messages of a group, from whichever member turns out to be the peer unless that is given.
    Messages(usize, Option<usize>),
}

#[derive(Default)]
pub(super) struct ThreadOrder {
    threads: HashMap<ThreadId, Clock>,
    /// For each rank, what the forks that it has dropped knew.
    dropped_forks: HashMap<usize, Clock>,
    /// What each member of a group knew when it posted its messages. It is empty until there is a
    /// second thread, before which no order is in doubt.
    messages: HashMap<(usize, usize), Clock>,
    has_threads: bool,
    groups: HashMap<usize, Uses>,
}

#[derive(Default)]
struct Uses {
    calls_of_member: HashMap<usize, usize>,
    open: HashMap<usize, OpenCall>,
    /// Those that made on a second thread the last call that only some made so.
    last_mixed: BTreeSet<usize>,
}

/// A collective that has yet to end on every member.
#[derive(Default)]
struct OpenCall {
    made: usize,
    unended: usize,
    /// The members that made it on a second thread.
    on_second: BTreeSet<usize>,
    clock: Clock,
}

/// One member's part in a collective.
pub(super) struct Use {
    pub(super) rank: usize,
    pub(super) thread: ThreadId,
    pub(super) group: usize,
    pub(super) member: usize,
    pub(super) size: usize,
    pub(super) has_label: bool,
}

impl ThreadOrder {
    /// Notes a collective. There is an error too if it may not be the one that its peers mean.
    pub(super) fn call(&mut self, call: &Use) -> (Channel, Option<Error>) {
        let uses = self.groups.entry(call.group).or_default();
        let made = uses.calls_of_member.entry(call.member).or_default();
        let clock = self.threads.entry(call.thread).or_default();
        self.dropped_forks.get(&call.rank).inspect(|forks| clock.include(forks));
        let is_ordered = clock.0.get(&call.group).copied().unwrap_or(0) >= *made;
        *made += 1;
        clock.0.insert(call.group, *made);

        let number = *made;
        let open = uses
            .open
            .entry(number)
            .or_insert_with(|| OpenCall { unended: call.size, ..OpenCall::default() });
        open.made += 1;
        open.on_second.extend((call.thread != ThreadId(call.rank)).then_some(call.member));
        if self.has_threads {
            open.clock.include(clock);
        }
        let is_mixed = open.made == call.size
            && !call.has_label
            && (1..call.size).contains(&open.on_second.len());
        let is_swapped = is_mixed && {
            let before = std::mem::replace(&mut uses.last_mixed, open.on_second.clone());
            !before.is_subset(&open.on_second) && !open.on_second.is_subset(&before)
        };

        let unordered = "another thread of this rank has used the group, and nothing that ruccl can see orders the two";
        let swapped = "the ranks' threads take turns on this group in different orders";
        let problem = (!is_ordered).then_some(unordered).or(is_swapped.then_some(swapped));
        let refusal = problem.map(|it| {
            Error::new(
                ErrorKind::Mismatch,
                format!("{it}; give each thread a group of its own with `split`"),
            )
        });
        (Channel::Collective(call.group, number), refusal)
    }

    /// Notes that `thread` posts a message as `member` of `group`.
    pub(super) fn post(&mut self, thread: ThreadId, group: usize, member: usize) {
        if let Some(clock) = self.threads.get(&thread).filter(|_| self.has_threads) {
            self.messages.entry((group, member)).or_default().include(clock);
        }
    }

    /// Notes that `thread` has seen something on `channel` end. If that succeeded, it had a `sender`.
    pub(super) fn hear(&mut self, thread: ThreadId, channel: Channel, sender: Option<usize>) {
        let clock = self.threads.entry(thread).or_default();
        match channel {
            Channel::Messages(group, peer) => {
                sender
                    .and_then(|sender| self.messages.get(&(group, peer.unwrap_or(sender))))
                    .inspect(|it| clock.include(it));
            }
            Channel::Collective(group, number) => {
                let open = &mut self.groups.entry(group).or_default().open;
                if let Some(call) = open.get_mut(&number) {
                    clock.include(&call.clock);
                    call.unended -= 1;
                    (call.unended == 0).then(|| open.remove(&number));
                }
            }
        }
    }

    pub(super) fn begin_thread(&mut self, parent: ThreadId, child: ThreadId) {
        self.has_threads = true;
        self.threads.insert(child, self.threads.get(&parent).cloned().unwrap_or_default());
    }

    pub(super) fn join(&mut self, joiner: ThreadId, child: ThreadId) {
        let clock = self.threads.remove(&child).unwrap_or_default();
        self.threads.entry(joiner).or_default().include(&clock);
    }

    /// A fork is joined by means that ruccl cannot see, so its drop stands for that.
    pub(super) fn drop_fork(&mut self, rank: usize, fork: ThreadId) {
        let clock = self.threads.remove(&fork).unwrap_or_default();
        self.dropped_forks.entry(rank).or_default().include(&clock);
    }
}
