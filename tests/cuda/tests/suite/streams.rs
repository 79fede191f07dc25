//! Calls take their place in the order of the caller's own streams.
//!
//! Each test queues copies just before and after its calls, and waits only at the end, so that a
//! missing fence is a race.

use std::sync::Arc;

use ruccl_cuda::CudaDevice;
use ruccl_cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DriverError};
use ruccl_inprocess::{Communicator, DeviceBuffer, Error, ReduceOp, Result, Strategy, World};

use super::{TestResult, ramp, ramp_sum};

const RANKS: usize = 4;
const LEN: usize = 50;

type MakeStream = fn(&Arc<CudaContext>) -> Result<Arc<CudaStream>, DriverError>;

const PER_THREAD: MakeStream = |context| Ok(context.per_thread_stream());
const EVERY_KIND: [MakeStream; 3] =
    [CudaContext::new_stream, |context| Ok(context.default_stream()), PER_THREAD];

/// Devices on the caller's own streams, with no help from cudarc's tracking.
fn devices_on(make_stream: MakeStream) -> Result<Vec<CudaDevice>> {
    let device = |rank: usize| {
        let context = CudaContext::new(rank % CudaContext::device_count()? as usize)?;
        // SAFETY: the tests use each slice on one stream, and ruccl orders the rest.
        unsafe { context.disable_event_tracking() };
        make_stream(&context)
    };
    (0..RANKS).map(|rank| CudaDevice::from_stream(device(rank).map_err(Error::device)?)).collect()
}

fn upload(stream: &Arc<CudaStream>, values: &[i32]) -> Result<CudaSlice<i32>> {
    stream.clone_htod(values).map_err(Error::device)
}

/// Overwrites the slice as soon as its stream gets there, and returns what it held.
fn take(mut slice: CudaSlice<i32>) -> Result<Vec<i32>> {
    let stream = slice.stream().clone();
    let copy = slice.try_clone().map_err(Error::device)?;
    stream.memset_zeros(&mut slice).map_err(Error::device)?;
    stream.clone_dtoh(&copy).map_err(Error::device)
}

pub(crate) fn calls_are_ordered_on_every_kind_of_stream() -> TestResult {
    for make_stream in EVERY_KIND {
        World::new(devices_on(make_stream)?).with_strategy(Strategy::Ring).run(|comm| {
            let stream = comm.device().stream();
            let input = upload(stream, &ramp(comm.rank(), LEN))?;
            let mut output = upload(stream, &[0; LEN])?;
            comm.all_reduce_into(&input.as_view(), &mut output, ReduceOp::Sum)?;
            drop(input);
            assert_eq!(take(output)?, ramp_sum(RANKS, LEN));
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn slices_of_other_streams_are_handed_over_and_back() -> TestResult {
    for make_stream in EVERY_KIND {
        World::new(devices_on(make_stream)?).run(|comm| {
            let other = comm.device().stream().context().new_stream().map_err(Error::device)?;
            let mut slice = upload(&other, &ramp(comm.rank(), LEN))?;
            comm.all_reduce(&mut slice, ReduceOp::Sum)?;
            assert_eq!(take(slice)?, ramp_sum(RANKS, LEN));
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn buffers_move_between_threads_with_per_thread_streams() -> TestResult {
    let devices = devices_on(PER_THREAD)?;
    let inputs =
        devices.iter().enumerate().map(|(rank, on)| DeviceBuffer::upload(on, &ramp(rank, LEN)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let outputs = World::new(devices).run(|comm| {
        let mut output = comm.allocate(LEN)?;
        comm.all_reduce_into(&inputs[comm.rank()], &mut output, ReduceOp::Sum)?;
        Ok(output)
    })?;
    drop(inputs);
    for output in outputs {
        assert_eq!(output.download()?, ramp_sum(RANKS, LEN));
    }
    Ok(())
}

/// The slices are filled and read on this thread's stream, and used on each rank's thread.
pub(crate) fn slices_of_per_thread_streams_enter_and_leave_a_world() -> TestResult {
    for make_stream in EVERY_KIND {
        let devices = devices_on(make_stream)?;
        let stream_of = |rank: usize| devices[rank].stream().context().per_thread_stream();
        let inputs = (0..RANKS).map(|rank| upload(&stream_of(rank), &ramp(rank, LEN)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = World::new(devices.clone()).run(|comm| {
            let mut output = upload(&stream_of(comm.rank()), &[0; LEN])?;
            comm.all_reduce_into(&inputs[comm.rank()], &mut output, ReduceOp::Sum)?;
            Ok(output)
        })?;
        for (input, output) in inputs.into_iter().zip(outputs) {
            take(input)?;
            assert_eq!(take(output)?, ramp_sum(RANKS, LEN));
        }
    }
    Ok(())
}

/// No call lies between the program's own work on one thread's stream and that on the next.
pub(crate) fn work_on_per_thread_streams_is_ordered_where_threads_start_and_end() -> TestResult {
    let devices = devices_on(PER_THREAD)?;
    let copy = |slice: &CudaSlice<i32>| slice.try_clone().map_err(Error::device);
    let weights = devices.iter().map(|device| copy(&upload(device.stream(), &ramp(0, LEN))?));
    let weights = weights.collect::<Result<Vec<_>>>()?;
    let results = World::new(devices).run(|comm| {
        let own = copy(&weights[comm.rank()])?;
        copy(&comm.spawn(move |_| copy(&own)).join()?)
    })?;
    for slice in weights.into_iter().chain(results) {
        assert_eq!(take(slice)?, ramp(0, LEN));
    }
    Ok(())
}

pub(crate) fn non_blocking_calls_overlap_other_work() -> TestResult {
    for make_stream in EVERY_KIND {
        World::new(devices_on(make_stream)?).run(|comm| {
            let fresh = || upload(comm.device().stream(), &ramp(comm.rank(), LEN));
            let (mut buckets, mut meanwhile) = (fresh()?, fresh()?);
            let owned = comm.nonblocking().all_reduce(fresh()?, ReduceOp::Max);
            let (first, second) = buckets.split_at_mut(LEN / 3);
            comm.scope(|background| {
                let requests = [first, second].map(|it| background.all_reduce(it, ReduceOp::Sum));
                comm.broadcast(&mut meanwhile, 1)?;
                requests.into_iter().try_for_each(|request| Ok(request.wait().map(drop)?))
            })?;
            assert_eq!(take(owned.wait()?.0)?, ramp(RANKS - 1, LEN));
            assert_eq!(take(buckets)?, ramp_sum(RANKS, LEN));
            assert_eq!(take(meanwhile)?, ramp(1, LEN));
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn disjoint_groups_and_messages_run_at_the_same_time() -> TestResult {
    let one_stream = vec![CudaDevice::new(0)?; RANKS];
    for devices in [CudaDevice::for_ranks(RANKS)?, one_stream] {
        World::new(devices).run(|comm| {
            let (rank, stream) = (comm.rank(), comm.device().stream());
            let pair = comm.split(rank % 2, rank)?;
            let mut mine = upload(stream, &[rank as i32; LEN])?;
            let mut passed = upload(stream, &[0; LEN])?;
            for _ in 0..5 {
                pair.all_reduce(&mut mine, ReduceOp::Sum)?;
                comm.send_recv(&mine, &mut passed, (rank + 1) % RANKS, (rank + 3) % RANKS, 0)?;
                comm.send_recv(&passed, &mut mine, rank, rank, 1)?;
            }
            // The pairs' sums are 2 and 4. Each later round doubles them, and each swaps them.
            assert_eq!(take(mine)?, [[64, 32][rank % 2]; LEN]);
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn a_dropped_future_gives_its_message_back_to_a_receive_on_the_device() -> TestResult {
    let received = World::new(CudaDevice::for_ranks(2)?).run(|comm| {
        let mut buffer = comm.upload(&ramp(comm.rank(), LEN))?;
        if comm.rank() == 1 {
            comm.send(&buffer, 0, 0)?;
            comm.barrier()?;
        } else {
            let future = comm.nonblocking().recv(comm.allocate::<i32>(LEN)?, 1, 0).into_future();
            comm.barrier()?;
            drop(future);
            comm.recv(&mut buffer, 1, 0)?;
        }
        buffer.download()
    })?;
    assert_eq!(received, [ramp(1, LEN), ramp(1, LEN)]);
    Ok(())
}
