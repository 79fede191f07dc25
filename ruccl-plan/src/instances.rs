//! Running several copies of a plan side by side.

use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, within};
use crate::{Area, Chunk, Plan, PlanError, Schedule, Transfer};

impl Plan {
    /// The plan repeated `copies` times side by side, each copy with its own part of every share,
    /// its own scratch and its own channels. On a GPU this uses more thread blocks for the same
    /// bytes and steps.
    ///
    /// ```
    /// use ruccl_plan::{Collective, algorithms};
    ///
    /// let plan = algorithms::ring(Collective::AllReduce, 4)?.replicate(3)?;
    /// assert_eq!((plan.spec().instances, plan.schedule().chunks_per_share), (3, 12));
    /// # Ok::<(), ruccl_plan::PlanError>(())
    /// ```
    pub fn replicate(&self, copies: usize) -> Result<Self, PlanError> {
        let one = self.schedule();
        match copies {
            0 => return Err(PlanError::Invalid("a plan needs at least one instance".to_owned())),
            1 => return Ok(self.clone()),
            _ => {}
        }
        let mut all = Schedule::new(one.spec.clone(), one.chunks_per_share.saturating_mul(copies));
        all.scratch_chunks = one.scratch_chunks.saturating_mul(copies);
        all.spec.instances = one.spec.instances.saturating_mul(copies);
        Layout::of(&all)?;
        let accesses: usize = one.steps.iter().flatten().map(Transfer::accesses).sum();
        within("chunk accesses", accesses.saturating_mul(copies), MAX_ACCESSES)?;

        for step in &one.steps {
            let pieces: Vec<_> = step.iter().flat_map(|it| within_shares(it, one)).collect();
            let instance = |copy| pieces.iter().map(move |it| relocate(it, one, copy, copies));
            all.steps.push((0..copies).flat_map(instance).collect());
        }
        all.verify()
    }
}

/// Cuts a transfer wherever one of its ranges passes into the next share, since the copies of a
/// share come between.
fn within_shares(transfer: &Transfer, of: &Schedule) -> Vec<Transfer> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    while done < transfer.count {
        let operands = transfer.sources.iter().chain(&transfer.destinations);
        let count = operands
            .filter(|first| first.area != Area::Scratch)
            .map(|first| of.chunks_per_share - (first.index + done) % of.chunks_per_share)
            .fold(transfer.count - done, usize::min);
        pieces.push(Transfer { count, ..transfer.with_chunks(|first| first.offset(done)) });
        done += count;
    }
    pieces
}

fn relocate(transfer: &Transfer, of: &Schedule, copy: usize, copies: usize) -> Transfer {
    let per_share = of.chunks_per_share;
    let mut moved = transfer.with_chunks(|chunk| {
        let index = match chunk.area {
            Area::Scratch => copy * of.scratch_chunks + chunk.index,
            _ => (chunk.index / per_share * copies + copy) * per_share + chunk.index % per_share,
        };
        Chunk { index, ..chunk }
    });
    let first_channel = transfer.channel.unwrap_or(0).saturating_mul(copies as u32);
    moved.channel = Some(first_channel.saturating_add(copy as u32));
    moved
}
