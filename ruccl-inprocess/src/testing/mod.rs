//! Tools for testing distributed code on a [`World`](crate::World). They cost nothing when off.
//!
//! | To | Give the world | Or search with |
//! |---|---|---|
//! | check that a program computes what one rank does | | [`same_as_one_rank`] |
//! | fail more of what is suspect | [`with_strict_checks`](crate::World::with_strict_checks) | |
//! | lose a rank, delay it, or break its device | [`with_fault`](crate::World::with_fault) | [`try_every_fault`] |
//! | fix the order in which ranks run | [`with_seed`](crate::World::with_seed) | [`explore`] |
//! | try every way in which timing can matter | [`with_schedule`](crate::World::with_schedule) | [`explore_all`] |
//! | see what a program communicates | [`with_recorder`](crate::World::with_recorder) | |
//! | check and price a job at its real size | a [`MetaDevice`] for each rank | |
//!
//! ```
//! use ruccl_inprocess::testing::{Fault, Recorder};
//! use ruccl_inprocess::{Communicator, ErrorKind, World};
//!
//! let recorder = Recorder::new();
//! let world = World::cpu(3).with_seed(7).with_recorder(&recorder);
//! let world = world.with_fault(Fault::InsideCall { rank: 2, number: 1 });
//!
//! let error = world.run(|comm| comm.barrier()).unwrap_err();
//! assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]));
//! assert_eq!(recorder.record()?.calls().len(), 3);
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```

mod choices;
mod comparison;
mod coverage;
mod device;
mod fault;
mod meta;
mod model;
mod record;
mod recorder;
mod search;
mod summary;
mod trace;
mod tree;
mod unplanned;

pub(crate) use choices::Choices;
pub(crate) use comparison::RunObserver;
pub use comparison::{Agreement, Comparison, same_as_one_rank};
pub use coverage::{Coverage, Incomplete};
pub(crate) use coverage::{LONG_LOOP, SHORT_LOOP};
pub use device::FallibleDevice;
pub use fault::Fault;
pub(crate) use fault::{Event, Injector};
pub use meta::{MetaDevice, MetaMemory};
pub use record::{Record, RecordedCall, Traffic};
pub use recorder::Recorder;
pub(crate) use recorder::{Entry, GroupId, Log};
pub use ruccl_plan::Topology;
pub use search::{Counterexample, explore, explore_all, try_every_fault};
