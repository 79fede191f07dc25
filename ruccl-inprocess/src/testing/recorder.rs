//! Writing down calls while a world runs.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ruccl_core::backend::{Call, Direction, Message, Operation, Outcome, Shares};
use ruccl_core::{Error, ErrorKind, Result};
use ruccl_plan::Topology;

use super::model::{self, Role};
use super::{Record, RecordedCall};
use crate::planner::Planner;
use crate::settings::{Settings, invalid};
use crate::sync::Mutex;

/// Collects the calls of the worlds that it is [given to](crate::World::with_recorder). It holds
/// the run that started last, and clones share it.
///
/// ```
/// use ruccl_inprocess::testing::Recorder;
/// use ruccl_inprocess::{Communicator, ReduceOp, World};
///
/// let recorder = Recorder::new();
/// let world = World::cpu(4).with_ranks_per_node(2).with_recorder(&recorder);
/// world.run(|comm| comm.all_reduce(&mut [1f32; 1000], ReduceOp::Sum))?;
///
/// let record = recorder.record()?;
/// assert!(record.calls_of(0).iter().map(|call| call.method).eq(["all_reduce"]));
/// assert_eq!(record.inter_node_bytes(), 16_000);
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Recorder {
    topology: Option<Arc<Topology>>,
    latest: Arc<Mutex<Option<Arc<Log>>>>,
}

impl Recorder {
    /// A recorder that has seen no run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes records carry the time that the [cost model](ruccl_plan::Cost) predicts when rank `r`
    /// of the world is rank `r` of `topology`. The two must have the same size.
    #[must_use]
    pub fn with_topology(self, topology: Topology) -> Self {
        Self { topology: Some(Arc::new(topology)), ..self }
    }

    /// What the latest run has called so far. It fails if there has been no run, or if the topology
    /// has no path between two ranks that communicated.
    ///
    /// A group of more than [`MAX_RANKS`](crate::MAX_RANKS) has no plans. Its all-reduce, all-gather and
    /// reduce-scatter are modelled as recursive doubling, and an all-to-all or a scan fails with `TooLarge`.
    pub fn record(&self) -> Result<Record> {
        let log = self.latest.lock().clone().ok_or_else(|| {
            invalid("nothing has been recorded; run a world made by `with_recorder`".to_owned())
        })?;
        let calls = log.ranks.iter().map(|rank| rank.lock().calls.len()).sum();
        let entries = log.ranks.iter().map(|rank| rank.lock().entries());
        model::analyse((entries, calls), &log.settings, log.topology.as_deref())
    }

    /// Forgets the last run, and returns the log of a new one.
    pub(crate) fn begin(&self, settings: &Settings, ranks: usize) -> Result<Arc<Log>> {
        if let Some(topology) = self.topology.as_ref().filter(|it| it.ranks() != ranks) {
            let (name, size) = (topology.name(), topology.ranks());
            let problem = format!("topology {name:?} has {size} ranks, but the world has {ranks}");
            return Err(invalid(problem));
        }
        let log = Arc::new(Log {
            settings: Arc::new(settings.clone()),
            topology: self.topology.clone(),
            start: Instant::now(),
            ranks: (0..ranks).map(|_| Mutex::default()).collect(),
        });
        *self.latest.lock() = Some(Arc::clone(&log));
        Ok(log)
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("topology", &self.topology).finish_non_exhaustive()
    }
}

/// Tells apart the groups of one run, even those with the same members.
pub(crate) type GroupId = usize;

/// A call, and what is needed to work out its traffic later.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) call: RecordedCall,
    pub(super) role: Role,
}

/// The parts of an entry that depend on the kind of call.
impl Entry {
    pub(crate) fn of_collective(
        mut entry: RecordedCall,
        call: &Call<'_>,
        group: GroupId,
        planner: &Planner,
    ) -> Self {
        entry.collective = call.form.collective();
        if !matches!(call.form.operation, Operation::Barrier) {
            entry.hold(call.input.len().max(call.output.len()), call.element);
        }
        let shares = match &call.form.shares {
            Shares::Counts(counts) | Shares::Pairwise { send: counts, .. } => {
                Some(counts[..].into())
            }
            _ => None,
        };
        // Devices share an all-reduce out among the ranks, and they are what is being predicted.
        let choose = || planner.choose(call, true).ok().flatten();
        let choice = call.refusal.is_none().then(choose).flatten();
        let (input_len, is_named) = (call.input.len(), entry.collective.is_none());
        let even_len = (!is_named).then_some(call.len);
        let role = choice.map_or(Role::Silent, |choice| {
            let size = call.element.size();
            Role::Member(Arc::new(model::PricedCall {
                group,
                choice,
                size,
                even_len,
                input_len,
                shares,
            }))
        });
        Self { call: entry, role }
    }

    pub(crate) fn of_message(mut entry: RecordedCall, message: &Message) -> Self {
        entry.hold(message.region.len(), message.element);
        entry.peer = message.peer.and_then(|peer| entry.group.get(peer).copied());
        entry.tag = Some(message.tag);
        let role = match message.direction {
            Direction::Send => Role::Sender,
            Direction::Recv => Role::Receiver(message.element),
            Direction::Probe => Role::Silent,
        };
        Self { call: entry, role }
    }

    /// A call that makes a group.
    pub(crate) fn of_regrouping(call: RecordedCall) -> Self {
        Self { call, role: Role::Silent }
    }
}

/// The calls of one run.
pub(crate) struct Log {
    settings: Arc<Settings>,
    topology: Option<Arc<Topology>>,
    start: Instant,
    ranks: Box<[Mutex<RankLog>]>,
}

/// A new call is compared with this many of its rank's latest kinds.
const KINDS_SEARCHED: usize = 16;

/// The calls of one rank. Programs repeat their calls, so repeats share an entry until a record is made.
#[derive(Default)]
struct RankLog {
    kinds: Vec<Entry>,
    calls: Vec<Occurrence>,
}

struct Occurrence {
    kind: usize,
    number: usize,
    start: Duration,
    /// How long it took, and how it ended.
    end: Option<(Duration, Result<Option<Outcome>>)>,
}

impl Log {
    /// Notes that a call has begun, and returns its place among its rank's.
    pub(crate) fn begin(&self, entry: Entry) -> usize {
        let RankLog { kinds, calls } = &mut *self.ranks[entry.call.rank].lock();
        let is_same = |&kind: &usize| {
            entry.call.is_repeat_of(&kinds[kind].call) && entry.role == kinds[kind].role
        };
        let (known, number) =
            ((0..kinds.len()).rev().take(KINDS_SEARCHED).find(is_same), entry.call.number);
        let kind = known.unwrap_or_else(|| {
            kinds.push(entry);
            kinds.len() - 1
        });
        calls.push(Occurrence { kind, number, start: self.start.elapsed(), end: None });
        calls.len() - 1
    }

    /// Notes how a call ended. A message that was cancelled has no outcome.
    pub(crate) fn end(&self, rank: usize, place: usize, result: Result<Option<Outcome>>) {
        let call = &mut self.ranks[rank].lock().calls[place];
        call.end = Some((self.start.elapsed() - call.start, result));
    }
}

impl RankLog {
    fn entries(&self) -> Vec<Entry> {
        let entry = |Occurrence { kind, number, start, end }: &Occurrence| {
            let mut entry = self.kinds[*kind].clone();
            (entry.call.number, entry.call.start) = (*number, *start);
            end.iter().cloned().for_each(|(duration, result)| entry.end(duration, result));
            entry
        };
        self.calls.iter().map(entry).collect()
    }
}

impl Entry {
    fn end(&mut self, duration: Duration, result: Result<Option<Outcome>>) {
        let Self { call, role } = self;
        call.duration = Some(duration);
        match result {
            Ok(None) => {
                call.error = Some(Error::new(ErrorKind::Cancelled, "the message was cancelled"))
            }
            Ok(Some(outcome)) => {
                if call.tag.is_some() {
                    call.peer.get_or_insert(call.group[outcome.sender]);
                    call.tag = Some(outcome.tag);
                }
                if let Role::Receiver(element) = role {
                    call.bytes = outcome.len * element.size();
                }
                call.stats = Some(outcome.stats);
            }
            Err(error) => call.error = Some(error),
        }
    }
}
