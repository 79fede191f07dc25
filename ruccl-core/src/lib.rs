//! The types and traits that every ruccl crate shares.
//!
//! Programs usually depend on `ruccl-inprocess`, which re-exports what they need. Depend on this one
//! alone to write code for any [`Communicator`], to add a device ([`InProcessDevice`]), or to add a
//! [`backend`].

mod allocation;
pub mod backend;
mod buffer;
mod collective;
mod communicator;
mod cpu;
mod device;
mod element;
pub mod engine;
mod error;
pub mod kernel;
mod names;
pub mod observation;
mod reduce_op;
mod stats;

pub use buffer::{
    Buffer, BufferMut, DeviceBuffer, DeviceChunk, DeviceView, DeviceViewMut, Loan, LoanMut,
};
pub use collective::Collective;
pub use communicator::{
    Batch, Comm, Communicator, Grid, JoinHandle, Mesh, Nonblocking, Request, RequestFuture, Status,
};
pub use cpu::{CpuDevice, HostMemory};
pub use device::InProcessDevice;
pub use element::{Element, ElementType, Plain, PlainType};
pub use error::{Error, ErrorKind, Failed, Result};
pub use half::{bf16, f16};
pub use observation::Placement;
pub use reduce_op::ReduceOp;
pub use stats::{CollectiveAlgorithm, CollectiveStats};

/// The largest number of ranks in a plan, or in a world of threads or processes.
pub const MAX_RANKS: usize = 2048;

/// The largest number of ranks in a world of coroutines.
pub const MAX_COROUTINE_RANKS: usize = 16_384;
