//! Asking every process what it waits for, and when it last ended a call.
//!
//! A process that is asked polls each of its calls, so that they record what they wait for. Then it
//! answers. Its background thread does this if the rank is computing.

use std::fmt::Write;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use ruccl_core::Result;
use ruccl_core::backend::{Encode, RankList, table};

use crate::packet::{Departure, GroupId};

/// How long the other processes have to answer.
const SURVEY_TIME: Duration = Duration::from_secs(2);

/// An answer lists at most this many of the requests that a rank tests or awaits.
const REQUESTS_LISTED: usize = 8;

/// A call that the program is waiting for. Ranks here are those of the world.
#[derive(Clone, Default)]
pub(crate) struct Wait {
    /// The call and its group.
    pub(crate) text: String,
    pub(crate) is_polled: bool,
    pub(crate) ranks: Vec<usize>,
    pub(crate) needs_any: bool,
    /// For a collective, its group and its number there.
    pub(crate) collective: Option<(GroupId, u64)>,
    /// The members, if it waits for all of them through one, which may itself be waiting.
    pub(crate) members: Vec<usize>,
}

impl Wait {
    /// A wait for no other rank.
    pub(crate) fn outside_groups(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl Encode for Wait {
    fn encode(&self, bytes: &mut Vec<u8>) {
        let flags = (u64::from(self.is_polled), u64::from(self.needs_any));
        (self.text.clone(), (flags, self.collective)).encode(bytes);
        // As runs, or the answers of a large world would grow with the cube of its size.
        for ranks in [&self.ranks, &self.members] {
            let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len()));
            Vec::from_iter(runs).encode(bytes);
        }
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let (text, (flags, collective)): (_, ((u64, u64), _)) = Encode::decode(bytes)?;
        let (is_polled, needs_any) = (flags.0 != 0, flags.1 != 0);
        let mut ranks = || -> Result<_> {
            let runs = Vec::<(usize, usize)>::decode(bytes)?.into_iter();
            Ok(runs.flat_map(|(first, len)| first..first + len).collect())
        };
        Ok(Self { text, is_polled, needs_any, collective, ranks: ranks()?, members: ranks()? })
    }
}

/// What a process's [watch](crate::watch) knows of its own rank.
pub(crate) struct Activity {
    /// The time since it last ended a call.
    pub(crate) quiet_for: Duration,
    /// Whether it has been waiting lately, and so looks for a stall itself.
    pub(crate) is_waiting: bool,
    /// Whether a stall has been reported since it last ended a call.
    pub(crate) is_reported: bool,
}

/// One process's answer.
pub(crate) struct Status {
    pub(crate) activity: Activity,
    waits: Vec<Wait>,
    /// For each group in which it has unfinished collectives, the number of the last.
    reached: Vec<(GroupId, u64)>,
}

impl Encode for Status {
    fn encode(&self, bytes: &mut Vec<u8>) {
        let Activity { quiet_for, is_waiting, is_reported } = self.activity;
        (quiet_for.as_nanos() as u64, (u64::from(is_waiting), u64::from(is_reported)))
            .encode(bytes);
        self.waits.encode(bytes);
        self.reached.encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let (nanoseconds, (is_waiting, is_reported)) = <(u64, (u64, u64))>::decode(bytes)?;
        let activity = Activity {
            quiet_for: Duration::from_nanos(nanoseconds),
            is_waiting: is_waiting != 0,
            is_reported: is_reported != 0,
        };
        Ok(Self { activity, waits: Encode::decode(bytes)?, reached: Encode::decode(bytes)? })
    }
}

/// The questions that this process has yet to answer.
#[derive(Default)]
pub(crate) struct Questions {
    /// Each with the number that its asker gave it.
    askers: Vec<(usize, u64)>,
    /// By the address of the call's control.
    waits: HashMap<usize, Wait>,
    reached: HashMap<GroupId, u64>,
    /// The waiting threads that have polled their calls since the first question came.
    threads: HashSet<ThreadId>,
}

impl Questions {
    pub(crate) fn add(&mut self, asker: usize, number: u64) {
        self.askers.push((asker, number));
    }

    #[inline]
    pub(crate) fn are_open(&self) -> bool {
        !self.askers.is_empty()
    }

    /// Whether the answer should list a request that no thread is blocked in.
    pub(crate) fn have_room(&self) -> bool {
        self.waits.len() < REQUESTS_LISTED
    }

    pub(crate) fn note_wait(&mut self, call: usize, wait: Wait) {
        self.waits.insert(call, wait);
    }

    pub(crate) fn note_collective(&mut self, group: GroupId, number: u64) {
        let last = self.reached.entry(group).or_default();
        *last = number.max(*last);
    }

    /// Called after a pass. Returns whether each of `waiters` threads has now made one.
    pub(crate) fn note_pass(&mut self, waiters: usize) -> bool {
        self.threads.insert(thread::current().id());
        self.threads.len() >= waiters
    }

    /// The answer, and each asker with the number of its question.
    pub(crate) fn close(
        self,
        (activity, polls): (Activity, impl Iterator<Item = Wait>),
    ) -> (Status, Vec<(usize, u64)>) {
        let waits = self.waits.into_values().chain(polls).collect();
        (Status { activity, waits, reached: self.reached.into_iter().collect() }, self.askers)
    }
}

/// This process's latest question, which all of its calls share, and the answers to it.
#[derive(Default)]
pub(crate) struct Answers {
    /// Its number, and when it was asked.
    question: Option<(u64, Instant)>,
    statuses: HashMap<usize, Status>,
}

impl Answers {
    pub(crate) fn to(number: u64) -> Self {
        Self { question: Some((number, Instant::now())), statuses: HashMap::default() }
    }

    pub(crate) fn add(&mut self, from: usize, number: u64, status: Status) {
        if self.question.is_some_and(|(latest, _)| latest == number) {
            self.statuses.insert(from, status);
        }
    }
}

/// What is known of every rank.
pub(crate) struct Survey<'a> {
    pub(crate) answers: &'a Answers,
    pub(crate) departures: &'a [Option<Departure>],
}

impl Survey<'_> {
    fn status(&self, rank: usize) -> Option<&Status> {
        self.answers.statuses.get(&rank)
    }

    /// Whether a process has yet to answer, and still has time to.
    pub(crate) fn is_open(&self, now: Instant) -> bool {
        let mut ranks = self.departures.iter().enumerate();
        self.answers.question.is_some_and(|(_, asked)| now - asked < SURVEY_TIME)
            && ranks.any(|(rank, departure)| departure.is_none() && self.status(rank).is_none())
    }

    pub(crate) fn was_taken_after(&self, time: Instant) -> bool {
        self.answers.question.is_some_and(|(_, asked)| asked >= time)
    }

    pub(crate) fn has_waits(&self) -> bool {
        self.answers.statuses.values().any(|status| !status.waits.is_empty())
    }

    /// The rank that should report a stall, unless this one has been reported.
    pub(crate) fn reporter(&self) -> Option<usize> {
        let activities = self.answers.statuses.iter().map(|(&rank, it)| (rank, &it.activity));
        let is_new = activities.clone().any(|(_, it)| !it.is_reported);
        activities.filter(|(_, it)| is_new && it.is_waiting).map(|(rank, _)| rank).min()
    }

    /// The ranks that `wait` is held up by, in order.
    pub(crate) fn absent(&self, wait: &Wait) -> Vec<usize> {
        let has_arrived = |&(group, last): &(GroupId, u64)| {
            wait.collective.is_some_and(|(own, number)| group == own && last >= number)
        };
        let is_absent =
            |&rank: &usize| self.status(rank).is_none_or(|it| !it.reached.iter().any(has_arrived));
        let mut absent = Vec::from_iter(wait.members.iter().copied().filter(is_absent));
        if absent.is_empty() {
            absent.clone_from(&wait.ranks);
        }
        absent.sort_unstable();
        absent
    }

    /// Indented lines that say what each rank is doing.
    pub(crate) fn table(&self) -> String {
        let mut lines = Vec::new();
        for (rank, departure) in self.departures.iter().enumerate() {
            let known = lines.len();
            for wait in self.status(rank).into_iter().flat_map(|status| &status.waits) {
                let mut line = if wait.is_polled { "polling" } else { "waiting" }.to_owned();
                let absent = self.absent(wait);
                if !absent.is_empty() {
                    let any = if wait.needs_any && absent.len() > 1 { "any of " } else { "" };
                    let _ = write!(line, " for {any}{}", RankList(&absent));
                }
                lines.push((rank, format!("{line} in {}", wait.text)));
            }
            let otherwise = match (departure, self.status(rank)) {
                (Some(departure), _) => departure.text().lines().next().unwrap_or_default(),
                (None, Some(_)) => "running, or waiting outside ruccl",
                (None, None) => "did not answer",
            };
            lines.extend((lines.len() == known).then(|| (rank, otherwise.to_owned())));
        }
        lines.sort_unstable();
        lines.dedup();
        table(lines)
    }
}
