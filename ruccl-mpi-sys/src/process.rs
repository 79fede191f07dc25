//! Starting and ending MPI in this process, and telling the checker of its panics.

use std::ffi::c_int;
use std::panic::{self, PanicHookInfo};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use crate::communicator::{self, Communicator};
use crate::stack::Stack;
use crate::sys::{MPI_Comm, MPI_THREAD_MULTIPLE};
use crate::wire::{Frame, Request, STACK_MARK};
use crate::{Result, handles, link, mistake};

/// The level of threading, and the thread that asked for it.
static INITIALIZED: OnceLock<(c_int, ThreadId)> = OnceLock::new();
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// Whether the checker has been told of a panic, and not that it was caught.
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

pub(crate) fn initialize(threading: c_int) -> Result<()> {
    INITIALIZED
        .set((threading, thread::current().id()))
        .map_err(|_| mistake("MPI has been initialized before"))?;
    communicator::define(MPI_Comm::WORLD, Communicator::world());
    if !thread::panicking() {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            previous(panic);
            note_panic(panic);
        }));
    }
    Ok(())
}

/// The level of threading, once MPI has been initialized.
pub(crate) fn threading() -> Option<c_int> {
    INITIALIZED.get().map(|&(level, _)| level)
}

/// Whether the program may make calls from several threads at once.
pub(crate) fn has_threads() -> bool {
    threading() == Some(MPI_THREAD_MULTIPLE as c_int)
}

pub(crate) fn is_main_thread() -> bool {
    INITIALIZED.get().is_some_and(|&(_, main)| main == thread::current().id())
}

pub(crate) fn is_finalized() -> bool {
    IS_FINALIZED.load(Ordering::Acquire)
}

/// Lets a call in, if MPI is running.
pub(crate) fn admit() -> Result<()> {
    if HAS_PANICKED.load(Ordering::Relaxed) {
        HAS_PANICKED.store(thread::panicking(), Ordering::Relaxed);
        link::queue(if thread::panicking() { &Frame::Unwinding } else { &Frame::Recovered });
    }
    if threading().is_none() {
        Err(mistake("MPI has not been initialized"))
    } else if is_finalized() {
        Err(mistake("MPI has been finalized; keep the `Universe` alive until all else is dropped"))
    } else {
        Ok(())
    }
}

pub(crate) fn finalize() -> Result<()> {
    for handle in [MPI_Comm::SELF, MPI_Comm::WORLD] {
        communicator::find(handle).map_or(Ok(()), |comm| comm.attributes.clear(handle))?;
    }
    IS_FINALIZED.store(true, Ordering::Release);
    link::ask(Request::Finalize { stack: Stack::capture().0, leaks: handles::leaks() })
}

/// The program may catch a panic, so this ends nothing. The checker reports it if the rank then fails.
fn note_panic(panic: &PanicHookInfo<'_>) {
    let payload = panic.payload();
    let message = payload.downcast_ref::<String>().map(String::as_str);
    let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(not a string)");
    let (file, line) = panic.location().map_or(("?", 0), |place| (place.file(), place.line()));
    let report = format!("panicked at {file}:{line}: {}", message.replace(STACK_MARK, "\\0"));
    HAS_PANICKED.store(true, Ordering::Relaxed);
    link::send(&Frame::Panicked { file: file.to_owned(), report });
}
