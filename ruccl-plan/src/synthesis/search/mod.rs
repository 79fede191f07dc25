//! Deciding whether a problem can be solved at a given size, and caching the answers.
//!
//! One hard size must not use up the budget. So each attempt has a limited effort, and undecided
//! sizes are retried later with more. Effort is counted in solver conflicts rather than time, so a
//! search that finishes is deterministic.

mod strategies;

use std::collections::{HashMap, HashSet};
use std::iter;
use std::ops::{ControlFlow, RangeInclusive};
use std::time::{Duration, Instant};

pub(super) use strategies::exact;

use super::bounds::Bounds;
use super::problem::{Problem, Routing};
use super::sat::{self, Stopped};
use super::symmetry::{self, Group};
use super::{Finding, greedy};
use crate::lockstep::Size;

/// The most chunks times links times steps that the solver is given.
const MAX_CHOICES: usize = 1 << 21;
/// The most steps that the solver is given.
const MAX_STEPS: usize = 256;

/// The first routing may overrun a shorter budget by this much, so that there is one to return.
const GRACE: Duration = Duration::from_secs(1);

/// How hard to try each size in one pass of a strategy.
#[derive(Clone, Copy)]
struct Effort {
    /// For each formula.
    conflicts: u64,
    /// The alternatives that may be left undecided before moving on.
    breadth: usize,
}

impl Effort {
    fn growing() -> impl Iterator<Item = Self> {
        (0..24).map(|pass| Self { conflicts: 500 << (3 * pass / 2), breadth: 2 << pass })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Found,
    Impossible,
    /// More effort might settle it.
    Undecided,
    TooLarge,
}

/// One attempt at one size, on its way through the ways to share the rounds among the steps.
struct Attempt {
    size: Size,
    effort: Effort,
    rounds: Vec<usize>,
    undecided: usize,
    /// The beginnings of `rounds` that it may still look at.
    visits: u64,
}

pub(super) struct Search<'a> {
    problem: &'a Problem,
    pub(super) bounds: Bounds<'a>,
    pub(super) deadline: Instant,
    report: Box<dyn Fn(Size, Finding) + 'a>,
    found: Vec<Routing>,
    impossible: Vec<Size>,
    too_large: HashSet<Size>,
    symmetries: Vec<Group>,
    /// For chunks and rounds that the flows allow, the symmetries that may still give a solution.
    hopes: HashMap<(usize, Vec<usize>), Vec<usize>>,
}

impl<'a> Search<'a> {
    pub(super) fn new(problem: &'a Problem, report: Box<dyn Fn(Size, Finding) + 'a>) -> Self {
        Self {
            problem,
            bounds: Bounds::new(problem),
            deadline: Instant::now(),
            report,
            found: Vec::new(),
            impossible: Vec::new(),
            too_large: HashSet::new(),
            symmetries: Vec::new(),
            hopes: HashMap::new(),
        }
    }

    fn is_out_of_time(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Routes greedily, in as many steps of up to `rounds` rounds as it takes.
    fn route_greedily(&mut self, chunks: usize, rounds: usize, seed: u64) {
        let grace = if self.found.is_empty() { GRACE } else { Duration::ZERO };
        let deadline = self.deadline + grace;
        if let Some(routing) =
            greedy::route(self.problem, chunks, iter::repeat(rounds), seed, deadline)
        {
            self.keep(routing);
        }
    }

    fn keep(&mut self, routing: Routing) {
        if self.fitting(routing.size).is_none() {
            (self.report)(routing.size, Finding::Found);
            self.found.retain(|known| !fits(routing.size, known.size));
            self.found.push(routing);
        }
    }

    /// A known routing that is no larger than `size`.
    fn fitting(&self, size: Size) -> Option<&Routing> {
        self.found.iter().find(|routing| fits(routing.size, size))
    }

    /// A solution could be padded with idle steps and rounds, or thinned to fewer chunks. So one
    /// impossible size rules out those with more chunks, fewer steps or fewer spare rounds.
    fn is_impossible(&self, size: Size) -> bool {
        let rules_out = |known: &Size| {
            known.chunks <= size.chunks
                && known.steps >= size.steps
                && known.rounds - known.steps >= size.rounds - size.steps
        };
        !self.bounds.allows(size) || self.impossible.iter().any(rules_out)
    }

    fn is_too_large(&self, size: Size) -> bool {
        let factors = [self.problem.demands.len(), self.problem.network.links.len(), size.steps];
        factors.into_iter().fold(size.chunks, usize::saturating_mul) > MAX_CHOICES
            || size.steps > MAX_STEPS
            || self.too_large.contains(&size)
    }

    fn attempt(&mut self, size: Size, effort: Effort) -> Verdict {
        if self.fitting(size).is_some() {
            return Verdict::Found;
        } else if self.is_impossible(size) {
            return Verdict::Impossible;
        } else if self.is_too_large(size) {
            return Verdict::TooLarge;
        }
        let visits = 16 * effort.conflicts;
        let mut attempt = Attempt { size, effort, rounds: Vec::new(), undecided: 0, visits };
        let verdict = match self.share_rounds(&mut attempt) {
            ControlFlow::Break(verdict) => verdict,
            ControlFlow::Continue(()) if attempt.undecided > 0 => Verdict::Undecided,
            ControlFlow::Continue(()) => Verdict::Impossible,
        };
        match verdict {
            Verdict::Found => {}
            Verdict::Impossible => {
                self.impossible.push(size);
                (self.report)(size, Finding::Impossible);
            }
            Verdict::Undecided => (self.report)(size, Finding::Undecided),
            Verdict::TooLarge => _ = self.too_large.insert(size),
        }
        verdict
    }

    /// Tries each way to give the remaining rounds to the remaining steps, the most even first.
    fn share_rounds(&mut self, attempt: &mut Attempt) -> ControlFlow<Verdict> {
        if attempt.visits == 0
            || attempt.undecided >= attempt.effort.breadth
            || self.is_out_of_time()
        {
            return ControlFlow::Break(Verdict::Undecided);
        }
        attempt.visits -= 1;
        if !self.bounds.allows_start(attempt.size, &attempt.rounds) {
            return ControlFlow::Continue(());
        }
        let steps = attempt.size.steps - attempt.rounds.len();
        if steps == 0 {
            match self.route(attempt.size.chunks, &attempt.rounds, attempt.effort) {
                Verdict::Impossible => {}
                Verdict::Undecided => attempt.undecided += 1,
                verdict => return ControlFlow::Break(verdict),
            }
            return ControlFlow::Continue(());
        }
        let rounds = attempt.size.rounds - attempt.rounds.iter().sum::<usize>();
        let choices = if steps == 1 { rounds..=rounds } else { 1..=rounds - (steps - 1) };
        for length in outward_from(rounds / steps, choices) {
            attempt.rounds.push(length);
            self.share_rounds(attempt)?;
            attempt.rounds.pop();
        }
        ControlFlow::Continue(())
    }

    /// Decides steps of known lengths: by flows, greedily, with each symmetry, and with none.
    fn route(&mut self, chunks: usize, rounds: &[usize], effort: Effort) -> Verdict {
        let (problem, deadline, key) = (self.problem, self.deadline, (chunks, rounds.to_vec()));
        if !self.hopes.contains_key(&key) {
            if self.bounds.refutes(chunks, rounds, deadline) {
                return Verdict::Impossible;
            }
            if let Some(routing) =
                greedy::route(problem, chunks, rounds.iter().copied(), 0, deadline)
            {
                self.keep(routing);
                return Verdict::Found;
            }
            if self.symmetries.is_empty() {
                self.symmetries = symmetry::groups(problem);
            }
        }
        let mut hopes =
            self.hopes.remove(&key).unwrap_or_else(|| (0..self.symmetries.len()).collect());
        let mut verdict = Verdict::Impossible;
        for index in hopes.clone() {
            let group = &self.symmetries[index];
            match sat::solve(problem, chunks, rounds, group, effort.conflicts, deadline) {
                Ok(Some(routing)) => {
                    self.keep(routing);
                    return Verdict::Found;
                }
                Ok(None) if group.len() == 1 => {
                    (hopes, verdict) = (Vec::new(), Verdict::Impossible);
                }
                Ok(None) => hopes.retain(|&other| other != index),
                Err(Stopped::Early) => verdict = Verdict::Undecided,
                Err(Stopped::TooLarge) if verdict == Verdict::Undecided => {}
                Err(Stopped::TooLarge) => verdict = Verdict::TooLarge,
            }
        }
        self.hopes.insert(key, hopes);
        verdict
    }
}

fn fits(size: Size, within: Size) -> bool {
    size.chunks == within.chunks && size.steps <= within.steps && size.rounds <= within.rounds
}

/// All of `range`, by distance from `middle`.
fn outward_from(middle: usize, range: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
    let (start, end) = (*range.start(), *range.end());
    let middle = middle.min(end).max(start);
    let around = move |by| [middle.checked_sub(by), Some(middle + by + 1)].into_iter().flatten();
    (0..=end.saturating_sub(start)).flat_map(around).filter(move |it| range.contains(it))
}
