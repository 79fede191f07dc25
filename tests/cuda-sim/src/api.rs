//! The driver's C interface, as far as ruccl and its tests use it. cudarc panics on any other name.

use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::GPU_NAME;
use crate::clock::Clock;
use crate::machine::*;
use crate::ptx::{self, Grid};
use crate::streams::Event;

/// The machine behind this copy of the library. Without a `Simulator` to set it up, it has 2 GPUs.
#[unsafe(no_mangle)]
fn ruccl_simulated_machine() -> &'static Mutex<Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> =
        LazyLock::new(|| Mutex::new(Machine::new(Setup::gpus(2))));
    &MACHINE
}

/// Defines functions whose body has the machine as `$machine`, and may fail with `?`.
macro_rules! driver {
    ($machine:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            let machine = ruccl_simulated_machine().lock();
            machine.unwrap_or_else(PoisonError::into_inner).call(stringify!($name), |$machine| {
                let _ = &$machine;
                $body
                Ok(())
            })
        }
    )*};
}

/// The longest upload from ordinary memory that is sure not to make the host wait.
const ASYNCHRONOUS_UPLOAD: usize = 64 << 10;
const READ_WRITE: u32 = 3;

fn expect_flags(flags: u32, known: &[u32]) -> DriverResult {
    if known.contains(&flags) { Ok(()) } else { unknown(format!("flags {flags:#x}")) }
}

impl Machine {
    /// The owner of a pool, and the GPU at a `CUmemLocation`.
    fn pool_and_user(&self, pool: Handle, [kind, user]: [u32; 2]) -> DriverResult<(usize, usize)> {
        expect_flags(kind, &[1])?;
        Ok((self.device(pool.wrapping_sub(FIRST_POOL) as i32)?, self.device(user as i32)?))
    }

    fn copy(
        &mut self,
        to: (usize, u64),
        from: (usize, u64),
        len: usize,
        on: Handle,
    ) -> DriverResult {
        let operation = self.queue("a copy", on)?;
        let bytes = self.copied_bytes(&operation, from, len, false)?.to_vec();
        self.copied_bytes(&operation, to, len, true)?.copy_from_slice(&bytes);
        Ok(())
    }
}

driver! { m;
    fn cuInit(flags: u32) {
        expect_flags(flags, &[0])?;
        m.device(0).map_err(|_| Failure::Status(NO_DEVICE))?;
    }
    fn cuDriverGetVersion(version: &mut i32) { *version = m.setup.version; }
    fn cuGetErrorString(_code: Code, text: &mut *const c_char) { *text = c"simulated".as_ptr(); }

    fn cuDeviceGetCount(count: &mut i32) { *count = m.gpus.len() as i32; }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = m.device(ordinal)? as i32; }
    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        m.device(device)?;
        // SAFETY: CUDA requires `name` to point to `room` writable bytes.
        let name = unsafe { slice::from_raw_parts_mut(name, room as usize) };
        name.iter_mut().zip(GPU_NAME.bytes().chain([0])).for_each(|(to, from)| *to = from);
    }
    fn cuDeviceTotalMem_v2(bytes: &mut usize, device: i32) {
        m.device(device)?;
        *bytes = m.setup.memory_bytes;
    }
    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) {
        m.device(device)?;
        *value = match attribute {
            75 => m.setup.capability.0,
            76 => m.setup.capability.1,
            115 => m.setup.pools.into(),
            _ => unknown(format!("attribute {attribute}"))?,
        };
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) {
        let gpu = m.device(device)?;
        m.gpus[gpu].references += 1;
        *context = FIRST_CONTEXT + gpu;
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let gpu = m.context(FIRST_CONTEXT + m.device(device)?)?;
        m.gpus[gpu].references -= 1;
        if m.gpus[gpu].references == 0 {
            m.gpus[gpu].peers.clear();
            m.gpus.iter_mut().for_each(|other| _ = other.peers.remove(&gpu));
        }
    }
    fn cuCtxGetCurrent(context: &mut Handle) { *context = CURRENT.get(); }
    fn cuCtxSetCurrent(context: Handle) { CURRENT.set(context); }
    fn cuCtxSynchronize() { m.synchronize_context()?; }

    fn cuDeviceCanAccessPeer(can: &mut i32, user: i32, owner: i32) {
        *can = m.linked(m.device(user)?, m.device(owner)?).into();
    }
    fn cuCtxEnablePeerAccess(owner: Handle, flags: u32) {
        expect_flags(flags, &[0])?;
        let (user, owner) = (m.current()?, m.context(owner)?);
        if !m.linked(user, owner) {
            return Err(Failure::Status(PEER_ACCESS_UNSUPPORTED));
        }
        if !m.gpus[owner].peers.insert(user) {
            return Err(Failure::Status(PEER_ACCESS_ALREADY_ENABLED));
        }
    }
    fn cuDeviceGetMemPool(pool: &mut Handle, device: i32) {
        if !m.setup.pools {
            return unknown("pools, on this GPU");
        }
        *pool = FIRST_POOL + m.device(device)?;
    }
    fn cuMemPoolGetAccess(flags: &mut u32, pool: Handle, location: &[u32; 2]) {
        let (owner, user) = m.pool_and_user(pool, *location)?;
        *flags = if m.gpus[owner].pool_users.contains(&user) { READ_WRITE } else { 0 };
    }
    fn cuMemPoolSetAccess(pool: Handle, access: &[u32; 3], count: usize) {
        let [kind, user, flags] = *access;
        expect_flags(count as u32, &[1]).and(expect_flags(flags, &[0, READ_WRITE]))?;
        let (owner, user) = m.pool_and_user(pool, [kind, user])?;
        if !m.linked(user, owner) {
            return fault(INVALID_DEVICE, format!("no access: GPU {user} has no link to {owner}"));
        }
        let users = &mut m.gpus[owner].pool_users;
        _ = if flags == READ_WRITE { users.insert(user) } else { users.remove(&user) };
    }

    fn cuStreamCreate(stream: &mut Handle, flags: u32) {
        expect_flags(flags, &[1])?;
        *stream = m.create_stream()?;
    }
    fn cuStreamDestroy_v2(stream: Handle) { m.destroy_stream(stream)?; }
    fn cuStreamSynchronize(stream: Handle) {
        let operation = m.queue("a wait", stream)?;
        m.wait_on_host(operation.gpu, &operation.clock)?;
    }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        expect_flags(flags, &[0])?;
        m.wait_for_event(stream, event)?;
    }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) { m.set_capturing(stream, true)?; }
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) {
        m.set_capturing(stream, false)?;
        *graph = 0;
    }
    fn cuStreamIsCapturing(stream: Handle, status: &mut u32) {
        *status = m.is_capturing(stream)?.into();
    }

    fn cuEventCreate(event: &mut Handle, flags: u32) {
        expect_flags(flags, &[0, 2])?;
        let gpu = m.current()?;
        *event = m.new_handle();
        m.events.insert(*event, Event { gpu, timed: flags == 0, clock: Clock::default() });
    }
    fn cuEventDestroy_v2(event: Handle) {
        m.event(event)?;
        m.events.remove(&event);
    }
    fn cuEventRecord(event: Handle, stream: Handle) { m.record(event, stream)?; }
    fn cuEventSynchronize(event: Handle) {
        let (gpu, clock) = m.event(event).map(|event| (event.gpu, event.clock.clone()))?;
        m.wait_on_host(gpu, &clock)?;
    }
    fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) {
        let mut time = |handle| match m.event(handle)? {
            Event { timed: true, clock, .. } => Ok(clock.operations()),
            _ => bad_handle("timed event", handle),
        };
        // By convention, a microsecond for each operation.
        *milliseconds = time(end)?.saturating_sub(time(start)?) as f32 / 1e3;
    }

    fn cuMemAlloc_v2(address: &mut u64, len: usize) {
        if len == 0 {
            return Err(Failure::Status(INVALID_VALUE));
        }
        *address = m.allocate(len, false)?;
    }
    fn cuMemFree_v2(address: u64) {
        m.synchronize_context()?;
        let operation = m.queue("a free", 0)?;
        m.free(address, &operation)?;
    }
    fn cuMemAllocAsync(address: &mut u64, len: usize, stream: Handle) {
        let operation = m.queue("an allocation", stream)?;
        *address = if len == 0 { 0 } else { m.allocate(len, true)? };
        m.copied_bytes(&operation, (operation.gpu, *address), len, true)?;
    }
    fn cuMemFreeAsync(address: u64, stream: Handle) {
        let operation = m.queue("a free", stream)?;
        if address != 0 {
            m.free(address, &operation)?;
        }
    }
    fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) {
        let operation = m.queue("a fill", stream)?;
        m.copied_bytes(&operation, (operation.gpu, to), len, true)?.fill(value);
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) {
        let operation = m.queue("an upload", stream)?;
        // SAFETY: CUDA requires `from` to point to `len` readable bytes.
        let from = unsafe { slice::from_raw_parts(from, len) };
        m.copied_bytes(&operation, (operation.gpu, to), len, true)?.copy_from_slice(from);
        m.host_waits += usize::from(len > ASYNCHRONOUS_UPLOAD);
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle) {
        let operation = m.queue("a download", stream)?;
        let from = m.copied_bytes(&operation, (operation.gpu, from), len, false)?;
        // SAFETY: CUDA requires `to` to point to `len` writable bytes.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), len) };
        m.wait_on_host(operation.gpu, &operation.clock)?;
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) {
        let gpu = m.current()?;
        m.copy((gpu, to), (gpu, from), len, stream)?;
    }
    fn cuMemcpyPeerAsync(to: u64, at: Handle, from: u64, of: Handle, len: usize, stream: Handle) {
        if !(m.setup.grants_break_copies && m.calls.contains_key("cuMemPoolSetAccess")) {
            m.copy((m.context(at)?, to), (m.context(of)?, from), len, stream)?;
        }
    }

    fn cuModuleLoadData(module: &mut Handle, image: *const c_char) {
        // SAFETY: CUDA requires a PTX image to be text that ends with a zero.
        let parsed = ptx::parse(&unsafe { CStr::from_ptr(image) }.to_string_lossy());
        let parsed = parsed.or_else(|what| fault(INVALID_PTX, format!("unknown: {what}")))?;
        let gpu = m.current()?;
        *module = m.new_handle();
        m.modules.insert(*module, (gpu, parsed));
    }
    fn cuModuleUnload(module: Handle) {
        m.modules.remove(&module).map_or_else(|| bad_handle("module", module), Ok)?;
        m.functions.retain(|_, (owner, _)| *owner != module);
    }
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) {
        let (_, kernels) = m.modules.get(&module).map_or_else(|| bad_handle("module", module), Ok)?;
        // SAFETY: CUDA requires the name to end with a zero.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let kernel = kernels.get(&*name).ok_or(Failure::Status(NOT_FOUND))?.clone();
        *function = m.new_handle();
        m.functions.insert(*function, (module, kernel));
    }
    fn cuLaunchKernel(
        function: Handle, blocks_x: u32, blocks_y: u32, blocks_z: u32, threads_x: u32,
        threads_y: u32, threads_z: u32, shared: u32, stream: Handle, arguments: *const *const u8,
        extra: usize
    ) {
        if (blocks_z, threads_y, threads_z, shared, extra) != (1, 1, 1, 0, 0) {
            return unknown("this shape of launch");
        }
        let operation = m.queue("a kernel", stream)?;
        let kernel = match m.functions.get(&function) {
            Some((module, kernel)) if m.modules[module].0 == operation.gpu => kernel.clone(),
            _ => return bad_handle("function", function),
        };
        let mut parameters = Vec::new();
        for (index, place) in kernel.parameters.iter().enumerate() {
            parameters.resize(place.start, 0);
            // SAFETY: CUDA requires a pointer to each of the kernel's parameters.
            parameters.extend(unsafe { slice::from_raw_parts(*arguments.add(index), place.len()) });
        }
        let grid = Grid { blocks: [blocks_x, blocks_y], threads: threads_x };
        m.launch(&operation, &kernel, grid, &parameters)?;
    }
}
