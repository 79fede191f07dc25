//! Making several calls on a communicator as one method of the user's.
//!
//! candle runs a collective deep inside its own code, where `#[track_caller]` does not reach. So
//! the calls go through a back end that gives them the user's method and line. It also makes them
//! phases of that method, which no other call can be mistaken for.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_core::{CollectiveStats, Communicator, Error, Result};

/// A method, and where the user called it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub(crate) method: &'static str,
    pub(crate) site: Site,
}

impl Caller {
    #[track_caller]
    pub(crate) fn new(method: &'static str) -> Self {
        Self { method, site: Location::caller() }
    }

    /// The backward pass of this call, which reports place at the same line.
    pub(crate) fn backward(self) -> Self {
        macro_rules! backward_of {
            ($($method:literal)*) => {
                match self.method {
                    $($method => concat!("backward of ", $method),)*
                    _ => "backward",
                }
            };
        }
        let method = backward_of!(
            "all_reduce" "fan_out" "shard" "all_gather" "all_gather_v"
            "reduce_scatter" "reduce_scatter_v" "all_to_all" "all_to_all_v"
        );
        Self { method, ..self }
    }

    /// A handle for the blocking calls of one use of the method. If `comm` is such a handle already,
    /// its own caller prevails.
    pub(crate) fn on<C: Communicator>(self, comm: &C) -> C {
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
