//! What happens on the way into every call, and when one fails.

use std::ffi::c_int;

use crate::launch::fail;
use crate::rank::Rank;
use crate::stack::Stack;
use crate::sys::MPI_SUCCESS;
use crate::{Error, Result};

/// The function that the program called.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) name: &'static str,
    /// Whether it returns without waiting.
    pub(crate) is_immediate: bool,
}

/// The calls that may come before `MPI_Init` and after `MPI_Finalize`.
const TIMELESS: [&str; 6] = [
    "MPI_Init",
    "MPI_Init_thread",
    "MPI_Initialized",
    "MPI_Finalized",
    "MPI_Get_version",
    "MPI_Get_library_version",
];

impl Entry {
    pub(crate) fn immediate(self) -> Self {
        Self { is_immediate: true, ..self }
    }

    /// Runs the call. An error ends the job, as under `MPI_ERRORS_ARE_FATAL`: the `mpi` crate looks at
    /// no return code, and unwinding past one of its requests would abort.
    pub(crate) fn run(self, body: impl FnOnce(Self) -> Result<()>) -> c_int {
        let rank = Rank::of_this_thread();
        let admitted = rank.as_ref().filter(|_| !TIMELESS.contains(&self.name));
        if let Err(error) = admitted.map_or(Ok(()), |rank| rank.admit()).and_then(|()| body(self)) {
            // A destructor that fails during a panic is not the cause.
            let panic = rank.as_ref().and_then(|rank| rank.panic_under_way());
            fail(&panic.unwrap_or_else(|| self.blame(error, rank.map(|rank| rank.number))));
        }
        MPI_SUCCESS as c_int
    }

    /// A world's errors name their ranks and calls already.
    fn blame(self, error: Error, rank: Option<usize>) -> Error {
        if !error.ranks().is_empty() {
            return error;
        }
        let caller = rank.map_or("a thread".to_owned(), |rank| format!("rank {rank}"));
        error.context(format!("{caller}, {} {}", self.name, Stack::capture()))
    }
}

/// Defines functions of the standard. In each body the parameters are [`Arg`](crate::argument::Arg)s,
/// and the name given first is the [`Entry`]. A body under two names returns a request, which the
/// first function waits for and the second hands out.
macro_rules! calls {
    (@one $call:ident, $name:ident, $is_immediate:literal, ($($arg:ident: $type:ty),*) $body:expr) => {
        #[doc = concat!("`", stringify!($name), "`, on ranks that are threads.")]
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
