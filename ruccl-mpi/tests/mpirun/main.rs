//! The back end under a real `mpirun`, which each test starts on a copy of itself.

mod collectives;
mod conformance;
mod devices;
mod failures;
mod groups;
mod launch;
mod messages;
mod plans;
mod requests;
mod scaling;
mod startup;
mod training;
