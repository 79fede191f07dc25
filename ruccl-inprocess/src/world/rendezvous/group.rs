//! Ranks that call collectives together, and the places where they meet.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use ruccl_core::Error;

use super::board::Board;
use super::gate::Gate;
use super::gathering::Gathering;
use super::mailbox::Mailbox;
use super::meeting::Meeting;
use super::posting::Posting;
use super::seats::Seats;
use super::thread_order::Uses;
use crate::planner::Planner;
use crate::sync::{Mutex, Padded, plain};
use crate::world::diagnosis::GroupRef;
use crate::world::waiting::Waiting;

pub(crate) struct Group {
    pub(crate) name: GroupRef,
    /// Each member's rank in the world.
    pub(crate) members: Arc<[usize]>,
    pub(crate) planner: Planner,
    pub(crate) gate: Padded<Gate>,
    pub(crate) seats: Seats,
    /// Where seated calls meet, one after another.
    pub(crate) meeting: Meeting,
    pub(crate) board: Padded<Board>,
    pub(crate) mailboxes: Box<[Mailbox]>,
    /// The splits under way, by the number of their call.
    pub(crate) splits: Mutex<HashMap<u64, Split>>,
    /// The groups that are being made from lists.
    pub(crate) listings: Mutex<HashMap<Listing, Arc<Gathering<Arc<Group>>>>>,
    pub(crate) lineage: Arc<Lineage>,
    pub(crate) uses: plain::Mutex<Uses>,
    pub(crate) hints: Padded<Hints>,
    /// For each digest of members' lines that differed, the number of the first such call.
    divergences: plain::Mutex<HashMap<u64, u64>>,
}

/// What spares each member that falls asleep a look at all the others. It is used under the roster's lock.
#[derive(Default)]
pub(crate) struct Hints {
    /// The member that was last found absent. It, or one soon after it, most likely still is.
    pub(crate) absent: AtomicUsize,
    /// How many crashes the world had seen when none was last found to be a member's.
    pub(crate) crashes_spared: AtomicUsize,
}

/// A group remembers this many ways in which lines differed. Calls that differ in others need a leader.
const DIVERGENCES_KNOWN: usize = 256;

/// A group, and the number of one of its collectives.
pub(crate) type CallId = (usize, u64);

/// A list of ranks of the world, and the label of the call.
pub(crate) type Listing = (Arc<[usize]>, Option<String>);

#[derive(Default)]
pub(crate) struct Split {
    /// For each color, the key and the old rank of each member, until the first of them makes the
    /// new group.
    pub(crate) colors: BTreeMap<usize, Vec<(usize, usize)>>,
    /// For each member that has yet to fetch it, its new group and its rank there.
    pub(crate) places: HashMap<usize, (Arc<Group>, usize)>,
}

/// What a group shares with all that were shrunk from it, so that any of them can shrink the latest.
/// It keeps none of them alive.
pub(crate) struct Lineage {
    /// The members of the first.
    pub(crate) ranks: Arc<[usize]>,
    pub(crate) latest: Mutex<Weak<Group>>,
    pub(crate) shrink: Mutex<Weak<Gathering<Arc<Group>>>>,
}

impl Group {
    /// Whether a call before `number` came from the lines with this `digest`. Each such call has been
    /// checked by the time that all members have arrived for `number`, so they all get one answer.
    pub(crate) fn has_diverged_before(&self, digest: u64, number: u64) -> bool {
        self.divergences.lock().get(&digest).is_some_and(|&first| first < number)
    }

    /// Notes that call `number` came from the lines with this `digest`.
    pub(crate) fn note_divergence(&self, digest: u64, number: u64) {
        let mut divergences = self.divergences.lock();
        if divergences.len() < DIVERGENCES_KNOWN {
            divergences.entry(digest).or_insert(number);
        }
    }

    /// A group that continues `lineage`, or else begins one.
    pub(crate) fn new(
        name: GroupRef,
        planner: Planner,
        lineage: Option<&Arc<Lineage>>,
    ) -> Arc<Self> {
        let members = Arc::clone(&name.members);
        let lineage = lineage.cloned().unwrap_or_else(|| {
            let (latest, shrink) = Default::default();
            Arc::new(Lineage { ranks: Arc::clone(&members), latest, shrink })
        });
        let group = Arc::new(Self {
            name,
            gate: Padded::default(),
            seats: Seats::new(members.len(), planner.settings.machine.cores),
            planner,
            meeting: Meeting::new(),
            board: Padded::default(),
            mailboxes: members.iter().map(|_| Mailbox::new(members.len())).collect(),
            splits: Mutex::default(),
            listings: Mutex::default(),
            uses: plain::Mutex::default(),
            hints: Padded::default(),
            divergences: plain::Mutex::default(),
            lineage,
            members,
        });
        *group.lineage.latest.lock() = Arc::downgrade(&group);
        group
    }

    /// Where a message whose peer is in the group meets its other half.
    #[inline]
    pub(crate) fn mailbox_of(&self, posting: &Posting) -> &Mailbox {
        &self.mailboxes[posting.receiver()]
    }

    /// A send that no receive has taken.
    pub(crate) fn oldest_send(&self) -> Option<Arc<Posting>> {
        self.mailboxes.iter().find_map(Mailbox::oldest_send)
    }

    /// Ends the group, unless it has ended.
    pub(crate) fn close(&self, waiting: &Waiting, cause: &Error) {
        if self.gate.close(cause) {
            self.drain(waiting);
        }
    }

    /// Fails all that has not met its peers, and wakes the members. Whoever closes the gate calls
    /// this, with no lock held, since it may drop a user's error or a device's fence.
    pub(crate) fn drain(&self, waiting: &Waiting) {
        let cause = self.gate.cause();
        let postings = self.mailboxes.iter().flat_map(|mailbox| mailbox.drain());
        postings.chain(self.board.drain()).for_each(|posting| posting.fail(cause.clone()));
        waiting.wake(&self.members);
        waiting.wake_every_task_of(self.members.iter().copied());
    }
}
