//! Letting one GPU's kernels use another's memory, where a self-test shows that it works.
//!
//! Drivers have been known to accept the grants and then drop writes without an error, so nothing
//! short of moving a known pattern counts.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUmemAccess_flags, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use ruccl_core::{ElementType, ErrorKind, ReduceOp, Result};

use crate::CudaMemory;
use crate::driver::{SideStream, StreamExt, in_context};
use crate::gpu::{Gpu, lock};
use crate::kernel::TransferTable;

/// The verdict on each context that a GPU has met. Holding a context keeps its grants in force.
#[derive(Default)]
pub(crate) struct Peers(Mutex<Vec<(Arc<CudaContext>, bool)>>);

/// Grants belong to the whole process, so one test must not withdraw what another is relying on.
static ONE_TEST_AT_A_TIME: Mutex<()> = Mutex::new(());

impl Gpu {
    /// Whether this GPU's kernels can use the memory of `owner`, which is another context.
    pub(crate) fn reaches(&self, owner: &Gpu) -> bool {
        let mut verdicts = lock(&self.peers.0);
        if let Some((_, verdict)) = verdicts.iter().find(|(peer, _)| *peer == owner.context) {
            return *verdict;
        }
        let _alone = lock(&ONE_TEST_AT_A_TIME);
        // Whatever goes wrong, copies are the way left. A broken GPU will fail those too.
        let verdict = match grant_and_test(self, &owner.context) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return false,
            outcome => outcome.unwrap_or(false),
        };
        verdicts.push((owner.context.clone(), verdict));
        verdict
    }
}

fn grant_and_test(gpu: &Gpu, owner: &Arc<CudaContext>) -> Result<bool> {
    let user = &gpu.context;
    // Asked first, since a grant that the hardware cannot honour may succeed and break the pool.
    if !in_context(user, "ask about peer access", || can_access(user, owner))? {
        return Ok(false);
    }
    let before = in_context(user, "grant peer access", || {
        enable_peer_access(owner)?;
        open_pool(user, owner)
    })?;
    let verdict = pattern_arrives(gpu, owner);
    if let Some(before) = before.filter(|_| !matches!(verdict, Ok(true))) {
        in_context(user, "withdraw peer access", || set_pool_access(user, owner, before))?;
    }
    verdict
}

fn can_access(user: &CudaContext, owner: &CudaContext) -> Result<bool, DriverError> {
    let mut can = 0;
    // SAFETY: both handles came from `cuDeviceGet`, and the function writes one integer.
    unsafe { sys::cuDeviceCanAccessPeer(&mut can, user.cu_device(), owner.cu_device()) }
        .result()?;
    Ok(can != 0)
}

/// Opens the owner's plain allocations to the current context.
fn enable_peer_access(owner: &CudaContext) -> Result<(), DriverError> {
    // SAFETY: `owner` is borrowed, so its handle is valid.
    match unsafe { sys::cuCtxEnablePeerAccess(owner.cu_ctx(), 0) } {
        CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
        status => status.result(),
    }
}

/// Opens the pool that cudarc's slices come from. If that is a change, returns the old rights.
fn open_pool(
    user: &CudaContext,
    owner: &CudaContext,
) -> Result<Option<CUmemAccess_flags>, DriverError> {
    let read_write = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    if !owner.has_async_alloc() {
        return Ok(None);
    }
    let mut before = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
    let mut who = access_for(user, before).location;
    // SAFETY: the pool came from `cuDeviceGetMemPool`, and the function writes one set of flags.
    unsafe { sys::cuMemPoolGetAccess(&mut before, pool_of(owner)?, &mut who) }.result()?;
    if before == read_write {
        return Ok(None);
    }
    set_pool_access(user, owner, read_write).map(|()| Some(before))
}

fn set_pool_access(
    user: &CudaContext,
    owner: &CudaContext,
    flags: CUmemAccess_flags,
) -> Result<(), DriverError> {
    // SAFETY: the pool came from `cuDeviceGetMemPool`, and the count of descriptions is right.
    unsafe { sys::cuMemPoolSetAccess(pool_of(owner)?, &access_for(user, flags), 1) }.result()
}

fn pool_of(context: &CudaContext) -> Result<sys::CUmemoryPool, DriverError> {
    // SAFETY: the handle came from `cuDeviceGet`.
    unsafe { result::device::get_mem_pool(context.cu_device()) }
}

fn access_for(user: &CudaContext, flags: CUmemAccess_flags) -> sys::CUmemAccessDesc {
    let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let words = [device as u32, user.cu_device() as u32, flags as u32];
    // SAFETY: the struct is these three 32-bit fields in every CUDA version, though their names
    // differ, and each word is a valid value of its field.
    unsafe { std::mem::transmute::<[u32; 3], sys::CUmemAccessDesc>(words) }
}

/// Passes a pattern to and fro, by a kernel's loads and stores and by peer copies.
fn pattern_arrives(gpu: &Gpu, owner: &Arc<CudaContext>) -> Result<bool> {
    const BYTES: usize = 256;
    let pattern: [u8; BYTES] = std::array::from_fn(|index| !(index as u8));
    let user = &gpu.context;
    let (stream, owners_stream) = (SideStream::new(user)?, SideStream::new(owner)?);
    let local = CudaMemory::zeroed(&stream, BYTES)?;
    let mut remote = CudaMemory::zeroed(&owners_stream, 3 * BYTES)?;
    remote.write(0, &pattern)?;

    let (near, far, step) = (local.address()?, remote.address()?, BYTES as u64);
    let mut table = TransferTable::new(1);
    table.push(step, 1, &[far], &[far + step]);
    let copier = gpu.kernels.get(ElementType::U8, ReduceOp::BitOr)?;
    // SAFETY: every range lies in the two allocations, which are used by this stream alone until it
    // has been drained, and access has been granted.
    let queued = unsafe {
        copier
            .launch(&stream, &table)
            .and_then(|()| stream.copy_between((user, near), (owner, far + step), BYTES))
            .and_then(|()| stream.copy_between((owner, far + 2 * step), (user, near), BYTES))
    };
    queued.and(stream.wait_until_idle())?;

    let mut arrived = [0; BYTES];
    remote.read(2 * BYTES, &mut arrived)?;
    Ok(arrived == pattern)
}
