//! Recording one caller's calls as if each rank had made its own.

use std::fmt::{self, Display};
use std::sync::Arc;

use ruccl_core::backend::{Brief, Call, Message, Outcome};
use ruccl_core::{CollectiveStats, Result};

use crate::planner::Planner;
use crate::settings::Settings;
use crate::sync::Mutex;
use crate::testing::{Entry, GroupId, Log, RecordedCall, Recorder};

/// A group's part in a log, which it shares with its subgroups.
pub(super) struct Recording {
    log: Arc<Log>,
    counts: Arc<Mutex<Counts>>,
    group: GroupId,
}

struct Counts {
    groups: usize,
    /// The number of calls that each rank of the world has made.
    calls: Vec<usize>,
}

type Run<'a> = &'a mut dyn FnMut() -> Result<CollectiveStats>;

impl Recording {
    /// Starts the recorder's next run.
    pub(super) fn new(recorder: &Recorder, settings: &Settings, world_size: usize) -> Result<Self> {
        let counts = Arc::new(Mutex::new(Counts { groups: 1, calls: vec![0; world_size] }));
        Ok(Self { log: recorder.begin(settings, world_size)?, counts, group: 0 })
    }

    pub(super) fn for_subgroup(&self) -> Self {
        let mut counts = self.counts.lock();
        counts.groups += 1;
        Self {
            log: Arc::clone(&self.log),
            counts: Arc::clone(&self.counts),
            group: counts.groups - 1,
        }
    }

    /// Records `calls`, one for each of `members`, around `run`.
    #[cold]
    pub(super) fn collective(
        &self,
        calls: &[Call<'_>],
        members: &Arc<[usize]>,
        planner: &Planner,
        run: Run<'_>,
    ) -> Result<CollectiveStats> {
        let entry = |counts: &mut Counts, member: usize| {
            let (call, rank) = (&calls[member], members[member]);
            let recorded = counts.next(rank, members, call.form.method, &call.into(), call);
            (rank, Entry::of_collective(recorded, call, self.group, planner))
        };
        self.around(calls.len(), entry, Outcome::default(), run)
    }

    /// Records a send and its receive, which `ranks` of the world made, around `run`.
    #[cold]
    pub(super) fn message(
        &self,
        halves: [&Message; 2],
        ranks: [usize; 2],
        members: &Arc<[usize]>,
        run: Run<'_>,
    ) -> Result<CollectiveStats> {
        let entry = |counts: &mut Counts, side: usize| {
            let (half, rank, method) = (halves[side], ranks[side], ["send", "recv"][side]);
            let recorded = counts.next(rank, members, method, &half.into(), half);
            (rank, Entry::of_message(recorded, half))
        };
        let mut outcome = Outcome::default();
        (outcome.len, outcome.tag) = (halves[0].region.len(), halves[0].tag);
        self.around(2, entry, outcome, run)
    }

    /// Begins each of the entries, and ends them with `outcome` and the traffic of `run`.
    fn around(
        &self,
        entries: usize,
        entry: impl Fn(&mut Counts, usize) -> (usize, Entry),
        mut outcome: Outcome,
        run: Run<'_>,
    ) -> Result<CollectiveStats> {
        // Held for all entries, so that every rank lists the calls of several threads in one order.
        let mut counts = self.counts.lock();
        let entries = (0..entries).map(|index| entry(&mut counts, index));
        let begun = Vec::from_iter(entries.map(|(rank, entry)| (rank, self.log.begin(entry))));
        drop(counts);

        let result = run();
        let outcome = result.clone().map(|stats| {
            outcome.stats = stats;
            Some(outcome)
        });
        begun.into_iter().for_each(|(rank, place)| self.log.end(rank, place, outcome.clone()));
        result
    }
}

impl Counts {
    fn next(
        &mut self,
        rank: usize,
        members: &Arc<[usize]>,
        method: &'static str,
        call: &Brief,
        text: &dyn Display,
    ) -> RecordedCall {
        self.calls[rank] += 1;
        RecordedCall::new(
            (rank, self.calls[rank]),
            Arc::clone(members),
            method,
            call,
            text.to_string(),
        )
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("group", &self.group).finish_non_exhaustive()
    }
}
