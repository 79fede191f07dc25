//! Asking every process what it waits for, once a call has run out of time.
//!
//! A process that is asked has each of its calls note its wait the next time that it is polled, and
//! then answers. Its background thread does that while the rank computes.

use std::fmt::Write;
use std::thread::{self, ThreadId};

use foldhash::{HashMap, HashSet};
use ruccl_core::Result;
use ruccl_core::backend::{Encode, RankList, table};

use crate::packet::{Departure, GroupId};

/// An unfinished call. Ranks here are those of the world.
#[derive(Clone)]
pub(crate) struct Wait {
    /// The call and its group, unless the program is not waiting for it.
    pub(crate) text: Option<String>,
    pub(crate) ranks: Vec<usize>,
    pub(crate) needs_any: bool,
    /// For a collective, its group and its number there.
    pub(crate) collective: Option<(GroupId, u64)>,
    /// The members, if it waits for all of them through one, which may itself be waiting.
    pub(crate) members: Vec<usize>,
}

impl Encode for Wait {
    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.text.clone(), (u64::from(self.needs_any), self.collective)).encode(bytes);
        // As runs, or the answers of a large world would grow with the cube of its size.
        for ranks in [&self.ranks, &self.members] {
            let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len()));
            Vec::from_iter(runs).encode(bytes);
        }
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let (text, (needs_any, collective)): (_, (u64, _)) = Encode::decode(bytes)?;
        let mut ranks = || -> Result<_> {
            let runs = Vec::<(usize, usize)>::decode(bytes)?.into_iter();
            Ok(runs.flat_map(|(first, len)| first..first + len).collect())
        };
        Ok(Self { text, needs_any: needs_any != 0, collective, ranks: ranks()?, members: ranks()? })
    }
}

/// The questions that this process has yet to answer.
#[derive(Default)]
pub(crate) struct Questions {
    /// Each with the number that its asker gave it.
    askers: Vec<(usize, u64)>,
    /// By the address of the call's control.
    waits: HashMap<usize, Wait>,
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

    pub(crate) fn note(&mut self, call: usize, wait: Wait) {
        self.waits.insert(call, wait);
    }

    /// Called after a pass. Once each of `waiters` threads has made one, it gives `answer` each
    /// asker, the number of its question, and the waits. It returns what is left to answer.
    pub(crate) fn close(
        mut self,
        waiters: usize,
        mut answer: impl FnMut(usize, u64, &Vec<Wait>),
    ) -> Self {
        self.threads.insert(thread::current().id());
        if self.threads.len() < waiters {
            return self;
        }
        let waits = self.waits.into_values().collect();
        self.askers.into_iter().for_each(|(asker, number)| answer(asker, number, &waits));
        Self::default()
    }
}

/// Each rank's latest answer to this process, with the number of the question.
#[derive(Default)]
pub(crate) struct Answers(HashMap<usize, (u64, Vec<Wait>)>);

impl Answers {
    pub(crate) fn add(&mut self, from: usize, number: u64, waits: Vec<Wait>) {
        self.0.insert(from, (number, waits));
    }
}

/// What is known of every rank, for one question.
pub(crate) struct Survey<'a> {
    pub(crate) number: u64,
    pub(crate) answers: &'a Answers,
    pub(crate) departures: &'a [Option<Departure>],
}

impl Survey<'_> {
    fn waits(&self, rank: usize) -> Option<&[Wait]> {
        let (number, waits) = self.answers.0.get(&rank)?;
        (*number >= self.number).then_some(waits)
    }

    pub(crate) fn is_complete(&self) -> bool {
        let mut ranks = self.departures.iter().enumerate();
        ranks.all(|(rank, departure)| departure.is_some() || self.waits(rank).is_some())
    }

    /// The ranks that `wait` is held up by, in order.
    pub(crate) fn absent(&self, wait: &Wait) -> Vec<usize> {
        let has_arrived = |theirs: &Wait| {
            let both = wait.collective.zip(theirs.collective);
            both.is_some_and(|(own, theirs)| theirs.0 == own.0 && theirs.1 >= own.1)
        };
        let is_absent = |&rank: &usize| !self.waits(rank).unwrap_or(&[]).iter().any(has_arrived);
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
            for wait in self.waits(rank).unwrap_or(&[]) {
                let Some(call) = &wait.text else { continue };
                let (absent, mut line) = (self.absent(wait), "waiting".to_owned());
                if !absent.is_empty() {
                    let any = if wait.needs_any && absent.len() > 1 { "any of " } else { "" };
                    let _ = write!(line, " for {any}{}", RankList(&absent));
                }
                lines.push((rank, format!("{line} in {call}")));
            }
            let otherwise = match (departure, self.waits(rank)) {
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
