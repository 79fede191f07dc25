//! Running a job on the host, for an engine that lacks its fold.

use ruccl_core::backend::Region;
use ruccl_core::engine::{self, Area, Engine, Fence, Member, Place, Transfer};
use ruccl_core::{CollectiveAlgorithm, Error, ErrorKind, ReduceOp, Result};

use super::Job;

impl Job {
    /// Has `engine` copy the device's regions to the host, runs the job there, and has it copy the
    /// outputs back. It returns the point at which that is complete.
    ///
    /// # Safety
    ///
    /// `members` are those of this job, and meet the conditions of [`Engine::launch`].
    #[cold]
    pub(super) unsafe fn run_staged(
        &mut self,
        engine: &dyn Engine,
        members: &[Member],
        background: bool,
    ) -> Result<Fence> {
        let (size, copied) = (self.element.size(), self.element.basic());
        let [mut inputs, mut outputs, mut results] =
            [(); 3].map(|()| engine::Job::new(copied, ReduceOp::Sum, background));
        let mut copies = Vec::new();
        for (member, regions) in members.iter().zip(&mut self.regions) {
            let [input, output] = regions.map(|it| it.cast(self.element, copied));
            for region in regions.iter_mut().filter(|region| region.on_device()) {
                let mut copy = zeroed_words(region.len() * size)?;
                *region = Region::host(copy.as_mut_ptr().cast(), region.len());
                copies.push(copy);
            }
            let [host_input, host_output] = regions.map(|it| it.cast(self.element, copied));
            add_copy(&mut inputs, member, input, host_input);
            add_copy(&mut outputs, member, output, host_output);
            add_copy(&mut results, member, host_output, output);
        }
        // SAFETY: each transfer copies between a region that was lent for this engine and a host copy
        // of its length. A launch has finished with the copies when it returns, and they outlive the
        // job on the host, whose items this thread runs once each.
        unsafe {
            engine.launch(&inputs)?;
            // A caller's own plan may leave part of an output as it is.
            if self.compiled().algorithm != CollectiveAlgorithm::Direct {
                engine.launch(&outputs)?;
            }
            self.run(0..self.tuning.items);
            engine.launch(&results)
        }
    }
}

/// Adds `member` to `job`, with a copy of `input` to `output` if either is on the device.
fn add_copy(job: &mut engine::Job, member: &Member, input: Region, output: Region) {
    let index = job.members.len();
    let is_needed = !input.is_empty() && (input.on_device() || output.on_device());
    let [input, output] = if is_needed { [input, output] } else { [Region::EMPTY; 2] };
    job.members.push(Member { entered: member.entered.clone(), input, output, scratch_len: 0 });
    if !is_needed {
        return;
    }
    let start = |area| vec![Place { member: index, area, offset: 0 }];
    let (sources, destinations) = (start(Area::Input), start(Area::Output));
    job.steps.resize_with(1, Vec::new);
    job.steps[0].push(Transfer {
        member: index,
        len: input.len(),
        divisor: 1,
        sources,
        destinations,
    });
}

/// At least `bytes` bytes, aligned for every type that is folded.
fn zeroed_words(bytes: usize) -> Result<Vec<u64>> {
    let (mut words, len) = (Vec::new(), bytes.div_ceil(size_of::<u64>()));
    words.try_reserve_exact(len).map_err(|_| {
        Error::new(
            ErrorKind::OutOfMemory,
            format!("cannot allocate {bytes} bytes to stage a buffer"),
        )
    })?;
    words.resize(len, 0);
    Ok(words)
}
