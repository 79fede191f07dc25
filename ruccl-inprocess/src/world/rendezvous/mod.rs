//! The places where calls and messages wait for their peers, and the group that holds them.
//!
//! `PROTOCOL.md`, one folder up, explains how they are used.

pub(super) mod board;
pub(super) mod channel;
mod gate;
pub(super) mod gathering;
pub(super) mod group;
pub(super) mod inline;
pub(super) mod mailbox;
pub(super) mod meeting;
pub(super) mod posting;
pub(super) mod queue;
pub(super) mod seats;
pub(super) mod signature;
mod stripes;
pub(super) mod thread_order;
