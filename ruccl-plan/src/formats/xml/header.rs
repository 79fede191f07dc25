//! The attributes of `<algo>`, which the runtimes read in two different ways.

use std::ops::RangeInclusive;

use ruccl_core::Collective;

use super::model::{Algo, Extras};
use super::runtime::Profile;
use crate::formats::purpose;
use crate::{Area, Plan};

/// The `maxBytes` that means no limit to every runtime, since they hold it in 64 signed bits.
const UNLIMITED_BYTES: u64 = i64::MAX as u64;

/// What MSCCL assumes where `maxBytes` is absent.
const DEFAULT_MAX_BYTES: u64 = 1 << 27;

/// More than any GPU holds.
const IMPOSSIBLE_SCRATCH_BYTES: u128 = 1 << 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// The size range is optional, and excludes its upper end.
    Msccl,
    /// `outofplace` and the size range are required. The range includes its upper end, or has none
    /// if that is 0.
    Rccl,
}

impl Algo {
    /// The header for `plan`. Without a `target` it follows MSCCL where the runtimes differ, and has
    /// the attributes that all of them need.
    pub(super) fn header_for(plan: &Plan, target: Option<&Profile>) -> Self {
        let (spec, layout) = (plan.spec(), plan.layout());
        let coll =
            spec.goal.standard().and_then(|it| target.unwrap_or(&Profile::MSCCL).name_of(it));
        let shares = if matches!(coll, Some("gather" | "scatter")) { spec.ranks } else { 1 };
        let only_msccl = target.is_some_and(|it| it.dialect == Dialect::Msccl);
        let max_bytes = match spec.bytes.end().saturating_add(only_msccl.into()) {
            UNLIMITED_BYTES.. => UNLIMITED_BYTES,
            bytes => (bytes / shares as u64).max(1),
        };
        let mut algo = Self {
            name: Some(spec.name.clone()),
            protocol: Some(spec.protocol),
            chunks_per_loop: Some(layout.len(Area::Input).max(layout.len(Area::Output)) / shares),
            ranks: Some(spec.ranks),
            coll: Some(coll.unwrap_or("custom").to_owned()),
            in_place: Some(spec.in_place),
            out_of_place: (!only_msccl).then_some(!spec.in_place),
            min_bytes: Some(spec.bytes.start().div_ceil(shares as u64).min(UNLIMITED_BYTES)),
            max_bytes: Some(max_bytes),
            ..Self::default()
        };
        algo.describe(plan);
        algo
    }

    /// Adds what the runtimes' own attributes cannot say about `plan`.
    pub(super) fn describe(&mut self, plan: &Plan) {
        let spec = plan.spec();
        self.extras = Extras {
            collective: spec.goal.standard().filter(|_| self.named_collective().is_none()),
            root: spec.goal.standard().and_then(Collective::root),
            ranks_per_node: spec.ranks_per_node,
            instances: Some(spec.instances).filter(|&instances| instances > 1),
            ..self.extras
        };
    }

    fn named_collective(&self) -> Option<Collective> {
        self.coll.as_deref().and_then(purpose::collective_called)
    }

    /// The collective, unless the file leaves it or its root open.
    pub(super) fn stated_collective(&self) -> Option<Collective> {
        let collective = self.named_collective().or(self.extras.collective)?;
        purpose::with_stated_root(collective, self.extras.root)
    }

    /// The dialect that the file seems to be in.
    pub(super) fn dialect(&self) -> Dialect {
        if self.out_of_place.is_some() { Dialect::Rccl } else { Dialect::Msccl }
    }

    /// For a gather or scatter, whether `nchunksperloop` counts one share, as RCCL requires. The
    /// declared buffers show if it counts them all, as in the files of ruccl 0.1.
    pub(super) fn counts_one_share(&self) -> Option<bool> {
        let [share, whole] = match self.named_collective()? {
            Collective::Gather { .. } => [Area::Input, Area::Output],
            Collective::Scatter { .. } => [Area::Output, Area::Input],
            _ => return None,
        };
        let counts = |area| self.chunks_per_loop == Some(self.most_chunks(area));
        Some(counts(share) || !counts(whole))
    }

    /// How many times `nchunksperloop` and the size range go into the larger buffer.
    fn scale(&self) -> usize {
        if self.counts_one_share() == Some(true) { self.gpus.len() } else { 1 }
    }

    pub(super) fn chunks_in_larger_buffer(&self) -> Option<usize> {
        Some(self.chunks_per_loop?.saturating_mul(self.scale()))
    }

    /// The largest size for which a runtime of this `dialect` selects the file, if there is any.
    pub(super) fn largest_selected(&self, dialect: Dialect) -> Option<u64> {
        let largest = match (self.max_bytes, dialect) {
            (Some(UNLIMITED_BYTES..), _) | (Some(0) | None, Dialect::Rccl) => u64::MAX,
            (Some(most), Dialect::Rccl) => most,
            (end, Dialect::Msccl) => end.unwrap_or(DEFAULT_MAX_BYTES).checked_sub(1)?,
        };
        (self.min_bytes.unwrap_or(0) <= largest).then_some(largest)
    }

    /// The sizes of the larger buffer that the plan is meant for.
    pub(super) fn sizes(&self) -> RangeInclusive<u64> {
        let most = self.extras.max_bytes.filter(|_| self.max_bytes.is_none());
        let most = most.or(self.largest_selected(self.dialect())).or(self.max_bytes).unwrap_or(0);
        let scaled = |bytes: u64| bytes.saturating_mul(self.scale() as u64);
        scaled(self.min_bytes.unwrap_or(0))..=scaled(most)
    }

    /// Whether MSCCL would fail to start: it allocates the scratch for `maxBytes` at once.
    pub(super) fn has_impossible_scratch(&self) -> bool {
        let bytes =
            u128::from(self.max_bytes.unwrap_or(0)) * self.most_chunks(Area::Scratch) as u128;
        bytes / self.chunks_per_loop.unwrap_or(1).max(1) as u128 >= IMPOSSIBLE_SCRATCH_BYTES
    }

    /// Leaves `maxBytes` to MSCCL's default, and keeps the plan's own end for ruccl.
    pub(super) fn use_default_max_bytes(&mut self) {
        self.extras.max_bytes = Some(*self.sizes().end());
        self.max_bytes = None;
    }
}
