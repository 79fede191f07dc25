//! The checks on entry to every call, and the handling of its error.

use std::ffi::c_int;

use crate::handler::{self, SUBJECT};
use crate::sys::MPI_SUCCESS;
use crate::{Result, process};

/// The function that the program called.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) name: &'static str,
    /// Whether it returns without waiting.
    pub(crate) is_immediate: bool,
}

/// The calls that may come before `MPI_Init` and after `MPI_Finalize`.
const TIMELESS: [&str; 8] = [
    "MPI_Init",
    "MPI_Init_thread",
    "MPI_Initialized",
    "MPI_Finalized",
    "MPI_Error_class",
    "MPI_Error_string",
    "MPI_Get_version",
    "MPI_Get_library_version",
];

impl Entry {
    pub(crate) fn immediate(self) -> Self {
        Self { is_immediate: true, ..self }
    }

    /// Runs the call, and returns its code.
    pub(crate) fn run(self, body: impl FnOnce(Self) -> Result<()>) -> c_int {
        // A callback may make calls of its own.
        let outer = SUBJECT.take();
        let admitted = if TIMELESS.contains(&self.name) { Ok(()) } else { process::admit() };
        let code = match admitted.and_then(|()| body(self)) {
            Ok(()) => MPI_SUCCESS as c_int,
            Err(error) => handler::raise(self.name, error),
        };
        SUBJECT.set(outer);
        code
    }
}

/// Defines functions of the standard. In each body the parameters are [`Arg`](crate::argument::Arg)s,
/// and the name given first is the [`Entry`]. A body under two names returns a request, which the
/// first function waits for and the second hands out.
macro_rules! calls {
    (@one $call:ident, $name:ident, $is_immediate:literal, ($($arg:ident: $type:ty),*) $body:expr) => {
        #[doc = concat!("`", stringify!($name), "`, as in the MPI standard.")]
        ///
        /// # Safety
        ///
        /// The arguments are as the MPI standard requires.
        pub unsafe extern "C" fn $name($($arg: $type),*) -> std::ffi::c_int {
            $(
                #[allow(unused_variables)]
                // SAFETY: the caller promises that it is as the standard requires.
                let $arg = unsafe { $crate::argument::Arg::new($arg, stringify!($arg)) };
            )*
            let entry = $crate::entry::Entry { name: stringify!($name), is_immediate: $is_immediate };
            entry.run(|#[allow(unused_variables)] $call| $body)
        }
    };
    (@each $call:ident, [$name:ident] $args:tt $body:block) => {
        $crate::entry::calls!(@one $call, $name, false, $args $body);
    };
    (@each $call:ident, [$name:ident $immediate:ident] ($($arg:ident: $type:ty),*) $body:block) => {
        $crate::entry::calls!(@one $call, $name, false, ($($arg: $type),*) {
            $crate::request::Request::finish($body).map(drop)
        });
        $crate::entry::calls!(@one $call, $immediate, true, ($($arg: $type,)* request: *mut MPI_Request) {
            $crate::request::Request::issue($body, request)
        });
    };
    ($call:ident; $(fn $($name:ident)/+ ($($arg:ident: $type:ty),* $(,)?) $body:block)*) => {
        $($crate::entry::calls!(@each $call, [$($name)+] ($($arg: $type),*) $body);)*
    };
}

pub(crate) use calls;
