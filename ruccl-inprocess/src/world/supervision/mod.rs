//! Knowing what every thread waits for and how every rank has ended, and failing the waits that cannot end.

pub(super) mod activity;
mod dependents;
pub(super) mod history;
pub(super) mod locks;
pub(super) mod monitor;
mod roster;
pub(super) mod thread;
pub(super) mod unseen;
pub(super) mod wait;
