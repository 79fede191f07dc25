//! Running several copies of a plan side by side.

use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, within};
use crate::memory::{self, TryGrow};
use crate::{Area, Chunk, Plan, PlanError, Schedule, Transfer};

impl Plan {
    /// Returns a plan that runs `copies` copies of this one in parallel.
    ///
    /// Each copy has its own slice of every share, its own scratch space and its own channels. On a
    /// GPU, this uses more thread blocks for the same bytes and steps.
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
        within("chunk accesses", one.accesses().saturating_mul(copies), MAX_ACCESSES)?;

        for step in &one.steps {
            let pieces = within_shares(step, one)?;
            let mut transfers = memory::with_capacity(pieces.len() * copies)?;
            for copy in 0..copies {
                for piece in &pieces {
                    transfers.push(relocate(piece, one, copy, copies)?);
                }
            }
            all.steps.try_push(transfers)?;
        }
        all.verify()
    }
}

/// Splits each transfer at share boundaries, because replication inserts the other copies' chunks
/// between consecutive shares.
fn within_shares(step: &[Transfer], of: &Schedule) -> Result<Vec<Transfer>, PlanError> {
    let mut pieces = Vec::new();
    for transfer in step {
        let mut done = 0;
        while done < transfer.count {
            let operands = transfer.sources.iter().chain(&transfer.destinations);
            let count = operands
                .filter(|first| first.area != Area::Scratch)
                .map(|first| of.chunks_per_share - (first.index + done) % of.chunks_per_share)
                .fold(transfer.count - done, usize::min);
            let piece = transfer.try_clone()?.map_chunks(|first| first.offset(done));
            pieces.try_push(Transfer { count, ..piece })?;
            done += count;
        }
    }
    Ok(pieces)
}

fn relocate(
    transfer: &Transfer,
    of: &Schedule,
    copy: usize,
    copies: usize,
) -> Result<Transfer, PlanError> {
    let per_share = of.chunks_per_share;
    let mut moved = transfer.try_clone()?.map_chunks(|chunk| {
        let index = match chunk.area {
            Area::Scratch => copy * of.scratch_chunks + chunk.index,
            _ => (chunk.index / per_share * copies + copy) * per_share + chunk.index % per_share,
        };
        Chunk { index, ..chunk }
    });
    let first_channel = transfer.channel.unwrap_or(0).saturating_mul(copies as u32);
    moved.channel = Some(first_channel.saturating_add(copy as u32));
    Ok(moved)
}
