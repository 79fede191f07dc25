//! The state of the simulated host: its GPUs, their contexts, and what has gone wrong.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::clock::Clock;
use crate::memory::Memory;
use crate::ptx::{Module, PtxKernel};
use crate::streams::{Event, Stream};

/// What the simulated host has.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The number of GPUs.
    pub gpus: usize,
    /// Whether the first GPU can be given access to the second one's memory.
    pub linked: fn(usize, usize) -> bool,
    /// Whether kernels' writes to a peer vanish, as on some real systems.
    pub loses_peer_writes: bool,
    /// Whether copies between GPUs write nothing once any pool has been opened to a peer, as on
    /// some real systems.
    pub grants_break_copies: bool,
    /// Whether the GPUs have memory pools.
    pub pools: bool,
    /// The size of each GPU's memory.
    pub memory_bytes: usize,
    /// The driver's CUDA version, as it reports it.
    pub version: i32,
    /// The GPUs' compute capability.
    pub capability: (i32, i32),
    /// Whether launches run only their first block, so that a test can afford huge buffers.
    pub first_block_only: bool,
}

impl Setup {
    /// A healthy host whose GPUs are all linked.
    pub const fn gpus(gpus: usize) -> Self {
        Self {
            gpus,
            linked: |_, _| true,
            loses_peer_writes: false,
            grants_break_copies: false,
            pools: true,
            memory_bytes: 16 << 30,
            version: 11080,
            capability: (7, 0),
            first_block_only: false,
        }
    }
}

/// A `CUresult` other than success.
pub(crate) type Code = u32;
pub(crate) const INVALID_VALUE: Code = 1;
pub(crate) const OUT_OF_MEMORY: Code = 2;
pub(crate) const NO_DEVICE: Code = 100;
pub(crate) const INVALID_DEVICE: Code = 101;
pub(crate) const INVALID_CONTEXT: Code = 201;
pub(crate) const PEER_ACCESS_UNSUPPORTED: Code = 217;
pub(crate) const INVALID_PTX: Code = 218;
pub(crate) const INVALID_HANDLE: Code = 400;
pub(crate) const NOT_FOUND: Code = 500;
pub(crate) const ILLEGAL_ADDRESS: Code = 700;
pub(crate) const PEER_ACCESS_ALREADY_ENABLED: Code = 704;
pub(crate) const NOT_SUPPORTED: Code = 801;
pub(crate) const CAPTURE_IMPLICIT: Code = 906;

/// Why a call failed.
pub(crate) enum Failure {
    /// An answer that a correct program may get.
    Status(Code),
    /// A mistake of the program's, which fails the test even if the program ignores the code.
    Fault(Code, String),
}

pub(crate) type DriverResult<T = ()> = Result<T, Failure>;

pub(crate) fn fault<T>(code: Code, report: impl Into<String>) -> DriverResult<T> {
    Err(Failure::Fault(code, report.into()))
}

pub(crate) fn unknown<T>(what: impl std::fmt::Display) -> DriverResult<T> {
    fault(NOT_SUPPORTED, format!("unknown: {what}"))
}

/// An opaque pointer of the driver's. None is ever used twice.
pub(crate) type Handle = usize;

/// The handle of GPU 0's primary context, and of its pool. The other GPUs' come next.
pub(crate) const FIRST_CONTEXT: Handle = 0x100;
pub(crate) const FIRST_POOL: Handle = 0x200;

thread_local!(pub(crate) static CURRENT: Cell<Handle> = const { Cell::new(0) });

#[derive(Default)]
pub(crate) struct Gpu {
    pub(crate) references: usize,
    /// The GPUs whose kernels may use this one's plain allocations, and its pool.
    pub(crate) peers: BTreeSet<usize>,
    pub(crate) pool_users: BTreeSet<usize>,
    /// Whether a kernel has faulted, which fails every later wait.
    pub(crate) broken: bool,
}

/// Makes one future call return `code` and do nothing. With success as the code, it is dropped.
pub(crate) struct Injection {
    pub(crate) call: String,
    pub(crate) after: usize,
    pub(crate) code: Code,
}

pub(crate) struct Machine {
    pub(crate) setup: Setup,
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) memory: Memory,
    pub(crate) streams: Vec<Stream>,
    pub(crate) events: BTreeMap<Handle, Event>,
    pub(crate) modules: BTreeMap<Handle, (usize, Arc<Module>)>,
    /// Each function's module and code.
    pub(crate) functions: BTreeMap<Handle, (Handle, Arc<PtxKernel>)>,
    /// What the host has waited for.
    pub(crate) host: Clock,
    pub(crate) host_waits: usize,
    pub(crate) calls: BTreeMap<&'static str, usize>,
    pub(crate) injection: Option<Injection>,
    pub(crate) faults: Vec<String>,
    pub(crate) last_handle: Handle,
}

impl Machine {
    pub(crate) fn new(setup: Setup) -> Self {
        Self {
            setup,
            gpus: (0..setup.gpus).map(|_| Gpu::default()).collect(),
            memory: Memory::default(),
            streams: Vec::new(),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            host: Clock::default(),
            host_waits: 0,
            calls: BTreeMap::new(),
            injection: None,
            faults: Vec::new(),
            last_handle: 0x1000,
        }
    }

    /// Runs one call of the driver's interface, and returns its `CUresult`.
    pub(crate) fn call(
        &mut self,
        name: &'static str,
        work: impl FnOnce(&mut Self) -> DriverResult,
    ) -> Code {
        *self.calls.entry(name).or_default() += 1;
        if let Some(injection) = self.injection.as_mut().filter(|planned| planned.call == name) {
            if injection.after == 0 {
                return self.injection.take().map_or(0, |injection| injection.code);
            }
            injection.after -= 1;
        }
        match work(self) {
            Ok(()) => 0,
            Err(Failure::Status(code)) => code,
            Err(Failure::Fault(code, report)) => {
                self.faults.push(format!("{report} (in {name})"));
                code
            }
        }
    }

    pub(crate) fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub(crate) fn device(&self, ordinal: i32) -> DriverResult<usize> {
        let known = usize::try_from(ordinal).ok().filter(|&gpu| gpu < self.gpus.len());
        known.ok_or(Failure::Status(INVALID_DEVICE))
    }

    /// The GPU of a context that is open.
    pub(crate) fn context(&self, handle: Handle) -> DriverResult<usize> {
        let gpu = handle.wrapping_sub(FIRST_CONTEXT);
        match self.gpus.get(gpu) {
            Some(Gpu { references: 1.., .. }) => Ok(gpu),
            _ => fault(INVALID_CONTEXT, format!("bad handle: context {handle:#x}")),
        }
    }

    /// The GPU of this thread's context.
    pub(crate) fn current(&self) -> DriverResult<usize> {
        self.context(CURRENT.get())
    }

    pub(crate) fn linked(&self, user: usize, owner: usize) -> bool {
        user != owner && (self.setup.linked)(user, owner)
    }

    /// Everything that has been made and not destroyed.
    pub(crate) fn leaks(&self) -> Vec<String> {
        let live = [
            ("contexts", self.gpus.iter().map(|gpu| gpu.references).sum()),
            ("allocations", self.memory.allocations()),
            ("streams", self.streams.iter().filter(|stream| stream.needs_destroying()).count()),
            ("events", self.events.len()),
            ("modules", self.modules.len()),
        ];
        let leaked = live.into_iter().filter(|&(_, count)| count > 0);
        leaked.map(|(kind, count)| format!("leak: {count} {kind}")).collect()
    }
}

pub(crate) fn bad_handle<T>(kind: &str, handle: Handle) -> DriverResult<T> {
    fault(INVALID_HANDLE, format!("bad handle: {kind} {handle:#x} is dead or of another context"))
}
