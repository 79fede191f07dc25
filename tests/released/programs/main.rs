//! Programs as outsiders wrote them against commit 3376fa8. They are frozen: see ../README.md.

// A later lint or deprecation must not force an edit.
#![allow(warnings, clippy::all)]

mod backend;
mod buffers;
mod communicator;
mod devices;
mod one_caller;
mod plans;
mod tools;
mod types;
mod world;

use ruccl_core::{ErrorKind, Result};

/// The kind of a call's error, and the ranks that it names.
#[track_caller]
fn failure<T>(result: Result<T>) -> (ErrorKind, Vec<usize>) {
    let Err(error) = result else { panic!("the call succeeded") };
    (error.kind(), error.ranks().to_vec())
}
