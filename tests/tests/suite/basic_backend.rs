//! A back end is given only the element types that it has.

use std::sync::Arc;
use std::time::Duration;

use float8::F8E4M3;
use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_inprocess::ElementType::{self, Complex32, Complex64, F8E5M2, Isize, Plain};
use ruccl_inprocess::conformance::Suite;
use ruccl_inprocess::{CollectiveStats, Comm, Communicator, ErrorKind, ReduceOp, Result, World};

use crate::elements::assert_reports;

/// Passes calls on, if they are of one of its types.
#[derive(Debug)]
struct Forwarder {
    inner: Arc<dyn Backend>,
    has_every_element: bool,
}

fn forwarding(comm: &Comm, has_every_element: bool) -> Comm {
    comm.with_backend(Arc::new(Forwarder { inner: Arc::clone(comm.backend()), has_every_element }))
}

impl Backend for Forwarder {
    fn has_element(&self, element: ElementType) -> bool {
        self.has_every_element || ElementType::ALL.contains(&element)
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        assert!(self.has_element(call.element), "{call}");
        // SAFETY: the inner back end has this rank and group, and the call is unchanged.
        unsafe { self.inner.run(call) }
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        assert!(self.has_element(call.element), "{call}");
        // SAFETY: the inner back end has this rank and group, and the call is unchanged.
        unsafe { self.inner.start(call) }
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        assert!(ElementType::ALL.contains(&message.element), "{message}");
        // SAFETY: the inner back end has this rank and group, and the message is unchanged.
        unsafe { self.inner.post(message) }
    }

    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn members(&self) -> &[usize] {
        self.inner.members()
    }

    fn shrink(&self, _: Site) -> Result<Arc<dyn Backend>> {
        unreachable!("these tests make no groups")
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
}

#[test]
fn results_are_the_same_whether_or_not_the_back_end_has_the_type() -> Result<()> {
    let elements = [Isize, Plain, Complex32, Complex64, ElementType::F8E4M3, F8E5M2];
    let suite = Suite::new().with_elements(elements).with_lengths([0, 2, 19]);
    for has_every_element in [false, true] {
        World::cpu(3)
            .run(|comm| suite.check_communicator(&forwarding(&comm, has_every_element)))?;
    }
    Ok(())
}

#[test]
fn a_request_needs_a_back_end_that_has_its_fold() -> Result<()> {
    World::cpu(2).run(|comm| {
        let (one, two) = (F8E4M3::from_f32(1.0), F8E4M3::from_f32(2.0));
        let sum = |comm: Comm| Ok(comm.nonblocking().all_reduce(one, ReduceOp::Sum).wait()?.0);
        assert_reports(sum(forwarding(&comm, false)), ErrorKind::Unsupported, &["reduces F8E4M3"]);
        assert_eq!(sum(forwarding(&comm, true))?, two);

        let copy = forwarding(&comm, false).nonblocking().broadcast([one, two][comm.rank()], 1);
        assert_eq!(copy.wait()?.0, two);
        Ok(())
    })?;
    Ok(())
}
