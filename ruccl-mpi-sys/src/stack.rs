//! The return addresses of a call. `#[track_caller]` does not reach through the `mpi` crate, so the
//! checker finds the program's own lines from these.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::LazyLock;

use crate::link::Definitions;
use crate::wire::{Frame, STACK_MARK};

const MOST_FRAMES: usize = 256;

/// No executable has code beyond this address in its file. Shared libraries are loaded further away.
const EXECUTABLE_END: u64 = 1 << 33;

/// A stack that the checker knows by this number. It prints as a mark that the checker replaces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stack(pub(crate) usize);

// The unwinder that the standard library links.
unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        state: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

impl Stack {
    pub(crate) fn capture() -> Self {
        unsafe extern "C" fn visit(context: *mut c_void, state: *mut c_void) -> c_int {
            // SAFETY: the unwinder passes its own context, and the vector below.
            let (address, addresses) =
                unsafe { (_Unwind_GetIP(context), &mut *state.cast::<Vec<usize>>()) };
            addresses.push(address);
            // Anything but 0 ends the walk.
            c_int::from(addresses.len() == MOST_FRAMES)
        }
        static KNOWN: Definitions<Vec<usize>> = Definitions::new();
        static OFFSET: LazyLock<usize> = LazyLock::new(load_offset);

        let mut addresses = Vec::<usize>::with_capacity(64);
        // SAFETY: `visit` takes its state for this vector, which outlives the walk.
        unsafe { _Unwind_Backtrace(visit, (&raw mut addresses).cast()) };
        let offset = *OFFSET;
        addresses.retain_mut(|address| {
            *address = address.wrapping_sub(offset);
            (*address as u64) < EXECUTABLE_END
        });
        Self(KNOWN.number(addresses, |addresses| Frame::Stack { addresses }))
    }
}

/// What the loader has added to the addresses in the executable's file.
#[cfg(target_vendor = "apple")]
fn load_offset() -> usize {
    unsafe extern "C" {
        safe fn _dyld_get_image_vmaddr_slide(image: u32) -> isize;
    }
    _dyld_get_image_vmaddr_slide(0).cast_unsigned()
}

/// What the loader has added to the addresses in the executable's file.
#[cfg(not(target_vendor = "apple"))]
fn load_offset() -> usize {
    type Visit = unsafe extern "C" fn(*const usize, usize, *mut usize) -> c_int;
    unsafe extern "C" {
        fn dl_iterate_phdr(visit: Visit, state: *mut usize) -> c_int;
    }
    /// The executable is visited first, and its offset is the first field of its description.
    unsafe extern "C" fn take_first(object: *const usize, _: usize, offset: *mut usize) -> c_int {
        // SAFETY: the loader passes a description, and the number below.
        unsafe { *offset = *object };
        1
    }
    let mut offset = 0;
    // SAFETY: `take_first` writes only to `offset`.
    unsafe { dl_iterate_phdr(take_first, &mut offset) };
    offset
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{STACK_MARK}{}{STACK_MARK}", self.0)
    }
}
