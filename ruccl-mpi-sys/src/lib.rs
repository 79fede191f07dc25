//! ruccl's replacement for `mpi-sys`, with the handles and constants of the MPI 5 ABI.
//! `docs/rsmpi.md` is the guide.
//!
//! `ruccl mpi` builds this crate into a project under the name `mpi-sys`. The functions below are
//! the supported calls, and a program that names any other does not compile. They include every
//! call that `mpi` 0.8 makes, although spawning is an error. For `mpi::ffi` there are also
//! persistent requests, error handlers, info objects, subarrays, `MPI_Dims_create`,
//! `MPI_Comm_idup`, distributed graphs and neighbourhood collectives. They are enough for a project
//! that uses `ruccl-mpi`.
//!
//! Each rank is a process. This crate checks arguments, keeps handles, packs buffers and runs
//! callbacks. It sends every call that communicates to the *checker*, which is the `ruccl` program.
//! The checker matches the calls and writes all reports.
//!
//! # Building and launching
//!
//! Cargo builds a mirror of the project, made of symbolic links in `target/ruccl-mpi`, with a copy
//! of the lock file. `mpi` may come from crates.io or from git. It is an error if cargo would not
//! use this crate. `ruccl mpi run --test` runs a test target that has its own `main`.
//!
//! Only rank 0 has standard input. Lines that different ranks print are never mixed. No rank
//! outlives `ruccl`, even if `ruccl` is killed. A program that is started without a launcher is a
//! world of one rank.
//!
//! A test that runs to its end need not finalize, so it can keep its `Universe` in a static. A test
//! that starts `mpiexec` or `mpirun`, as those of the `mpi_test` crate do, gets ruccl's launcher.
//! That launcher accepts `-n`, `-N`, `-x`, `-env`, `-wdir` and `:`. It ignores the options for
//! hosts, binding and MCA parameters.
//!
//! # What is reported
//!
//! Besides what a `World` catches under relaxed checks, the checker reports:
//!
//! - A rank that panics, crashes or exits with a failure. The report has its signal and last calls.
//! - A rank that ends without `MPI_Finalize`, or without `MPI_Init` when other ranks have called
//!   it.
//! - A call before `MPI_Init` or after `MPI_Finalize`.
//! - Datatypes whose sequences of basic types differ, between a send and its receive or between any
//!   two ranks of a collective.
//! - A message that does not fit. Operators, roots, counts, grids or graph edges that differ.
//! - A negative count, a null buffer, a freed or uncommitted handle, or an operator that the type
//!   lacks.
//! - Requests, probed messages and buffered sends that are left over.
//! - A buffer that the program changes while it is being sent or received into.
//! - Contiguous buffers that overlap while one of them is being received into.
//! - A buffered send with no room for its data plus 96 bytes.
//! - A ready send with no posted receive, except under `--explore`.
//! - A receive whose request is freed, which the standard advises against.
//! - Two threads of a rank that are in calls at once, below `MPI_THREAD_MULTIPLE`.
//!
//! A send waits for its receive even after a matched probe. The time limit also applies to a
//! request that is tested in a loop.
//!
//! Two things are only noted, unless `--strict` is given. One is a leaked handle that was not made
//! for a static. The other is a collective with data that non-root ranks call from different
//! places, even through a wrapper function.
//!
//! Under `MPI_ERRORS_RETURN` or the program's own handler, a call through `mpi::ffi` returns the
//! code for an invalid argument. Every other error ends the run, including a message that does not
//! fit. Any error in a call made by the `mpi` crate also ends the run, because that crate would
//! ignore the code.
//!
//! Source lines come from debug information, which `ruccl mpi` turns on. A call in a library is
//! shown with the project's line that led to it. In an optimised build, a call at the very end of a
//! function may be shown at that function's caller.
//!
//! # Cost
//!
//! In a debug build of the project, an all-reduce of one integer takes 30 to 45 µs of CPU time on
//! each rank, on 2 and 3 ranks. That includes the rank and an installed `ruccl`, measured over
//! 20,000 calls on two cores of an EPYC. This crate adds about 2.5 CPU-seconds to a first build.
//!
//! # How it is tested
//!
//! `tests/rsmpi` has a small program for each class of mistake. It also has programs that depend on
//! statics, threads and `exit`, and `.ci/deep` compares those with Open MPI. `.ci/deep` also runs
//! these published crates, unedited and with their own lock files. They run on 2 and 3 ranks unless
//! the table says otherwise.
//!
//! | Crate | Result |
//! |---|---|
//! | `mpi` 0.8.2 | 55 of its 58 examples pass. Two spawn, and `dyn_communicator` overruns its own buffer. |
//! | bempp-octree 0.1.1 | `mpi_cumsum`, `mpi_global_bounding_box`, `parsort` and `mpi_complete_tree_debug` pass. |
//! | oxifft-adapter-mpi 0.4.2 | `mpi_integration` passes. |
//! | rlst 0.12.0 | Its 6 MPI examples pass, and so do the 41 cases of `tests/mpi` on 1 to 4 ranks. They are copied into a new project, because rlst's own needs OpenBLAS. |
//! | kryst 4.3.0 | On 2 ranks, 26 tests in ten MPI test files pass. The other 14 fail under Open MPI too. Three examples run to their end, and then fail under both because they never finalize. |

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
