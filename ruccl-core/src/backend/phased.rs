//! A reduction made of two calls that only move data, with the fold between them.
//!
//! Each rank receives one slice of every input, folds those slices on its own thread, and sends out
//! the results. That takes about one more buffer of memory. The back end and the device only copy.

use std::borrow::Cow;

use super::call::Reduction;
use super::entered::enter;
use super::{Call, Form, Operation, Region, Shares};
use crate::allocation::zeroed_vec;
use crate::kernel::{Kernel, Operands};
use crate::{Collective, CollectiveStats, Element, Error, ErrorKind, ReduceOp, Result};

/// Replaces each element of the second slice with the fold of the first's and its own.
type Combine<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]);

/// How a [`PhasedReduction`] combines elements.
#[doc(hidden)]
pub struct Operator<'a> {
    /// None for the call's own [`ReduceOp`].
    combine: Option<Combine<'a>>,
    /// What rank 0 gets in an exclusive scan. None for the identity of the call's `ReduceOp`.
    identity: Option<&'a [u8]>,
    is_exclusive: bool,
}

impl Operator<'_> {
    /// Returns the operator for an exclusive scan with the call's own `ReduceOp`.
    pub fn exclusive() -> Self {
        Self { combine: None, identity: None, is_exclusive: true }
    }

    /// Erases the type of the program's closure, and passes it to `run`. An `identity` makes a scan
    /// exclusive.
    pub fn with<T: Element, R>(
        mut op: impl FnMut(T, T) -> T,
        identity: Option<T>,
        run: impl FnOnce(Operator<'_>) -> R,
    ) -> R {
        let mut combine = |earlier: &[u8], later: &mut [u8]| {
            let (size, read) = (size_of::<T>(), bytemuck::checked::pod_read_unaligned::<T>);
            for (a, b) in earlier.chunks_exact(size).zip(later.chunks_exact_mut(size)) {
                b.copy_from_slice(bytemuck::bytes_of(&op(read(a), read(b))));
            }
        };
        let identity = identity.as_ref().map(bytemuck::bytes_of);
        run(Operator { combine: Some(&mut combine), identity, is_exclusive: identity.is_some() })
    }
}

impl std::fmt::Debug for Operator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operator").finish_non_exhaustive()
    }
}

/// One rank's part in a reduction that the rank's own thread computes, between two calls that only
/// move data.
///
/// The steps are [`exchange`](Self::exchange), [`fold`](Self::fold) and [`deliver`](Self::deliver).
/// Only the last writes to the program's buffers.
#[doc(hidden)]
#[derive(Debug)]
pub struct PhasedReduction<'a> {
    /// The reduction as the program called it, with its regions.
    whole: Call<'a>,
    rank: usize,
    /// The length of the slice that each rank folds.
    slices: Vec<usize>,
    /// This rank's slice of every input, and then the results. Words align every type that the kernel folds.
    parts: Vec<u64>,
}

impl<'a> PhasedReduction<'a> {
    /// Prepares the reduction on `rank` of `ranks`. A failure becomes the refusal of its first call.
    pub fn new(whole: Call<'a>, operator: &Operator<'_>, rank: usize, ranks: usize) -> Self {
        let mut reduction = Self { whole, rank, slices: vec![0; ranks], parts: Vec::new() };
        if reduction.whole.refusal.is_none() {
            reduction.whole.refusal = reduction.prepare(operator).err();
        }
        reduction
    }

    fn prepare(&mut self, operator: &Operator<'_>) -> Result<()> {
        let (whole, ranks) = (&self.whole, self.slices.len());
        if operator.is_exclusive && whole.form.op == Some(ReduceOp::Mean) {
            let problem = "a mean of no ranks has no value for rank 0; use a sum, or `scan`";
            return Err(Error::new(ErrorKind::UnsupportedOperator, problem));
        }
        for (rank, slice) in self.slices.iter_mut().enumerate() {
            *slice = match whole.form.collective() {
                Some(Collective::ReduceScatter) => whole.len,
                _ => whole.len / ranks + usize::from(rank < whole.len % ranks),
            };
        }
        self.parts =
            zeroed_vec(self.part_bytes().saturating_mul(ranks).div_ceil(size_of::<u64>()))?;
        Ok(())
    }

    fn part_bytes(&self) -> usize {
        self.slices[self.rank] * self.whole.element.size()
    }

    /// A call of this reduction that has no regions yet.
    fn phase(&self, phase: u16, collective: Collective, shares: Shares<'static>) -> Call<'static> {
        let Call { form, element, .. } = &self.whole;
        let form = Form {
            site: form.site,
            shares,
            names: form.names.clone(),
            phase: Some(phase),
            reduction: Some(Reduction { op: form.op, is_root: form.is_root(self.rank) }),
            ..Form::new(form.method, Operation::Standard(collective))
        };
        Call { element: *element, ..Call::new(form) }
    }

    /// The region of `count` slices in `parts`, starting at slice `first`.
    fn parts(&mut self, first: usize, count: usize) -> Region {
        let start = self.parts.as_mut_ptr().cast::<u8>().wrapping_add(first * self.part_bytes());
        Region::host(start, count * self.slices[self.rank])
    }

    /// Returns the call that brings this rank its slice of every input.
    ///
    /// The call's regions are valid until `self` is next used or dropped, and no longer than the
    /// regions of the whole reduction.
    pub fn exchange(&mut self) -> Call<'static> {
        let (own, ranks) = (self.slices[self.rank], self.slices.len());
        let shares = pairwise(self.slices.clone(), vec![own; ranks]);
        let mut call = self.phase(0, Collective::AllToAll, shares);
        call.refusal.clone_from(&self.whole.refusal);
        if call.refusal.is_none() {
            // The call carries the whole reduction's length and shape, so that a mismatch names those.
            call.len = self.whole.len;
            call.shape.clone_from(&self.whole.shape);
            call.entered.clone_from(&self.whole.entered);
            call.input = self.whole.input;
            call.output = self.parts(0, ranks);
        }
        call
    }

    /// Reduces the slices into the last one. A scan leaves each rank's result in that rank's slice.
    pub fn fold(&mut self, operator: &mut Operator<'_>) {
        let (bytes, ranks) = (self.part_bytes(), self.slices.len());
        if bytes == 0 {
            return;
        }
        let parts = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.parts)[..bytes * ranks];
        let (element, op) = (self.whole.element, self.whole.form.op.unwrap_or(ReduceOp::Sum));
        let needed = ranks - usize::from(operator.is_exclusive);
        if let Some(combine) = &mut operator.combine {
            for rank in 1..needed {
                let (earlier, later) = parts[(rank - 1) * bytes..].split_at_mut(bytes);
                combine(earlier, &mut later[..bytes]);
            }
        } else {
            // A built-in operator comes here only in an exclusive scan.
            let (kernel, start) = (Kernel::new(element, op), parts.as_mut_ptr());
            let all = Vec::from_iter((0..needed).map(|it| start.wrapping_add(it * bytes)));
            let sources = &Vec::from_iter(all.iter().map(|part| part.cast_const()));
            if needed > 1 {
                // SAFETY: the operands are distinct parts of `parts`, which is borrowed mutably, and each
                // destination is exactly the last source that goes into it.
                unsafe {
                    kernel.scan(&Operands { sources, destinations: &all, bytes, divisor: needed })
                };
            }
        }
        if operator.is_exclusive {
            parts.copy_within(..needed * bytes, bytes);
            let identity = operator.identity.map_or_else(|| op.identity(element).into(), Cow::from);
            parts[..bytes]
                .chunks_exact_mut(identity.len())
                .for_each(|it| it.copy_from_slice(&identity));
        }
    }

    /// Returns the call that writes the results to the outputs. Its regions are valid on the same
    /// terms as those of [`exchange`](Self::exchange).
    pub fn deliver(&mut self) -> Call<'static> {
        let (own, ranks) = (self.slices[self.rank], self.slices.len());
        let (slices, last) = (self.slices.clone(), self.parts(ranks - 1, 1));
        let (collective, shares, input) = match self.whole.form.collective() {
            Some(Collective::AllReduce) => {
                (Collective::AllGather, Shares::Counts(slices.into()), last)
            }
            Some(Collective::Reduce { root }) => {
                (Collective::Gather { root }, Shares::Counts(slices.into()), last)
            }
            Some(Collective::Scan) => {
                (Collective::AllToAll, pairwise(vec![own; ranks], slices), self.parts(0, ranks))
            }
            // Each rank already has its result. A call still copies it, since a call can reach device memory
            // and fails on every rank or on none.
            _ => {
                let mut to_itself = vec![0; ranks];
                to_itself[self.rank] = own;
                (Collective::AllToAll, pairwise(to_itself.clone(), to_itself), last)
            }
        };
        let mut call = self.phase(1, collective, shares);
        match enter(self.whole.entered.as_ref().map(|entered| &entered.engine)) {
            Ok(entered) => {
                (call.input, call.output) = (input, self.whole.output);
                call.entered = entered;
            }
            Err(error) => call.refusal = Some(error),
        }
        call
    }

    /// Returns the combined statistics of the two calls.
    pub fn stats(exchange: &CollectiveStats, mut delivery: CollectiveStats) -> CollectiveStats {
        let steps = exchange.steps + delivery.steps;
        delivery.include(exchange);
        CollectiveStats { steps, ..delivery }
    }
}

fn pairwise(send: Vec<usize>, recv: Vec<usize>) -> Shares<'static> {
    Shares::Pairwise { send: send.into(), recv: recv.into() }
}
