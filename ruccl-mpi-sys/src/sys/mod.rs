//! The items that `mpi-sys` exports.

#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

mod collectives;
mod communicators;
mod constants;
mod datatypes;
mod environment;
mod errors;
mod groups;
mod info;
mod messages;
mod reductions;
mod requests;
mod topologies;
mod types;

pub use self::{
    collectives::*, communicators::*, constants::*, datatypes::*, environment::*, errors::*,
    groups::*, info::*, messages::*, reductions::*, requests::*, topologies::*, types::*,
};
