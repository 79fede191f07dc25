//! Every rank's threads, what each sleeps in, and how the rank ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ruccl_core::Error;

use super::wait::{CallKey, Wait};
use crate::world::diagnosis::{Fate, Snapshot, Status};
use crate::world::waiting::ThreadId;

/// A program drops its handle just before it returns, and its peers should hear how it ended. If it
/// has not ended after this long, they hear only that the handle was dropped.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Roster {
    pub(super) ranks: Vec<Rank>,
    pub(super) has_crashes: bool,
    serial: usize,
    /// The index at which the last search found a running rank, and the next will most likely too.
    hint: usize,
    /// Kept between searches, so that falling asleep allocates nothing.
    unvisited: Vec<usize>,
    /// For each rank, the serial number of the last search that reached it.
    reached: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Rank {
    pub(super) threads: BTreeSet<ThreadId>,
    pub(super) sleepers: Vec<Sleeper>,
    /// Present once it is gone, with the time at which it went.
    pub(super) fate: Option<(Fate, Duration)>,
    /// The fatal error that it was last given, and how many calls it had made by then.
    pub(super) told: Option<(Error, usize)>,
}

pub(super) struct Sleeper {
    pub(super) serial: usize,
    pub(super) thread: ThreadId,
    pub(super) wait: Wait,
}

impl Rank {
    fn is_asleep(&self) -> bool {
        let sleeps = |thread| self.sleepers.iter().any(|sleeper| sleeper.thread == thread);
        self.threads.iter().copied().all(sleeps)
    }
}

impl Roster {
    pub(super) fn new(ranks: usize) -> Self {
        let rank = |rank| Rank { threads: BTreeSet::from([ThreadId(rank)]), ..Rank::default() };
        Self {
            ranks: (0..ranks).map(rank).collect(),
            has_crashes: false,
            // Lower numbers name the ranks' first threads.
            serial: ranks,
            hint: 0,
            unvisited: Vec::new(),
            reached: vec![0; ranks],
        }
    }

    pub(super) fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    pub(super) fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.ranks.iter().flat_map(|rank| &rank.sleepers).map(|sleeper| &sleeper.wait)
    }

    /// Whether `wait` plainly may still end: it lacks no crashed rank, and leads to a running one.
    /// Nearly every wait does, which spares it a snapshot.
    pub(super) fn is_hopeful(&mut self, wait: &Wait) -> bool {
        let search = self.next_serial();
        let Self { ranks, hint, unvisited, reached, .. } = self;
        let has_crashed =
            |rank: usize| ranks[rank].fate.as_ref().is_some_and(|it| it.0.error().is_some());
        let lacks_crashed = |peers: &[usize], is_absent: &dyn Fn(usize) -> bool| {
            (0..peers.len()).any(|at| has_crashed(peers[at]) && is_absent(at))
        };
        if self.has_crashes && !wait.is_shrink() && wait.with_absent(lacks_crashed) == Some(true) {
            return false;
        }
        let mut leads_to_running = |wait: &Wait, unvisited: &mut Vec<usize>| {
            let visit = wait.with_absent(|peers, is_absent| {
                let (start, mut lacks_any) = (*hint % peers.len(), false);
                for at in (start..peers.len()).chain(0..start).filter(|&at| is_absent(at)) {
                    let (rank, state) = (peers[at], &ranks[peers[at]]);
                    lacks_any = true;
                    if state.fate.is_none()
                        && std::mem::replace(&mut reached[rank], search) != search
                    {
                        if !state.is_asleep() {
                            *hint = at;
                            return true;
                        }
                        unvisited.push(rank);
                    }
                }
                !lacks_any
            });
            visit.unwrap_or(true)
        };
        unvisited.clear();
        let mut is_hopeful = leads_to_running(wait, unvisited);
        while !is_hopeful && let Some(rank) = unvisited.pop() {
            is_hopeful =
                ranks[rank].sleepers.iter().any(|it| leads_to_running(&it.wait, unvisited));
        }
        is_hopeful
    }

    /// The sleepers' waits and `extra` as plain data, with a wait for each call in it.
    pub(super) fn snapshot<'a>(
        &'a self,
        now: Duration,
        extra: Option<&'a Wait>,
    ) -> (Snapshot, Vec<&'a Wait>) {
        let mut by_call: BTreeMap<CallKey, Vec<&Wait>> = BTreeMap::new();
        self.waits()
            .chain(extra)
            .for_each(|wait| by_call.entry(wait.key()).or_default().push(wait));
        let is_gone = |rank: usize| self.ranks[rank].fate.is_some();
        let mut open = Vec::new();
        let mut is_waking = vec![false; self.ranks.len()];
        for waits in by_call.into_values() {
            let call = Wait::open_call(&waits, is_gone);
            // A wait can be over while others for its call are not, as when it moves to the board.
            let is_over = |wait: &&&Wait| call.is_none() || wait.with_absent(|_, _| ()).is_none();
            waits.iter().filter(is_over).for_each(|wait| is_waking[wait.rank] = true);
            open.extend(call.map(|call| (call, waits[0])));
        }
        // The keys of messages are addresses, on which a report must not depend.
        open.sort_by_cached_key(|(call, _)| (call.present[0].0, call.present[0].1.to_string()));
        let status = |(rank, is_waking): (&Rank, bool)| match &rank.fate {
            Some((Fate::Leaving, since)) if now - *since >= GRACE => {
                Status::Gone(Fate::DroppedItsHandle)
            }
            Some((fate, _)) => Status::Gone(fate.clone()),
            None if rank.is_asleep() && !is_waking => Status::Blocked,
            None => Status::Running,
        };
        let (calls, waits) = open.into_iter().unzip();
        (Snapshot { ranks: self.ranks.iter().zip(is_waking).map(status).collect(), calls }, waits)
    }
}
