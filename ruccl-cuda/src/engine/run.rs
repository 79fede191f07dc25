//! Queueing a job on its sites' streams.

use ruccl_core::engine::{Job, Transfer};
use ruccl_core::{Error, ErrorKind, Result};

use super::Entered;
use super::layout::{Layout, Site};
use super::route::{Operand, PeerCopy, route};
use crate::driver::StreamExt;
use crate::gpu::Mark;

/// Queues `job`, and returns the point at which it is complete.
///
/// # Safety
///
/// As for `Engine::launch`. `members` are the job's entry fences, and there is at least one.
pub(super) unsafe fn launch(job: &Job, members: &[&Entered]) -> Result<Mark> {
    let layout = Layout::new(job, members)?;
    // SAFETY: the caller's promise. The regions go back to their owners only once they follow the
    // mark, or the streams have been drained.
    unsafe { layout.queue(members) }.map_err(|error| {
        for site in &layout.sites {
            let _ = site.stream.drain();
        }
        // Buffers may have changed by now, which only this kind of error allows.
        if error.kind() == ErrorKind::Device { error } else { Error::device(error) }
    })
}

impl Layout<'_> {
    /// # Safety
    ///
    /// The job's regions are lent until the mark, or on failure until the streams are drained.
    unsafe fn queue(&self, members: &[&Entered]) -> Result<Mark> {
        for (member, &site) in members.iter().zip(&self.site_of) {
            let stream = self.sites[site].stream;
            if *stream != member.engine.stream {
                stream.follow(&member.ready)?;
            }
        }
        let staged = || self.sites.iter().filter(|site| !site.staging.is_empty());
        // SAFETY: these streams are drained below.
        staged().try_for_each(|site| unsafe { site.staging.upload(site.stream, site.base) })?;

        for step in &self.job.steps {
            self.join(|_| true)?;
            // SAFETY: every site now follows every rank's entry, and the step before.
            unsafe { self.queue_step(step) }?;
        }
        // A site with memory of its own must not read or free it while its peers still use it.
        let done = self.join(|site| site.memory.is_some())?;
        let done = done.map_or_else(|| self.sites[0].mark(), Ok)?;

        for site in staged() {
            // SAFETY: the site follows every transfer.
            unsafe { site.staging.download(site.stream, site.base, self.job.element) }?;
            site.stream.drain()?;
        }
        Ok(done)
    }

    /// Makes the first site, and each other one that `waits`, follow the work so far of them all.
    /// Returns the point at which they meet, unless there is only one.
    fn join(&self, waits: impl Fn(&Site) -> bool) -> Result<Option<Mark>> {
        let [hub, others @ ..] = &self.sites[..] else { return Ok(None) };
        if others.is_empty() {
            return Ok(None);
        }
        others.iter().try_for_each(|site| site.gpu.order(site.stream, hub.stream))?;
        let met = hub.mark()?;
        let mut waiting = others.iter().filter(|site| waits(site));
        waiting.try_for_each(|site| site.stream.follow(&met))?;
        Ok(Some(met))
    }

    /// # Safety
    ///
    /// Each site's stream may use what the transfers name, until the next join.
    unsafe fn queue_step(&self, step: &[Transfer]) -> Result<()> {
        let in_context = |at: Operand| (&*self.sites[at.site].gpu.context, at.address);
        for (site, work) in self.sites.iter().zip(route(self, step)) {
            // SAFETY: the caller's promise; and the room for bouncing is this stream's alone.
            let copy = |copy: &PeerCopy| unsafe {
                site.stream.copy_between(in_context(copy.to), in_context(copy.from), copy.bytes)
            };
            let kernel = site.gpu.kernels.get(self.job.element, self.job.op)?;
            work.copies_in.iter().try_for_each(copy)?;
            // SAFETY: as above. A step's transfers do not conflict, and the table holds only
            // addresses that the site reaches.
            unsafe { kernel.launch(site.stream, &work.table) }?;
            work.copies_out.iter().try_for_each(copy)?;
        }
        Ok(())
    }
}

impl Site<'_> {
    fn mark(&self) -> Result<Mark> {
        self.gpu.mark(self.stream)
    }
}
