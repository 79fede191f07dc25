//! Devices that are neither the CPU nor CUDA: views, adopted memory, declined folds and fences.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ruccl_inprocess::conformance::{FenceCheck, Suite};
use ruccl_inprocess::engine::{Access, Engine, Fence, Job};
use ruccl_inprocess::{
    Communicator, CpuDevice, DeviceBuffer, ElementType, ErrorKind, InProcessDevice, ReduceOp,
    Result, Strategy, World,
};

use self::device::Accelerator;
use self::driver::{Block, Queue};

#[path = "../../examples/custom_engine/device.rs"]
mod device;
#[path = "../../examples/custom_engine/driver.rs"]
mod driver;
#[path = "../../examples/custom_engine/engine.rs"]
mod engine;
#[path = "../../examples/custom_engine/kernel.rs"]
mod kernel;
#[path = "../../examples/custom_engine/operand.rs"]
mod operand;

/// The example's engine, with a mistake or a restriction, and a record of its jobs.
#[derive(Default)]
struct Quirks {
    ignores_entries: bool,
    ignores_exit: bool,
    has_no_folds: bool,
    claims_means: bool,
    /// The most sources of any transfer, for each job.
    sources: Mutex<Vec<usize>>,
}

struct Quirky(Arc<dyn Engine>, Arc<Quirks>);

// SAFETY: the inner engine keeps the contract. Its blocks have locks, so work that is out of order gives
// only wrong values.
unsafe impl Engine for Quirky {
    fn enter(&self) -> Result<Fence> {
        self.0.enter()
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        let most = job.steps.iter().flatten().map(|transfer| transfer.sources.len()).max();
        self.1.sources.lock().unwrap().extend(most);
        let mut job = job.clone();
        for member in job.members.iter_mut().filter(|_| self.1.ignores_entries) {
            member.entered = Arc::new(Queue::new().record());
        }
        // SAFETY: the regions and transfers are the caller's.
        unsafe { self.0.launch(&job) }
    }

    fn exit(&self, done: &Fence) -> Result<()> {
        if self.1.ignores_exit { Ok(()) } else { self.0.exit(done) }
    }

    fn has_fold(&self, element: ElementType, op: ReduceOp) -> bool {
        let is_claimed = self.1.claims_means && op == ReduceOp::Mean;
        is_claimed || !self.1.has_no_folds && self.0.has_fold(element, op)
    }
}

fn quirky(quirks: &Arc<Quirks>) -> Accelerator {
    let Accelerator { queue, engine } = Accelerator::new();
    Accelerator { queue, engine: Arc::new(Quirky(engine, quirks.clone())) }
}

/// Memory that the host can read, though it starts `skew` bytes into a word.
#[derive(Clone, Default)]
struct Unified {
    is_staged: bool,
    skew: usize,
    /// Whether its copies to the device, and those from it, start at 0 whatever their offset.
    ignores_offsets: [bool; 2],
    copies: Arc<AtomicUsize>,
}

struct Mapping(Vec<u64>, std::ops::Range<usize>);

impl Mapping {
    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[self.1.clone()]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[self.1.clone()]
    }
}

impl InProcessDevice for Unified {
    type Memory = Mapping;

    /// It rounds up to a size that is no multiple of an element's.
    fn allocate(&self, bytes: usize) -> Result<Mapping> {
        Ok(Mapping(vec![0; bytes / 8 + 2], self.skew..self.skew + bytes + 1))
    }

    fn copy_to_device(&self, to: &mut Mapping, offset: usize, from: &[u8]) -> Result<()> {
        self.copies.fetch_add(1, Relaxed);
        let offset = if self.ignores_offsets[0] { 0 } else { offset };
        to.bytes_mut()[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn copy_from_device(&self, from: &Mapping, offset: usize, to: &mut [u8]) -> Result<()> {
        self.copies.fetch_add(1, Relaxed);
        let offset = if self.ignores_offsets[1] { 0 } else { offset };
        to.copy_from_slice(&from.bytes()[offset..][..to.len()]);
        Ok(())
    }

    fn access(&self) -> Access<'_, Mapping> {
        if self.is_staged {
            Access::staged()
        } else {
            Access::host(Mapping::bytes, Mapping::bytes_mut)
        }
    }
}

fn use_views<D: InProcessDevice>(devices: [D; 2]) -> Result<()> {
    World::new(devices).run(|comm| {
        let own = 10.0 * comm.rank() as f32;
        let mut flat = comm.upload(&[1.0, 2.0, 3.0, 4.0, 5.0].map(|it| it + own))?;
        comm.all_reduce(&mut flat.slice_mut(1..3)?, ReduceOp::Sum)?;
        let last = flat.slice_mut(4..)?;
        comm.scope(|scope| Ok(scope.all_reduce(last, ReduceOp::Max).wait()?.1))?;
        comm.all_reduce(&mut flat.slice_mut(5..)?, ReduceOp::Sum)?;
        assert_eq!(flat.download()?, [1.0 + own, 14.0, 16.0, 4.0 + own, 15.0]);

        // Rank 0's share has the same offset in both allocations, and must still be copied.
        let mut all = comm.upload(&[0.0; 6])?;
        comm.all_gather(&flat.slice(3..=3)?, &mut all.slice_mut(3..5)?)?;
        all.slice_mut(1..2)?.overwrite(&[7.0])?;
        assert_eq!(all.slice(1..)?.download()?, [7.0, 0.0, 4.0, 14.0, 0.0]);

        let mut flat = comm.upload(&[1.0, 2.0, 3.0, 4.0, 5.0].map(|it| it + own))?;
        for _ in 0..2 {
            let mut chunks = flat.chunks_mut(2)?;
            let [input, output, last] = [(); 3].map(|()| chunks.next().unwrap());
            assert_eq!((last.range(), chunks.len()), (4..5, 0));
            comm.scope(|scope| {
                let first = scope.all_reduce(last, ReduceOp::Sum);
                scope.all_reduce_into(input, output, ReduceOp::Sum);
                Ok(first.wait()?.1)
            })?;
        }
        assert_eq!(flat.download()?, [1.0 + own, 2.0 + own, 12.0, 14.0, 40.0]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn views_and_chunks_lend_their_ranges_and_no_more_on_every_kind_of_device() -> Result<()> {
    use_views([Accelerator::new(), Accelerator::new()])?;
    for (is_staged, skew) in [(false, 0), (false, 1), (true, 0)] {
        use_views([(); 2].map(|()| Unified { is_staged, skew, ..Unified::default() }))?;
    }
    Ok(())
}

#[test]
#[expect(clippy::reversed_empty_ranges, reason = "it is the mistake")]
fn a_range_outside_the_buffer_is_refused() -> Result<()> {
    let mut buffer = DeviceBuffer::upload(&CpuDevice::default(), &[0u8; 4])?;
    assert_eq!(buffer.chunks_mut(0).err().unwrap().kind(), ErrorKind::InvalidLength);
    let error = buffer.slice(2..5).unwrap_err();
    assert_eq!(error.to_string(), "2..5 is not a range of a buffer of 4 elements");
    assert_eq!(buffer.slice_mut(3..2).unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(buffer.slice(..=usize::MAX).unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(
        buffer.slice_mut(1..)?.overwrite(&[1; 4]).unwrap_err().kind(),
        ErrorKind::InvalidLength
    );
    Ok(())
}

#[test]
fn memory_that_the_host_can_read_is_not_copied_unless_it_is_misaligned() -> Result<()> {
    for (skew, expected) in [(0, 0), (1, 2)] {
        World::new([(); 2].map(|()| Unified { skew, ..Unified::default() })).run(|comm| {
            let mut buffer = comm.upload(&[1.5f32; 3])?;
            comm.device().copies.store(0, Relaxed);
            comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
            assert_eq!(comm.device().copies.load(Relaxed), expected);
            assert_eq!(buffer.download()?, [3.0; 3]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_allocation_is_adopted_and_given_back_without_a_copy() -> Result<()> {
    World::new([Accelerator::new(), Accelerator::new()]).run(|comm| {
        let block = Block::zeroed(12);
        block.write(0, bytemuck::cast_slice(&[1.0f32, 2.0, 3.0]));
        let failed =
            DeviceBuffer::<f32, _>::from_memory(comm.device(), block.clone(), 4).unwrap_err();
        assert_eq!(failed.error.to_string(), "4 x f32 do not fit in an allocation of 12 bytes");

        let mut buffer = DeviceBuffer::<f32, _>::from_memory(comm.device(), failed.buffers, 2)?;
        comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        comm.device().queue.record().wait();
        for block in [block, buffer.into_memory()] {
            assert_eq!(block.read(0, 12), bytemuck::cast_slice::<f32, u8>(&[2.0, 4.0, 3.0]));
        }
        Ok(())
    })?;

    let staged = Unified { is_staged: true, ..Unified::default() };
    let failed = DeviceBuffer::<u8, _>::from_memory(&staged, staged.allocate(1)?, 1).unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::Unsupported);
    assert!(failed.error.to_string().contains("allocation_bytes"));
    Ok(())
}

#[test]
fn an_engine_is_given_only_copies_for_a_fold_that_any_member_declines() -> Result<()> {
    let (sum, product) = (Some(ReduceOp::Sum), Some(ReduceOp::Product));
    for (op, has_no_folds, result, sources) in [
        (sum, false, 6.0, &[2][..]),
        (product, false, 9.0, &[1, 1]),
        (sum, true, 6.0, &[1, 1]),
        (None, true, 3.0, &[1]),
    ] {
        let [first, second] = [false, has_no_folds]
            .map(|has_no_folds| Arc::new(Quirks { has_no_folds, ..Quirks::default() }));
        let results = World::new([quirky(&first), quirky(&second)]).run(|comm| {
            let mut buffer = comm.upload(&[3.0f32; 4])?;
            match op {
                Some(op) => comm.all_reduce(&mut buffer, op),
                None => comm.broadcast(&mut buffer, 0),
            }?;
            buffer.download()
        })?;
        assert_eq!(results, [[result; 4]; 2]);
        assert_eq!(*first.sources.lock().unwrap(), sources, "{op:?}");
    }
    Ok(())
}

#[test]
fn the_host_folds_a_mean_whose_weightings_an_engine_would_ignore() -> Result<()> {
    let quirks = Arc::new(Quirks { claims_means: true, ..Quirks::default() });
    let world = World::new([(); 3].map(|()| quirky(&quirks))).with_strategy(Strategy::Ring);
    let means = world.run(|comm| {
        let mut buffer = comm.upload(&[2f32.powi(127); 4])?;
        comm.all_reduce(&mut buffer, ReduceOp::Mean)?;
        buffer.download()
    })?;
    assert_eq!(means, [[2f32.powi(127); 4]; 3]);
    assert!(quirks.sources.lock().unwrap().iter().all(|&sources| sources == 1));
    Ok(())
}

#[test]
fn stray_bytes_become_valid_bools_when_the_host_folds() -> Result<()> {
    World::new([Accelerator::new(), Accelerator::new()]).run(|comm| {
        let bytes = comm.upload(&[0u8, 2, 255])?.into_memory();
        let (flags, mut any) = (DeviceBuffer::from_memory(comm.device(), bytes, 3)?, [false; 3]);
        comm.all_reduce_into(&flags, &mut any, ReduceOp::BitOr)?;
        assert_eq!(bytemuck::cast_slice::<bool, u8>(&any), [0, 1, 1]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_suite_catches_an_engine_that_ignores_a_fence() {
    let check = |quirks: Quirks| {
        let quirks = Arc::new(quirks);
        Suite::new()
            .with_ranks([3])
            .check_fences(|ranks| Ok((0..ranks).map(|_| quirky(&quirks)).collect()))
    };
    assert_eq!(check(Quirks::default()), Ok(FenceCheck::Passed(9)));
    for quirks in [
        Quirks { ignores_entries: true, ..Quirks::default() },
        Quirks { ignores_entries: true, has_no_folds: true, ..Quirks::default() },
        Quirks { ignores_exit: true, ..Quirks::default() },
    ] {
        let report = check(quirks).unwrap_err().to_string();
        assert!(report.contains(" late: rank ") && report.contains("`enter`"), "{report}");
    }
}

#[test]
fn the_check_of_fences_does_not_pass_where_it_cannot_queue_work() {
    let check = Suite::new().check_fences(|ranks| Ok(vec![Unified::default(); ranks]));
    assert_eq!(check, Ok(FenceCheck::NotRun));
}

#[test]
fn the_suite_fails_a_device_that_ignores_offsets() {
    for (ignores_offsets, copy) in [([true, false], "to"), ([false, true], "from")] {
        let device = Unified { is_staged: true, ignores_offsets, ..Unified::default() };
        let suite = Suite::new().with_ranks([2]).with_sample(1000);
        let error = suite.check_device(|ranks| Ok(vec![device.clone(); ranks])).unwrap_err();
        assert!(
            error.to_string().contains(&format!("a copy {copy} the device at an offset")),
            "{error}"
        );
    }
}
