//! The simulator notices the mistakes that it is there to notice.

use std::sync::Arc;

use ruccl_cuda::cudarc::driver::sys::{self, CUresult};
use ruccl_cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
};
use ruccl_cuda::cudarc::nvrtc::Ptx;
use ruccl_cuda_sim::{Setup, Simulator};

/// Thread `t` copies the word at `from + 4t` to `to + stride * t`.
const COPY: &str = "
.visible .entry copy(
.param .u64 from,
.param .u64 to,
.param .u32 stride
)
{
ld.param.u64 %rd1, [from];
ld.param.u64 %rd2, [to];
ld.param.u32 %r1, [stride];
mov.u32 %r2, %tid.x;
mul.wide.u32 %rd3, %r2, 4;
add.s64 %rd1, %rd1, %rd3;
mul.wide.u32 %rd3, %r2, %r1;
add.s64 %rd2, %rd2, %rd3;
ld.global.u32 %r3, [%rd1];
st.global.u32 [%rd2], %r3;
ret;
}";

/// A stream without cudarc's tracking, which would supply the fences that these tests leave out.
fn stream(gpu: usize) -> Arc<CudaStream> {
    let context = CudaContext::new(gpu).unwrap();
    // SAFETY: the simulator reports races; it does not suffer from them.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

/// Four words that are ready for any stream.
fn words(stream: &Arc<CudaStream>) -> (CudaSlice<u32>, u64) {
    let slice = stream.clone_htod(&[1, 2, 3, 4]).unwrap();
    stream.synchronize().unwrap();
    let address = slice.device_ptr(stream).0;
    (slice, address)
}

fn copy(stream: &Arc<CudaStream>, from: u64, to: u64, stride: u32, threads: u32) {
    let module = stream.context().load_module(Ptx::from_src(COPY)).unwrap();
    let function = module.load_function("copy").unwrap();
    let shape =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the simulator checks every access.
    unsafe { stream.launch_builder(&function).arg(&from).arg(&to).arg(&stride).launch(shape) }
        .unwrap();
}

#[track_caller]
fn assert_reports(simulator: &Simulator, kind: &str) {
    let faults = simulator.take_faults();
    assert!(matches!(&faults[..], [only] if only.starts_with(kind)), "{faults:?}");
}

#[test]
fn runs_a_kernel_and_poisons_fresh_memory() {
    let _simulator = Simulator::start(Setup::gpus(1));
    let stream = stream(0);
    let (_source, from) = words(&stream);
    // SAFETY: any bits are a `u32`.
    let fresh = unsafe { stream.alloc::<u32>(3) }.unwrap();
    copy(&stream, from + 4, fresh.device_ptr(&stream).0, 4, 2);
    assert_eq!(stream.clone_dtoh(&fresh).unwrap(), [2, 3, 0xcdcd_cdcd]);
}

#[test]
fn catches_a_dropped_fence_although_the_values_are_right() {
    for fenced in [true, false] {
        let simulator = Simulator::start(Setup::gpus(1));
        let (writer, reader) = (stream(0), stream(0));
        let [(_a, a), (_b, b), (_c, c)] = [&writer, &writer, &reader].map(words);
        copy(&writer, a, b, 4, 4);
        if fenced {
            reader.join(&writer).unwrap();
        }
        copy(&reader, b, c, 4, 4);
        writer.context().synchronize().unwrap();
        assert_eq!(simulator.take_faults().iter().any(|it| it.starts_with("race")), !fenced);
    }
}

#[test]
fn catches_memory_freed_while_another_stream_reads_it() {
    let simulator = Simulator::start(Setup::gpus(1));
    let (owner, reader) = (stream(0), stream(0));
    let [(source, from), (_copy, to)] = [&owner, &reader].map(words);
    copy(&reader, from, to, 4, 4);
    drop(source);
    assert_reports(&simulator, "race: nothing orders a free");
}

#[test]
fn tells_the_per_thread_streams_of_two_threads_apart() {
    let simulator = Simulator::start(Setup::gpus(1));
    let stream = stream(0).context().per_thread_stream();
    let [(_source, from), (_copy, to)] = [&stream, &stream].map(words);
    std::thread::scope(|scope| _ = scope.spawn(|| copy(&stream, from, to, 4, 4)));
    copy(&stream, from, to, 4, 4);
    stream.context().synchronize().unwrap();
    assert_reports(&simulator, "race: nothing orders a kernel");
}

#[test]
fn catches_an_overrun_a_misaligned_access_and_threads_that_collide() {
    for (offset, stride, kind) in [(4, 4, "out of bounds"), (2, 0, "misaligned"), (0, 0, "race")] {
        let simulator = Simulator::start(Setup::gpus(1));
        let stream = stream(0);
        let [(_source, from), (_copy, to)] = [&stream, &stream].map(words);
        copy(&stream, from, to + offset, stride, 4);
        assert_reports(&simulator, kind);
        assert_eq!(stream.synchronize().is_ok(), kind == "race", "a fault fails the next wait");
    }
}

#[test]
fn catches_a_missing_pool_grant_where_peer_access_is_enabled() {
    for pools in [true, false] {
        let simulator = Simulator::start(Setup { pools, ..Setup::gpus(2) });
        let (user, owner) = (stream(0), stream(1));
        let [(theirs, from), (_mine, to)] = [&owner, &user].map(words);
        // SAFETY: the context is alive.
        unsafe { sys::cuCtxEnablePeerAccess(owner.context().cu_ctx(), 0) }.result().unwrap();
        copy(&user, from, to, 4, 4);
        assert_eq!(user.synchronize().is_err(), pools);
        if pools {
            assert_reports(&simulator, "no access: GPU 0 has no grant on 1");
        }
        drop(_mine);
        owner.context().bind_to_thread().unwrap();
        drop(theirs);
    }
}

#[test]
#[should_panic(expected = "leak: 1 allocations")]
fn fails_a_test_that_leaks() {
    let _simulator = Simulator::start(Setup::gpus(1));
    words(&stream(0)).0.leak();
}

#[test]
fn refuses_instructions_and_attributes_that_it_does_not_know() {
    let simulator = Simulator::start(Setup::gpus(1));
    let context = CudaContext::new(0).unwrap();
    let ptx = Ptx::from_src(COPY.replace("add.s64", "add.sat.s64"));
    assert_eq!(context.load_module(ptx).err(), Some(DriverError(CUresult::CUDA_ERROR_INVALID_PTX)));
    assert_reports(&simulator, "unknown: add.sat.s64");
    assert!(context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE).is_err());
    assert_reports(&simulator, "unknown: attribute");
}

#[test]
fn injects_an_error_into_the_chosen_call_alone() {
    let simulator = Simulator::start(Setup::gpus(1));
    let stream = stream(0);
    simulator.inject("cuStreamSynchronize", 1, CUresult::CUDA_ERROR_UNKNOWN as u32);
    assert_eq!([(); 3].map(|()| stream.synchronize().is_ok()), [true, false, true]);
}
