//! For authors of adapters and back ends: what [`Communicator::observe`](crate::Communicator::observe) is made of.
//!
//! An adapter gives [`observe`] a [`Snapshot`] of each tensor. A back end that compares runs has an
//! [`Observer`], which gets them.

mod layout;
mod observer;
mod snapshot;

pub use layout::{Layout, observe};
pub use observer::{Observation, Observer, Origin, Placement};
pub use snapshot::Snapshot;
