//! The back end under a real `mpirun`, which each test starts on a copy of itself.

mod collectives;
mod conformance;
mod devices;
mod endings;
mod failures;
mod groups;
mod launch;
mod messages;
mod plans;
mod receives;
mod requests;
mod scaling;
mod stalls;
mod startup;
mod threads;
mod training;
