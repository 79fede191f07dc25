//! The system calls that the standard library lacks.

use std::ffi::c_int;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

/// Kills the process with this `id`, or the group if it is negative.
pub(super) fn kill(id: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::kill(id, libc::SIGKILL) };
}

/// Leaves `descriptor` open in the process that `command` starts.
pub(super) fn pass_on(command: &mut Command, descriptor: RawFd) {
    // SAFETY: `fcntl` may be called between `fork` and `exec`, and touches no memory.
    unsafe {
        command.pre_exec(move || match libc::fcntl(descriptor, libc::F_SETFD, 0) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        })
    };
}

/// Raises the limit on open files as far as it goes, since each rank takes four.
pub(super) fn allow_many_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid struct. If they fail, the old limit stays.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(10_000));
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
}

/// Waits for up to `limit`, and returns which of `descriptors` can be read without waiting. It ignores
/// those that are negative.
pub(super) fn readable<const N: usize>(
    descriptors: [RawFd; N],
    limit: Option<Duration>,
) -> [bool; N] {
    let mut entries = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let milliseconds = limit.map_or(-1, |limit| limit.as_millis() as c_int);
    // SAFETY: the array has this length.
    unsafe { libc::poll(entries.as_mut_ptr(), N as _, milliseconds) };
    entries.map(|entry| entry.revents != 0)
}

/// Copies the terminal to `input`. If this process is in the background, that ends at once.
pub(super) fn forward_terminal(input: &mut impl Write) {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call fills in the set. With the signal blocked, a read in the background fails,
    // where it would otherwise stop the process.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGTTIN);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
    let _ = io::copy(&mut io::stdin(), input);
}
