//! Which sizes to try, in which order, for each kind of request.

use std::collections::{HashSet, VecDeque};

use super::{Effort, Search, Verdict, outward_from};
use crate::lockstep::Size;
use crate::synthesis::Finding;
use crate::synthesis::bounds::Ratio;
use crate::synthesis::problem::Routing;

/// The greedy routings to make, with different seeds, are this many hops in all, or eight.
const GREEDY_HOPS: usize = 1 << 17;

impl Search<'_> {
    /// The best of a few greedy routings with one round a step.
    pub(in crate::synthesis) fn greedy(&mut self, chunks: usize) {
        for seed in 0..8 {
            self.route_greedily(chunks, 1, seed);
            let Some(best) = self.fewest_steps() else { return };
            let hops: usize = best.sends.steps.iter().map(Vec::len).sum();
            if self.has_fewest_steps() || hops * (seed as usize + 1) > GREEDY_HOPS {
                return;
            }
        }
    }

    pub(in crate::synthesis) fn least_steps(&mut self, chunks: usize) {
        self.greedy(chunks);
        let shorter = |search: &Self| -> Vec<Size> {
            let known = search.fewest_steps().map_or(0, |best| best.size.steps);
            (1..known).map(|steps| Size::new(chunks, steps, steps)).collect()
        };
        Effort::growing().all(|effort| self.improve(effort, shorter) && !self.is_out_of_time());
    }

    pub(in crate::synthesis) fn fewest_steps(&self) -> Option<&Routing> {
        self.found.iter().min_by_key(|routing| routing.size.steps)
    }

    /// Whether no routing with one round a step is shorter than the best that is known.
    pub(in crate::synthesis) fn has_fewest_steps(&self) -> bool {
        self.fewest_steps().is_some_and(|&Routing { size, .. }| {
            self.is_impossible(Size::new(size.chunks, size.steps - 1, size.steps - 1))
        })
    }

    pub(in crate::synthesis) fn pareto(&mut self, max_chunks: usize) {
        self.greedy(1);
        self.route_greedily(1, usize::MAX, 0);
        for chunks in (1..=max_chunks.ilog2()).map(|power| 1 << power) {
            if self.least_ratio(usize::MAX).is_some_and(|it| Ratio::of(it) > self.bounds.ratio) {
                self.route_greedily(chunks, chunks, 0);
                self.route_greedily(chunks, 1, 0);
            }
        }
        for effort in Effort::growing() {
            let (mut steps, mut is_open) = (self.bounds.steps, false);
            while self.may_gain_from(steps, max_chunks) && !self.is_out_of_time() {
                self.improve(effort, |search| search.better_sizes(steps, max_chunks));
                let mut open = self.gains(steps, max_chunks);
                is_open |= open.any(|size| !self.is_too_large(size));
                steps += 1;
            }
            if !is_open || self.is_out_of_time() {
                return;
            }
        }
    }

    /// The known routings that no other beats, by steps.
    pub(in crate::synthesis) fn frontier(&self) -> Vec<&Routing> {
        let is_best = |it: &&Routing| self.least_ratio(it.size.steps) == Some(it.size);
        let mut frontier: Vec<&Routing> = self.found.iter().filter(is_best).collect();
        frontier.sort_by_key(|routing| routing.size.steps);
        frontier
    }

    /// Whether the least rounds for each chunk are known for every number of steps up to `last`.
    pub(in crate::synthesis) fn is_settled(&self, last: usize, max_chunks: usize) -> bool {
        let mut steps =
            (self.bounds.steps..=last).take_while(|&it| self.may_gain_from(it, max_chunks));
        self.least_ratio(self.bounds.steps).is_some()
            && steps.all(|steps| self.gains(steps, max_chunks).next().is_none())
    }

    /// The best known size with up to `steps` steps.
    fn least_ratio(&self, steps: usize) -> Option<Size> {
        let sizes = self.found.iter().map(|routing| routing.size);
        sizes.filter(|size| size.steps <= steps).min_by_key(|&size| merit(size))
    }

    /// Whether this many steps, or more, could beat what is known with fewer. Each takes a round.
    fn may_gain_from(&self, steps: usize, max_chunks: usize) -> bool {
        let floor = self.bounds.ratio.max(Ratio::of(Size::new(max_chunks, steps, steps)));
        !self.found.is_empty() && self.least_ratio(steps - 1).is_none_or(|it| Ratio::of(it) > floor)
    }

    /// The sizes with `steps` steps that would be better than any known, the best first.
    fn better_sizes(&self, steps: usize, max_chunks: usize) -> Vec<Size> {
        let Some(best) = self.least_ratio(steps) else { return Vec::new() };
        let with_chunks = |chunks| {
            let least = self.bounds.ratio.rounds_for(chunks).max(steps);
            let sizes = (least..).map(move |rounds| Size::new(chunks, steps, rounds));
            sizes.take_while(|&size| merit(size) < merit(best))
        };
        let mut sizes: Vec<Size> = (1..=max_chunks).flat_map(with_chunks).collect();
        sizes.sort_by_key(|&size| merit(size));
        sizes
    }

    /// Those of them that are not ruled out, and would be faster and not just have fewer chunks.
    fn gains(&self, steps: usize, max_chunks: usize) -> impl Iterator<Item = Size> {
        let best = self.least_ratio(steps).map(Ratio::of);
        let sizes = self.better_sizes(steps, max_chunks).into_iter();
        sizes.filter(move |&size| Some(Ratio::of(size)) < best && !self.is_impossible(size))
    }

    /// One pass over the sizes that `wanted` lists, the best first. When one is too hard it turns
    /// to the other end, where small gains are easy. Says whether more effort could help.
    fn improve(&mut self, effort: Effort, wanted: impl Fn(&Self) -> Vec<Size>) -> bool {
        let (mut sizes, mut undecided) = (VecDeque::from(wanted(self)), HashSet::new());
        while undecided.len() < effort.breadth && !self.is_out_of_time() {
            let next = if undecided.len() % 2 == 0 { sizes.pop_front() } else { sizes.pop_back() };
            let Some(size) = next else { break };
            match self.attempt(size, effort) {
                Verdict::Found => {
                    sizes = wanted(self).into_iter().filter(|it| !undecided.contains(it)).collect();
                }
                Verdict::Undecided => _ = undecided.insert(size),
                Verdict::Impossible | Verdict::TooLarge => {}
            }
        }
        !undecided.is_empty()
    }
}

/// Less is better.
fn merit(size: Size) -> (Ratio, usize, usize) {
    (Ratio::of(size), size.steps, size.chunks)
}

/// A routing for each phase, which together are no larger than `size`. `phases` has an index into
/// `searches` for each.
pub(in crate::synthesis) fn exact(
    searches: &mut [Search<'_>],
    phases: &[usize],
    size: Size,
) -> Result<Vec<Routing>, Finding> {
    let least =
        |search: &Search<'_>| (search.bounds.steps, search.bounds.ratio.rounds_for(size.chunks));
    let least: Vec<_> = phases.iter().map(|&index| least(&searches[index])).collect();
    if divisions(size, &least).next().is_some() {
        searches.iter_mut().for_each(|search| search.greedy(size.chunks));
    }
    for effort in Effort::growing() {
        let (mut undecided, mut too_large) = (0, false);
        for sizes in divisions(size, &least) {
            let parts = || phases.iter().copied().zip(sizes.iter().copied());
            if parts().any(|(index, size)| searches[index].is_impossible(size)) {
                continue;
            }
            let mut verdicts = parts().map(|(index, size)| searches[index].attempt(size, effort));
            match verdicts.find(|&verdict| verdict != Verdict::Found) {
                None => {
                    return Ok(parts()
                        .filter_map(|(it, size)| searches[it].fitting(size))
                        .cloned()
                        .collect());
                }
                Some(Verdict::Undecided) => undecided += 1,
                Some(verdict) => too_large |= verdict == Verdict::TooLarge,
            }
            if searches.iter().any(Search::is_out_of_time) {
                return Err(Finding::Undecided);
            } else if undecided == effort.breadth {
                break;
            }
        }
        if undecided == 0 {
            return Err(if too_large { Finding::Undecided } else { Finding::Impossible });
        }
    }
    Err(Finding::Undecided)
}

/// The ways to divide `size` among up to two phases that have these least steps and rounds, the
/// most even first.
fn divisions(size: Size, least: &[(usize, usize)]) -> Box<dyn Iterator<Item = Vec<Size>>> {
    let Size { chunks, steps, rounds } = size;
    let &[first, second] = least else {
        return Box::new(std::iter::once(vec![size; least.len()]));
    };
    let with_steps = move |own: usize| {
        let range = first.1.max(own)..=rounds.saturating_sub(second.1.max(steps - own));
        outward_from(rounds / 2, range).map(move |its| {
            vec![Size::new(chunks, own, its), Size::new(chunks, steps - own, rounds - its)]
        })
    };
    Box::new(outward_from(steps / 2, first.0..=steps.saturating_sub(second.0)).flat_map(with_steps))
}
