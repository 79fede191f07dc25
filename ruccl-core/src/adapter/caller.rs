//! Making several calls on a communicator as one method of the user's.
//!
//! A framework runs a collective deep inside its own code, where `#[track_caller]` does not reach.
//! So the calls go through a back end that gives them the user's method and line. It also makes them
//! phases of that method, which no other call can be mistaken for.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use crate::backend::{Backend, Call, Message, Pending, Site};
use crate::{CollectiveStats, Communicator, Error, Result};

/// A method, and where the user called it.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub(super) method: &'static str,
    pub(super) site: Site,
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
        let inner = Arc::clone(comm.backend());
        comm.with_backend(Arc::new(Attributed { inner, caller: self, phases: AtomicU16::new(0) }))
    }
}

#[derive(Debug)]
struct Attributed {
    inner: Arc<dyn Backend>,
    caller: Caller,
    phases: AtomicU16,
}

impl Attributed {
    fn attribute<'a>(&self, mut call: Call<'a>) -> Call<'a> {
        let phase = self.phases.fetch_update(Relaxed, Relaxed, |it| it.checked_add(1));
        call.form = call.form.phase(phase.unwrap_or(u16::MAX), None);
        (call.form.method, call.form.site) = (self.caller.method, self.caller.site);
        call
    }
}

impl Backend for Attributed {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn members(&self) -> &[usize] {
        self.inner.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the inner back end has this rank and group, and the regions are unchanged.
        unsafe { self.inner.run(&self.attribute(call.clone())) }
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the inner back end has this rank and group, and the regions are unchanged.
        unsafe { self.inner.start(self.attribute(call)) }
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        message.site = self.caller.site;
        // SAFETY: the inner back end has this rank and group, and the region is unchanged.
        unsafe { self.inner.post(message) }
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        self.inner.split(color, key, site)
    }

    fn fork(&self) -> Arc<dyn Backend> {
        self.inner.fork()
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.inner.with_time_limit(limit)
    }

    fn abort(&self, reason: &str, site: Site) {
        self.inner.abort(reason, site);
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        self.inner.shrink(site)
    }

    fn device_failed(&self, error: &Error) {
        self.inner.device_failed(error);
    }
}
