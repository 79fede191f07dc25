//! A third party's communicator, and a back end that wraps another.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_core::{
    BufferMut, CollectiveStats, Comm, Communicator, CpuDevice, Element, Error, ReduceOp, Result,
};
use ruccl_inprocess::World;

/// Counts some of its calls, by overriding methods that the trait provides.
#[derive(Clone)]
struct Counting {
    inner: Comm,
    calls: Arc<AtomicUsize>,
}

impl Counting {
    fn counted(&self) -> &Comm {
        self.calls.fetch_add(1, Relaxed);
        &self.inner
    }
}

impl Communicator for Counting {
    type Device = CpuDevice;

    fn device(&self) -> &CpuDevice {
        self.inner.device()
    }

    fn backend(&self) -> &Arc<dyn Backend> {
        self.inner.backend()
    }

    fn with_backend(&self, backend: Arc<dyn Backend>) -> Self {
        Self { inner: self.inner.with_backend(backend), calls: self.calls.clone() }
    }

    fn all_reduce<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        self.counted().all_reduce::<B>(buffer, op)
    }

    fn scan<B: BufferMut<CpuDevice> + ?Sized>(
        &self,
        buffer: &mut B,
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        self.counted().scan(buffer, op)
    }

    fn broadcast_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Vec<T>> {
        self.counted().broadcast_vec::<T>(input, root)
    }
}

/// Counts what passes through to a world's own back end.
#[derive(Debug)]
struct Tap(Arc<dyn Backend>, Arc<AtomicUsize>);

impl Tap {
    fn counted(&self) -> &dyn Backend {
        self.1.fetch_add(1, Relaxed);
        &*self.0
    }

    fn around(&self, inner: Arc<dyn Backend>) -> Arc<dyn Backend> {
        Arc::new(Self(inner, self.1.clone()))
    }
}

impl Backend for Tap {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn members(&self) -> &[usize] {
        self.0.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the inner back end is the same rank's, and gets the call unchanged.
        unsafe { self.counted().run(call) }
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the inner back end is the same rank's, and gets the call unchanged.
        unsafe { self.counted().start(call) }
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        // SAFETY: the inner back end is the same rank's, and gets the message unchanged.
        unsafe { self.counted().post(message) }
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        Ok(self.0.split(color, key, site)?.map(|group| self.around(group)))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        self.around(self.0.fork())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.around(self.0.with_time_limit(limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        self.0.abort(reason, site);
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        self.0.shrink(site).map(|group| self.around(group))
    }

    fn device_failed(&self, error: &Error) {
        self.0.device_failed(error);
    }
}

#[test]
fn overrides_are_called_and_the_rest_is_provided() -> Result<()> {
    let calls = World::cpu(3).run(|inner| {
        let comm = Counting { inner, calls: Arc::default() };
        crate::world::every_collective(&comm.split(0, 0)?)?;
        Ok(comm.calls.load(Relaxed))
    })?;
    assert_eq!(calls, [5; 3]);
    Ok(())
}

#[test]
fn a_wrapped_back_end_sees_every_call() -> Result<()> {
    World::cpu(3).run(|comm| {
        let calls = Arc::new(AtomicUsize::new(0));
        let comm = comm.with_backend(Arc::new(Tap(comm.backend().clone(), calls.clone())));
        comm.split(0, 0)?.barrier()?;
        comm.nonblocking().barrier().wait()?;
        comm.send_recv(&[1], &mut [0], comm.rank(), comm.rank(), 0)?;
        assert_eq!(calls.load(Relaxed), 4);
        crate::world::every_message(&comm)?;
        crate::world::requests(&comm)?;
        crate::world::mistakes(&comm)
    })?;
    Ok(())
}
