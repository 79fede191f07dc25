//! The stand-in for `mpi-sys`: the calls that ruccl has, with the handles and constants of MPI 5's ABI.
//!
//! A program that names any other call does not compile. Every error ends the job with a report.

#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

mod collectives;
mod communicators;
mod constants;
mod datatypes;
mod environment;
mod groups;
mod messages;
mod reductions;
mod requests;
mod topologies;
mod types;

pub use self::{
    collectives::*, communicators::*, constants::*, datatypes::*, environment::*, groups::*,
    messages::*, reductions::*, requests::*, topologies::*, types::*,
};
