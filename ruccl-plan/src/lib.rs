//! Collective algorithms as data.
//!
//! A *plan* is a list of steps, each a set of transfers. A transfer reduces (*folds*) one or more
//! source chunks and writes the result to one or more destinations. With one source, it is a copy.
//! Write a plan with a [`PlanBuilder`], or take one from [`algorithms`]. Every [`Plan`] has been
//! verified against its [`Goal`].
//!
//! Each rank has an input, an output and scratch space. An input or output has either one *share*
//! or one share per rank, depending on the collective. A plan cuts each share into a fixed number
//! of *chunks*, so it works for any buffer length.
//!
//! ```
//! use ruccl_plan::{Collective, PlanBuilder};
//!
//! let mut plan = PlanBuilder::new("there and back", Collective::AllReduce, 2, 1);
//! let (input, output) = (plan.input(), plan.output());
//! let sum = plan.copy(input.chunk(0, 0), output.chunk(1, 0));
//! plan.reduce(input.chunk(1, 0), sum);
//! plan.copy(sum, output.chunk(0, 0));
//! assert_eq!(plan.build()?.schedule().steps.len(), 3);
//! # Ok::<(), ruccl_plan::PlanError>(())
//! ```
//!
//! # Features
//!
//! - `formats` reads and writes plan files.
//! - `store` keeps installed plans in a folder.
//! - `synthesis` searches for the best algorithm on a [`Topology`].

#![forbid(unsafe_code)]

pub mod algorithms;
#[cfg(feature = "formats")]
#[doc(hidden)]
pub mod atomic_file;
mod builder;
mod cost;
mod drawing;
mod error;
mod explain;
#[cfg(feature = "formats")]
pub mod formats;
mod goal;
mod instances;
mod lanewise;
mod layout;
pub mod limits;
#[cfg(any(feature = "formats", feature = "synthesis"))]
pub mod lockstep;
mod memory;
mod part;
mod plan;
#[doc(hidden)]
pub mod program;
mod quoted;
mod registry;
mod results;
mod schedule;
mod section;
#[doc(hidden)]
pub mod selection;
mod spec;
#[cfg(feature = "store")]
mod store;
mod strategy;
#[cfg(feature = "synthesis")]
pub mod synthesis;
mod table;
mod topology;
mod trace;
mod verify;

pub use builder::{Chunks, PlanBuffer, PlanBuilder};
pub use cost::Cost;
pub use error::{PlanError, TransferPosition};
pub use goal::{CustomCollective, Goal};
pub use part::{Fold, Lengths, Part, Piece, Round};
pub use plan::Plan;
#[doc(hidden)]
pub use quoted::Quoted;
pub use registry::{Query, Registry};
pub use ruccl_core::Collective;
pub use ruccl_core::engine::Area;
pub use schedule::{Chunk, Origin, Schedule, Transfer};
pub use spec::{Protocol, Spec};
#[cfg(feature = "store")]
pub use store::{MscclppCache, PlanStore};
pub use strategy::Strategy;
pub use topology::{Link, Switch, Topology, TopologyError};
