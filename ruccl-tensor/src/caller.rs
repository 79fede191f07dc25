//! Making several calls on a communicator as one method of the user's.
//!
//! A framework runs a collective deep inside its own code, where `#[track_caller]` does not reach.
//! So the user's method and line are noted first, and carried there.

use std::fmt;
use std::panic::Location;

use ruccl_core::Communicator;
use ruccl_core::backend::Site;

/// A method, and where the user called it.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub(crate) method: &'static str,
    pub(crate) site: Site,
}

impl Caller {
    /// A method that is being called, at the line that called it.
    #[track_caller]
    pub fn new(method: &'static str) -> Self {
        Self { method, site: Location::caller() }
    }

    /// Where the user called it.
    pub fn site(self) -> Site {
        self.site
    }

    /// A handle for the blocking calls of one use of the method. If `comm` is such a handle already,
    /// its own caller prevails.
    pub fn on<C: Communicator>(self, comm: &C) -> C {
        comm.in_method(self.method, self.site)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.method, self.site.file(), self.site.line())
    }
}
