//! The device.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaStream};
use ruccl_core::engine::{Access, Engine};
use ruccl_core::{Error, ErrorKind, InProcessDevice, MAX_RANKS, Result};

use crate::CudaMemory;
use crate::driver::{self, ContextGuard, StreamExt, driver_error, in_context};
use crate::engine::CudaEngine;
use crate::gpu::Gpu;

/// A device that consists of one stream of an NVIDIA GPU.
///
/// A call on device memory is queued like a kernel. It starts after the work already on each rank's
/// stream, and later work on those streams waits for it. Ranks may share a GPU, or even a stream. A
/// call does not change the thread's current context, unless the thread had none.
///
/// The host waits for the GPU in only three cases:
///
/// - The call mixes host and device buffers. ruccl uploads the host elements that the call reads,
///   and downloads those that it writes.
/// - The call runs a [self-test](Self::reaches) between two GPUs.
/// - The call frees scratch memory on a GPU without memory pools.
///
/// Creating a device loads the kernels, so keep it. The driver compiles them the first time, and
/// then caches them on disk. Clones are cheap, and share the stream.
///
/// ```no_run
/// use ruccl_core::DeviceBuffer;
/// use ruccl_cuda::CudaDevice;
///
/// let device = CudaDevice::new(0)?;
/// assert_eq!(DeviceBuffer::upload(&device, &[1.5f32, 2.5])?.download()?, [1.5, 2.5]);
/// # Ok::<(), ruccl_core::Error>(())
/// ```
#[derive(Clone)]
pub struct CudaDevice {
    pub(crate) engine: Arc<CudaEngine>,
    /// The same engine, as a trait object.
    pub(crate) erased: Arc<dyn Engine>,
    /// The stream that the caller gave. If it is per-thread, the engine uses the default stream.
    stream: Arc<CudaStream>,
}

impl CudaDevice {
    /// Creates a device with a new stream in the primary context of GPU `ordinal`.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::on_new_stream(open_gpu(ordinal, driver::start()?.1)?)
    }

    /// Creates the device for a process, given the process's index on its machine.
    ///
    /// It uses GPU `local_rank` modulo the number of visible GPUs. So it also suits a launcher that
    /// shows each process one GPU, as Slurm's `--gpus-per-task=1` does.
    pub fn for_local_rank(local_rank: usize) -> Result<Self> {
        let (_, visible) = driver::start()?;
        Self::on_new_stream(open_gpu(local_rank % visible.max(1), visible)?)
    }

    /// One device for each of `ranks` ranks, each with a stream of its own.
    ///
    /// They are spread evenly over the visible GPUs. Where ranks outnumber GPUs, neighbouring ranks
    /// share one.
    pub fn for_ranks(ranks: usize) -> Result<Vec<Self>> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            let kind = if ranks == 0 { ErrorKind::InvalidArgument } else { ErrorKind::TooLarge };
            return Err(Error::new(kind, format!("{ranks} ranks are not from 1 to {MAX_RANKS}")));
        }
        let (_, visible) = driver::start()?;
        let gpus = (0..visible.min(ranks)).map(|ordinal| open_gpu(ordinal, visible));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        (0..ranks)
            .map(|rank| Self::on_new_stream(gpus[rank * gpus.len() / ranks].clone()))
            .collect()
    }

    /// Creates a device on an existing stream of any context, including the default and per-thread
    /// streams.
    ///
    /// With a per-thread stream, ruccl queues calls on the default stream, which CUDA orders with
    /// every thread's own stream. ruccl records an event on the default stream at each call. It
    /// also does so when `World::run` or `spawn` starts a thread, and when that thread's closure
    /// returns. On any other thread, call [`synchronize`](Self::synchronize) before you hand a
    /// slice to another thread.
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        driver::start()?;
        Ok(Self::with_engine(CudaEngine::new(Gpu::new(stream.context())?, &stream)?, stream))
    }

    /// Sets whether kernels may access other GPUs' memory directly, once a self-test has shown that
    /// this works. The default is true.
    ///
    /// If any rank of a call has it off, the call changes no access rights, and copies between GPUs
    /// through scratch memory. Turn it off for memory from a pool other than the GPU's current one,
    /// or from virtual memory mappings. ruccl's access grants do not cover those.
    #[must_use]
    pub fn with_peer_access(self, allowed: bool) -> Self {
        let mut engine = CudaEngine::clone(&self.engine);
        engine.peer_access = allowed;
        Self::with_engine(engine, self.stream)
    }

    /// Whether this device's kernels use `other`'s memory directly.
    ///
    /// The first time that two GPUs meet, here or in a call, ruccl enables peer access and opens
    /// the owner's current memory pool to the other GPU. It then passes a known pattern between
    /// them, and waits for the result. If there is no link or the pattern does not arrive, ruccl
    /// withdraws its grant on the pool. Calls then use peer copies through scratch memory.
    ///
    /// Peer copies get their own self-test before their first use. It is repeated after any grant,
    /// because a grant breaks copies on some drivers. If that test fails, the call fails with
    /// [`ErrorKind::Device`] and changes no buffer.
    pub fn reaches(&self, other: &Self) -> bool {
        let (mine, theirs) = (&self.engine, &other.engine);
        mine.gpu.context == theirs.gpu.context
            || (mine.peer_access && theirs.peer_access && mine.gpu.reaches(&theirs.gpu))
    }

    /// The stream that orders this device's calls.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The GPU's ordinal.
    pub fn ordinal(&self) -> usize {
        self.stream().context().ordinal()
    }

    /// Waits for everything queued on the stream, and reports any kernel that has failed.
    pub fn synchronize(&self) -> Result<()> {
        if self.stream.is_per_thread() {
            self.stream.wait_until_idle()?;
        }
        self.engine.stream.wait_until_idle()
    }

    /// Runs `work`, waits for what it queued on the stream, and returns how long that took. The
    /// time is measured with CUDA events.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let (stream, context) = (self.stream(), self.stream().context());
        let timed = Some(CUevent_flags::CU_EVENT_DEFAULT);
        let now = || in_context(context, "record a timer", || stream.record_event(timed));
        let start = now()?;
        let worked = work();
        // Dropping an event changes the context. The guard is made only after `work`, which could
        // destroy the context that it would restore.
        let _restore_context = ContextGuard::new();
        let (start, end) = (start, worked.and_then(|()| now())?);
        self.synchronize()?;
        Duration::try_from_secs_f32(driver::elapsed(&start, &end)? / 1e3).map_err(Error::device)
    }

    fn on_new_stream(gpu: Arc<Gpu>) -> Result<Self> {
        let stream = in_context(&gpu.context, "create a stream", || gpu.context.new_stream())?;
        Ok(Self::with_engine(CudaEngine::new(gpu, &stream)?, stream))
    }

    fn with_engine(engine: CudaEngine, stream: Arc<CudaStream>) -> Self {
        let engine = Arc::new(engine);
        Self { erased: engine.clone(), engine, stream }
    }
}

fn open_gpu(ordinal: usize, visible: usize) -> Result<Arc<Gpu>> {
    if ordinal >= visible {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!(
                "there is no GPU {ordinal}: the driver sees {visible}, numbered from 0; \
                 see `ruccl devices` and CUDA_VISIBLE_DEVICES, or under MPI `CudaDevice::for_local_rank`"
            ),
        ));
    }
    let _restore_context = ContextGuard::new();
    let context = CudaContext::new(ordinal)
        .map_err(|error| driver_error(format!("open GPU {ordinal}"), error))?;
    Gpu::new(&context)
}

impl InProcessDevice for CudaDevice {
    type Memory = CudaMemory;

    fn allocate(&self, bytes: usize) -> Result<CudaMemory> {
        CudaMemory::zeroed(&self.engine.stream, bytes)
    }

    fn copy_to_device(&self, to: &mut CudaMemory, offset: usize, from: &[u8]) -> Result<()> {
        to.write(offset, from)
    }

    fn copy_from_device(&self, from: &CudaMemory, offset: usize, to: &mut [u8]) -> Result<()> {
        from.read(offset, to)
    }

    fn owns(&self, memory: &CudaMemory) -> bool {
        memory.stream().context() == self.stream().context()
    }

    fn access(&self) -> Access<'_, CudaMemory> {
        Access::through(self)
    }

    fn allocation_bytes(&self, memory: &CudaMemory) -> Result<usize> {
        Ok(memory.view().len())
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaDevice(GPU {})", self.ordinal())
    }
}
