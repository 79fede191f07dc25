//! A doctest that initializes MPI runs on every rank too.
//!
//! ```
//! use mpi::traits::*;
//!
//! assert_eq!(mpi::initialize().unwrap().world().size(), 3);
//! ```
//!
//! Another one has processes of its own, and can choose their number.
//!
//! ```
//! use mpi::traits::*;
//!
//! ruccl_rsmpi::on_ranks(2, || assert_eq!(mpi::initialize().unwrap().world().size(), 2));
//! ```
