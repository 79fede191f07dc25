//! Who meets whom, and who runs the transfer. `PROTOCOL.md`, one folder up, explains how.
//!
//! The files of each section use only each other, without a cycle, and the sections before it.

// Where calls meet.
mod board;
mod channel;
mod gate;
mod gathering;
mod group;
mod inline;
mod mailbox;
mod meeting;
mod posting;
mod queue;
mod seats;
mod signature;
mod stripes;
mod thread_order;

// What the groups of a world share.
mod activity;
mod history;
mod monitor;
mod progress;
mod roster;
mod shared;
mod start_order;
mod thread;
mod unseen;
mod wait;

// One rank's way through a call.
mod caller;
mod collectives;
mod endpoint;
mod exchange;
mod leader;
mod lines;
mod messages;
mod order;
mod regroup;
mod spawned;
mod ticket;

pub(super) use self::activity::Sighting;
pub(super) use self::endpoint::Endpoint;
pub(super) use self::messages::Sender;
pub(super) use self::shared::{Checks, Mode, Shared};
pub(super) use self::spawned::{Spawned, await_threads, enter_rank};
pub(super) use self::ticket::{Observer, Ticket};
