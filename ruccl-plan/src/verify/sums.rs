//! Symbolic values: multisets of input chunks, interned so that a large plan stays small.
//!
//! A value is a base index and a *pattern*: runs of ranks, at offsets from that base. The chunks of
//! a range share one pattern, so adding two ranges computes one sum and looks up the rest. The most
//! common pattern, one chunk of consecutive ranks, is held in the value and needs no table.

use std::collections::HashMap;
use std::fmt::Write;
use std::hash::BuildHasher;

use crate::PlanError;
use crate::layout::Inputs;
use crate::limits::{MAX_ACCESSES, within};
use crate::memory::{self, TryGrow};

/// A multiset of input chunks. Equal multisets are equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sum {
    base: u32,
    pattern: Pattern,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pattern {
    /// `len` ranks from `first` on, each counted once. Rank 0 follows the last rank.
    Consecutive { first: u16, len: u16 },
    /// Any other pattern, as an index into [`Sums::interned`].
    Interned(u32),
}

/// One chunk of the inputs of ranks `start..end`, each counted `times` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RankRun {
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
    ranks: u16,
    interned: Vec<Vec<RankRun>>,
    /// Indices into `interned`, by hash. A pattern whose hash is taken has the next free one.
    by_hash: HashMap<u64, u32>,
    /// The sum of two patterns whose bases are some distance apart.
    added: HashMap<(Pattern, Pattern, u32), Pattern>,
    runs_merged: usize,
}

impl Sums {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks: ranks as u16, ..Self::default() }
    }

    pub(super) fn of(&self, inputs: &Inputs) -> Sum {
        let pattern = self.consecutive(inputs.ranks.start as u16, inputs.ranks.len() as u16);
        Sum { base: inputs.index as u32, pattern }
    }

    /// All ranks together start at 0, so that they have only one pattern.
    fn consecutive(&self, first: u16, len: u16) -> Pattern {
        Pattern::Consecutive { first: if len == self.ranks { 0 } else { first }, len }
    }

    pub(super) fn add(&mut self, a: Sum, b: Sum) -> Result<Sum, PlanError> {
        if let Some(sum) = self.append(a, b).or_else(|| self.append(b, a)) {
            return Ok(sum);
        }
        let (low, high) = if a.base <= b.base { (a, b) } else { (b, a) };
        let key = (low.pattern, high.pattern, high.base - low.base);
        let pattern = match self.added.get(&key) {
            Some(&pattern) => pattern,
            None => {
                let runs = self.combine(low, high, low.base, |a, b| a + b)?;
                self.runs_merged += self.runs(low).count() + self.runs(high).count();
                within("terms in its partial sums", self.runs_merged, MAX_ACCESSES)?;
                let pattern = self.pattern(&runs)?;
                self.added.try_reserve(1).map_err(memory::exhausted)?;
                self.added.insert(key, pattern);
                pattern
            }
        };
        Ok(Sum { pattern, ..low })
    }

    /// The sum, if the ranks of `b` start where those of `a` end and none is in both.
    fn append(&self, a: Sum, b: Sum) -> Option<Sum> {
        let (Pattern::Consecutive { first, len }, Pattern::Consecutive { first: next, len: more }) =
            (a.pattern, b.pattern)
        else {
            return None;
        };
        (a.base == b.base && (first + len) % self.ranks == next && len + more <= self.ranks)
            .then(|| Sum { pattern: self.consecutive(first, len + more), ..a })
    }

    fn pattern(&mut self, runs: &[RankRun]) -> Result<Pattern, PlanError> {
        let ranks = u32::from(self.ranks);
        let (first, len) = match *runs {
            [RankRun { offset: 0, start, end, times: 1 }] => (start, end - start),
            [
                RankRun { offset: 0, start: 0, end: wrapped, times: 1 },
                RankRun { offset: 0, start, end, times: 1 },
            ] if end == ranks => (start, end - start + wrapped),
            _ => return self.intern(runs).map(Pattern::Interned),
        };
        Ok(self.consecutive(first as u16, len as u16))
    }

    fn intern(&mut self, runs: &[RankRun]) -> Result<u32, PlanError> {
        let mut hash = self.by_hash.hasher().hash_one(runs);
        while let Some(&index) = self.by_hash.get(&hash) {
            if self.interned[index as usize] == runs {
                return Ok(index);
            }
            hash = hash.wrapping_add(1);
        }
        let index = self.interned.len() as u32;
        self.interned.try_push(memory::collect(runs.iter().copied())?)?;
        self.by_hash.try_reserve(1).map_err(memory::exhausted)?;
        self.by_hash.insert(hash, index);
        Ok(index)
    }

    /// In order of offset, and then of rank.
    fn runs(&self, sum: Sum) -> impl Iterator<Item = RankRun> {
        let (interned, first, end) = match sum.pattern {
            Pattern::Consecutive { first, len } => (&[][..], first, first + len),
            Pattern::Interned(index) => (&self.interned[index as usize][..], 0, 0),
        };
        let parts = [(0, end.saturating_sub(self.ranks)), (first, end.min(self.ranks))];
        let parts = parts.into_iter().filter(|(start, end)| start < end);
        parts
            .map(|(start, end)| RankRun {
                offset: 0,
                start: start.into(),
                end: end.into(),
                times: 1,
            })
            .chain(interned.iter().copied())
    }

    /// The runs, at offsets from `base`, of the multiset that counts each input `times(a, b)` times.
    fn combine(
        &self,
        a: Sum,
        b: Sum,
        base: u32,
        times: impl Fn(i64, i64) -> i64,
    ) -> Result<Vec<RankRun>, PlanError> {
        let mut edges = Vec::new();
        for (side, sum) in [a, b].into_iter().enumerate() {
            for run in self.runs(sum) {
                let offset = run.offset + sum.base - base;
                edges.try_push((offset, run.start, side, i64::from(run.times)))?;
                edges.try_push((offset, run.end, side, -i64::from(run.times)))?;
            }
        }
        edges.sort_unstable();

        let mut runs: Vec<RankRun> = Vec::new();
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
                _ => runs.try_push(RankRun { offset, start, end, times })?,
            }
        }
        Ok(runs)
    }

    /// Writes a value out, as in `r0[1] + 2*r1[1] + r4..9[1]`.
    pub(super) fn describe(&self, sum: Sum) -> String {
        describe(self.runs(sum), sum.base, " + ")
    }

    /// Says how `found` differs from `expected`.
    pub(super) fn difference(&self, found: Sum, expected: Sum) -> Result<String, PlanError> {
        type Count = fn(i64, i64) -> i64;
        let faults: [(&str, Count); 3] = [
            ("missing", |found, expected| (expected - found).min(1)),
            ("counted twice or more", |found, expected| {
                i64::from(expected > 0 && found > expected)
            }),
            ("out of place", |found, expected| i64::from(expected == 0 && found > 0)),
        ];
        let mut clauses = Vec::new();
        for (fault, count) in faults {
            let runs = self.combine(found, expected, 0, count)?;
            if !runs.is_empty() {
                clauses.push(format!("{} {fault}", describe(runs.into_iter(), 0, ", ")));
            }
        }
        Ok(clauses.join("; "))
    }
}

fn describe(mut runs: impl Iterator<Item = RankRun>, base: u32, separator: &str) -> String {
    let mut terms = Vec::new();
    for run in runs.by_ref().take(RUNS_SHOWN) {
        let index = base + run.offset;
        let times = if run.times > 1 { format!("{}*", run.times) } else { String::new() };
        if run.end - run.start > 4 {
            terms.push(format!("{times}r{}..{}[{index}]", run.start, run.end - 1));
        } else {
            terms.extend((run.start..run.end).map(|rank| format!("{times}r{rank}[{index}]")));
        }
    }
    let mut text = terms.join(separator);
    let rest: u64 = runs.map(|run| u64::from(run.end - run.start)).sum();
    if rest > 0 {
        let _ = write!(text, " and {rest} more");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_equal_exactly_when_they_count_the_same_inputs() {
        let mut random = fastrand::Rng::with_seed(1);
        for ranks in 1..=5 {
            let mut sums = Sums::new(ranks);
            let inputs = (0..ranks).flat_map(|rank| [(rank, 0), (rank, 1)]);
            let input = |(rank, index)| {
                (sums.of(&Inputs { ranks: rank..rank + 1, index }), vec![(rank, index)])
            };
            let mut known: Vec<_> = inputs.map(input).collect();
            for _ in 0..1500 {
                let [a, b] = [(); 2].map(|()| random.choice(&known).unwrap());
                let (sum, mut terms) = (sums.add(a.0, b.0).unwrap(), [&a.1[..], &b.1].concat());
                terms.sort_unstable();
                assert!(known.iter().all(|other| (other.0 == sum) == (other.1 == terms)));
                if terms.len() <= ranks && known.iter().all(|other| other.0 != sum) {
                    known.push((sum, terms));
                }
            }
        }
    }
}
