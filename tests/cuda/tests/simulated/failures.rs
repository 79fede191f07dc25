//! Whatever fails, the caller gets an error that says what to do, and nothing races or leaks.

use std::fmt::Debug;

use ruccl_core::backend::{Call, Form, Loans, Participant};
use ruccl_cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use ruccl_cuda::cudarc::driver::{CudaContext, DriverError};
use ruccl_cuda::{CudaDevice, Inventory};
use ruccl_cuda_sim::{Setup, Simulator};
use ruccl_inprocess::engine::{Area, Job, Member, Place, Region, Transfer};
use ruccl_inprocess::{
    Collective, Communicator, DeviceBuffer, ElementType, ErrorKind, InProcessCollective,
    InProcessDevice, ReduceOp, Result, Strategy, World,
};

use crate::ordering::self_tested_group;
use crate::suite::{TestResult, group, ramp, ramp_sum};

const OUT_OF_MEMORY: u32 = 2;
const LAUNCH_FAILED: u32 = 719;

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn an_unusable_host_is_explained() {
    let healthy = Setup::gpus(1);
    for (host, words) in [
        (Setup { version: 11040, ..healthy }, "CUDA 11.4, and ruccl needs 11.8; update it"),
        (Setup { capability: (6, 1), ..healthy }, "capability 6.1, and ruccl needs 7.0"),
        (Setup::gpus(0), "the driver sees no GPU; check nvidia-smi"),
    ] {
        let _simulator = Simulator::start(host);
        assert_fails(CudaDevice::new(0), ErrorKind::Unsupported, words);
        assert_fails(CudaDevice::for_ranks(2), ErrorKind::Unsupported, words);
    }
    for (call, code, words) in [
        ("cuDriverGetVersion", 34, "take its `stubs` folder off the library path"),
        ("cuInit", 803, "reboot or reinstall the driver"),
        ("cuInit", 802, "start nvidia-fabricmanager"),
        ("cuModuleLoadData", 222, "cannot load ruccl's kernels on GPU 0"),
    ] {
        let simulator = Simulator::start(healthy);
        simulator.inject(call, 0, code);
        assert_fails(CudaDevice::new(0), ErrorKind::Unsupported, words);
    }
}

#[test]
fn bad_arguments_are_named() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(2));
    assert_eq!(Inventory::take()?.gpus.len(), 2);
    for ordinal in [2, 1 << 32, usize::MAX] {
        let words = format!("there is no GPU {ordinal}: the driver sees 2");
        assert_fails(CudaDevice::new(ordinal), ErrorKind::InvalidArgument, &words);
    }
    assert_fails(CudaDevice::for_ranks(0), ErrorKind::InvalidArgument, "0 ranks");
    assert_fails(CudaDevice::for_ranks(usize::MAX), ErrorKind::TooLarge, "1 to 2048");

    let device = CudaDevice::new(0)?;
    let mut memory = device.allocate(4)?;
    assert_fails(
        device.copy_to_device(&mut memory, 3, &[0; 2]),
        ErrorKind::OutOfBounds,
        "offset 3",
    );
    assert_fails(device.copy_from_device(&memory, 5, &mut []), ErrorKind::OutOfBounds, "offset 5");
    Ok(())
}

#[test]
fn a_buffer_on_another_gpu_is_refused_and_the_next_call_works() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(2));
    let group = group(2)?;
    let first = group.devices()[0].stream();
    let mut slices = [first.alloc_zeros::<i32>(3)?, first.alloc_zeros(3)?];
    let words = "the slice is on GPU 0, and this rank is on GPU 1";
    assert_fails(group.all_reduce(&mut slices, ReduceOp::Sum), ErrorKind::WrongDevice, words);

    let mut buffers = group.upload(&[ramp(0, 3), ramp(1, 3)])?;
    buffers.reverse();
    assert_fails(group.all_reduce(&mut buffers, ReduceOp::Sum), ErrorKind::WrongDevice, "another");
    buffers.reverse();
    group.all_reduce(&mut buffers, ReduceOp::Sum)?;
    assert_eq!(group.download_rank(&buffers, 0)?, ramp_sum(2, 3));
    Ok(())
}

#[test]
fn running_out_of_memory_changes_no_buffer_and_the_next_call_works() -> TestResult {
    let small = Setup { memory_bytes: 5000, linked: |_, _| false, ..Setup::gpus(2) };
    let _simulator = Simulator::start(small);
    World::new(CudaDevice::for_ranks(2)?).run(|comm| {
        let words = format!("cannot allocate 8000 bytes on GPU {}", comm.rank());
        assert_fails(comm.allocate::<i32>(2000), ErrorKind::OutOfMemory, &words);

        let mut large = comm.upload(&ramp(comm.rank(), 1000))?;
        let refused = comm.all_reduce(&mut large, ReduceOp::Sum);
        assert_fails(refused, ErrorKind::OutOfMemory, "the call needs scratch memory");
        assert_eq!(large.download()?, ramp(comm.rank(), 1000));

        let mut small = comm.upload(&ramp(comm.rank(), 10))?;
        comm.all_reduce(&mut small, ReduceOp::Sum)?;
        assert_eq!(small.download()?, ramp_sum(2, 10));
        Ok(())
    })?;
    Ok(())
}

/// The simulator also fails the test if anything is queued during the capture.
#[test]
fn a_stream_that_is_capturing_a_graph_is_refused_and_the_next_call_works() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(1));
    let context = CudaContext::new(0)?;
    let (created, per_thread) = (context.new_stream()?, context.per_thread_stream());
    for (capturing, own) in
        [(&created, &created), (&per_thread, &per_thread), (&created, &per_thread)]
    {
        let group = InProcessCollective::new(vec![CudaDevice::from_stream(own.clone())?; 2])?;
        let mut slices = [capturing.clone_htod(&[1])?, capturing.clone_htod(&[2])?];
        let mut buffers = group.upload(&[[1], [2]])?;

        capturing.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        let mut results = vec![group.all_reduce(&mut slices, ReduceOp::Sum).map(drop)];
        if capturing == own {
            results.extend([
                group.all_reduce(&mut buffers, ReduceOp::Sum).map(drop),
                group.all_reduce(&mut [[1], [2]], ReduceOp::Sum).map(drop),
                group.allocate::<u8>(1).map(drop),
                buffers[0].overwrite(&[9]),
                buffers[0].download().map(drop),
            ]);
        }
        capturing.end_capture(CUgraphInstantiate_flags(0))?;
        for result in results {
            assert_fails(result, ErrorKind::Unsupported, "is capturing a CUDA graph");
        }

        group.all_reduce(&mut slices, ReduceOp::Sum)?;
        assert_eq!(capturing.clone_dtoh(&slices[0])?, [3]);
    }
    Ok(())
}

/// cudarc keeps a destructor's error for the next call in its context, and skips that call.
#[test]
fn errors_left_by_destructors_do_not_let_a_buffer_go_before_its_job_ends() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(1));
    let devices = [CudaDevice::new(0)?, CudaDevice::new(0)?];
    let engines = devices.each_ref().map(|device| device.access().engine().unwrap());
    let mut slice = devices[1].stream().alloc_zeros::<u8>(2)?;
    let (mut call, mut loans) = (Call::new(Form::new("test", Collective::Scan)), Loans::default());
    loans.in_place(&mut call, Participant { rank: 1, ranks: 2, device: &devices[1] }, &mut slice);

    let mut job = Job::new(ElementType::U8, ReduceOp::Sum, false);
    for (engine, output) in engines.iter().zip([Region::EMPTY, call.output]) {
        job.members.push(Member {
            entered: engine.enter()?,
            input: output,
            output,
            scratch_len: 0,
        });
    }
    let [sources, destinations] =
        [0, 1].map(|offset| vec![Place { member: 1, area: Area::Output, offset }]);
    job.steps.push(vec![Transfer { member: 1, len: 1, divisor: 1, sources, destinations }]);
    // SAFETY: the transfer lies within the slice, which `loans` holds until after the exit.
    let done = unsafe { engines[0].launch(&job) }?;

    for device in &devices {
        device.stream().context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
    }
    assert_fails(engines[1].exit(&done), ErrorKind::Device, "CUDA_ERROR_UNKNOWN");
    // Freeing the slice races with the job unless the failed exit has waited for it.
    drop(loans);
    Ok(())
}

#[test]
fn a_failed_launch_ends_the_call_on_every_rank() -> TestResult {
    let simulator = Simulator::start(Setup::gpus(1));
    let devices = CudaDevice::for_ranks(3)?;
    simulator.inject("cuLaunchKernel", 1, LAUNCH_FAILED);
    let world = World::new(devices).with_strategy(Strategy::Ring);
    let words = "cannot launch sum_f32 on GPU 0 (CUDA_ERROR_LAUNCH_FAILED): a kernel has faulted";
    for failed in
        world.run_each(|comm| comm.all_reduce(&mut comm.upload(&[1.0f32; 9])?, ReduceOp::Sum))?
    {
        assert_fails(failed, ErrorKind::Device, words);
    }
    Ok(())
}

/// The call stages host memory, uses scratch, and both reaches and copies between GPUs.
#[test]
fn any_one_driver_call_may_fail() -> TestResult {
    for (call, code) in [
        ("cuMemAllocAsync", OUT_OF_MEMORY),
        ("cuEventRecord", LAUNCH_FAILED),
        ("cuStreamWaitEvent", LAUNCH_FAILED),
        ("cuLaunchKernel", LAUNCH_FAILED),
        ("cuMemcpyPeerAsync", LAUNCH_FAILED),
        ("cuMemcpyDtoHAsync_v2", LAUNCH_FAILED),
    ] {
        for after in 0.. {
            let simulator = Simulator::start(Setup { linked: |a, b| a + b == 1, ..Setup::gpus(3) });
            let group = self_tested_group(4)?.with_strategy(Strategy::Ring);
            let inputs = group.upload(&[0, 1, 2, 3].map(|rank| ramp(rank, 8)))?;
            let mut outputs = vec![vec![-1; 8]; 4];
            simulator.inject(call, after, code);
            let result = group.all_reduce_into(&inputs, &mut outputs, ReduceOp::Sum);
            let struck = simulator.injection_struck();
            match result {
                // cudarc keeps an error in a destructor for its context's next call.
                Ok(_) => assert_eq!(outputs, vec![ramp_sum(4, 8); 4]),
                Err(error) if error.kind().is_fatal() => assert!(struck, "{error}"),
                Err(_) => assert_eq!(outputs, [[-1; 8]; 4]),
            }
            if !struck {
                assert!(after > 0, "the call makes no {call}");
                break;
            }
        }
    }
    Ok(())
}

#[test]
fn stray_bytes_in_device_memory_become_valid_bools_on_the_host() -> TestResult {
    use ruccl_cuda::cudarc::driver::{DevicePtr, result};
    let _simulator = Simulator::start(Setup::gpus(1));
    let device = CudaDevice::new(0)?;
    let flags = DeviceBuffer::<bool, _>::allocate(&device, 3)?;
    let address = flags.memory().view().device_ptr(device.stream()).0;
    // SAFETY: the range is the buffer's, and this is its stream.
    unsafe { result::memset_d8_async(address, 0x40, 2, device.stream().cu_stream()) }?;
    let mut received = [[false; 3]];
    group(1)?.all_gather_into(&[flags], &mut received)?;
    assert_eq!(bytemuck::cast_slice::<_, u8>(&received[0]), [1, 1, 0]);
    Ok(())
}
