//! One rank's way through a call: meeting its peers, checking their calls, and running the transfer.
//!
//! `PROTOCOL.md`, one folder up, explains how.

mod caller;
mod collectives;
mod endpoint;
mod exchange;
mod fast_paths;
mod leader;
mod lines;
mod messages;
mod order;
mod progress;
mod regroup;
mod shared;
mod spawned;
mod start_order;
mod ticket;

pub(super) use self::endpoint::Endpoint;
pub(super) use self::messages::Sender;
pub(super) use self::shared::{Checks, Mode, Shared};
pub(super) use self::spawned::{Spawned, await_threads, enter_rank};
pub(super) use self::ticket::{Observer, Ticket};
