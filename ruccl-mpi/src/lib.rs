//! ruccl's [`Communicator`] across processes and machines, on MPI.
//!
//! [`MpiWorld`] hands out the same [`Comm`] as the threads of `ruccl-inprocess` do, so the code
//! that passed its tests there runs under `mpirun` unchanged, and gives the same bits.
//!
//! ```
//! use ruccl_mpi::{Communicator, MpiWorld, ReduceOp, Result};
//!
//! fn step(comm: &impl Communicator) -> Result<f32> {
//!     let mut gradient = vec![1.0f32; 1024];
//!     comm.all_reduce(&mut gradient, ReduceOp::Mean)?;
//!     Ok(gradient[0])
//! }
//!
//! let mine = MpiWorld::cpu().run(|comm| step(&comm))?; // this process's value
//! assert_eq!(mine, 1.0);
//! # Ok::<(), ruccl_mpi::Error>(())
//! ```
//!
//! Building needs an MPI library and libclang. `docs/mpi.md` lists what differs from threads.

// From the bottom up: `raw` calls MPI; `endpoint` sorts its messages into packets, which wait in the
// `inbox` or the `mailbox`; `progress` polls the calls that are due by the `schedule`, each of which
// is a future; `context` and `gather` have the waits that those futures are made of; `agreement`,
// `collectives`, `native`, `messages` and `regroup` are the calls; `backend` starts them; and
// `pending` waits for them. `watch` and `survey` find a job that is stuck, and `failures` and
// `unseen` keep what fails a run.
mod agreement;
mod backend;
mod collectives;
mod context;
mod control;
mod endpoint;
mod failures;
mod gather;
mod group;
mod inbox;
mod mailbox;
mod messages;
mod native;
mod order;
mod packet;
mod pending;
mod plans;
mod process;
mod progress;
mod raw;
mod regroup;
mod schedule;
mod sequence;
mod span;
mod survey;
mod threads;
mod unseen;
mod watch;
mod world;

pub use ruccl_core::{
    Collective, CollectiveAlgorithm, CollectiveStats, Comm, Communicator, CpuDevice, Error,
    ErrorKind, ReduceOp, Request, Result, Status,
};
pub use ruccl_plan::{Plan, Registry, Strategy};
pub use world::MpiWorld;

#[cfg(doctest)]
#[doc = include_str!("../../docs/mpi.md")]
struct Manual;
