//! Putting a value together from what the members of a group have observed.

use std::collections::BTreeMap;
use std::sync::Arc;

use ruccl_core::backend::{position, table};
use ruccl_core::observation::Snapshot;
use ruccl_core::{ElementType, Placement};

use super::difference::farthest;
use super::tolerance::Tolerance;
use super::value::Value;

/// What a group has observed of one value so far. It holds about one copy of the value: terms are added up as
/// they come, and equal replicas are shared.
pub(super) struct Pieces {
    pub(super) members: Vec<usize>,
    axes: Vec<(Placement, usize)>,
    /// By member. A sum is kept at the first of its members.
    held: BTreeMap<usize, Arc<Snapshot>>,
    has_come: Vec<bool>,
    pub(super) bytes: usize,
}

/// Why pieces make no value, and the ranks that are at odds.
pub(super) type Misfit = (String, Vec<usize>);

impl Pieces {
    pub(super) fn new(members: &[usize], axes: &[(Placement, usize)]) -> Self {
        let (held, has_come) = (BTreeMap::new(), vec![false; members.len()]);
        Self { members: members.to_vec(), axes: axes.to_vec(), held, has_come, bytes: 0 }
    }

    /// The ranks that have yet to observe.
    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        self.members.iter().zip(&self.has_come).filter(|it| !it.1).map(|it| *it.0)
    }

    /// How far apart the members along `axis` are.
    fn stride(&self, axis: usize) -> usize {
        self.axes[axis + 1..].iter().map(|it| it.1).product()
    }

    pub(super) fn add(
        &mut self,
        member: usize,
        axes: &[(Placement, usize)],
        piece: Snapshot,
    ) -> Result<(), Misfit> {
        let rank = self.members[member];
        self.has_come[member] = true;
        if axes != self.axes {
            let [own, theirs] =
                [axes, &self.axes].map(|it| Vec::from_iter(it.iter().map(|it| it.0)));
            return Err((
                format!("rank {rank} places it as {own:?}, and others as {theirs:?}"),
                vec![rank],
            ));
        }
        let summed = (0..axes.len()).filter(|&axis| axes[axis].0 == Placement::Partial);
        let offsets =
            summed.map(|axis| member / self.stride(axis) % axes[axis].1 * self.stride(axis));
        let first = member - offsets.sum::<usize>();
        if let Some(sum) = self.held.get_mut(&first) {
            if matches!(piece.element, ElementType::Bool | ElementType::Plain(_)) {
                return Err((
                    format!("it is `Partial`, but {} has no sum", piece.element),
                    Vec::new(),
                ));
            } else if sum.form() != piece.form() {
                let problem = format!("rank {rank} adds {} to {}", piece.form(), sum.form());
                return Err((problem, vec![rank]));
            }
            Arc::make_mut(sum).add(&piece);
            return Ok(());
        }
        let twin = self.held.values().find(|other| ***other == piece).cloned();
        self.bytes += if twin.is_some() { 0 } else { piece.bytes() };
        self.held.insert(first, twin.unwrap_or_else(|| Arc::new(piece)));
        Ok(())
    }

    /// The value, once all have observed. Replicas may be `allowed` apart.
    pub(super) fn whole(&self, allowed: Tolerance) -> Result<Arc<Snapshot>, Misfit> {
        self.assemble(0, 0, allowed)
    }

    /// The value of the members that differ from `first` only on `axis` and on later axes.
    fn assemble(
        &self,
        axis: usize,
        first: usize,
        allowed: Tolerance,
    ) -> Result<Arc<Snapshot>, Misfit> {
        let Some(&(placement, size)) = self.axes.get(axis) else {
            return Ok(Arc::clone(&self.held[&first]));
        };
        let size = if placement == Placement::Partial { 1 } else { size };
        let firsts = (0..size).map(|coordinate| first + coordinate * self.stride(axis));
        let parts = firsts.clone().map(|first| self.assemble(axis + 1, first, allowed));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let ranks = Vec::from_iter(firsts.map(|member| self.members[member]));
        let list = |text: &dyn Fn(&Snapshot) -> String| {
            table(ranks.iter().copied().zip(parts.iter().map(|part| text(part))))
        };
        if let Placement::Shard(dim) = placement {
            let joined = Snapshot::join(&Vec::from_iter(parts.iter().map(|part| &**part)), dim);
            let problem = || {
                format!("its shards cannot be joined along dimension {dim}{}", list(&Value::form))
            };
            return joined.map(Arc::new).ok_or_else(|| (problem(), ranks.clone()));
        }
        let is_apart = |a: &Arc<Snapshot>, b| !Arc::ptr_eq(a, b) && !allowed.admits(a, b);
        let Some(odd) = parts.iter().position(|part| is_apart(part, &parts[0])) else {
            return Ok(Arc::clone(&parts[0]));
        };
        let problem = if parts.iter().all(|part| part.form() == parts[0].form()) {
            let index = farthest(&parts[odd], &parts[0]);
            let place = match parts[0].words.len() {
                1 => String::new(),
                _ => format!(", most at {}", position(index, &parts[0].shape)),
            };
            format!("its replicas disagree{place}{}", list(&|it| it.text(index)))
        } else {
            format!("its replicas disagree{}", list(&Value::form))
        };
        let odd = ranks.iter().zip(&parts).filter(|(_, part)| is_apart(part, &parts[0]));
        Err((problem, odd.map(|it| *it.0).collect()))
    }

    /// If just one axis cuts the value, the dimension, and each shard with its rank.
    pub(super) fn shards(&self) -> Option<(usize, Vec<(usize, &Snapshot)>)> {
        let mut cuts = self.axes.iter().enumerate().filter_map(|(axis, it)| match *it {
            (Placement::Shard(dim), size @ 2..) => Some((dim, size, self.stride(axis))),
            _ => None,
        });
        let (dim, size, stride) = cuts.next().filter(|_| cuts.next().is_none())?;
        let members = (0..size).map(|coordinate| coordinate * stride);
        Some((dim, members.map(|member| (self.members[member], &*self.held[&member])).collect()))
    }
}
