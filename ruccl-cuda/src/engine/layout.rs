//! Where everything in a job lies: which ranks share a site, and the memory that each site needs.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use ruccl_core::Result;
use ruccl_core::engine::{Area, Job, Member, Place, Region};

use super::Entered;
use super::route::{Operand, bounce_bytes};
use super::staging::Staging;
use crate::CudaMemory;
use crate::gpu::Gpu;
use crate::kernel::PACK;

/// The ranks of a job that share a context.
pub(super) struct Site<'a> {
    pub(super) gpu: &'a Arc<Gpu>,
    pub(super) stream: &'a Arc<CudaStream>,
    /// Whether its kernels can use each site's memory.
    pub(super) reaches: Vec<bool>,
    pub(super) staging: Staging,
    /// Stand-ins for host buffers, then its ranks' scratch, then room for bouncing.
    pub(super) memory: Option<CudaMemory>,
    pub(super) base: u64,
    /// Where the room for bouncing starts in `memory`.
    pub(super) bounce: u64,
}

/// A job, with a device address for every place.
pub(super) struct Layout<'a> {
    pub(super) job: &'a Job,
    pub(super) sites: Vec<Site<'a>>,
    /// For each member, its site.
    pub(super) site_of: Vec<usize>,
    /// For each member, where its scratch starts in its site's memory.
    scratch: Vec<u64>,
}

impl<'a> Layout<'a> {
    /// Allocates all that the job needs, so that running out of memory changes no buffer.
    pub(super) fn new(job: &'a Job, members: &[&'a Entered]) -> Result<Self> {
        let (leaders, site_of) = group_by_context(members);
        let peer_access = members.iter().all(|member| member.engine.peer_access);
        let sites = leaders.iter().enumerate().map(|(index, leader)| {
            let gpu = &leader.engine.gpu;
            let reaches = leaders.iter().enumerate().map(|(other, owner)| {
                other == index || (peer_access && gpu.reaches(&owner.engine.gpu))
            });
            let ranks = job.members.iter().zip(&site_of).filter(|(_, site)| **site == index);
            let buffers = ranks.flat_map(|(member, _)| [member.input, member.output]);
            let buffers = buffers.filter_map(|region| host_bytes(job, region)).collect();
            Site::new(gpu, leader.engine.stream_for(job), reaches.collect(), buffers)
        });
        let mut layout = Self { job, sites: sites.collect(), site_of, scratch: Vec::new() };
        layout.reserve_scratch()?;
        layout.note_host_accesses();
        layout.allocate()?;
        Ok(layout)
    }

    /// The size of `len` elements, which lie within some buffer.
    pub(super) fn bytes(&self, len: usize) -> usize {
        len * self.job.element.size()
    }

    pub(super) fn locate(&self, place: Place) -> Operand {
        let index = self.site_of[place.member];
        let (site, offset) = (&self.sites[index], self.bytes(place.offset));
        let address = match region(&self.job.members[place.member], place.area) {
            None => site.base + self.scratch[place.member] + offset as u64,
            Some(region) if region.on_device() => (region.address().addr() + offset) as u64,
            Some(region) => site.base + site.staging.offset_of(region.address().addr() + offset),
        };
        Operand { site: index, address }
    }

    fn reserve_scratch(&mut self) -> Result<()> {
        for (member, &site) in self.job.members.iter().zip(&self.site_of) {
            let bytes = self.job.element.bytes(member.scratch_len)?;
            self.scratch.push(reserve(&mut self.sites[site].bounce, bytes, 0));
        }
        Ok(())
    }

    fn note_host_accesses(&mut self) {
        if self.sites.iter().all(|site| site.staging.is_empty()) {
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
                    self.sites[self.site_of[place.member]].staging.note(range, is_written);
                }
            }
        }
    }

    fn allocate(&mut self) -> Result<()> {
        let for_bouncing = bounce_bytes(self);
        for (site, extra) in self.sites.iter_mut().zip(for_bouncing) {
            let bytes = usize::try_from(site.bounce.saturating_add(extra)).unwrap_or(usize::MAX);
            if bytes > 0 {
                let memory = CudaMemory::uninitialised(site.stream, bytes)
                    .map_err(|error| error.context("the call needs scratch memory"))?;
                site.base = memory.address()?;
                site.memory = Some(memory);
            }
        }
        Ok(())
    }
}

impl<'a> Site<'a> {
    fn new(
        gpu: &'a Arc<Gpu>,
        stream: &'a Arc<CudaStream>,
        reaches: Vec<bool>,
        host_buffers: Vec<Range<usize>>,
    ) -> Self {
        let mut used = 0;
        let staging =
            Staging::new(host_buffers, |host| reserve(&mut used, host.len(), host.start as u64));
        Self { gpu, stream, reaches, staging, memory: None, base: 0, bounce: used }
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

/// The first member in each context, and for each member the index of its own among those.
fn group_by_context<'a>(members: &[&'a Entered]) -> (Vec<&'a Entered>, Vec<usize>) {
    let mut leaders: Vec<&Entered> = Vec::new();
    let mut site_of = Vec::with_capacity(members.len());
    for &member in members {
        let context = &member.engine.gpu.context;
        let known = leaders.iter().position(|leader| leader.engine.gpu.context == *context);
        site_of.push(known.unwrap_or(leaders.len()));
        leaders.extend(known.is_none().then_some(member));
    }
    (leaders, site_of)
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
