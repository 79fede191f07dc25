//! The check that a rank's threads use each group in a fixed order, and in the same order as their
//! peers' threads do.
//!
//! Each thread has a vector clock over the groups. Clocks are passed on by spawning, joining, messages
//! and collectives. A call is in a fixed order if its thread's clock covers the rank's call before it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use ruccl_core::{Error, ErrorKind};

/// For each group, the number of the last collective that is known to have been called.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    groups: BTreeMap<usize, Known>,
    /// How many groups it had when it last forgot those that have been dropped.
    live: usize,
}

#[derive(Clone)]
struct Known {
    number: u64,
    /// Lets clocks forget a group that has been dropped.
    group: Weak<()>,
}

impl Clock {
    pub(crate) fn include(&mut self, other: &Self) {
        other.groups.iter().for_each(|(&group, known)| self.raise(group, known));
    }

    fn raise(&mut self, group: usize, known: &Known) {
        if let Some(own) = self.groups.get_mut(&group) {
            own.number = own.number.max(known.number);
        } else if known.group.strong_count() > 0 {
            self.groups.insert(group, known.clone());
            // Pruning only when it has doubled keeps this constant on average.
            if self.groups.len() > 2 * self.live {
                self.groups.retain(|_, known| known.group.strong_count() > 0);
                self.live = self.groups.len();
            }
        }
    }
}

/// How threads have used one group.
#[derive(Default)]
pub(crate) struct Uses {
    alive: Arc<()>,
    /// The number of each member's last collective.
    last_calls: HashMap<usize, u64>,
    open: HashMap<u64, OpenCall>,
    /// The members that used a helper thread in the last call where only some did.
    last_mixed: BTreeSet<usize>,
    /// What each member's threads knew when they posted their messages.
    messages: HashMap<usize, Clock>,
}

/// A collective that has yet to end on every member.
#[derive(Default)]
struct OpenCall {
    /// How many members have been seen to begin it. Those that began it before the world had a second
    /// thread are not counted.
    begun: usize,
    ended: usize,
    /// The members that made it on a helper thread, and gave it no label.
    on_helpers: BTreeSet<usize>,
    clock: Clock,
}

/// One member's part in a collective.
pub(crate) struct Use {
    pub(crate) group: usize,
    pub(crate) size: usize,
    pub(crate) member: usize,
    pub(crate) number: u64,
    /// Whether a helper thread makes it, and only its place in the order says what its data is.
    pub(crate) is_on_helper: bool,
}

impl Uses {
    /// Notes a collective by the thread with this `clock`. The error says that it may not be the call
    /// that its peers mean.
    pub(crate) fn begin(&mut self, call: &Use, clock: &mut Clock) -> Option<Error> {
        let last = self.last_calls.insert(call.member, call.number).unwrap_or(0);
        let is_ordered = clock.groups.get(&call.group).map_or(0, |known| known.number) >= last;
        clock.raise(call.group, &Known { number: call.number, group: Arc::downgrade(&self.alive) });

        let open = self.open.entry(call.number).or_default();
        open.begun += 1;
        open.on_helpers.extend(call.is_on_helper.then_some(call.member));
        open.clock.include(clock);
        let is_swapped = open.begun == call.size && open.follow(&mut self.last_mixed, call.size);

        let problem = if !is_ordered {
            "another thread of this rank has used the group, and nothing that ruccl can see orders the two"
        } else if is_swapped {
            "the ranks' threads take turns on this group in different orders, and the calls have no label"
        } else {
            return None;
        };
        let remedies = "give each thread a group of its own with `split`, or make the world `with_relaxed_checks`";
        Some(Error::new(ErrorKind::Mismatch, format!("{problem}; {remedies}")))
    }

    /// Notes that the thread with this `clock` has seen collective `number` end, in a group of `size`.
    pub(crate) fn end(&mut self, number: u64, size: usize, clock: &mut Clock) {
        let Some(open) = self.open.get_mut(&number) else { return };
        clock.include(&open.clock);
        if open.ended == 0 && open.begun < size {
            open.follow(&mut self.last_mixed, size);
        }
        open.ended += 1;
        if open.ended == size {
            self.open.remove(&number);
        }
    }

    /// Notes that a thread of `member`, with this `clock`, posts a message.
    pub(crate) fn post(&mut self, member: usize, clock: &Clock) {
        self.messages.entry(member).or_default().include(clock);
    }

    /// Notes that a message of the thread with this `clock` has met one of `peer`.
    pub(crate) fn meet(&self, peer: usize, clock: &mut Clock) {
        self.messages.get(&peer).inspect(|known| clock.include(known));
    }
}

impl OpenCall {
    /// Makes it the `last_mixed` call, if only some members made it on helper threads. Returns whether
    /// two members have then swapped threads since the last such call.
    fn follow(&self, last_mixed: &mut BTreeSet<usize>, size: usize) -> bool {
        (1..size).contains(&self.on_helpers.len()) && {
            let before = std::mem::replace(last_mixed, self.on_helpers.clone());
            !before.is_subset(&self.on_helpers) && !self.on_helpers.is_subset(&before)
        }
    }
}
