//! Collective communication among ranks that live in one process.
//!
//! There are two interfaces. A [`World`] gives each rank a thread, for code written the way
//! distributed programs are:
//!
//! ```
//! use ruccl_inprocess::{Communicator, ReduceOp, Result, World};
//!
//! fn step(comm: &impl Communicator) -> Result<f32> {
//!     let mut gradient = vec![comm.rank() as f32; 1024];
//!     comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
//!     Ok(gradient[0])
//! }
//!
//! let sums = World::cpu(4).run(|comm| step(&comm))?; // one value a rank, in rank order
//! assert_eq!(sums, [6.0; 4]);
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```
//!
//! An [`InProcessCollective`] is for one caller that holds every rank's buffer:
//!
//! ```
//! use ruccl_inprocess::{CpuDevice, InProcessCollective, ReduceOp, Strategy};
//!
//! let group = InProcessCollective::new(vec![CpuDevice::default(); 2])?.with_strategy(Strategy::Ring);
//! let mut buffer = group.upload(&[[1.0f32, 2.0], [3.0, 4.0]])?; // a DistributedBuffer
//! let stats = group.all_reduce(&mut buffer, ReduceOp::Sum)?;
//! let (gathered, _) = group.all_gather(&buffer)?;
//! assert_eq!(group.download_rank(&gathered, 1)?, [4.0, 6.0, 4.0, 6.0]);
//! assert_eq!((stats.steps, stats.transferred_bytes), (2, 16));
//!
//! let mut mine = vec![vec![1.0f32], vec![2.0]]; // or lend your own: one buffer a rank
//! group.all_reduce(&mut mine, ReduceOp::Sum)?;
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```
//!
//! Both run the same verified [`Plan`]s, and give the same bits.

#[cfg(feature = "conformance")]
pub mod conformance;
mod executor;
mod machine;
mod one_caller;
mod planner;
mod random;
mod settings;
mod sync;
pub mod testing;
mod world;

pub use one_caller::{DistributedBuffer, InProcessCollective, PointToPointTransfer, RootedBuffer};
pub use ruccl_core::{
    Batch, Buffer, BufferMut, Collective, CollectiveAlgorithm, CollectiveStats, Comm, Communicator,
    CpuDevice, DeviceBuffer, DeviceChunk, DeviceView, DeviceViewMut, Element, ElementType, Error,
    ErrorKind, Failed, Grid, HostMemory, InProcessDevice, JoinHandle, Loan, LoanMut,
    MAX_COROUTINE_RANKS, MAX_RANKS, Mesh, Nonblocking, Placement, Plain, ReduceOp, Request,
    RequestFuture, Result, Status, bf16, engine, f16,
};
pub use ruccl_plan::{Plan, Registry, Strategy};
pub use world::World;
