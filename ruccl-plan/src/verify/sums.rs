//! Symbolic values: multisets of input chunks, interned so that a large plan stays small.
//!
//! A value is a base index and a *pattern*: runs of ranks, at offsets from that base. The chunks of
//! a range share one pattern, so adding two ranges computes one sum and looks up the rest.

use std::collections::HashMap;
use std::fmt::Write;
use std::rc::Rc;

use crate::PlanError;
use crate::layout::Inputs;
use crate::limits::{MAX_ACCESSES, within};

/// A multiset of input chunks. Equal multisets are equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sum {
    base: u32,
    pattern: u32,
}

/// One chunk of the inputs of ranks `start..end`, each counted `times` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Run {
    offset: u32,
    start: u32,
    end: u32,
    times: u32,
}

/// Counts stop here, since repeated doubling would overflow any width.
const MANY_TIMES: i64 = 1 << 20;

/// Messages list this many runs, and count the rest.
const RUNS_SHOWN: usize = 8;

/// The table in which [`Sum`]s are interned.
#[derive(Default)]
pub(super) struct Sums {
    patterns: Vec<Rc<[Run]>>,
    ids: HashMap<Rc<[Run]>, u32>,
    added: HashMap<(u32, u32, u32), u32>,
    runs_merged: usize,
}

impl Sums {
    pub(super) fn of(&mut self, inputs: &Inputs) -> Sum {
        let run = Run {
            offset: 0,
            start: inputs.ranks.start as u32,
            end: inputs.ranks.end as u32,
            times: 1,
        };
        Sum { base: inputs.index as u32, pattern: self.intern(&[run]) }
    }

    pub(super) fn add(&mut self, a: Sum, b: Sum) -> Result<Sum, PlanError> {
        let (low, high) = if a.base <= b.base { (a, b) } else { (b, a) };
        let key = (low.pattern, high.pattern, high.base - low.base);
        let pattern = match self.added.get(&key) {
            Some(&pattern) => pattern,
            None => {
                let runs = self.combine(low, high, low.base, |a, b| a + b);
                self.runs_merged += self.runs(low).len() + self.runs(high).len();
                within("terms in its partial sums", self.runs_merged, MAX_ACCESSES)?;
                let pattern = self.intern(&runs);
                self.added.insert(key, pattern);
                pattern
            }
        };
        Ok(Sum { pattern, ..low })
    }

    fn intern(&mut self, runs: &[Run]) -> u32 {
        if let Some(&id) = self.ids.get(runs) {
            return id;
        }
        let (id, runs) = (self.patterns.len() as u32, Rc::<[Run]>::from(runs));
        self.patterns.push(Rc::clone(&runs));
        self.ids.insert(runs, id);
        id
    }

    fn runs(&self, sum: Sum) -> &[Run] {
        &self.patterns[sum.pattern as usize]
    }

    /// The runs, at offsets from `base`, of the multiset that counts each input `times(a, b)` times.
    fn combine(&self, a: Sum, b: Sum, base: u32, times: impl Fn(i64, i64) -> i64) -> Vec<Run> {
        let mut edges = Vec::new();
        for (side, sum) in [a, b].into_iter().enumerate() {
            for run in self.runs(sum) {
                let offset = run.offset + sum.base - base;
                edges.push((offset, run.start, side, i64::from(run.times)));
                edges.push((offset, run.end, side, -i64::from(run.times)));
            }
        }
        edges.sort_unstable();

        let mut runs: Vec<Run> = Vec::new();
        let mut counts = [0, 0];
        for pair in edges.windows(2) {
            let ((offset, start, side, change), (_, end, ..)) = (pair[0], pair[1]);
            counts[side] += change;
            let times = times(counts[0], counts[1]).clamp(0, MANY_TIMES) as u32;
            match runs.last_mut() {
                _ if times == 0 || start == end => {}
                Some(last) if (last.offset, last.end, last.times) == (offset, start, times) => {
                    last.end = end;
                }
                _ => runs.push(Run { offset, start, end, times }),
            }
        }
        runs
    }

    /// Writes a value out, as in `r0[1] + 2*r1[1] + r4..9[1]`.
    pub(super) fn describe(&self, sum: Sum) -> String {
        describe(self.runs(sum), sum.base, " + ")
    }

    /// Says how `found` differs from `expected`.
    pub(super) fn difference(&self, found: Sum, expected: Sum) -> String {
        type Count = fn(i64, i64) -> i64;
        let faults: [(&str, Count); 3] = [
            ("missing", |found, expected| (expected - found).min(1)),
            ("counted twice or more", |found, expected| {
                i64::from(expected > 0 && found > expected)
            }),
            ("out of place", |found, expected| i64::from(expected == 0 && found > 0)),
        ];
        let faults = faults.into_iter().filter_map(|(fault, count)| {
            let runs = self.combine(found, expected, 0, count);
            (!runs.is_empty()).then(|| format!("{} {fault}", describe(&runs, 0, ", ")))
        });
        faults.collect::<Vec<_>>().join("; ")
    }
}

fn describe(runs: &[Run], base: u32, separator: &str) -> String {
    let mut terms = Vec::new();
    for run in runs.iter().take(RUNS_SHOWN) {
        let index = base + run.offset;
        let times = if run.times > 1 { format!("{}*", run.times) } else { String::new() };
        if run.end - run.start > 4 {
            terms.push(format!("{times}r{}..{}[{index}]", run.start, run.end - 1));
        } else {
            terms.extend((run.start..run.end).map(|rank| format!("{times}r{rank}[{index}]")));
        }
    }
    let mut text = terms.join(separator);
    if runs.len() > RUNS_SHOWN {
        let rest: u32 = runs[RUNS_SHOWN..].iter().map(|run| run.end - run.start).sum();
        let _ = write!(text, " and {rest} more");
    }
    text
}
