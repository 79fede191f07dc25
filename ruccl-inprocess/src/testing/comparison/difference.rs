//! Saying how a value differs from one rank's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use ruccl_core::backend::{RankList, position};
use ruccl_core::observation::Snapshot;

use super::pieces::{Misfit, Pieces};
use super::tolerance::Tolerance;
use super::value::{Value, norm};

/// The first index at which two values of one form are farthest apart.
pub(super) fn farthest(a: &Snapshot, b: &Snapshot) -> usize {
    let indices = (0..a.words.len()).rev();
    indices.max_by(|&i, &j| a.gap(b, i).total_cmp(&a.gap(b, j))).unwrap_or(0)
}

/// A value that is further from one rank's than is allowed.
pub(super) struct Difference<'a> {
    pub(super) due: &'a Snapshot,
    pub(super) found: &'a Snapshot,
    pub(super) pieces: &'a Pieces,
    pub(super) tolerance: Tolerance,
    pub(super) ranks: usize,
    /// The names of the run's groups of each size, below that of the world.
    pub(super) sizes: &'a BTreeMap<usize, BTreeSet<String>>,
}

impl Difference<'_> {
    /// The lines of the report, and the ranks whose pieces are wrong.
    pub(super) fn explain(&self) -> Misfit {
        let Self { due, found, ranks, .. } = *self;
        let sides =
            |due: String, found: String| format!("one rank: {due}    {ranks} ranks: {found}");
        let everyone = self.pieces.members.clone();
        if due.form() != found.form() {
            return (sides(due.form(), found.form()), everyone);
        }
        let distance = found.distance(due);
        let outlier =
            self.tolerance.outlier(found, due).filter(|_| self.tolerance.admits_norm(distance));
        let index = outlier.unwrap_or_else(|| farthest(found, due));
        let is_finite = found.gap(due, index).is_finite();
        let mut text = match due.words.len() {
            1 => String::new(),
            _ if is_finite && outlier.is_none() => {
                format!("of {}, most at {}; ", due.form(), position(index, &due.shape))
            }
            _ => format!("of {}, first at {}; ", due.form(), position(index, &due.shape)),
        };
        text += &sides(due.text(index), found.text(index));
        if let Some(factor) = self.factor().filter(|_| is_finite && outlier.is_none()) {
            text += if due.words.len() == 1 { ", which is " } else { "\n  all of it is " };
            text += &self.name_factor(factor);
        }
        if outlier.is_some() {
            text += "\n  the norm hides this behind much larger elements; if it is only their rounding, \
                     use `Comparison::with_tolerance`";
        } else if is_finite && due.is_float() {
            let (error, tolerance) = (distance / self.tolerance.scale, self.tolerance.relative);
            let _ = write!(
                text,
                "\n  the relative error is {error:.1e}, and the tolerance {tolerance:.1e}"
            );
        }
        match self.wrong_shards() {
            Some((finding, ranks)) => (format!("{text}\n  {finding}"), ranks),
            None => (text, everyone),
        }
    }

    /// The number that one rank's value must be multiplied by, if there is one.
    fn factor(&self) -> Option<f64> {
        let (due, found) = (self.due, self.found);
        let indices = 0..due.words.len();
        let largest =
            indices.clone().max_by(|&i, &j| due.number(i).abs().total_cmp(&due.number(j).abs()))?;
        let factor = found.number(largest) / due.number(largest);
        let rest = norm(indices.map(|index| found.number(index) - factor * due.number(index)));
        let fits = rest <= self.tolerance.relative.max(1e-12) * found.norm();
        (fits && factor.is_normal() && factor != 1.0).then_some(factor)
    }

    fn name_factor(&self, factor: f64) -> String {
        let precision = self.tolerance.relative.clamp(1e-9, 0.02);
        let powers = [
            (1.0, ""),
            (-1.0, "one over "),
            (0.5, "the square root of "),
            (-0.5, "one over the square root of "),
        ];
        let named = powers.iter().find_map(|&(power, words)| {
            let exact = |size: usize| (size as f64).powf(power);
            let mut sizes = self.sizes.keys().copied().chain([self.ranks]);
            let size =
                sizes.find(|&size| size > 1 && (factor / exact(size) - 1.0).abs() <= precision)?;
            let name = match self.sizes.get(&size) {
                None => "the world's size".to_owned(),
                Some(names) if names.is_empty() => "the size of a group".to_owned(),
                Some(names) => {
                    let names = Vec::from_iter(names.iter().map(|name| format!("{name:?}")));
                    format!("the size of the group {}", names.join(" or "))
                }
            };
            Some(format!("{:?} times as much: {words}{name}", exact(size) as f32))
        });
        named.unwrap_or_else(|| format!("{:?} times as much", factor as f32))
    }

    /// What is wrong with the shards, if they are in another order or only some differ.
    fn wrong_shards(&self) -> Option<Misfit> {
        let (dim, shards) = self.pieces.shards()?;
        let is_at = |start: usize, shard: &Snapshot| {
            let end = start + shard.shape[dim];
            end <= self.due.shape[dim]
                && self.tolerance.admits(shard, &self.due.slab(dim, start..end))
        };
        let (mut start, mut wrong) = (0, Vec::new());
        for &(rank, shard) in &shards {
            wrong.extend((!is_at(start, shard)).then_some(rank));
            start += shard.shape[dim];
        }
        let (mut start, mut left, mut order) = (0, shards.clone(), Vec::new());
        while let Some(next) = left.iter().position(|(_, shard)| is_at(start, shard)) {
            let (rank, shard) = left.remove(next);
            order.push(rank);
            start += shard.shape[dim];
        }
        wrong.sort_unstable();
        let finding = match wrong.len() {
            0 => return None,
            _ if left.is_empty() => {
                format!("the shards are right, but belong in the order of ranks {order:?}")
            }
            count if count < shards.len() => {
                format!("only what is held by {} differs", RankList(&wrong))
            }
            _ => return None,
        };
        Some((finding, wrong))
    }
}
