//! Letting one GPU's kernels use another's memory, or else copying between the two.
//!
//! Some drivers accept an access grant and then silently drop writes or copies. So ruccl uses
//! direct access or copies only after a self-test has moved a known pattern that way.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUmemAccess_flags, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use ruccl_core::{ElementType, Error, ErrorKind, ReduceOp, Result};

use crate::CudaMemory;
use crate::driver::{SideStream, StreamExt, in_context};
use crate::gpu::{Gpu, lock};
use crate::kernel::TransferTable;

/// The contexts that a GPU has met.
#[derive(Default)]
pub(crate) struct Peers(Mutex<Vec<Peer>>);

struct Peer {
    /// Holding it keeps its grants in force.
    context: Arc<CudaContext>,
    /// Whether kernels can use its memory, once that has been tested.
    is_reachable: Option<bool>,
    /// The value of [`GRANTS`] when copies last passed their test.
    copies_passed_at: Option<u64>,
}

/// Grants belong to the whole process, so one test must not withdraw what another is relying on.
static ONE_TEST_AT_A_TIME: Mutex<()> = Mutex::new(());

/// How often access has been granted. It changes only under [`ONE_TEST_AT_A_TIME`].
static GRANTS: AtomicU64 = AtomicU64::new(0);

/// The path that a self-test checks.
#[derive(Clone, Copy, PartialEq)]
enum Tested {
    Copies,
    KernelAndCopies,
}

impl Peers {
    fn with<T>(&self, context: &Arc<CudaContext>, work: impl FnOnce(&mut Peer) -> T) -> T {
        let mut peers = lock(&self.0);
        let index = peers.iter().position(|peer| peer.context == *context).unwrap_or_else(|| {
            peers.push(Peer {
                context: context.clone(),
                is_reachable: None,
                copies_passed_at: None,
            });
            peers.len() - 1
        });
        work(&mut peers[index])
    }
}

impl Gpu {
    /// Whether this GPU's kernels can use the memory of `owner`, which is another context.
    pub(crate) fn reaches(&self, owner: &Gpu) -> bool {
        self.peers.with(&owner.context, |peer| {
            if peer.is_reachable.is_none() {
                let _exclusive = lock(&ONE_TEST_AT_A_TIME);
                // After any failure copies are used. One for want of memory is tried again later.
                peer.is_reachable = match grant_and_test(self, &owner.context) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
                    result => Some(result.unwrap_or(false)),
                };
            }
            peer.is_reachable == Some(true)
        })
    }

    /// Checks that copies to and from `owner` arrive. They are tested again after any grant.
    pub(crate) fn check_copies(&self, owner: &Gpu) -> Result<()> {
        self.peers.with(&owner.context, |peer| {
            if peer.copies_passed_at == Some(GRANTS.load(Relaxed)) {
                return Ok(());
            }
            let _exclusive = lock(&ONE_TEST_AT_A_TIME);
            if !pattern_arrives(self, &owner.context, Tested::Copies)? {
                return Err(Error::device(format!(
                    "copies between GPU {} and GPU {} lose data; granting peer access breaks them \
                     on some drivers, so restart with `with_peer_access(false)` on every device",
                    self.context.ordinal(),
                    owner.context.ordinal()
                )));
            }
            peer.copies_passed_at = Some(GRANTS.load(Relaxed));
            Ok(())
        })
    }
}

fn grant_and_test(gpu: &Gpu, owner: &Arc<CudaContext>) -> Result<bool> {
    let user = &gpu.context;
    // Asked first, since a grant that the hardware cannot honour may succeed and break the pool.
    if !in_context(user, "ask about peer access", || can_access(user, owner))? {
        return Ok(false);
    }
    GRANTS.fetch_add(1, Relaxed);
    let before = in_context(user, "grant peer access", || {
        enable_peer_access(owner)?;
        open_pool(user, owner)
    })?;
    let verdict = pattern_arrives(gpu, owner, Tested::KernelAndCopies);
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

/// Moves a pattern within the owner's memory with a kernel, if that is tested, and then copies it
/// to this GPU and back.
fn pattern_arrives(gpu: &Gpu, owner: &Arc<CudaContext>, tested: Tested) -> Result<bool> {
    const BYTES: usize = 256;
    let pattern: [u8; BYTES] = std::array::from_fn(|index| !(index as u8));
    let user = &gpu.context;
    let (stream, owners_stream) = (SideStream::new(user)?, SideStream::new(owner)?);
    let local = CudaMemory::zeroed(&stream, BYTES)?;
    let mut remote = CudaMemory::zeroed(&owners_stream, 3 * BYTES)?;
    remote.write(0, &pattern)?;

    let (near, far, step) = (local.address()?, remote.address()?, BYTES as u64);
    let mut table = TransferTable::new(1);
    let source = if tested == Tested::Copies { far } else { far + step };
    if tested == Tested::KernelAndCopies {
        table.push(step, 1, &[], &[far], &[source]);
    }
    let copier = gpu.kernels.get(ElementType::U8, ReduceOp::BitOr)?;
    // SAFETY: every range lies in the two allocations, which are used by this stream alone until it
    // is idle. The table is empty unless access has been granted.
    let queued = unsafe {
        copier
            .launch(&stream, &table)
            .and_then(|()| stream.copy_between((user, near), (owner, source), BYTES))
            .and_then(|()| stream.copy_between((owner, far + 2 * step), (user, near), BYTES))
    };
    queued.and(stream.wait_until_idle())?;

    let mut arrived = [0; BYTES];
    remote.read(2 * BYTES, &mut arrived)?;
    Ok(arrived == pattern)
}
