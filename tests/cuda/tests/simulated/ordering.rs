//! What a call asks of the driver: few launches, no waits, and no fence that it could do without.

use ruccl_cuda::CudaDevice;
use ruccl_cuda::cudarc::driver::{CudaContext, result};
use ruccl_cuda_sim::{Setup, Simulator};
use ruccl_inprocess::{
    Communicator, Error, InProcessCollective, ReduceOp, Result, Strategy, World,
};

use crate::suite::{TestResult, group, ramp, ramp_sum};

/// A group whose GPUs have already met, so that no call runs a self-test.
pub(crate) fn self_tested_group(ranks: usize) -> Result<InProcessCollective<CudaDevice>> {
    let group = group(ranks)?;
    group.all_reduce(&mut group.allocate::<u8>(1)?, ReduceOp::Sum)?;
    Ok(group)
}

#[test]
fn each_gpu_makes_one_launch_for_each_step() -> TestResult {
    for (gpus, ranks) in [(1, 8), (2, 8), (8, 8), (2, 40)] {
        let simulator = Simulator::start(Setup::gpus(gpus));
        for (strategy, steps) in [(Strategy::Direct, 1), (Strategy::Ring, 2 * (ranks - 1))] {
            let group = self_tested_group(ranks)?.with_strategy(strategy);
            let mut buffers = group.allocate::<f32>(4 * ranks)?;
            let before = simulator.calls("cuLaunchKernel");
            assert_eq!(group.all_reduce(&mut buffers, ReduceOp::Sum)?.steps, steps);
            assert_eq!(simulator.calls("cuLaunchKernel") - before, gpus * steps);
        }
    }
    Ok(())
}

#[test]
fn the_host_neither_waits_nor_handles_data_inside_a_call() -> TestResult {
    for linked in [|_, _| true, |_, _| false] {
        let simulator = Simulator::start(Setup { linked, ..Setup::gpus(2) });
        for (ranks, strategy) in [(4, Strategy::Ring), (64, Strategy::Direct)] {
            let group = self_tested_group(ranks)?.with_strategy(strategy);
            let mut buffers = group.allocate::<f32>(ranks)?;
            let waits = simulator.host_waits();
            group.all_reduce(&mut buffers, ReduceOp::Sum)?;
            group.all_to_all(&buffers)?;
            World::new(group.devices().to_vec()).run(|comm| {
                let request =
                    comm.nonblocking().all_reduce(comm.allocate::<f32>(9)?, ReduceOp::Sum);
                comm.broadcast(&mut request.wait()?.0, 0)
            })?;
            assert_eq!(simulator.host_waits(), waits);
        }
    }
    Ok(())
}

/// Had the launch been on the rank's own stream, the kernel and the fill would be in order.
#[test]
fn a_non_blocking_call_leaves_the_ranks_stream_free_until_wait() -> TestResult {
    use ruccl_cuda::cudarc::driver::DevicePtr;
    let simulator = Simulator::start(Setup::gpus(1));
    World::new(CudaDevice::for_ranks(2)?).run(|comm| {
        let stream = comm.device().stream();
        let slice = stream.alloc_zeros::<i32>(8).unwrap();
        let address = slice.device_ptr(stream).0;
        // SAFETY: the simulator reports races; it does not suffer from them.
        let fill =
            || unsafe { result::memset_d8_async(address, 0, 4, stream.cu_stream()) }.unwrap();
        let request = comm.nonblocking().all_reduce(slice, ReduceOp::Sum);
        while simulator.calls("cuLaunchKernel") == 0 {
            std::thread::yield_now();
        }
        if comm.rank() == 0 {
            fill();
            assert!(simulator.take_faults()[0].starts_with("race: nothing orders a fill"));
        }
        let _slice = request.wait()?;
        fill();
        Ok(())
    })?;
    Ok(())
}

#[test]
fn every_fence_of_a_call_is_needed_and_its_loss_is_caught() -> TestResult {
    let mut dropped = 0;
    loop {
        let simulator = Simulator::start(Setup::gpus(3));
        let device = |ordinal| {
            let context = CudaContext::new(ordinal).unwrap();
            // SAFETY: each buffer is used on one stream.
            unsafe { context.disable_event_tracking() };
            CudaDevice::from_stream(context.new_stream().unwrap())
        };
        let devices = [0, 0, 1, 2].map(device).into_iter().collect::<Result<Vec<_>>>()?;
        let group = InProcessCollective::new(devices)?;
        group.all_reduce(&mut group.allocate::<u8>(1)?, ReduceOp::Sum)?;
        let mut buffers = group.allocate::<i32>(16)?;

        simulator.inject("cuStreamWaitEvent", dropped, 0);
        group.all_reduce(&mut buffers, ReduceOp::Sum)?;
        if !simulator.injection_struck() {
            break;
        }
        // Freeing is a write.
        drop(buffers);
        // The first rank's exit is the one wait that is for an event of its own stream.
        let is_needed = dropped != 7;
        let faults = simulator.take_faults();
        assert_eq!(faults.iter().any(|it| it.starts_with("race")), is_needed, "wait {dropped}");
        dropped += 1;
    }
    assert_eq!(dropped, 11, "1 entry, 4 and 2 for the joins, and 4 exits");
    Ok(())
}

#[test]
fn the_callers_context_stays_current() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(3));
    let mine = CudaContext::new(1)?;
    let group = group(3)?;
    let mut buffers = group.upload(&[ramp(0, 9), ramp(1, 9), ramp(2, 9)])?;
    group.devices()[2].time(|| group.all_reduce(&mut buffers, ReduceOp::Sum).map(drop))?;
    assert_eq!(group.download_rank(&buffers, 2)?, ramp_sum(3, 9));
    drop(buffers);
    assert_eq!(result::ctx::get_current()?, Some(mine.cu_ctx()));
    Ok(())
}

/// Restoring the context that was current before would be unsound: the work may have destroyed it.
#[test]
fn timed_work_may_change_the_context() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(3));
    let (device, after, before) = (CudaDevice::new(0)?, CudaContext::new(1)?, CudaContext::new(2)?);
    device.time(|| {
        drop(before);
        after.bind_to_thread().map_err(Error::device)
    })?;
    assert_eq!(result::ctx::get_current()?, Some(after.cu_ctx()));
    Ok(())
}

#[test]
fn a_device_does_not_turn_on_event_tracking_in_the_callers_context() -> TestResult {
    let simulator = Simulator::start(Setup::gpus(1));
    let context = CudaContext::new(0)?;
    for stream in [context.default_stream(), context.per_thread_stream()] {
        World::new(vec![CudaDevice::from_stream(stream)?; 2]).run(|comm| {
            let request = comm.nonblocking().all_reduce(comm.upload(&[1])?, ReduceOp::Sum);
            assert_eq!(request.wait()?.0.download()?, [2]);
            assert!(!context.is_managing_stream_synchronization());
            Ok(())
        })?;
    }
    assert_eq!(simulator.calls("cuCtxSynchronize"), 0);
    Ok(())
}

#[test]
fn repeated_calls_reuse_their_events() -> TestResult {
    let simulator = Simulator::start(Setup::gpus(2));
    let group = self_tested_group(4)?;
    let mut buffers = group.allocate::<f32>(64)?;
    let created = simulator.calls("cuEventCreate");
    (0..10).try_for_each(|_| group.all_reduce(&mut buffers, ReduceOp::Sum).map(drop))?;
    assert_eq!(simulator.calls("cuEventCreate"), created);
    Ok(())
}
