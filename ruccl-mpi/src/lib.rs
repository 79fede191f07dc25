//! ruccl's [`Communicator`] across processes and machines, on MPI.
//!
//! [`MpiWorld`] gives each process the same [`Comm`] that `ruccl-inprocess` gives a thread. Code
//! tested on threads runs under `mpirun` unchanged, and by default gives the same bits.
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
//! Building needs an MPI library and libclang. `docs/mpi.md` is the guide, and lists what differs
//! from threads.
//!
//! # Stalls and time limits
//!
//! A job is *stalled* when a rank has waited 60 seconds and no rank has finished a call in that
//! time. One process then prints what every rank is doing. Nothing fails, and each notice doubles
//! the time until the next.
//!
//! A wait is a blocking call, an awaited future, a `join`, or a loop of `test` or `try_probe`. A
//! failure that no `shrink` has followed also counts as a wait. A cancelled message or a
//! `try_probe` does not count as a finished call.
//!
//! [`Communicator::with_time_limit`] makes a wait fail with [`ErrorKind::TimedOut`]. The limit
//! counts from the start of the wait, or from the last call that any rank finished, whichever is
//! later. So a rank may poll a stop flag, or wait in a final barrier, for as long as others
//! communicate.
//!
//! To detect a stall, the waiting process queries all the others. Their background threads answer
//! even while the ranks compute. A process that is silent for two seconds is reported as `did not
//! answer`. A process also prints a notice if it waits 60 seconds for the others to call `run`.
//!
//! # The protocol
//!
//! Everything except [native reductions](MpiWorld::with_native_reduction) uses point-to-point
//! messages. First the ranks exchange hashes of their calls, in ⌈log₂ N⌉ messages each. They
//! exchange full descriptions only if the hashes differ. Then each rank runs its part of the plan,
//! in messages of at most 512 KiB. Native reductions use pieces of at most 4 MiB, so MPI never sees
//! a count near 2^31.
//!
//! The direct algorithm has two short cuts:
//!
//! - If no rank's input is over 1 KiB, the inputs travel with the hashes. Each rank folds its own
//!   result in rank order, and the call needs no other message.
//! - In a broadcast of 64 KiB or more on at least three ranks, the root sends one piece to each
//!   rank, and the ranks forward their pieces. [`Strategy::Direct`] turns this off.
//!
//! A send first sends an offer, which includes the data if that is at most 2 KiB. The send finishes
//! only after the receiver has answered. Every `u32` tag is allowed. If a receive's future is
//! dropped after it was matched, the next receive gets the message.
//!
//! A process polls only the calls for which something has arrived. So the time for many outstanding
//! requests grows linearly with their number. The example `outstanding` measures it.
//!
//! # Traffic between nodes
//!
//! [`CollectiveStats`] are the same as on threads with the same nodes, with one exception. In a
//! direct all-reduce on nodes of different sizes, `inter_node_bytes` here reflects that each rank
//! folds a share. Threads on the host count as if rank 0 folded everything.
//!
//! Apart from the two short cuts, the statistics are what crosses the network.
//! `scripts/two_hosts.sh` compares them with the counters of a link between two network namespaces.
//! These figures are for an all-reduce of 16 MiB, with 2 ranks in each namespace:
//!
//! | Strategy | `inter_node_bytes` | Bytes on the link, including headers and start-up |
//! |---|---|---|
//! | Direct | 67,108,864 | 67,328,576 |
//! | Hierarchical | 33,554,432 | 33,684,662 |
//!
//! # The cost of a first call
//!
//! A rank builds its part of a plan at a group's first call of each collective. It never holds the
//! whole of a built-in plan, but does hold the whole of a user's plan. The example `part_cost`
//! measures the time and the process's peak memory, with 8 ranks in each node:
//!
//! | Plan | 256 ranks | 2,048 ranks |
//! |---|---|---|
//! | Direct all-reduce | 23 ms, 2.4 MiB | 1.1 s, 3.6 MiB |
//! | Direct all-to-all | 34 ms, 2.6 MiB | 2.0 s, 3.7 MiB |
//! | Ring all-gather | 34 ms, 2.5 MiB | 1.9 s, 4.2 MiB |
//! | Hierarchical all-to-all | 55 ms, 3.1 MiB | 3.5 s, 32 MiB |
//! | Direct scan | 3 ms, 3.5 MiB | 0.15 s, 76 MiB |
//!
//! The time is quadratic in the number of ranks, because each rank verifies the whole plan, piece
//! by piece, and counts its bytes. The memory of the last two plans is quadratic too. The
//! hierarchical all-to-all keeps byte counts for each pair of a rank and a node, and a scan cannot
//! be verified in pieces. An `all_to_all_v` gives every rank all the counts, which take 24 N²
//! bytes.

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

#[cfg(doctest)]
#[doc = include_str!("../../docs/tutorial.md")]
struct Tutorial;
