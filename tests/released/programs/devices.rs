//! Third parties' devices: one with only the required methods, and one with an engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ruccl_core::engine::{
    Access, Area, Engine, EngineMemory, Fence, Job, Member, Place, Region, Resident, Transfer,
};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{
    Communicator, DeviceBuffer, ElementType, Error, ErrorKind, InProcessDevice, ReduceOp, Result,
};
use ruccl_inprocess::conformance::Suite;
use ruccl_inprocess::{Strategy, World};

use crate::failure;

/// Its memory is tagged with the number of the device. It does not implement `Debug`.
#[derive(Clone)]
struct Staged(usize);

impl InProcessDevice for Staged {
    type Memory = (usize, Vec<u8>);

    fn allocate(&self, bytes: usize) -> Result<Self::Memory> {
        if bytes > 1024 { Err(Error::device("full")) } else { Ok((self.0, vec![0; bytes])) }
    }

    fn copy_to_device(&self, to: &mut Self::Memory, offset: usize, from: &[u8]) -> Result<()> {
        to.1[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn copy_from_device(&self, from: &Self::Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&from.1[offset..][..to.len()]);
        Ok(())
    }

    fn owns(&self, memory: &Self::Memory) -> bool {
        memory.0 == self.0
    }
}

/// Runs jobs at once, on the launching thread, and counts them.
struct Interpreter(Arc<AtomicUsize>);

struct Entry;
struct Completion;

fn expect_fence<T: 'static>(fence: &Fence) -> Result<()> {
    fence.is::<T>().then_some(()).ok_or(Error::new(ErrorKind::WrongDevice, "a foreign fence"))
}

fn start_of(region: Region) -> *mut u8 {
    let address = region.address();
    if region.on_device() { std::ptr::with_exposed_provenance_mut(address.addr()) } else { address }
}

// SAFETY: `launch` runs just the job's transfers, with ruccl's kernel, and ends them all before it
// returns. It refuses foreign fences.
unsafe impl Engine for Interpreter {
    fn enter(&self) -> Result<Fence> {
        Ok(Arc::new(Entry))
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        let Job { element, op, background: _, members, steps, .. } = job;
        let mut scratch = Vec::new();
        for Member { entered, input: _, output: _, scratch_len } in members {
            expect_fence::<Entry>(entered)?;
            scratch.push(vec![0u64; *scratch_len]);
        }
        let mut locate = |&Place { member, area, offset }: &Place| {
            let start = match area {
                Area::Input => start_of(members[member].input),
                Area::Output => start_of(members[member].output),
                Area::Scratch => scratch[member].as_mut_ptr().cast(),
            };
            start.wrapping_add(offset * element.size())
        };
        for Transfer { member: _, len, divisor, sources, destinations } in steps.iter().flatten() {
            let sources: Vec<_> = sources.iter().map(|place| locate(place).cast_const()).collect();
            let destinations: Vec<_> = destinations.iter().map(&mut locate).collect();
            let (sources, destinations) = (&sources[..], &destinations[..]);
            let operands =
                Operands { sources, destinations, bytes: len * element.size(), divisor: *divisor };
            // SAFETY: a job's transfers lie within its regions and scratch, and a destination is a
            // source or overlaps none.
            unsafe { Kernel::portable(*element, *op).run(&operands) };
        }
        self.0.fetch_add(1, Relaxed);
        Ok(Arc::new(Completion))
    }

    fn exit(&self, done: &Fence) -> Result<()> {
        expect_fence::<Completion>(done)
    }
}

#[derive(Clone)]
struct Accelerator(Arc<dyn Engine>);

impl Accelerator {
    fn many(ranks: usize, launches: &Arc<AtomicUsize>) -> Vec<Self> {
        (0..ranks).map(|_| Self(Arc::new(Interpreter(launches.clone())))).collect()
    }
}

impl InProcessDevice for Accelerator {
    type Memory = Vec<u64>;

    fn allocate(&self, bytes: usize) -> Result<Vec<u64>> {
        Ok(vec![0; bytes.div_ceil(8)])
    }

    fn copy_to_device(&self, to: &mut Vec<u64>, offset: usize, from: &[u8]) -> Result<()> {
        assert!(offset + from.len() <= 8 * to.len());
        // SAFETY: the range has just been checked, and any bytes make a `u64`.
        unsafe { to.as_mut_ptr().cast::<u8>().add(offset).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    fn copy_from_device(&self, from: &Vec<u64>, offset: usize, to: &mut [u8]) -> Result<()> {
        assert!(offset + to.len() <= 8 * from.len());
        // SAFETY: the range has just been checked.
        unsafe { from.as_ptr().cast::<u8>().add(offset).copy_to(to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn access(&self) -> Access<'_, Vec<u64>> {
        Access::through(self)
    }
}

impl EngineMemory<Vec<u64>> for Accelerator {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.0
    }

    fn lend<'a>(&'a self, memory: &'a Vec<u64>) -> Result<Resident<'a>> {
        let address = memory.as_ptr().expose_provenance();
        // SAFETY: the words are borrowed for `'a`, and aligned for every element.
        Ok(unsafe { Resident::new(&self.0, address, 8 * memory.len(), false, ()) })
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut Vec<u64>) -> Result<Resident<'a>> {
        let address = memory.as_mut_ptr().expose_provenance();
        // SAFETY: the words are borrowed mutably for `'a`, and aligned for every element.
        Ok(unsafe { Resident::new(&self.0, address, 8 * memory.len(), true, ()) })
    }
}

#[test]
fn the_required_methods_are_enough() -> Result<()> {
    World::new((0..2).map(Staged)).run(|comm| {
        let mut buffer: DeviceBuffer<u32, Staged> = comm.upload(&[1, 2])?;
        comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        assert_eq!((buffer.download()?, buffer.memory().0), (vec![2, 4], comm.device().0));

        let mut foreign = DeviceBuffer::upload(&Staged(0), &[1u32])?;
        let refused = comm.all_reduce(&mut foreign, ReduceOp::Sum);
        assert_eq!(failure(refused), (ErrorKind::WrongDevice, vec![1]));
        assert_eq!(failure(comm.allocate::<u8>(2000)).0, ErrorKind::Device);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_engine_runs_collectives_and_messages_on_device_memory() -> Result<()> {
    let launches = Arc::default();
    World::new(Accelerator::many(2, &launches)).run(|comm| {
        let request = comm.nonblocking().all_reduce(comm.upload(&[1.5f32; 3])?, ReduceOp::Sum);
        let (mut buffer, _) = request.wait()?;
        match comm.rank() {
            0 => comm.send(&[9.0f32; 3], 1, 0)?,
            _ => comm.recv(&mut buffer, 0, 0)?,
        };
        assert_eq!(buffer.download()?, [[3.0, 9.0][comm.rank()]; 3]);
        comm.all_reduce(&mut [1], ReduceOp::Sum)
    })?;
    assert_eq!(launches.load(Relaxed), 2, "a call on host memory alone is not launched");
    Ok(())
}

#[test]
fn an_engine_passes_the_conformance_suite() -> Result<()> {
    let launches = Arc::default();
    let suite = Suite::new().with_ranks([1, 4]).with_lengths([0, 7]).with_sample(20);
    let suite = suite.with_strategies([Strategy::Direct, Strategy::Ring, Strategy::Hierarchical]);
    let suite = suite.with_elements(ElementType::ALL.iter().copied()).with_window_bytes(256);
    let cases: usize = suite.check_device(|ranks| Ok(Accelerator::many(ranks, &launches)))?;
    assert!(cases > 500 && launches.load(Relaxed) > 100);
    Ok(())
}

#[test]
fn an_author_can_launch_a_job_by_hand() -> Result<()> {
    let engine = Interpreter(Arc::default());
    let (mut input, mut output) = ([2u8, 4], [0u8]);
    let place = |area, offset| Place { member: 0, area, offset };
    let mut job = Job::new(ElementType::U8, ReduceOp::Mean, false);
    job.members.push(Member {
        entered: engine.enter()?,
        input: Region::host(input.as_mut_ptr(), 2),
        output: Region::host(output.as_mut_ptr(), 1),
        scratch_len: 0,
    });
    job.steps.push(vec![Transfer {
        member: 0,
        len: 1,
        divisor: 2,
        sources: vec![place(Area::Input, 0), place(Area::Input, 1)],
        destinations: vec![place(Area::Output, 0)],
    }]);
    // SAFETY: the transfer lies within the two arrays, which nothing else uses meanwhile.
    engine.exit(&unsafe { engine.launch(&job) }?)?;
    assert_eq!(output, [3]);
    Ok(())
}
