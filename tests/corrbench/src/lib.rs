//! A C library with the calls of `ruccl-rsmpi`, and a `main` that runs a C program's on every rank.
//!
//! The program is built as a shared library. Each rank loads a copy of its own, and so has its own
//! globals, as a process would.

use std::ffi::{CString, c_char, c_int};
use std::process::ExitCode;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use libloading::Library;

type Main = unsafe extern "C" fn(c_int, *mut *mut c_char) -> c_int;

/// Runs the library that is named by the first argument, and leaves its copies beside it.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let program = env::args().nth(1).expect("the path of a C program that is a shared library");
    // Lines are found only in libraries that were loaded before the first was looked for.
    let ranks =
        env::var("RUCCL_MPI_RANKS").map_or(1, |ranks| ranks.parse().expect("a number of ranks"));
    let load = |rank: usize| {
        let copy = format!("{program}.{rank}");
        fs::copy(&program, &copy).expect("the program can be copied");
        // SAFETY: the program is a test that is meant to be run, and has C's `main`.
        unsafe {
            *Box::leak(Box::new(Library::new(&copy).expect("it loads")))
                .get::<Main>("main")
                .expect("it has a main")
        }
    };
    let (mains, started) = (Vec::from_iter((0..ranks).map(load)), AtomicUsize::new(0));
    ruccl_rsmpi::run_here(&|| {
        let mut arguments =
            [CString::new(&*program).expect("a path has no zero").into_raw(), null_mut()];
        // SAFETY: the list has one argument, and ends with null.
        let status = unsafe {
            mains[started.fetch_add(1, Ordering::Relaxed) % ranks](1, arguments.as_mut_ptr())
        };
        if status == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    })
}

/// In Rust this is a subtraction, so only C needs it.
#[unsafe(no_mangle)]
extern "C" fn MPI_Aint_diff(first: isize, second: isize) -> isize {
    first.wrapping_sub(second)
}

/// Errors stay fatal. The suite asks for them to be returned only to print them.
#[unsafe(no_mangle)]
extern "C" fn MPI_Comm_set_errhandler(_comm: usize, _handler: usize) -> c_int {
    0
}

/// The suite's header refers to these on paths that follow a returned error, or the use of a window.
macro_rules! never_reached {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            unreachable!(stringify!($name))
        }
    )*};
}

never_reached!(MPI_Error_class MPI_Error_string MPI_Win_free_keyval);
