//! Runs programs written for the [`mpi`](https://docs.rs/mpi) crate on threads, with no MPI installed.
//!
//! `ruccl mpi run` and `ruccl mpi test` build a project with [`sys`] in place of `mpi-sys`. Each call
//! becomes a call on a ruccl `World`, so a mismatch or a deadlock is a report with the program's own
//! lines. A program needs no change, and a test needs [`on_ranks`] around its body.

mod argument;
mod attribute;
mod claims;
mod collective;
mod communicator;
mod datatype;
mod description;
mod entry;
mod group;
mod handles;
mod launch;
mod memory;
mod message;
mod operator;
mod rank;
mod regroup;
mod request;
mod stack;
pub mod sys;
mod topology;
mod transfer;

pub use launch::on_ranks;
#[doc(hidden)]
pub use launch::run_main;
use ruccl_inprocess::{Error, ErrorKind, Result};

/// The error for an argument that the standard forbids.
fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, problem)
}
