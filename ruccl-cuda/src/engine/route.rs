//! Turning a step's transfers into each site's launch.
//!
//! An operand that a site's kernels cannot reach *bounces* through the site's own memory: a source
//! is copied in before the launch, and a result is copied out after it.

use ruccl_core::engine::Transfer;

use super::layout::{Layout, reserve};
use crate::kernel::Table;

/// An address, and the site whose memory it is.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) site: usize,
    pub(super) address: u64,
}

/// A copy between two sites.
pub(super) struct PeerCopy {
    pub(super) from: Operand,
    pub(super) to: Operand,
    pub(super) bytes: usize,
}

/// What one site does in one step, in order.
pub(super) struct Work {
    pub(super) copies_in: Vec<PeerCopy>,
    pub(super) table: Table,
    pub(super) copies_out: Vec<PeerCopy>,
    site: usize,
    /// The address of the site's first unused room for bouncing.
    free: u64,
}

/// Each site's part in `step`.
pub(super) fn route(layout: &Layout, step: &[Transfer]) -> Vec<Work> {
    let idle = layout.sites.iter().enumerate().map(|(index, site)| Work {
        copies_in: Vec::new(),
        table: Table::new(layout.job.element.size()),
        copies_out: Vec::new(),
        site: index,
        free: site.base + site.bounce,
    });
    let mut work: Vec<Work> = idle.collect();
    for transfer in step {
        work[layout.site_of[transfer.member]].add(layout, transfer);
    }
    work
}

/// For each site, the most room for bouncing that any step uses. It depends on no address, so it
/// can be asked before the sites have their memory.
pub(super) fn bounce_bytes(layout: &Layout) -> Vec<u64> {
    let mut most = vec![0u64; layout.sites.len()];
    if layout.sites.iter().all(|site| !site.reaches.contains(&false)) {
        return most;
    }
    for step in &layout.job.steps {
        for ((work, site), most) in route(layout, step).iter().zip(&layout.sites).zip(&mut most) {
            *most = (work.free - site.base - site.bounce).max(*most);
        }
    }
    most
}

impl Work {
    fn add(&mut self, layout: &Layout, transfer: &Transfer) {
        let reaches = &layout.sites[self.site].reaches;
        let is_near = |operand: &Operand| reaches[operand.site];
        let bytes = layout.bytes(transfer.len);
        let is_copy = transfer.sources.len() == 1;
        // A copy onto its own source has nothing to do.
        let changed =
            transfer.destinations.iter().filter(|to| !is_copy || transfer.sources != [**to]);
        let mut sources: Vec<_> = transfer.sources.iter().map(|&at| layout.locate(at)).collect();
        let (mut near, far): (Vec<_>, Vec<_>) =
            changed.map(|&at| layout.locate(at)).partition(is_near);
        if near.is_empty() && far.is_empty() {
            return;
        }

        let aligned_like = sources.iter().chain(&near).find(|&operand| is_near(operand));
        let aligned_like = aligned_like.map_or(0, |operand| operand.address);
        for source in sources.iter_mut().filter(|source| !is_near(source)) {
            let to = self.bounce(bytes, aligned_like);
            self.copies_in.push(PeerCopy { from: *source, to, bytes });
            *source = to;
        }
        if !far.is_empty() {
            if !is_copy && near.is_empty() {
                near.push(self.bounce(bytes, aligned_like));
            }
            let from = if is_copy { sources[0] } else { near[0] };
            self.copies_out.extend(far.into_iter().map(|to| PeerCopy { from, to, bytes }));
        }
        let addresses = |of: &[Operand]| of.iter().map(|at| at.address).collect::<Vec<_>>();
        self.table.push(bytes as u64, transfer.divisor, &addresses(&sources), &addresses(&near));
    }

    fn bounce(&mut self, bytes: usize, aligned_like: u64) -> Operand {
        Operand { site: self.site, address: reserve(&mut self.free, bytes, aligned_like) }
    }
}
