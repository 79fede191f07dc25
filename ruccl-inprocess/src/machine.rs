//! What the system says about the processor: its caches and cores, and how this process uses them.

use std::num::NonZero;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    /// The number of threads that can run at once.
    pub(crate) cores: usize,
    /// The size in bytes of one core's first-level data cache.
    pub(crate) l1: usize,
    /// The size of the largest cache that a core has to itself.
    pub(crate) l2: usize,
    /// The size of the last cache before memory.
    pub(crate) l3: usize,
}

impl Machine {
    pub(crate) fn detect() -> Self {
        let [l1, l2, l3] = cache_sizes();
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            cores,
            l1: l1.unwrap_or(32 << 10),
            l2: l2.unwrap_or(512 << 10),
            // Some systems report the sum over a whole socket, of which a few cores reach only part.
            l3: l3.unwrap_or(32 << 20).min((cores * (4 << 20)).max(32 << 20)),
        }
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn cache_sizes() -> [Option<usize>; 3] {
    use libc::{_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
    [_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE].map(|name| {
        // SAFETY: `sysconf` takes any name, and has no other precondition.
        usize::try_from(unsafe { libc::sysconf(name) }).ok().filter(|&bytes| bytes >= 4096)
    })
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn cache_sizes() -> [Option<usize>; 3] {
    [None; 3]
}

/// Whether [`prefetch`] does anything.
pub(crate) const CAN_PREFETCH: bool = cfg!(target_arch = "x86_64");

/// Asks for the cache line at `address`, which need not be valid.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has this hint, which cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn prefetch(_: *const u8) {}

/// The processor that this thread is on at the moment, where the system says so cheaply.
#[cfg(all(target_os = "linux", not(ruccl_loom)))]
#[inline]
pub(crate) fn current_cpu() -> Option<usize> {
    // SAFETY: it has no precondition.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok()
}

#[cfg(not(all(target_os = "linux", not(ruccl_loom))))]
pub(crate) fn current_cpu() -> Option<usize> {
    None
}

/// Moves this thread to one of the cores that it may use, counting round them. It is not bound there.
///
/// A thread under a seccomp filter stays where it is, since the filter may kill the process for asking.
#[cfg(all(target_os = "linux", not(ruccl_loom)))]
#[cold]
pub(crate) fn move_to_core(index: usize) {
    // SAFETY: this option takes no arguments, and only reads.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } != 0 {
        return;
    }
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: zeros are an empty set. Each call is given a set of the size that it is told, and only
    // processors that a set has room for.
    unsafe {
        let [mut allowed, mut one] = [std::mem::zeroed::<libc::cpu_set_t>(); 2];
        if libc::sched_getaffinity(0, size, &mut allowed) != 0 {
            return;
        }
        let index = index % libc::CPU_COUNT(&allowed).max(1) as usize;
        let core = (0..8 * size).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed)).nth(index);
        if let Some(core) = core.filter(|&core| Some(core) != current_cpu()) {
            libc::CPU_SET(core, &mut one);
            libc::sched_setaffinity(0, size, &one);
            libc::sched_setaffinity(0, size, &allowed);
        }
    }
}

#[cfg(not(all(target_os = "linux", not(ruccl_loom))))]
pub(crate) fn move_to_core(_: usize) {}

/// The processor time that all threads of this process have used.
#[cfg(unix)]
pub(crate) fn processor_time() -> Option<Duration> {
    let mut time = std::mem::MaybeUninit::uninit();
    // SAFETY: the call may write one `timespec` there, and has done so if it succeeds.
    let time = unsafe {
        let status = libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, time.as_mut_ptr());
        (status == 0).then(|| time.assume_init())?
    };
    Some(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[cfg(windows)]
pub(crate) fn processor_time() -> Option<Duration> {
    use windows_sys::Win32::Foundation::FILETIME;
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessTimes};

    let [mut start, mut end, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the current process's handle is always valid, and each pointer is to a `FILETIME`.
    let has_times = unsafe {
        GetProcessTimes(GetCurrentProcess(), &mut start, &mut end, &mut kernel, &mut user) != 0
    };
    let ticks = |it: FILETIME| u64::from(it.dwHighDateTime) << 32 | u64::from(it.dwLowDateTime);
    has_times.then(|| Duration::from_nanos(100 * (ticks(kernel) + ticks(user))))
}

#[cfg(not(any(unix, windows)))]
pub(crate) fn processor_time() -> Option<Duration> {
    None
}
