//! Turning a step's transfers into each part's launch.
//!
//! An operand that a GPU's kernels cannot reach goes through a bounce buffer on that GPU: a source
//! is copied in before the launch, and a result is copied out after it.

use ruccl_core::ReduceOp;
use ruccl_core::engine::{Transfer, Weighting};

use super::layout::{Layout, reserve};
use crate::kernel::TransferTable;

/// An address, and the part whose memory it is.
#[derive(Clone, Copy)]
pub(super) struct PartAddress {
    pub(super) part: usize,
    pub(super) address: u64,
}

/// A copy between two parts.
pub(super) struct PeerCopy {
    pub(super) from: PartAddress,
    pub(super) to: PartAddress,
    pub(super) bytes: usize,
}

/// What one part does in one step, in order.
pub(super) struct StepWork {
    pub(super) copies_in: Vec<PeerCopy>,
    pub(super) table: TransferTable,
    pub(super) copies_out: Vec<PeerCopy>,
    part: usize,
    /// The address of the part's first unused bounce buffer.
    free: u64,
}

/// Each part's work in the job's step with this index.
pub(super) fn route(layout: &Layout, step: usize) -> Vec<StepWork> {
    let idle = layout.parts.iter().enumerate().map(|(index, part)| StepWork {
        copies_in: Vec::new(),
        table: TransferTable::new(layout.job.element.size()),
        copies_out: Vec::new(),
        part: index,
        free: part.base + part.bounce_offset,
    });
    let mut work: Vec<StepWork> = idle.collect();
    for (index, transfer) in layout.job.steps[step].iter().enumerate() {
        let weighting = layout.job.weightings.get(&(step, index));
        work[layout.part_of[transfer.member]].add(layout, transfer, weighting);
    }
    work
}

/// For each part, the most bytes of bounce buffers that any step uses. It depends on no
/// address, so it can be asked before the parts have their memory.
pub(super) fn bounce_bytes(layout: &Layout) -> Vec<u64> {
    let mut most = vec![0u64; layout.parts.len()];
    if layout.parts.iter().all(|part| !part.reaches.contains(&false)) {
        return most;
    }
    for step in 0..layout.job.steps.len() {
        for ((work, part), most) in route(layout, step).iter().zip(&layout.parts).zip(&mut most) {
            *most = (work.free - part.base - part.bounce_offset).max(*most);
        }
    }
    most
}

impl StepWork {
    fn add(&mut self, layout: &Layout, transfer: &Transfer, weighting: Option<&Weighting>) {
        let reaches = &layout.parts[self.part].reaches;
        let is_reachable = |operand: &PartAddress| reaches[operand.part];
        let bytes = layout.bytes(transfer.len);
        let is_copy = transfer.sources.len() == 1;
        // A copy onto its own source has nothing to do.
        let changed =
            transfer.destinations.iter().filter(|to| !is_copy || transfer.sources != [**to]);
        let mut sources: Vec<_> = transfer.sources.iter().map(|&at| layout.locate(at)).collect();
        let (mut reachable, unreachable): (Vec<_>, Vec<_>) =
            changed.map(|&at| layout.locate(at)).partition(is_reachable);
        if reachable.is_empty() && unreachable.is_empty() {
            return;
        }

        let aligned_like = sources.iter().chain(&reachable).find(|&operand| is_reachable(operand));
        let aligned_like = aligned_like.map_or(0, |operand| operand.address);
        for source in sources.iter_mut().filter(|source| !is_reachable(source)) {
            let to = self.bounce_buffer(bytes, aligned_like);
            self.copies_in.push(PeerCopy { from: *source, to, bytes });
            *source = to;
        }
        if !unreachable.is_empty() {
            if !is_copy && reachable.is_empty() {
                reachable.push(self.bounce_buffer(bytes, aligned_like));
            }
            let from = if is_copy { sources[0] } else { reachable[0] };
            self.copies_out.extend(unreachable.into_iter().map(|to| PeerCopy { from, to, bytes }));
        }
        let addresses = |of: &[PartAddress]| of.iter().map(|at| at.address).collect::<Vec<_>>();
        let is_weighted = layout.job.op == ReduceOp::Mean && layout.job.element.is_float();
        let mut weights = vec![1; if is_weighted && !is_copy { sources.len() } else { 0 }];
        // The kernel reads a weight for every source, whatever a job that was made by hand gives.
        weights
            .iter_mut()
            .zip(weighting.iter().flat_map(|it| &it.weights))
            .for_each(|(to, &from)| *to = from);
        self.table.push(
            bytes as u64,
            weighting.map_or(transfer.divisor, |it| it.divisor),
            &weights,
            &addresses(&sources),
            &addresses(&reachable),
        );
    }

    fn bounce_buffer(&mut self, bytes: usize, aligned_like: u64) -> PartAddress {
        PartAddress { part: self.part, address: reserve(&mut self.free, bytes, aligned_like) }
    }
}
