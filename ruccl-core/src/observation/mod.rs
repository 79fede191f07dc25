//! For authors of adapters and back ends: the parts of
//! [`Communicator::observe`](crate::Communicator::observe).
//!
//! An adapter gives [`observe`] a [`Snapshot`] of each tensor. A back end that compares runs
//! receives the snapshots through its [`Observer`].

mod layout;
mod observer;
mod snapshot;

pub use layout::{Layout, observe};
pub use observer::{Observation, Observer, Origin, Placement};
pub use snapshot::Snapshot;
