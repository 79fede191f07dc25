//! NVIDIA GPUs as ruccl devices. Tested on a simulated driver, not yet on hardware.
//!
//! Pass [`CudaDevice`]s to `World::new` or `InProcessCollective::new` of `ruccl-inprocess`. The
//! same program then runs on GPUs, and its results have the same bits as on the CPU. Building needs
//! no CUDA toolkit. Running needs a driver of release 520 or later, and a GPU of compute capability
//! 7.0 or later. `docs/cuda.md` is the guide.
//!
//! Calls take host memory, a [`DeviceBuffer`](ruccl_core::DeviceBuffer), or cudarc's own
//! [`CudaSlice`](cudarc::driver::CudaSlice), [`CudaView`](cudarc::driver::CudaView) and
//! [`CudaViewMut`](cudarc::driver::CudaViewMut), at any offset.
//!
//! # Building
//!
//! This crate re-exports cudarc 0.19 with only the features that it needs. For slices of `f16` or
//! `bf16`, depend on cudarc yourself with its `f16` feature. ruccl does not choose cudarc's linking
//! mode or CUDA version, so it builds beside candle.
//!
//! cudarc fails the build if the `nvcc` on the path is a release that it does not know, such as
//! 13.5. Setting `CUDARC_CUDA_VERSION=13040` avoids that with any toolkit. A checkout of ruccl sets
//! it in `.cargo/config.toml`, which also covers `cargo install --path`. Set it yourself for `cargo
//! install --git`, or in a project that depends on this crate. To build candle's `cuda` feature in
//! a checkout, set it to your toolkit's version, such as 12080 for 12.8.
//!
//! # The kernel
//!
//! Each GPU makes one launch for each step of the plan, however many ranks share it. The kernel
//! reads every source of a transfer, folds them in order, and writes every destination. It uses
//! 128-bit accesses if the operands have the same alignment, and single elements otherwise. Events
//! order the steps, and no kernel waits for another.
//!
//! To change the kernel, edit `ruccl-cuda/kernels/fold.cu`, run `scripts/cuda_ptx.py`, and commit
//! `fold.ptx` too. The script fetches NVRTC and ptxas 11.8 as NVIDIA's wheels. It fails if any
//! kernel has a stack frame or spills for sm_70, sm_80 or sm_90. CI runs it with `--check`. If the
//! simulator rejects an instruction in the new PTX, add that instruction in
//! `tests/cuda-sim/src/ptx/`.
//!
//! # The simulator
//!
//! `tests/cuda-sim` replaces the driver's library. It takes cudarc's calls unchanged, and
//! interprets the shipped PTX on up to eight simulated GPUs. A test fails on:
//!
//! - an access that is out of bounds, misaligned, not permitted, or not ordered by an event;
//! - a leak;
//! - a call or instruction that the simulator does not know.
//!
//! `cargo test` runs a sample of the conformance grid on each simulated host. `cargo test --test
//! simulated -- --ignored` runs the whole grid on three GPUs, in a few minutes. The suite's fence
//! check does not run on CUDA. Instead, a test drops each of a call's waits in turn, and requires
//! the simulator to report a race.
//!
//! The tests for real GPUs are marked as ignored. `scripts/pack_cuda.sh` packs them for a GPU host
//! without Rust. The pack's `run` script runs the tests, the benchmark, and then the tests again
//! under compute-sanitizer.

mod device;
mod driver;
mod engine;
mod gpu;
mod inventory;
mod kernel;
mod lend;
mod memory;
mod peer;

/// The release of cudarc whose streams and slices this crate takes.
pub use cudarc;
pub use device::CudaDevice;
pub use inventory::{GpuInfo, Inventory};
pub use memory::CudaMemory;
