//! Notes about usage that is legal in MPI but often a mistake. They are printed after a job passes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use ruccl_core::backend::RankList;

use super::lock;
use crate::output::complain;

/// How a note begins. Its further lines are indented.
pub(in crate::mpi) const NOTE: &str = "ruccl: note";

/// How many lines a note has at most.
const MOST_LINES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    DifferentLines,
    Leaks,
}

#[derive(Debug, Default)]
pub(super) struct Notes(Mutex<BTreeMap<Topic, Vec<Line>>>);

#[derive(Debug)]
struct Line {
    /// What happened, and the place in the program.
    key: (String, usize),
    text: String,
    ranks: BTreeSet<usize>,
}

impl Notes {
    /// Adds `rank` to the line with this `key`. If that is new, it has this `text`.
    pub(super) fn add(
        &self,
        topic: Topic,
        rank: usize,
        key: (&str, usize),
        text: impl FnOnce() -> String,
    ) {
        let mut topics = lock(&self.0);
        let lines = topics.entry(topic).or_default();
        if let Some(line) = lines.iter_mut().find(|line| (&*line.key.0, line.key.1) == key) {
            line.ranks.insert(rank);
        } else if lines.len() < MOST_LINES {
            lines.push(Line { key: (key.0.to_owned(), key.1), text: text(), ranks: [rank].into() });
        }
    }

    fn texts(&self) -> Vec<String> {
        let text = |(topic, lines): (&Topic, &Vec<Line>)| {
            let heading = match topic {
                Topic::DifferentLines => "calls that carry data came from different lines",
                Topic::Leaks => "handles were never freed",
            };
            let mut lines =
                Vec::from_iter(lines.iter().map(|it| (Vec::from_iter(it.ranks.clone()), &it.text)));
            lines.sort();
            let lines =
                lines.iter().map(|(ranks, text)| format!("\n  {}: {text}", RankList(ranks)));
            format!("{heading}, which `--strict` would fail{}", String::from_iter(lines))
        };
        lock(&self.0).iter().map(text).collect()
    }

    pub(super) fn print(&self) {
        self.texts().iter().for_each(|text| complain(NOTE, text));
    }

    /// The notes as further lines of the report on a rank's own failure, which they may explain.
    pub(super) fn in_report(&self) -> String {
        self.texts().iter().map(|text| format!("\n{text}").replace('\n', "\n  ")).collect()
    }
}
