//! Users' code that panics, blocks or lies, and machines that are short of threads, memory or stack.

use std::fmt;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::engine::{Access, Engine, EngineMemory, Fence, Job, Resident};
use ruccl_inprocess::{
    Buffer, BufferMut, CollectiveStats, Comm, Communicator, CpuDevice, Error, ErrorKind,
    InProcessCollective, InProcessDevice, Loan, LoanMut, Result, Strategy, World,
};

/// A value whose destructor runs a closure.
struct OnDrop(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl OnDrop {
    fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(action))))
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.get_mut().unwrap().take().unwrap()();
    }
}

impl fmt::Debug for OnDrop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnDrop")
    }
}

impl fmt::Display for OnDrop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a user's error")
    }
}

impl std::error::Error for OnDrop {}

/// A buffer that refuses its call with an error of the user's.
#[derive(Debug)]
struct Refusing(Option<OnDrop>);

impl Buffer<CpuDevice> for Refusing {
    type Element = u8;
    fn lend<'a>(&'a self, _: &'a CpuDevice) -> Result<Loan<'a, u8>> {
        unreachable!("it is only written")
    }
}

impl BufferMut<CpuDevice> for Refusing {
    fn lend_mut<'a>(&'a mut self, _: &'a CpuDevice) -> Result<LoanMut<'a, u8>> {
        Err(Error::other(self.0.take().unwrap()))
    }
}

fn two_handles() -> [Comm; 2] {
    World::cpu(2).handles().unwrap().try_into().unwrap()
}

/// A destructor that panics, or that calls into the world and so needs its locks.
fn unruly_error(comm: &Comm, panics: bool) -> Option<OnDrop> {
    let comm = comm.clone();
    Some(OnDrop::new(
        move || if panics { panic!("a destructor panicked") } else { drop(comm.fork()) },
    ))
}

#[test]
fn an_error_that_is_dropped_when_a_call_times_out_leaves_no_receive_posted() {
    for panics in [true, false] {
        let [first, second] = two_handles();
        let error = unruly_error(&first, panics);
        let refused = first.nonblocking().broadcast(Refusing(error), 0);
        let (limited, mut values) = (second.with_time_limit(Duration::ZERO), vec![0u8; 4]);
        assert_eq!(limited.recv(&mut values, 0, 0).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(refused.wait().unwrap_err().error.kind(), ErrorKind::TimedOut);
        assert_eq!(first.send(&[9u8; 4], 1, 0).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(values, [0; 4]);
    }
}

#[test]
fn an_error_that_the_next_meeting_drops_does_not_stop_that() {
    for panics in [true, false] {
        let sums = World::cpu(2).run(|comm| {
            let error = unruly_error(&comm, panics);
            let refusal = comm.broadcast(&mut Refusing(error), 0).unwrap_err();
            assert!(std::error::Error::source(&refusal).unwrap().is::<OnDrop>());
            drop(refusal);
            let mut values = [1u8; 5000];
            comm.all_reduce(&mut values, Sum).map(|_| values[4999])
        });
        assert_eq!(sums.unwrap(), [2, 2]);
    }
}

/// An engine that moves nothing, and knows its own memory by its address.
struct Unit {
    address: usize,
    exit: fn() -> Result<()>,
}

// SAFETY: it touches no memory, and `launch` does not unwind.
unsafe impl Engine for Unit {
    fn enter(&self) -> Result<Fence> {
        Ok(Arc::new(()))
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        if job.members.iter().any(|member| member.input.address().addr() != self.address) {
            return Err(Error::other("it was given another engine's memory"));
        }
        Ok(Arc::new(OnDrop::new(|| panic!("a fence's destructor panicked"))))
    }

    fn exit(&self, _: &Fence) -> Result<()> {
        (self.exit)()
    }
}

struct Port(Arc<dyn Engine>, usize);

impl EngineMemory<()> for Port {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.0
    }

    fn lend<'a>(&'a self, (): &'a ()) -> Result<Resident<'a>> {
        // SAFETY: the engine never follows the address.
        Ok(unsafe { Resident::new(&self.0, self.1, 8, true, ()) })
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut ()) -> Result<Resident<'a>> {
        self.lend(memory)
    }
}

/// A device that answers with its second engine once it has been asked so many times.
#[derive(Clone)]
struct Fickle(Arc<([Port; 2], AtomicUsize)>, usize);

impl Fickle {
    fn new(patience: usize, exit: fn() -> Result<()>) -> Self {
        let ports = [64, 128].map(|address| Port(Arc::new(Unit { address, exit }), address));
        Self(Arc::new((ports, AtomicUsize::new(0))), patience)
    }
}

impl InProcessDevice for Fickle {
    type Memory = ();

    fn allocate(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn copy_to_device(&self, (): &mut (), _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn copy_from_device(&self, (): &(), _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn access(&self) -> Access<'_, ()> {
        Access::through(&self.0.0[usize::from(self.0.1.fetch_add(1, Ordering::Relaxed) >= self.1)])
    }
}

#[test]
fn a_device_that_changes_its_answer_gives_no_engine_the_memory_of_another() {
    let kinds = [0, 1, 2, 3].map(|patience| {
        let world = World::new([Fickle::new(patience, || Ok(()))]);
        let result = world.run(|comm| {
            comm.device().0.1.store(0, Ordering::Relaxed);
            comm.all_reduce(&mut comm.allocate::<u8>(8)?, Sum)
        });
        result.err().map(|it| it.kind())
    });
    assert_eq!(kinds, [None, Some(ErrorKind::WrongDevice), None, None]);
}

#[test]
fn an_engine_that_panics_on_exit_fails_its_call() {
    let world = World::new(vec![Fickle::new(usize::MAX, || panic!("no context")); 2]);
    for blocks in [true, false] {
        let result = world.run(|comm| {
            let mut buffer = comm.allocate::<u8>(8)?;
            if blocks {
                comm.all_reduce(&mut buffer, Sum).map(drop)
            } else {
                comm.nonblocking().all_reduce(buffer, Sum).finish().map(drop)
            }
        });
        assert!(result.unwrap_err().to_string().contains("it panicked: no context"));
    }
}

/// Runs the calling test again in a process of its own, where this returns `None`.
fn in_a_child(configure: impl FnOnce(&mut Command) -> &mut Command) -> Option<Output> {
    std::env::var_os("RUCCL_TEST_CHILD").is_none().then(|| {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.args(["--exact", "--test-threads=1", thread::current().name().unwrap()]);
        configure(test.env("RUCCL_TEST_CHILD", "1")).output().unwrap()
    })
}

#[derive(Debug)]
struct Panicking;

impl Backend for Panicking {
    fn rank(&self) -> usize {
        0
    }
    fn members(&self) -> &[usize] {
        &[0]
    }
    unsafe fn run(&self, _: &Call<'_>) -> Result<CollectiveStats> {
        panic!("a back end panicked")
    }
    unsafe fn start(&self, _: Call<'static>) -> Box<dyn Pending> {
        unreachable!()
    }
    unsafe fn post(&self, _: Message) -> Box<dyn Pending> {
        unreachable!()
    }
    fn fork(&self) -> Arc<dyn Backend> {
        unreachable!()
    }
    fn with_time_limit(&self, _: Duration) -> Arc<dyn Backend> {
        unreachable!()
    }
    fn abort(&self, _: &str, _: Site) {}
    fn shrink(&self, _: Site) -> Result<Arc<dyn Backend>> {
        unreachable!()
    }
}

#[test]
fn a_back_end_may_unwind_only_while_it_holds_no_memory() {
    let comm = Comm::new(CpuDevice::default(), Arc::new(Panicking));
    assert_eq!(super::panic_message(|| comm.barrier()), "a back end panicked");
    let Some(child) = in_a_child(|test| test) else {
        return drop(comm.all_reduce(&mut [1u8], Sum));
    };
    assert!(!child.status.success());
    assert!(
        String::from_utf8_lossy(&child.stderr).contains("panicked while it held a call's buffers")
    );
}

#[test]
fn a_back_end_without_wildcards_is_given_none() {
    let comm = Comm::new(CpuDevice::default(), Arc::new(Panicking));
    let results = [
        comm.recv_up_to(&mut [0u8], Some(0), Some(0)).map(drop),
        comm.nonblocking().recv_up_to([0u8], None, None).finish().map(drop),
        comm.probe(Some(0), None).map(drop),
        comm.try_probe(Some(0), Some(0)).map(drop),
        comm.group(&[0]).map(drop),
    ];
    assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::Unsupported; 5]);
}

#[cfg(target_pointer_width = "64")]
#[test]
fn one_caller_works_where_no_thread_can_be_started() {
    // No system has room for a stack of this size.
    if let Some(child) = in_a_child(|test| test.env("RUST_MIN_STACK", (1u64 << 60).to_string())) {
        return assert!(String::from_utf8_lossy(&child.stdout).contains("1 passed"), "{child:?}");
    }
    assert!(thread::Builder::new().spawn(|| ()).is_err());
    let (group, mut values) =
        (InProcessCollective::cpu(2).unwrap().with_window_bytes(8), [[1u8; 64]; 2]);
    (0..2).for_each(|_| drop(group.all_reduce(&mut values, Sum).unwrap()));
    assert_eq!(values, [[4; 64]; 2]);
    assert_eq!(
        World::cpu(2).run(|comm| comm.barrier()).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}

#[test]
fn a_rank_needs_no_more_than_64_kib_of_stack() {
    for &strategy in Strategy::ALL {
        let world = World::cpu(8).with_strategy(strategy).with_ranks_per_node(2);
        let rank = |comm: Comm| {
            let (input, mut output) = (vec![1f32; 1 << 16], vec![0f32; 1 << 13]);
            comm.reduce_scatter(&input, &mut output, Sum)?;
            comm.nonblocking().all_reduce(input, Sum).finish()?;
            comm.split(0, 0)?.all_gather_vec(&output[..1])?;
            comm.send(&output, (comm.rank() + 1) % 8, 0)
        };
        let spawn =
            |comm| thread::Builder::new().stack_size(64 << 10).spawn(move || rank(comm)).unwrap();
        for thread in Vec::from_iter(world.handles().unwrap().into_iter().map(spawn)) {
            assert_eq!(thread.join().unwrap().unwrap_err().kind(), ErrorKind::Deadlock);
        }
    }
}
