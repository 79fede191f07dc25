//! Queueing a job on its parts' streams.

use ruccl_core::Result;
use ruccl_core::engine::Job;

use super::layout::{GpuPart, Layout};
use super::route::{PartAddress, PeerCopy, route};
use super::{EntryFence, fatal};
use crate::driver::StreamExt;
use crate::gpu::RecordedEvent;

/// Queues `job`, and returns the point at which it is complete.
///
/// # Safety
///
/// The job's regions stay lent until their members exit, and its transfers lie within them.
/// `members` are the job's entry fences, and there is at least one.
pub(super) unsafe fn launch(job: &Job, members: &[&EntryFence]) -> Result<RecordedEvent> {
    let layout = Layout::new(job, members)?;
    // SAFETY: a region goes back to its owner only after `exit` has waited for the event, or after
    // the streams are idle.
    unsafe { layout.queue(members) }.map_err(|error| {
        for part in &layout.parts {
            let _ = part.stream.wait_until_idle();
        }
        fatal(error)
    })
}

impl Layout<'_> {
    /// # Safety
    ///
    /// The job's regions are lent until the event, or on failure until the streams are idle.
    unsafe fn queue(&self, members: &[&EntryFence]) -> Result<RecordedEvent> {
        for (member, &part) in members.iter().zip(&self.part_of) {
            let stream = self.parts[part].stream;
            if *stream != member.engine.stream {
                stream.wait_for(&member.ready)?;
            }
        }
        let staged = || self.parts.iter().filter(|part| !part.staging.is_empty());
        // SAFETY: the host buffers stay lent until these streams are idle, which is awaited below.
        staged().try_for_each(|part| unsafe { part.staging.upload(part.stream, part.base) })?;

        for step in 0..self.job.steps.len() {
            self.join(|_| true)?;
            // SAFETY: the join has ordered every part after every rank's entry and the step before.
            unsafe { self.queue_step(step) }?;
        }
        // A part with memory of its own must not read or free it while its peers still use it.
        let done = self.join(|part| part.memory.is_some())?;
        let done = done.map_or_else(|| self.parts[0].record(), Ok)?;

        for part in staged() {
            // SAFETY: a part that stages has memory, so the last join ordered it after every step.
            unsafe { part.staging.download(part.stream, part.base, self.job.element) }?;
            part.stream.wait_until_idle()?;
        }
        Ok(done)
    }

    /// Orders the first part after the work queued on all parts, and likewise each part for which
    /// `waits` is true. Returns the event at which they meet, or `None` if there is only one part.
    fn join(&self, waits: impl Fn(&GpuPart) -> bool) -> Result<Option<RecordedEvent>> {
        let [first, others @ ..] = &self.parts[..] else { return Ok(None) };
        if others.is_empty() {
            return Ok(None);
        }
        others.iter().try_for_each(|part| part.gpu.order(part.stream, first.stream))?;
        let joined = first.record()?;
        let mut waiting = others.iter().filter(|part| waits(part));
        waiting.try_for_each(|part| part.stream.wait_for(&joined))?;
        Ok(Some(joined))
    }

    /// # Safety
    ///
    /// Each part's stream may use what the transfers name, until the next join.
    unsafe fn queue_step(&self, step: usize) -> Result<()> {
        let with_owner = |at: PartAddress| (&*self.parts[at.part].gpu.context, at.address);
        for (part, work) in self.parts.iter().zip(route(self, step)) {
            // SAFETY: one end is a range that a transfer names, which this stream may use until the
            // next join. The other is that too, or a bounce buffer of this stream's alone.
            let copy = |copy: &PeerCopy| unsafe {
                part.stream.copy_between(with_owner(copy.to), with_owner(copy.from), copy.bytes)
            };
            let kernel = part.gpu.kernels.get(self.job.element, self.job.op)?;
            work.copies_in.iter().try_for_each(copy)?;
            // SAFETY: a step's transfers do not conflict, this stream may use their ranges until
            // the next join, and `route` puts only addresses that the GPU reaches in the table.
            unsafe { kernel.launch(part.stream, &work.table) }?;
            work.copies_out.iter().try_for_each(copy)?;
        }
        Ok(())
    }
}

impl GpuPart<'_> {
    fn record(&self) -> Result<RecordedEvent> {
        self.gpu.record(self.stream)
    }
}
