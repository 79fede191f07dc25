//! The stand-in for `mpi-sys`: the calls that ruccl has, with the handles and constants of MPI 5's ABI.
//!
//! `ruccl mpi` builds this crate into a project under the name `mpi-sys`. A program that names any other
//! call does not compile.
//!
//! Each rank is a process. This crate checks arguments, keeps handles, packs buffers and runs callbacks.
//! It sends every call that communicates to the *checker*, which is the `ruccl` program. The checker
//! matches the calls and writes all reports.

mod argument;
mod attribute;
mod claims;
mod collective;
mod communicator;
mod datatype;
mod entry;
mod error;
mod group;
mod handler;
mod handles;
mod heading;
mod link;
mod memory;
mod message;
mod operator;
mod process;
mod regroup;
mod request;
mod requests;
#[cfg(feature = "checker")]
mod sources;
mod stack;
mod sys;
mod topology;
#[doc(hidden)]
pub mod wire;

use error::{Error, Result, invalid, mistake};
#[cfg(feature = "checker")]
#[doc(hidden)]
pub use sources::SOURCES;
pub use sys::*;
