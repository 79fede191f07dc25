//! A simulated CUDA driver: test equipment that runs unchanged cudarc calls and real PTX.
//!
//! The crate is built twice in one go: as a shared library that stands in for `libcuda.so`, and as
//! the Rust library through which a test controls it ([`Simulator`]).
//!
//! Work runs as soon as it is queued, but carries a vector clock, so two accesses that no event
//! orders are reported even though they happened to run in a harmless order. It also checks bounds,
//! alignment, peer and pool permissions, handles and leaks, and refuses what it does not know. It
//! says nothing about speed, the GPU's memory model, or the bugs of real drivers.

mod api;
mod clock;
mod control;
mod machine;
mod memory;
mod ptx;
mod streams;

pub use control::{Simulator, library_path};
pub use machine::Setup;

/// The name of every simulated GPU.
pub const GPU_NAME: &str = "Simulated GPU";
