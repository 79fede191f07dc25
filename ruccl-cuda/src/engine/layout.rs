//! A job's memory layout: which ranks share a GPU, and the memory that each GPU needs.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use ruccl_core::Result;
use ruccl_core::engine::{Area, Job, Member, Place, Region};

use super::EntryFence;
use super::route::{PartAddress, bounce_bytes};
use super::staging::Staging;
use crate::CudaMemory;
use crate::gpu::Gpu;
use crate::kernel::PACK;

/// The part of a job that one GPU runs, for the ranks that share its context.
pub(super) struct GpuPart<'a> {
    pub(super) gpu: &'a Arc<Gpu>,
    pub(super) stream: &'a Arc<CudaStream>,
    /// Whether its kernels can use each part's memory.
    pub(super) reaches: Vec<bool>,
    pub(super) staging: Staging,
    /// Copies of host buffers, then its ranks' scratch, then bounce buffers.
    pub(super) memory: Option<CudaMemory>,
    /// The address of `memory`.
    pub(super) base: u64,
    /// Where the bounce buffers start in `memory`.
    pub(super) bounce_offset: u64,
}

/// A job, with a device address for every place.
pub(super) struct Layout<'a> {
    pub(super) job: &'a Job,
    pub(super) parts: Vec<GpuPart<'a>>,
    /// For each member, its part.
    pub(super) part_of: Vec<usize>,
    /// For each member, where its scratch starts in its part's memory.
    scratch: Vec<u64>,
}

impl<'a> Layout<'a> {
    /// Allocates all that the job needs, so that running out of memory changes no buffer.
    pub(super) fn new(job: &'a Job, members: &[&'a EntryFence]) -> Result<Self> {
        let (first_members, part_of) = group_by_context(members);
        let peer_access = members.iter().all(|member| member.engine.peer_access);
        let parts = first_members.iter().enumerate().map(|(index, first)| {
            let gpu = &first.engine.gpu;
            let reaches = first_members.iter().enumerate().map(|(other, owner)| {
                other == index || (peer_access && gpu.reaches(&owner.engine.gpu))
            });
            let ranks = job.members.iter().zip(&part_of).filter(|(_, part)| **part == index);
            let buffers = ranks.flat_map(|(member, _)| [member.input, member.output]);
            let buffers = buffers.filter_map(|region| host_bytes(job, region)).collect();
            GpuPart::new(gpu, first.engine.stream_for(job), reaches.collect(), buffers)
        });
        let mut layout = Self { job, parts: parts.collect(), part_of, scratch: Vec::new() };
        layout.check_copies()?;
        layout.reserve_scratch()?;
        layout.record_host_accesses();
        layout.allocate()?;
        Ok(layout)
    }

    /// The size of `len` elements, which lie within some buffer.
    pub(super) fn bytes(&self, len: usize) -> usize {
        len * self.job.element.size()
    }

    pub(super) fn locate(&self, place: Place) -> PartAddress {
        let index = self.part_of[place.member];
        let (part, offset) = (&self.parts[index], self.bytes(place.offset));
        let address = match region(&self.job.members[place.member], place.area) {
            None => part.base + self.scratch[place.member] + offset as u64,
            Some(region) if region.on_device() => (region.address().addr() + offset) as u64,
            Some(region) => part.base + part.staging.offset_of(region.address().addr() + offset),
        };
        PartAddress { part: index, address }
    }

    /// Tests the copies between GPUs that do not reach each other. It comes after every grant,
    /// since a grant can break them.
    fn check_copies(&self) -> Result<()> {
        for part in &self.parts {
            let mut unreachable = self.parts.iter().zip(&part.reaches).filter(|(_, is)| !**is);
            unreachable.try_for_each(|(owner, _)| part.gpu.check_copies(owner.gpu))?;
        }
        Ok(())
    }

    fn reserve_scratch(&mut self) -> Result<()> {
        for (member, &part) in self.job.members.iter().zip(&self.part_of) {
            let bytes = self.job.element.bytes(member.scratch_len)?;
            self.scratch.push(reserve(&mut self.parts[part].bounce_offset, bytes, 0));
        }
        Ok(())
    }

    fn record_host_accesses(&mut self) {
        if self.parts.iter().all(|part| part.staging.is_empty()) {
            return;
        }
        for transfer in self.job.steps.iter().flatten() {
            let reads = transfer.sources.iter().map(|place| (place, false));
            let writes = transfer.destinations.iter().map(|place| (place, true));
            for (place, is_written) in reads.chain(writes) {
                let buffer = region(&self.job.members[place.member], place.area);
                if let Some(host) = buffer.and_then(|region| host_bytes(self.job, region)) {
                    let start = host.start + self.bytes(place.offset);
                    let range = start..start + self.bytes(transfer.len);
                    self.parts[self.part_of[place.member]].staging.record_access(range, is_written);
                }
            }
        }
    }

    fn allocate(&mut self) -> Result<()> {
        let bounce_sizes = bounce_bytes(self);
        for (part, extra) in self.parts.iter_mut().zip(bounce_sizes) {
            let bytes =
                usize::try_from(part.bounce_offset.saturating_add(extra)).unwrap_or(usize::MAX);
            if bytes > 0 {
                let memory = CudaMemory::uninitialised(part.stream, bytes)
                    .map_err(|error| error.context("the call needs scratch memory"))?;
                part.base = memory.address()?;
                part.memory = Some(memory);
            }
        }
        Ok(())
    }
}

impl<'a> GpuPart<'a> {
    fn new(
        gpu: &'a Arc<Gpu>,
        stream: &'a Arc<CudaStream>,
        reaches: Vec<bool>,
        host_buffers: Vec<Range<usize>>,
    ) -> Self {
        let mut used = 0;
        let staging =
            Staging::new(host_buffers, |host| reserve(&mut used, host.len(), host.start as u64));
        Self { gpu, stream, reaches, staging, memory: None, base: 0, bounce_offset: used }
    }
}

/// Takes `bytes` from the free space at `cursor`, aligned like `address` so that the two can share
/// wide accesses.
pub(super) fn reserve(cursor: &mut u64, bytes: usize, address: u64) -> u64 {
    let start = cursor.saturating_add(address % PACK);
    if bytes > 0 {
        *cursor = cursor.saturating_add((bytes as u64).next_multiple_of(PACK) + PACK);
    }
    start
}

/// Returns the first member in each context, and for each member the index of its context.
fn group_by_context<'a>(members: &[&'a EntryFence]) -> (Vec<&'a EntryFence>, Vec<usize>) {
    let mut first_members: Vec<&EntryFence> = Vec::new();
    let mut part_of = Vec::with_capacity(members.len());
    for &member in members {
        let context = &member.engine.gpu.context;
        let known = first_members.iter().position(|first| first.engine.gpu.context == *context);
        part_of.push(known.unwrap_or(first_members.len()));
        first_members.extend(known.is_none().then_some(member));
    }
    (first_members, part_of)
}

/// The member's buffer, unless the area is scratch.
fn region(member: &Member, area: Area) -> Option<Region> {
    match area {
        Area::Input => Some(member.input),
        Area::Output => Some(member.output),
        Area::Scratch => None,
    }
}

/// The addresses of a region that holds some host memory.
fn host_bytes(job: &Job, region: Region) -> Option<Range<usize>> {
    (!region.on_device() && !region.is_empty()).then(|| {
        let start = region.address().expose_provenance();
        start..start + region.len() * job.element.size()
    })
}
