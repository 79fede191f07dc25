//! Running ruccl's jobs on a queue.

use std::sync::Arc;

use ruccl_inprocess::engine::{Engine, Fence, Job, Place};
use ruccl_inprocess::{ElementType, ReduceOp, Result};

use super::driver::{Block, Event, Queue};
use super::kernel;
use super::operand::{Operand, foreign};

pub(crate) struct QueueEngine(pub(crate) Queue);

fn event_of(fence: &Fence) -> Result<&Event> {
    fence.downcast_ref().ok_or_else(foreign)
}

// SAFETY: `launch` queues only the job's transfers, and nothing if it fails. It waits for them if they
// use host memory, and otherwise `exit` orders the rank after them. `event_of` refuses foreign fences.
unsafe impl Engine for QueueEngine {
    fn enter(&self) -> Result<Fence> {
        Ok(Arc::new(self.0.record()))
    }

    fn has_fold(&self, element: ElementType, op: ReduceOp) -> bool {
        kernel::fold_for(element, op).is_some()
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        let (element, fold) = (job.element, kernel::fold_for(job.element, job.op));
        let (mut entries, mut scratch, mut transfers) = (Vec::new(), Vec::new(), Vec::new());
        for member in &job.members {
            entries.push(event_of(&member.entered)?);
            scratch.push(Block::zeroed(member.scratch_len * element.size()));
        }
        let locate = |places: &[Place]| -> Result<Vec<Operand>> {
            // SAFETY: the job is being launched.
            places.iter().map(|place| unsafe { Operand::locate(job, &scratch, place) }).collect()
        };
        for transfer in job.steps.iter().flatten() {
            let bytes = transfer.len * element.size();
            transfers.push((locate(&transfer.sources)?, locate(&transfer.destinations)?, bytes));
        }

        // Nothing fails from here on.
        entries.into_iter().for_each(|entry| self.0.wait_for(entry));
        let mut uses_host = false;
        for (sources, destinations, bytes) in transfers {
            uses_host |= sources.iter().chain(&destinations).any(Operand::is_on_host);
            // SAFETY: the transfer lies within its regions, and `launch` waits if any is on the host.
            self.0.push(move || unsafe {
                let result = kernel::run(fold, sources.iter().map(|source| source.read(bytes)));
                destinations.iter().for_each(|destination| destination.write(element, &result));
            });
        }
        let done = self.0.record();
        if uses_host {
            done.wait();
        }
        Ok(Arc::new(done))
    }

    fn exit(&self, done: &Fence) -> Result<()> {
        self.0.wait_for(event_of(done)?);
        Ok(())
    }
}
