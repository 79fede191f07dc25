//! NVIDIA GPUs as ruccl devices. Tested on a simulated driver, not yet on hardware.
//!
//! Give [`CudaDevice`]s to `World::new` or `InProcessCollective::new` of `ruccl-inprocess`, and the
//! same program runs on GPUs, with the CPU's bits. Building needs no CUDA toolkit, and running
//! needs only a driver (release 520 or later) and a GPU of compute capability 7.0 or later.
//!
//! Calls take host memory, a [`DeviceBuffer`](ruccl_core::DeviceBuffer), or cudarc's own
//! [`CudaSlice`](cudarc::driver::CudaSlice), [`CudaView`](cudarc::driver::CudaView) and
//! [`CudaViewMut`](cudarc::driver::CudaViewMut).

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
