//! A device whose buffers have a length and no memory.

use std::fmt;
use std::sync::Arc;

use ruccl_core::engine::{Access, Engine, EngineMemory, Fence, Job, Member, Resident};
use ruccl_core::{Error, ErrorKind, InProcessDevice, Result};

/// The largest allocation. The bytes of a call on the largest world then fit in 64 bits.
const LARGEST_ALLOCATION: u64 = 1 << 40;

/// A device whose buffers have a length and no memory, so that a job can be tested at its real size.
///
/// Calls on its buffers are checked, counted and [priced](super::Recorder::with_topology), and move nothing.
/// Reading such a buffer fails with [`Unsupported`](ErrorKind::Unsupported), and so does a call that has both
/// such a buffer and an output in host memory. Calls on host memory alone work as usual. A buffer may have up
/// to 1 TiB.
///
/// ```
/// use ruccl_inprocess::testing::MetaDevice;
/// use ruccl_inprocess::{Communicator, ReduceOp, World};
///
/// World::new(vec![MetaDevice::default(); 4]).run(|comm| {
///     let mut gradient = comm.allocate::<f32>(1 << 30)?; // 4 GiB
///     let stats = comm.all_reduce(&mut gradient, ReduceOp::Mean)?;
///     assert_eq!(stats.transferred_bytes, 24 << 30);
///     assert!(gradient.slice(..1)?.download().is_err());
///     Ok(())
/// })?;
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
#[derive(Clone)]
pub struct MetaDevice(Arc<dyn Engine>);

/// An allocation of a [`MetaDevice`].
#[derive(Debug)]
pub struct MetaMemory {
    bytes: usize,
}

/// It has no work to order, so one fence serves every call.
struct MetaEngine(Arc<MetaFence>);

struct MetaFence;

fn unreadable() -> Error {
    let problem =
        "a buffer on a `MetaDevice` has no values, so it cannot be read or fill host memory";
    Error::new(ErrorKind::Unsupported, problem)
}

impl Default for MetaDevice {
    fn default() -> Self {
        Self(Arc::new(MetaEngine(Arc::new(MetaFence))))
    }
}

impl fmt::Debug for MetaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MetaDevice")
    }
}

impl InProcessDevice for MetaDevice {
    type Memory = MetaMemory;

    fn allocate(&self, bytes: usize) -> Result<MetaMemory> {
        if bytes as u64 > LARGEST_ALLOCATION {
            let problem = format!("a `MetaDevice` allocates up to 1 TiB, and not {bytes} bytes");
            return Err(Error::new(ErrorKind::OutOfMemory, problem));
        }
        Ok(MetaMemory { bytes })
    }

    fn copy_to_device(&self, _: &mut MetaMemory, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn copy_from_device(&self, _: &MetaMemory, _: usize, to: &mut [u8]) -> Result<()> {
        if to.is_empty() { Ok(()) } else { Err(unreadable()) }
    }

    fn access(&self) -> Access<'_, MetaMemory> {
        Access::through(self)
    }
}

impl EngineMemory<MetaMemory> for MetaDevice {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.0
    }

    fn lend<'a>(&'a self, memory: &'a MetaMemory) -> Result<Resident<'a>> {
        // SAFETY: only this engine is given the address, and it never follows one.
        Ok(unsafe { Resident::new(&self.0, 0, memory.bytes, false, ()) })
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut MetaMemory) -> Result<Resident<'a>> {
        // SAFETY: only this engine is given the address, and it never follows one.
        Ok(unsafe { Resident::new(&self.0, 0, memory.bytes, true, ()) })
    }
}

// SAFETY: it touches no memory, does not unwind, and refuses the fences of other engines.
unsafe impl Engine for MetaEngine {
    fn enter(&self) -> Result<Fence> {
        Ok(Arc::clone(&self.0) as _)
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        if let Some(member) = job.members.iter().position(|it| !it.entered.is::<MetaFence>()) {
            let problem = format!("rank {member} of the group is not on a `MetaDevice`");
            return Err(Error::new(ErrorKind::WrongDevice, problem));
        }
        let fills_host = |it: &Member| !(it.output.on_device() || it.output.is_empty());
        if job.members.iter().any(fills_host) { Err(unreadable()) } else { self.enter() }
    }

    fn exit(&self, _: &Fence) -> Result<()> {
        Ok(())
    }

    fn moves_data(&self) -> bool {
        false
    }
}
