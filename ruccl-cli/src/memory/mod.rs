//! Exiting with status 2 and a message when memory runs out.
//!
//! Rust aborts when the system refuses an allocation. Linux rarely refuses one, and kills the
//! process later instead. So this allocator also counts its bytes against the memory that Linux
//! reports as available.

mod available;

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::exit::Status;

#[global_allocator]
static ALLOCATOR: Counting =
    Counting { used: AtomicUsize::new(0), limit: AtomicUsize::new(usize::MAX) };

/// Sets the limit. It is called once, before any command starts.
pub(crate) fn watch() {
    ALLOCATOR.limit.store(available::bytes(Path::new("/")).unwrap_or(usize::MAX), Relaxed);
    #[cfg(unix)]
    // SAFETY: The handler has the signature that `signal` needs, and is safe within `abort`.
    unsafe {
        libc::signal(libc::SIGABRT, on_abort as extern "C" fn(_) as libc::sighandler_t);
    }
}

/// A thread that is starting takes memory behind the allocator's back, for its signal stack and its
/// destructors. The runtime aborts if that is refused. Any other abort goes ahead.
#[cfg(unix)]
extern "C" fn on_abort(_signal: libc::c_int) {
    if io::Error::last_os_error().kind() == io::ErrorKind::OutOfMemory {
        give_up(format_args!("a thread could not start"));
    }
}

/// Prints the reason and ends the process, without allocating.
fn give_up(reason: fmt::Arguments<'_>) -> ! {
    // The lock is never released, so only the first thread that fails reports it.
    let mut stderr = io::stderr().lock();
    let _ = writeln!(stderr, "error: out of memory: {reason}");
    // SAFETY: `_exit` has no preconditions. Unlike `exit`, it runs no destructor that could allocate.
    unsafe { libc::_exit(Status::Trouble as i32) }
}

/// The system's allocator, with a limit on the bytes in use.
struct Counting {
    used: AtomicUsize,
    limit: AtomicUsize,
}

impl Counting {
    /// Counts `bytes` more, and returns the block that `allocate` makes of them.
    fn grow(&self, bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let (used, limit) = (self.used.fetch_add(bytes, Relaxed), self.limit.load(Relaxed));
        let [needed_mib, limit_mib] = [used.saturating_add(bytes), limit].map(|it| it >> 20);
        if used.saturating_add(bytes) > limit {
            give_up(format_args!(
                "this needs {needed_mib} MiB or more, and {limit_mib} MiB are available"
            ));
        }
        let block = allocate();
        if block.is_null() {
            let used_mib = used >> 20;
            give_up(format_args!("the system refused {bytes} bytes, with {used_mib} MiB in use"));
        }
        block
    }
}

// SAFETY: Every block comes from `System` and goes back to it, with the caller's own arguments.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: The caller keeps the contract, which is the same for `System`.
        self.grow(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: As in `alloc`.
        self.grow(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.used.fetch_sub(layout.size(), Relaxed);
        // SAFETY: As in `alloc`.
        self.grow(size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.used.fetch_sub(layout.size(), Relaxed);
        // SAFETY: As in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
